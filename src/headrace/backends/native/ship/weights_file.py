"""The weights file, and the code that maps it.

Version 1, in little-endian order: 8 bytes of magic, the version as an int64, and 16 bytes that
identify the content. Arrays follow from byte 64, each at a multiple of 64. Their places, the file's
size and its checksum are in the object, so nothing in the file can steer a read.
"""

from __future__ import annotations

import errno
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from headrace.backends.native.llvm.assembler import Reg
from headrace.backends.native.plan.arena import ALIGNMENT
from headrace.backends.native.ship.c_function import NULL, BaselineModule, CFunction, get, put
from headrace.backends.native.ship.interface import Status
from headrace.dtypes import Array

MAGIC, VERSION = b"HEADRACE", 1

_LANES = 8  # the checksum is Fletcher's two sums, over each eighth word
_CHUNK = 1 << 22
_SEEK_END, _O_CLOEXEC, _O_NONBLOCK = 2, 0o2000000, 0o4000  # Linux's, whatever system compiles
_READ_AND_WRITE, _PRIVATE = 3, 2


@dataclass(frozen=True)
class Seal:
    """What an object knows of its file."""

    size: int
    identity: bytes
    checksum: bytes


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
        sums = np.zeros((2, _LANES), np.uint64)
        file.write(bytes(ALIGNMENT))
        for chunk in self._chunks():
            file.write(chunk.data)
            digest.update(chunk.data)
            running = np.cumsum(chunk.view("<u8").reshape(-1, _LANES), 0) + sums[0]
            sums[0], sums[1] = running[-1], sums[1] + running.sum(0)
        identity = digest.digest()[:16]
        file.seek(0)
        file.write(MAGIC + VERSION.to_bytes(8, "little") + identity)
        return Seal(self._size, identity, sums.tobytes())

    def _chunks(self) -> Iterator[Array]:
        for array in self._arrays:
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            for start in range(0, content.size, _CHUNK):
                chunk = content[start : start + _CHUNK]
                yield np.pad(chunk, (0, -chunk.size % ALIGNMENT))


def emit_mapping(module: BaselineModule, seal: Seal) -> str:
    """`(path, where to put the address, error)`. The caller unmaps it, after a failure too.

    The mapping is private: handles share the pages that they only read, and own their variables.
    """
    f = CFunction(module, ["ptr", "ptr"])
    path, slot, _ = f.parameters
    module.declarations.add("declare i32 @open(ptr, i32, ...)")
    flags = f.const(_O_CLOEXEC | _O_NONBLOCK, "i32")  # opening a pipe must not block
    file = f.call_own("@open", path, flags, kind="i32 (ptr, i32, ...)")
    file = Reg(f, file.name, "i32")
    with f.when(file < 0):
        _fail_with_errno(f, _errno(f), "cannot open %s: %s", path)
    size = f.call("lseek", "i64", [file, "i64 0", f"i32 {_SEEK_END}"])
    head = f.alloca("i64", 4)
    count = f.call("pread", "i64", [file, head, "i64 32", "i64 0"])

    def refuse_if(condition: Reg, status: Status, problem: str, *values: Reg) -> None:
        with f.when(condition):
            f.call("close", "i32", [file])
            f.fail(status, f"%s {problem}", path, *values)

    is_foreign = (count < 32) | _differs(f, head, MAGIC)
    refuse_if(is_foreign, Status.DATA_LOSS, "is not a headrace weights file")
    problem = f"is of version %lld, but this object reads version {VERSION}"
    refuse_if(f.compare("ne", get(head, 1), VERSION), Status.UNIMPLEMENTED, problem, get(head, 1))
    is_other = _differs(f, f.at(head, "i64", 2), seal.identity)
    refuse_if(is_other, Status.FAILED_PRECONDITION, "was not compiled together with this object")
    problem = f"has %lld bytes, not {seal.size}"
    refuse_if(f.compare("ne", size, seal.size), Status.DATA_LOSS, problem, size)

    modes = f"i32 {_READ_AND_WRITE}", f"i32 {_PRIVATE}"
    start = f.call("mmap", "ptr", [NULL, size, *modes, file, "i64 0"])
    number = _errno(f)
    f.call("close", "i32", [file])
    with f.when(f.compare("eq", f.cast("ptrtoint", start, "i64"), -1)):
        _fail_with_errno(f, number, "cannot map %s: %s", path)
    put(slot, 0, start)
    is_damaged = _differs(f, _checksum(f, start, seal.size), seal.checksum)
    f.fail_if(is_damaged, Status.DATA_LOSS, "%s is damaged: its checksum is wrong", path)
    return module.add("map_weights", f.finish())


def _differs(f: CFunction, pointer: Reg, content: bytes) -> Reg:
    order = f.call("memcmp", "i32", [pointer, f.data(content), f.const(len(content))])
    return f.compare("ne", order, 0)


def _checksum(f: CFunction, start: Reg, size: int) -> Reg:
    with f.loop(ALIGNMENT, size, 8 * _LANES, [f.const(0, "i64", _LANES)] * 2) as each:
        running = each.values[0] + f.load(f.at(start, "i8", each.index), "i64", _LANES)
        each.values = [running, each.values[1] + running]
    sums = f.alloca("i64", 2 * _LANES)
    for position, total in enumerate(each.values):
        put(sums, position * _LANES, total)
    return sums


def _errno(f: CFunction) -> Reg:
    return f.load(f.call("__errno_location", "ptr", []), "i32")


def _fail_with_errno(f: CFunction, number: Reg, template: str, path: Reg) -> None:
    status = f.const(Status.FAILED_PRECONDITION, "i32")
    for known, meaning in (
        (errno.ENOENT, Status.NOT_FOUND),
        (errno.ENOTDIR, Status.NOT_FOUND),
        (errno.EACCES, Status.PERMISSION_DENIED),
        (errno.ENOMEM, Status.RESOURCE_EXHAUSTED),
    ):
        status = f.select(f.compare("eq", number, known), meaning.value, status)
    f.fail(status, template, path, f.call("strerror", "ptr", [number]))
