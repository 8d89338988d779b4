"""Reading the files that a model names."""

from __future__ import annotations

from headrace.dtypes import Array
from headrace.errors import FailedPreconditionError, NotFoundError, PermissionDeniedError
from headrace.formats.filesystem.snapshot import SnapshotPath
from headrace.ops import host_shapes
from headrace.ops.context import Context
from headrace.ops.host_arrays import scalar
from headrace.ops.registry import host_kernel


def content_of(context: Context, filename: Array) -> memoryview:
    path = context.readable(scalar(filename, "filename"))
    try:
        return path.content() if isinstance(path, SnapshotPath) else memoryview(path.read_bytes())
    except FileNotFoundError:
        raise NotFoundError(f"there is no file {str(path)!r}") from None
    except OSError as error:
        denied = isinstance(error, PermissionError)
        failure = PermissionDeniedError if denied else FailedPreconditionError
        raise failure(f"cannot read {str(path)!r}: {error.strerror}") from None


@host_kernel("ReadFile", harmless=True, shapes=host_shapes.scalar)
def read_file(context: Context, filename: Array) -> bytes:
    return bytes(content_of(context, filename))
