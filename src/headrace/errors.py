"""The exceptions, under TensorFlow's class names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


def printable(text: str, keep: str = "") -> str:
    """With escapes in place of control characters, apart from those in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


class Error(Exception):
    """The base of every error that headrace raises."""

    node: str | None = None
    """The graph node at fault, where there is one."""

    def __str__(self) -> str:
        # It quotes the model, and will reach a terminal or a log.
        return printable(Exception.__str__(self), keep="\n")

    def at_node(self, name: str, op: str) -> Error:
        """Name the node in the message. The innermost node wins over the calls around it."""
        if self.node is None:
            self.node = name
            self.args = (f"node {name!r} ({op}): {self}",)
        return self


class CancelledError(Error):
    """The call was cancelled."""


class InvalidArgumentError(Error):
    """An input, shape, index or attribute is wrong, or an assertion in the model failed."""


class DeadlineExceededError(Error):
    """The call ran past its timeout."""


class NotFoundError(Error):
    """A file, signature, tensor or key does not exist."""


class AlreadyExistsError(Error):
    """What was to be created exists already."""


class PermissionDeniedError(Error):
    """The model asked for a file that it may not read or write."""


class ResourceExhaustedError(Error):
    """A tensor does not fit in memory, or calls nest too deeply."""


class FailedPreconditionError(Error):
    """State is not as the op needs it, such as a variable that was never initialised."""


class OutOfRangeError(Error):
    """An iterator or counter ran past its end."""


class UnimplementedError(Error):
    """The call needs an op or a feature that headrace does not have."""


class InternalError(Error):
    """A fault in headrace, or one of the few errors that TensorFlow classes as internal."""


class DataLossError(Error):
    """A file is cut short or damaged."""


@contextmanager
def translate_exhaustion() -> Iterator[None]:
    """For work whose size a model decides."""
    try:
        yield
    except (MemoryError, RecursionError) as problem:
        raise exhausted(problem) from None


def exhausted(problem: MemoryError | RecursionError) -> ResourceExhaustedError:
    if isinstance(problem, RecursionError):
        return ResourceExhaustedError("the model is nested too deeply for Python's stack")
    return ResourceExhaustedError(f"out of memory: {problem}".removesuffix(": "))
