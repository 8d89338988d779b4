"""Files mapped read-only, and the way from an array back to the file that it lies in."""

from __future__ import annotations

import mmap
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from headrace.dtypes import Array

_WORTH_RELEASING = 1 << 16  # bytes


class FileIdentity(NamedTuple):
    """What changes when a file is written or replaced. No program can set `changed` back."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> FileIdentity:
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(status.st_dev, status.st_ino, status.st_size, *times)

    def is_at(self, path: Path) -> bool:
        try:
            return self == FileIdentity.of(path.stat())
        except OSError:
            return False


class MappedFile(mmap.mmap):
    path: Path
    identity: FileIdentity | None
    """None for a file that is never written in place."""
    address: int
    digest: str | None = None
    """Stands for the content, if somebody has worked that out."""

    @classmethod
    def of(cls, file: BinaryIO) -> MappedFile:
        """The file must not be empty."""
        mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.path, mapped.identity = Path(file.name), FileIdentity.of(os.fstat(file.fileno()))
        mapped.address = np.frombuffer(mapped, np.uint8).ctypes.data
        return mapped

    def is_unchanged(self) -> bool:
        return self.identity is None or self.identity.is_at(self.path)

    def offset_of(self, array: Array) -> int:
        offset: int = array.ctypes.data - self.address
        return offset


def mapped_file(array: Array) -> MappedFile | None:
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, MappedFile) else None


def release(array: Array) -> None:
    """If it is mapped, take its pages out of this process's memory until they are next read."""
    is_worth_it = array.nbytes >= _WORTH_RELEASING and array.flags.c_contiguous
    if is_worth_it and hasattr(mmap, "MADV_DONTNEED") and (file := mapped_file(array)):
        offset = file.offset_of(array)
        lead = offset % mmap.PAGESIZE
        try:
            file.madvise(mmap.MADV_DONTNEED, offset - lead, lead + array.nbytes)
        except OSError:  # the process has locked its memory
            return
