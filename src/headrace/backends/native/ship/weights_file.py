"""The weights file, and the code that reads it.

Version 1, in little-endian order: 8 bytes of magic, the version as an int64, and 16 bytes that
identify the content. Arrays follow from byte 64, each at a multiple of 64. Their places, the file's
size and its checksum are in the object, so nothing in the file can steer a read.

The file is read and not mapped, so that no later write to it reaches a handle. All the handles of a
process share one copy, which goes with the last of them.
"""

from __future__ import annotations

import errno
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import BinaryIO

import numpy as np

from headrace.backends.native.llvm.assembler import Function, Reg
from headrace.backends.native.plan.arena import ALIGNMENT
from headrace.backends.native.ship.c_function import (
    BaselineModule,
    CFunction,
    field,
    get,
    is_null,
    process,
    put,
)
from headrace.backends.native.ship.interface import Status
from headrace.dtypes import Array

MAGIC, VERSION = b"HEADRACE", 1

_LANES = 8  # the checksum is Fletcher's two sums, over each eighth word
_CHUNK = 1 << 22
_SEEK_SET, _SEEK_END = 0, 2
_O_CLOEXEC, _O_NONBLOCK = 0o2000000, 0o4000  # Linux's, whatever system compiles
_COMPARED_AT_ONCE = 1 << 13  # bytes, on the stack
_DAMAGED = "%s is damaged: its checksum is wrong"
_SHARED = "@shared_weights"


class _Shared(IntEnum):
    """The 8-byte fields of the object's one global."""

    ADDRESS = 0
    HANDLES = 1
    LOCKED_BY = 2  # a process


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


def emit_loading(module: BaselineModule, seal: Seal) -> str:
    """`(path, where to put the address, error)`. If that is set, call `release_weights`."""
    module.definitions.append(f"{_SHARED} = internal global [{len(_Shared)} x i64] zeroinitializer")
    share = module.add("share_weights", _share(module, seal))
    f = CFunction(module, ["ptr", "ptr"])
    path, slot, error = f.parameters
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

    f.call("lseek", "i64", [file, "i64 0", f"i32 {_SEEK_SET}"])
    stream = f.call("fdopen", "ptr", [file, f.string("rb")])
    refuse_if(is_null(stream), Status.RESOURCE_EXHAUSTED, "cannot be read: out of memory")
    status = f.call_own(share, path, stream, slot, error)
    f.call("fclose", "i32", [stream])
    f.leave_if_failed(status)
    return module.add("load_weights", f.finish())


def release_weights(f: Function) -> None:
    with _locked(f) as shared:
        put(shared, _Shared.HANDLES, left := get(shared, _Shared.HANDLES) - 1)
        with f.when(f.compare("eq", left, 0)):
            weights = get(shared, _Shared.ADDRESS, "ptr")
            put(shared, _Shared.ADDRESS, 0)
            f.call("free", "void", [weights])


def _share(module: BaselineModule, seal: Seal) -> Function:
    """The first handle reads the file. A later one compares it, so that damage shows alike."""
    read = module.add("read_weights", _read(module, seal))
    f = CFunction(module, ["ptr", "ptr", "ptr"])
    path, stream, slot, error = f.parameters
    status = f.alloca("i32", 1)
    with _locked(f) as shared:
        with f.when(is_first := is_null(get(shared, _Shared.ADDRESS, "ptr"))):
            f.store(f.call_own(read, path, stream, field(shared, _Shared.ADDRESS), error), status)
        with f.when(~is_null(weights := get(shared, _Shared.ADDRESS, "ptr"))):
            put(shared, _Shared.HANDLES, get(shared, _Shared.HANDLES) + 1)
            put(slot, 0, weights)
    with f.when(is_first):
        f.leave(f.load(status, "i32"))
    buffer = f.alloca("i8", _COMPARED_AT_ONCE)
    with f.loop(0, seal.size, _COMPARED_AT_ONCE) as each:
        size = f.intrinsic("smin", seal.size - each.index, _COMPARED_AT_ONCE)
        f.fail_if(_is_short(f, stream, buffer, size), Status.DATA_LOSS, _DAMAGED, path)
        order = f.call("memcmp", "i32", [buffer, f.at(weights, "i8", each.index), size])
        f.fail_if(f.compare("ne", order, 0), Status.DATA_LOSS, _DAMAGED, path)
    return f.finish()


def _read(module: BaselineModule, seal: Seal) -> Function:
    f = CFunction(module, ["ptr", "ptr", "ptr"])
    path, stream, slot, _ = f.parameters
    size = f.const(seal.size)
    start = f.call("aligned_alloc", "ptr", [f.const(ALIGNMENT), size])
    f.fail_if(is_null(start), Status.RESOURCE_EXHAUSTED, "%s does not fit in memory", path)
    is_short = _is_short(f, stream, start, size)
    with f.when(is_short | _differs(f, _checksum(f, start, seal.size), seal.checksum)):
        f.call("free", "void", [start])
        f.fail(Status.DATA_LOSS, _DAMAGED, path)
    put(slot, 0, start)
    return f.finish()


def _is_short(f: Function, stream: Reg, target: Reg, size: Reg) -> Reg:
    """Reads `size` bytes, or tries to."""
    return f.compare("ne", f.call("fread", "i64", [target, "i64 1", size, stream]), size)


@contextmanager
def _locked(f: Function) -> Iterator[Reg]:
    """The lock names its holder's process, so that a forked child never waits for its parent."""
    shared, own = Reg(f, _SHARED, "ptr"), process(f)
    lock = field(shared, _Shared.LOCKED_BY)
    again, wait, taken = f.fresh("lock"), f.fresh("wait"), f.fresh("taken")
    f.jump(again)
    f.start(again)
    holder = f.value(f"atomicrmw xchg {lock}, {own} acquire", "i64")
    f.branch(f.compare("eq", holder, own), wait, taken)
    f.start(wait)
    f.call("usleep", "i32", ["i32 200"])
    f.jump(again)
    f.start(taken)
    yield shared
    f.do(f"store atomic i64 0, {lock} release, align 8")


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
