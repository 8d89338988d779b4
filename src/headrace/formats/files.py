"""File access, with headrace's errors."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace import errors
from headrace.mapping import MappedFile

LFS_POINTER = b"version https://git-lfs"

_ERROR_BY_ERRNO: dict[int | None, type[errors.Error]] = {
    errno.ENOENT: errors.NotFoundError,
    errno.ENOTDIR: errors.NotFoundError,
    errno.EACCES: errors.PermissionDeniedError,
    errno.EPERM: errors.PermissionDeniedError,
    errno.EROFS: errors.PermissionDeniedError,
    errno.EEXIST: errors.AlreadyExistsError,
    errno.ENOSPC: errors.ResourceExhaustedError,
    errno.ENOMEM: errors.ResourceExhaustedError,
}


@contextmanager
def translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error_class = _ERROR_BY_ERRNO.get(error.errno, errors.FailedPreconditionError)
        raise error_class(f"{error.filename or path}: {error.strerror or error}") from None


def map_file(path: Path) -> memoryview:
    """The content, read-only. The mapping lasts as long as any view of it."""
    with translate_os_errors(path):
        if not path.is_file():  # opening a pipe would block
            raise errors.NotFoundError(f"the file {path} does not exist")
        if not path.stat().st_size:
            return memoryview(b"")
        with path.open("rb") as file:
            content = memoryview(MappedFile.of(file))
    if bytes(content[:64]).startswith(LFS_POINTER):
        raise errors.DataLossError(
            f"{path} is a Git LFS pointer. Run `git lfs pull` to get the real file."
        )
    return content
