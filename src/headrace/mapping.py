"""Maps or copies files so that later writes cannot change them, and finds an array's mapping.

A mapped file shows later writes, and reading past a new end kills the process. So only the cache's
files are mapped, which are never written in place. Any other file is read.
"""

from __future__ import annotations

import mmap
import os
import sys
from io import FileIO
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from headrace.dtypes import Array
from headrace.platforms import system

_WORTH_RELEASING = 1 << 16  # bytes


class FileIdentity(NamedTuple):
    """A change shows that a file was touched. No change proves nothing: an image can fix all."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> FileIdentity:
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(status.st_dev, status.st_ino, status.st_size, *times)


class MappedFile(mmap.mmap):
    """The content of a file, which must not be empty."""

    is_on_disk = False
    digest: str | None = None
    """Stands for the content, if somebody has worked that out."""

    @classmethod
    def of(cls, file: BinaryIO) -> MappedFile:
        """For a file of the cache. Processes share its pages."""
        mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.is_on_disk = True
        return mapped

    @classmethod
    def copy_of(cls, file: FileIO, size: int) -> MappedFile:
        """In plain memory, which only forks share."""
        mapped, done = cls(-1, size, access=system.PRIVATE_ACCESS), 0
        file.seek(0)
        while done < size:
            if not (count := file.readinto(memoryview(mapped)[done:])):
                raise OSError("it was cut short while it was being read")
            done += count
        return mapped

    def offset_of(self, array: Array) -> int:
        offset: int = array.ctypes.data - np.frombuffer(self, np.uint8).ctypes.data
        return offset

    def release(self, offset: int, size: int) -> None:
        """Take pages of a file out of this process's memory until they are next read."""
        if self.is_on_disk and sys.platform != "win32":
            lead = offset % mmap.PAGESIZE
            try:
                self.madvise(mmap.MADV_DONTNEED, offset - lead, lead + size)
            except OSError:  # the process has locked its memory
                return


def mapped_file(array: Array | memoryview) -> MappedFile | None:
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, MappedFile) else None


def release(array: Array) -> None:
    is_worth_it = array.nbytes >= _WORTH_RELEASING and array.flags.c_contiguous
    if is_worth_it and (file := mapped_file(array)):
        file.release(file.offset_of(array), array.nbytes)
