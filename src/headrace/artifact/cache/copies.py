"""Keeps copies of a model's large files, which stay safe to map if the originals change.

A copy is named by the SHA-256 of its content. Hashing is slow, so a `_Match` remembers which copy a
path had last, and a later start only has to confirm that.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from io import FileIO
from typing import BinaryIO, NamedTuple

import google_crc32c
import numpy as np

from headrace.artifact.cache.folder import Folder
from headrace.artifact.cache.keys import digest, environment
from headrace.mapping import FileIdentity, MappedFile

_COPIED_FROM = 1 << 18  # bytes; a smaller file is read sooner than an entry is found
_SAMPLED_FROM = 1 << 24  # bytes; comparing a smaller shard whole takes a few milliseconds
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 12
_CHUNK = 1 << 18


class _Match(NamedTuple):
    digest: str
    checksum: int
    original: FileIdentity
    copy_modified: int

    def is_undisturbed(self, original: FileIdentity, copy_modified: int) -> bool:
        """Whether neither file shows a later write. Images change inodes and set times back."""
        was = self.original
        is_moved = (original.device, original.inode) != (was.device, was.inode)
        is_as_it_was = original.modified <= was.modified if is_moved else original == was
        return is_as_it_was and copy_modified <= self.copy_modified


class Copies:
    """Those of one model."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        # The packed weights need room too, or the two would push each other out on every start.
        self._room = folder.limit // 2
        self._matches: dict[str, _Match] = {}

    def keep(self, file: FileIO, identity: FileIdentity, index: str | None) -> MappedFile:
        """Its content, in plain memory if the cache cannot have it.

        `index` is the digest of the index that this is a shard of. That has a checksum for each
        tensor, so it tells what the shard must hold, and a large one is read only if it may have
        been damaged. Any other file is compared with its copy, byte for byte.
        """
        if identity.size < _COPIED_FROM:
            return MappedFile.copy_of(file, identity.size)
        content = self._find_or_copy(file, identity, index)
        self._room -= len(content) if content.is_on_disk else 0
        return content

    def remember(self) -> None:
        """Call it once the model is restored: only then is a shard known to fit its index."""
        while self._matches:
            self.folder.put(*self._matches.popitem())

    def _find_or_copy(self, file: FileIO, identity: FileIdentity, index: str | None) -> MappedFile:
        size = identity.size
        name = f"match-{digest(environment(), str(file.name), size, index)}"
        known: _Match | None = self.folder.get(name)
        if known and (found := self._open(known.digest, size)):
            content, modified = found
            may_sample = index is not None and size >= _SAMPLED_FROM
            if may_sample and known.is_undisturbed(identity, modified):
                if _agree(file, content, size // _SAMPLES):
                    return content
            elif _agree(file, content):
                if may_sample:
                    self._matches[name] = known._replace(original=identity, copy_modified=modified)
                return content
            del found, content  # Windows replaces no file that is mapped
        elif known and index and not self._has_room(size):
            content = MappedFile.copy_of(file, size)
            if _checksum(0, memoryview(content)) == known.checksum:
                content.digest = known.digest
                return content
            del content
        content, match = self._copy(file, identity)
        if match != known:
            self._matches[name] = match
        return content

    def _has_room(self, size: int) -> bool:
        return size <= self._room and self.folder.is_writable()

    def _open(self, content_digest: str, size: int) -> tuple[MappedFile, int] | None:
        """The copy, and when it was last written."""
        with self.folder.reading(f"file-{content_digest}") as file:
            if file and (status := os.fstat(file.fileno())).st_size == size:
                content = MappedFile.of(file)
                content.digest = content_digest
                return content, status.st_mtime_ns
        return None

    def _copy(self, file: FileIO, identity: FileIdentity) -> tuple[MappedFile, _Match]:
        size, hashed, checksum = identity.size, hashlib.sha256(), 0
        for chunk in _chunks(file, size):
            hashed.update(chunk)
            checksum = _checksum(checksum, chunk)
        content_digest = hashed.hexdigest()

        def fill(target: BinaryIO) -> None:
            written = 0
            for chunk in _chunks(file, size):
                target.write(chunk)
                written = _checksum(written, chunk)
            if written != checksum:
                raise OSError("it changed while it was copied")
            if size >= _SAMPLED_FROM:  # samples would not show what a crash has torn
                target.flush()
                os.fsync(target.fileno())

        found = self._open(content_digest, size)
        if not found or not _agree(file, found[0]):
            del found
            is_made = self._has_room(size) and self.folder.store(f"file-{content_digest}", fill)
            found = self._open(content_digest, size) if is_made else None
        content, modified = found or (MappedFile.copy_of(file, size), 0)
        if not found and _checksum(0, memoryview(content)) != checksum:
            raise OSError("it changed while it was being read")
        content.digest = content_digest
        return content, _Match(content_digest, checksum, identity, modified)


def _chunks(file: FileIO, size: int) -> Iterator[memoryview]:
    """Each lasts until the next."""
    buffer = memoryview(bytearray(_CHUNK))
    file.seek(0)
    while size and (count := file.readinto(buffer[:size])):
        size -= count
        yield buffer[:count]
    if size:
        raise OSError("it was cut short while it was being read")


def _checksum(start: int, content: memoryview) -> int:
    return int(google_crc32c.extend(start, np.frombuffer(content.toreadonly(), np.uint8)))


def _agree(file: FileIO, copy: MappedFile, step: int | None = None) -> bool:
    """In all their bytes, or with `step` in samples that far apart."""
    view, buffer = memoryview(copy), bytearray(_SAMPLE_BYTES if step else _CHUNK)
    for start in range(0, len(view), step or _CHUNK):
        expected = view[start : start + len(buffer)]
        del buffer[len(expected) :]
        file.seek(start)
        # Only a bytearray on the left compares at the speed of memory.
        if file.readinto(buffer) != len(expected) or buffer != expected:
            return False
        copy.release(start, len(expected))
    return True
