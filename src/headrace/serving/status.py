"""Maps errors to gRPC and HTTP status codes."""

from __future__ import annotations

import logging
from enum import IntEnum

from headrace import errors

log = logging.getLogger("headrace.serve")

_MAX_MESSAGE_BYTES = 1024  # as TensorFlow Serving cuts it. A gRPC client drops a long trailer.


class UnavailableError(errors.Error):
    """The server has too much in hand. The client may try again."""


class TooLargeError(errors.ResourceExhaustedError):
    """The request is past the limit on size."""


class Code(IntEnum):
    OK = 0
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15


_STATUSES: dict[type[BaseException], tuple[Code, int]] = {
    errors.CancelledError: (Code.CANCELLED, 499),
    errors.InvalidArgumentError: (Code.INVALID_ARGUMENT, 400),
    errors.DeadlineExceededError: (Code.DEADLINE_EXCEEDED, 504),
    errors.NotFoundError: (Code.NOT_FOUND, 404),
    errors.AlreadyExistsError: (Code.ALREADY_EXISTS, 409),
    errors.PermissionDeniedError: (Code.PERMISSION_DENIED, 403),
    errors.ResourceExhaustedError: (Code.RESOURCE_EXHAUSTED, 429),
    errors.FailedPreconditionError: (Code.FAILED_PRECONDITION, 400),
    errors.OutOfRangeError: (Code.OUT_OF_RANGE, 400),
    errors.UnimplementedError: (Code.UNIMPLEMENTED, 501),
    errors.DataLossError: (Code.DATA_LOSS, 500),
    UnavailableError: (Code.UNAVAILABLE, 503),
    TooLargeError: (Code.RESOURCE_EXHAUSTED, 413),
    MemoryError: (Code.RESOURCE_EXHAUSTED, 429),
    BaseException: (Code.INTERNAL, 500),
}


class Status:
    def __init__(self, error: BaseException) -> None:
        self.code, self.http = next(_STATUSES[x] for x in type(error).__mro__ if x in _STATUSES)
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
