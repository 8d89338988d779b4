"""Writes the weights file, which `loading.py` reads.

Version 1, in little-endian order: 8 bytes of magic, the version as an int64, and 16 bytes that
identify the content. Arrays follow from byte 64, each at a multiple of 64. Their places, the file's
size and its checksum are in the object, so nothing in the file can steer a read.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from headrace.backends.cpu.schedule.arena import ALIGNMENT
from headrace.dtypes import Array

MAGIC, VERSION = "HEADRACE", 1

_CHUNK = 1 << 22


@dataclass(frozen=True)
class Seal:
    """What an object knows of its file."""

    size: int
    identity: bytes
    checksum: bytes
    """Fletcher's two sums, of the arrays' 8-byte words."""


class WeightsFile:
    def __init__(self) -> None:
        self._arrays: list[Array] = []
        self._offsets: dict[int, int] = {}
        self._size = ALIGNMENT

    def add(self, array: Array) -> int:
        """Returns its offset. One array is stored once."""
        if id(array) not in self._offsets:
            self._offsets[id(array)] = self._size
            self._arrays.append(array)
            self._size += array.nbytes + -array.nbytes % ALIGNMENT
        return self._offsets[id(array)]

    def write(self, file: BinaryIO) -> Seal:
        digest = hashlib.sha256(repr(list(self._offsets.values())).encode())
        sums = np.zeros(2, np.uint64)
        file.write(bytes(ALIGNMENT))
        for chunk in self._chunks():
            file.write(chunk.data)
            digest.update(chunk.data)
            running = np.cumsum(chunk.view("<u8")) + sums[0]
            sums[0] = running[-1]
            sums[1:] += running.sum()
        identity = digest.digest()[:16]
        file.seek(0)
        file.write(MAGIC.encode() + VERSION.to_bytes(8, "little") + identity)
        return Seal(self._size, identity, sums.tobytes())

    def _chunks(self) -> Iterator[Array]:
        for array in self._arrays:
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            for start in range(0, content.size, _CHUNK):
                chunk = content[start : start + _CHUNK]
                yield np.pad(chunk, (0, -chunk.size % ALIGNMENT))
