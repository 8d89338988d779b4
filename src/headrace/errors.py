"""The exceptions, under TensorFlow's class names."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum


def printable(text: str, keep: str = "") -> str:
    """With escapes in place of control characters, apart from those in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


class StatusCode(IntEnum):
    """TensorFlow's and gRPC's numbers, for callers that cannot catch an exception."""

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


class Error(Exception):
    """The base of every error that headrace raises."""

    _code = StatusCode.INTERNAL

    node: str | None = None
    """The graph node at fault, where there is one."""

    _problem = ""
    """The message without the node, once there is a node."""

    def __str__(self) -> str:
        # It quotes the model, and will reach a terminal or a log.
        return printable(Exception.__str__(self), keep="\n")

    def at_node(self, name: str, op: str) -> Error:
        """Name the node in the message. The innermost node wins over the calls around it."""
        if self.node is None:
            self.node, self._problem = name, str(self)
            self.args = (f"node {name!r} ({op}): {self}",)
        return self


class CancelledError(Error):
    """The call was cancelled."""

    _code = StatusCode.CANCELLED


class InvalidArgumentError(Error):
    """An input, shape, index or attribute is wrong, or an assertion in the model failed."""

    _code = StatusCode.INVALID_ARGUMENT


class DeadlineExceededError(Error):
    """The call ran past its timeout."""

    _code = StatusCode.DEADLINE_EXCEEDED


class NotFoundError(Error):
    """A file, signature, tensor or key does not exist."""

    _code = StatusCode.NOT_FOUND


class AlreadyExistsError(Error):
    """What was to be created exists already."""

    _code = StatusCode.ALREADY_EXISTS


class PermissionDeniedError(Error):
    """The model asked for a file that it may not read or write."""

    _code = StatusCode.PERMISSION_DENIED


class ResourceExhaustedError(Error):
    """A tensor does not fit in memory, or calls nest too deeply."""

    _code = StatusCode.RESOURCE_EXHAUSTED


class FailedPreconditionError(Error):
    """State is not as the op needs it, such as a variable that was never initialised."""

    _code = StatusCode.FAILED_PRECONDITION


class OutOfRangeError(Error):
    """An iterator or counter ran past its end."""

    _code = StatusCode.OUT_OF_RANGE


class UnimplementedError(Error):
    """The call needs an op or a feature that headrace does not have."""

    _code = StatusCode.UNIMPLEMENTED


class InternalError(Error):
    """A bug in headrace, or one of the few errors that TensorFlow classes as internal."""


class DataLossError(Error):
    """A file is cut short or damaged."""

    _code = StatusCode.DATA_LOSS


class OpInternalError(InternalError):
    """No bug of ours: bad input that TensorFlow's kernel classes as internal."""


OpInternalError.__name__ = InternalError.__name__  # users see TensorFlow's name

MODEL_ERRORS: tuple[type[Error], ...] = (
    *(kind for kind in Error.__subclasses__() if kind is not InternalError),
    OpInternalError,
)
"""What a model or its inputs can cause. Code that carries on after an error catches these, and not
`Error`, which would hide a bug."""

PYTHON_ERRORS = (
    *(MemoryError, ArithmeticError, AssertionError, AttributeError, LookupError, NameError),
    *(RuntimeError, StopIteration, TypeError, ValueError),
)
"""What Python and NumPy raise when our code runs out of room, or is wrong."""

# NumPy has no class of its own for a shape that it cannot hold.
_TOO_LARGE = ("array is too big", "iterator is too large", "Maximum allowed")
_TOO_MANY_AXES = ("maximum supported dimension", "number of dimensions must be within")


def status_code(kind: type[BaseException]) -> StatusCode:
    if issubclass(kind, Error):
        return kind._code
    return StatusCode.RESOURCE_EXHAUSTED if issubclass(kind, MemoryError) else StatusCode.INTERNAL


def without_node(error: Error) -> str:
    return error._problem


@contextmanager
def translate_errors() -> Iterator[None]:
    """For work on a model, once the caller's arguments have been checked."""
    try:
        yield
    except PYTHON_ERRORS as problem:
        raise translated(problem) from problem


def translated(problem: Exception) -> Error:
    """One of `PYTHON_ERRORS` as ours. Raises it again if it is ours, or a signal handler's."""
    if isinstance(problem, Error) or _is_from_signal_handler(problem):
        raise problem
    if isinstance(problem, RecursionError):
        return ResourceExhaustedError("the model is nested too deeply for Python's stack")
    if isinstance(problem, MemoryError) or str(problem).startswith(_TOO_LARGE):
        return ResourceExhaustedError(f"out of memory: {problem}".removesuffix(": "))
    if str(problem).startswith(_TOO_MANY_AXES):
        return InvalidArgumentError(f"a tensor's rank is over the limit: {problem}")
    return InternalError(f"a bug in headrace: {type(problem).__name__}: {problem}")


def _is_from_signal_handler(problem: Exception) -> bool:
    """A handler runs inside our code, and is known by the frame that Python passes to it."""
    import traceback  # a warm start does without it

    for frame, _ in traceback.walk_tb(problem.__traceback__):
        names, rest, _, values = inspect.getargvalues(frame)
        extra = values.get(rest, ()) if rest else ()
        if any(map(inspect.isframe, [*map(values.get, names), *extra])):
            return True
    return False
