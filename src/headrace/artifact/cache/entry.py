"""One file of the cache: arrays to be mapped, then a pickle, then a trailer.

A pickle can run code, as the object code inside it does. `folder` reads only the user's own files.
"""

from __future__ import annotations

import hashlib
import io
import math
import pickle
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import google_crc32c
import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.mapping import MappedFile, release

VERSION = 1

_MAGIC = b"headrace"
_TRAILER = struct.Struct("<8sIQ32s")  # magic, version, where the pickle starts, its checksum
_ALIGNMENT = 64
_MAPPED_FROM = 1 << 14  # bytes; smaller arrays are part of the pickle
_CHUNK = 1 << 22

Substitute = Callable[[Any], Any]
"""Swaps an object for what stands for it in an entry, or back. None leaves it to pickle."""


class DamagedEntry(Exception):
    pass


class Slot(NamedTuple):
    """Where an array lies in an entry."""

    offset: int
    dtype: DType
    shape: tuple[int, ...]
    checksum: int


class Writer:
    def __init__(self, file: BinaryIO, name: str, limit: int) -> None:
        self._file, self._name, self._limit = file, name, limit

    def add(self, array: Array) -> Slot:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset, checksum = self._file.tell(), 0
        if offset + array.nbytes > self._limit:
            raise OSError("the entry is larger than the cache")
        for chunk in _chunks(array):
            self._file.write(chunk.data)
            checksum = google_crc32c.extend(checksum, chunk)
        return Slot(offset, array.dtype, array.shape, checksum)

    def finish(self, content: Any, substitute: Substitute | None = None) -> None:
        buffer = io.BytesIO()
        _Pickler(buffer, self, substitute).dump(content)
        data, start = buffer.getvalue(), self._file.tell()
        self._file.write(data + _TRAILER.pack(_MAGIC, VERSION, start, _seal(self._name, data)))


class Entry:
    def __init__(self, file: BinaryIO, name: str) -> None:
        try:
            self._mapped = mapped = MappedFile.of(file)
            magic, version, start, seal = _TRAILER.unpack(mapped[-_TRAILER.size :])
        except (ValueError, struct.error):
            raise DamagedEntry from None
        self._data = mapped[start : -_TRAILER.size]
        if (magic, version) != (_MAGIC, VERSION) or seal != _seal(name, self._data):
            raise DamagedEntry
        mapped.digest = seal.hex()

    def content(self, substitute: Substitute | None = None) -> Any:
        return _Unpickler(io.BytesIO(self._data), self, substitute).load()

    def array(self, slot: Slot, *, verify: bool = True) -> Array:
        size = math.prod(slot.shape) * slot.dtype.itemsize
        raw = np.frombuffer(self._mapped, np.uint8, size, slot.offset)
        if verify and google_crc32c.value(raw) != slot.checksum:
            raise DamagedEntry
        return raw.view(slot.dtype).reshape(slot.shape)


def content_digest(array: Array) -> bytes:
    compact = _without_repeats(array)
    digest = hashlib.sha256(repr((dtypes.name(array.dtype), array.shape, compact.shape)).encode())
    if array.dtype.hasobject:
        digest.update(repr(compact.tolist()).encode())
    else:
        for chunk in _chunks(compact):
            digest.update(chunk.data)
    return digest.digest()


def _seal(name: str, data: bytes) -> bytes:
    """With the name in it, no entry can pass for another."""
    return hashlib.sha256(name.encode() + data).digest()


def _chunks(array: Array) -> Iterator[Array]:
    """Its bytes in order, with no copy of the whole."""
    if array.nbytes <= _CHUNK or array.flags.c_contiguous:
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        raw.flags.writeable = False  # the checksum's binding takes no other
        yield raw
    elif len(array) == 1:
        yield from _chunks(array[0])
    else:
        rows = max(len(array) * _CHUNK // array.nbytes, 1)
        for start in range(0, len(array), rows):
            yield from _chunks(array[start : start + rows])


def _without_repeats(array: Array) -> Array:
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def _thawed(elements: Any, dtype: DType, stored: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    if isinstance(elements, list):
        array = np.fromiter(elements, object, len(elements))
        array.flags.writeable = False
    else:
        array = np.frombuffer(elements, dtype) if isinstance(elements, bytes) else elements
    array = array.reshape(stored)
    return array if stored == shape else np.broadcast_to(array, shape)


class _Mapped(NamedTuple):
    slot: Slot


class _Pickler(pickle.Pickler):
    """Arrays come back read-only, and dtypes as the very objects that NumPy gives."""

    def __init__(self, file: BinaryIO, writer: Writer, substitute: Substitute | None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._writer, self._substitute = writer, substitute
        self._slots: dict[bytes, Slot] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.dtype):
            return dtypes.from_name, (dtypes.name(value),)
        if isinstance(value, np.ndarray):
            compact = _without_repeats(value)
            return _thawed, (self._elements(compact), value.dtype, compact.shape, value.shape)
        if isinstance(value, _Mapped):
            return _outside, (value.slot,)
        if self._substitute and (stand_in := self._substitute(value)) is not None:
            return _outside, (stand_in,)
        return NotImplemented

    def _elements(self, array: Array) -> Any:
        if array.dtype.hasobject:
            return array.ravel().tolist()
        if array.nbytes < _MAPPED_FROM:
            return array.tobytes()
        if (digest := content_digest(array)) not in self._slots:
            self._slots[digest] = self._writer.add(array)
        return _Mapped(self._slots[digest])


def _outside(stand_in: Any) -> Any:
    """Marks what is not in the pickle. `_Unpickler` puts `_resolved` in its place."""
    raise DamagedEntry


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, entry: Entry, substitute: Substitute | None) -> None:
        super().__init__(file)
        # As a method it would make a cycle, and the file would stay mapped until a collection.
        self._resolve = partial(_resolved, entry, substitute)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._resolve if found is _outside else found


def _resolved(entry: Entry, substitute: Substitute | None, stand_in: Any) -> Any:
    if not isinstance(stand_in, Slot):
        return (substitute or _outside)(stand_in)
    array = entry.array(stand_in)
    release(array)  # a constant may be needed only in its packed form
    return array
