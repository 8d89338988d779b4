"""File access, with headrace's errors."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from headrace import errors

if TYPE_CHECKING:
    from headrace.formats.filesystem.snapshot import Readable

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
def translate_os_errors(path: Readable) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error_class = _ERROR_BY_ERRNO.get(error.errno, errors.FailedPreconditionError)
        raise error_class(f"{error.filename or path}: {error.strerror or error}") from None


def read_content(path: Readable, start: int = 0, size: int = sys.maxsize) -> memoryview:
    """Part of a checkpoint's file, read-only. It is shorter than `size` if the file ends sooner."""
    with translate_os_errors(path):
        if not path.is_file():  # opening a pipe would block
            raise errors.NotFoundError(f"the file {path} does not exist")
        if isinstance(path, Path):
            with path.open("rb") as file:
                head, length = file.read(len(LFS_POINTER)), file.seek(0, os.SEEK_END)
                content = memoryview(file.read(min(size, length - file.seek(min(start, length)))))
        else:
            whole = path.content()
            head, content = bytes(whole[: len(LFS_POINTER)]), whole[start : start + size]
    if head == LFS_POINTER:
        raise errors.DataLossError(
            f"{path} is a Git LFS pointer. Run `git lfs pull` to get the real file."
        )
    return content
