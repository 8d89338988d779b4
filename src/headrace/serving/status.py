"""Maps errors to gRPC and HTTP status codes."""

from __future__ import annotations

import logging

from headrace import errors
from headrace.errors import StatusCode

log = logging.getLogger("headrace.serve")

_MAX_MESSAGE_BYTES = 1024  # as TensorFlow Serving cuts it. A gRPC client drops a long trailer.


class UnavailableError(errors.Error):
    """The server has too much in hand. The client may try again."""

    _code = StatusCode.UNAVAILABLE


class TooLargeError(errors.ResourceExhaustedError):
    """The request is past the limit on size."""


_HTTP_STATUSES = {
    StatusCode.CANCELLED: 499,
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.DEADLINE_EXCEEDED: 504,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.INTERNAL: 500,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DATA_LOSS: 500,
}


class Status:
    def __init__(self, error: BaseException) -> None:
        self.code = errors.status_code(type(error))
        self.http = 413 if isinstance(error, TooLargeError) else _HTTP_STATUSES[self.code]
        text = str(error) if isinstance(error, errors.Error) else repr(error)
        encoded = errors.printable(text[: _MAX_MESSAGE_BYTES + 1]).encode()
        self.message = encoded[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        """One line, whatever a client or a model has put in it."""
        if len(encoded) > _MAX_MESSAGE_BYTES:
            self.message += "...TRUNCATED"

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def quoted(text: object) -> str:
    """A client's text, short enough for a message."""
    return str(text)[:200]
