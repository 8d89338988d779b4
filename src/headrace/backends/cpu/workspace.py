"""The scratch memory of one call, and the pool that keeps it between calls."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import threading
import time
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from headrace.backends.cpu import signals
from headrace.backends.cpu.codegen.convention import Block, Context
from headrace.backends.cpu.memory import aligned_bytes
from headrace.backends.interface import Deadline, Host
from headrace.dtypes import Array, DType
from headrace.ir.core import HostFunction
from headrace.platforms import system

LARGE_BYTES = 32 << 20
_SECONDS_KEPT = 2.0
_CAPACITIES = slice(Block.CAPACITY, None, len(Block))  # made once: reading an enum is slow

_c_free, _c_realloc = system.c_function("free"), system.c_function("realloc")
_c_free.argtypes = [ctypes.c_void_p]
_c_realloc.argtypes, _c_realloc.restype = [ctypes.c_void_p, ctypes.c_size_t], ctypes.c_void_p
_Words: Any = ctypes.c_int64 * (1 << 44)  # as many as there may be at any address


class Needs(NamedTuple):
    arena: int
    details: int
    blocks: int


class Allocator:
    """Where blocks get their memory."""

    reallocate = _c_realloc

    def free(self, address: int) -> None:
        _c_free(address)


class Workspace:
    """A context, an arena and the blocks of the heap."""

    def __init__(self, needs: Needs, allocator: Allocator) -> None:
        self.needs, self._allocator = needs, allocator
        self._arena = aligned_bytes(needs.arena)
        self.blocks = (ctypes.c_int64 * (needs.blocks * len(Block)))()
        reallocate = ctypes.cast(allocator.reallocate, ctypes.c_void_p).value
        self.context = (ctypes.c_int64 * (Context.DETAILS + 2 * needs.details))()
        self.context[Context.ARENA] = self._arena.ctypes.data
        self.context[Context.WATCH] = signals.RECORD_ADDRESS
        self.context[Context.REALLOCATE] = reallocate or 0
        self.context[Context.BLOCKS] = ctypes.addressof(self.blocks)
        self.array = np.frombuffer(memoryview(self.context), np.int64)
        self.deadline: Deadline | None = None
        self.last_needs = needs
        self.has_pool = False
        self.last_used = 0.0
        if needs.blocks:  # not at exit, when a daemon thread may still be using them
            weakref.finalize(self, _free, self.blocks, allocator).atexit = False

    def size(self) -> int:
        capacities: list[int] = self.blocks[_CAPACITIES]
        return self.needs.arena + sum(capacities)

    def serve(self, functions: Mapping[int, HostFunction], host: Host) -> None:
        """Runs the host function that the program is waiting for."""
        words = _Words.from_address(self.context[Context.HOST_ARGUMENTS])
        function, at, operands = functions[words[0]], 1, []
        for dtype, rank in function.operands:
            operands.append(_copy_from(words[at], words[at + 1 : at + 1 + rank], dtype))
            at += 1 + rank
        for position, result in enumerate(host(function.number, operands), at):
            self._fill(_Words.from_address(words[position]), result)

    def _fill(self, block: ctypes.Array[ctypes.c_int64], array: Array) -> None:
        if array.nbytes > block[Block.CAPACITY]:
            if not (address := self._allocator.reallocate(block[Block.DATA], array.nbytes)):
                raise MemoryError(f"{array.nbytes} bytes")
            block[Block.DATA], block[Block.CAPACITY] = address, array.nbytes
        if array.size:
            np.ndarray(array.shape, array.dtype, _Words.from_address(block[Block.DATA]))[...] = (
                array
            )
        block[Block.LENGTH] = array.size


def _free(blocks: ctypes.Array[ctypes.c_int64], allocator: Allocator) -> None:
    for address in filter(None, blocks[Block.DATA :: len(Block)]):
        allocator.free(address)


def _copy_from(address: int, shape: list[int], dtype: DType) -> Array:
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, _Words.from_address(address)).copy()


def published(record: Array, dtype: DType) -> Array:
    """A copy of the result that a program has described."""
    address, *shape = record.tolist()
    return _copy_from(address, shape, dtype)


class Workspaces:
    """The idle ones of a model. Large ones serve only large calls, and go once those stop."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self.small: list[Workspace] = []
        self.large: list[Workspace] = []
        self._timer: threading.Timer | None = None

    def fitting(self, needs: Needs, old: Workspace | None) -> Workspace:
        """`old` itself, if it has the room."""
        if old and all(map(operator.le, needs, old.needs)):
            space = old
        else:
            space = Workspace(Needs(*map(max, needs, old.needs)) if old else needs, self._allocator)
        space.last_needs = needs
        return space

    def keep_a_while(self, space: Workspace) -> None:
        space.last_used = time.monotonic()
        self.large.append(space)
        if not (self._timer and self._timer.is_alive()):
            self._start_timer()

    def _start_timer(self) -> None:
        self._timer = threading.Timer(_SECONDS_KEPT, _sweep, [weakref.ref(self)])
        self._timer.name, self._timer.daemon = "headrace-memory", True
        self._timer.start()

    def sweep(self) -> None:
        self._timer = None
        for space in self.large.copy():
            if time.monotonic() - space.last_used >= _SECONDS_KEPT / 2:
                with contextlib.suppress(ValueError):  # a call has just taken it
                    self.large.remove(space)
        if self.large:
            self._start_timer()


def _sweep(reference: weakref.ref[Workspaces]) -> None:
    if workspaces := reference():
        workspaces.sweep()
