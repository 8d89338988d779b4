"""The memory that one call at a time works in."""

from __future__ import annotations

import ctypes
import weakref
from typing import NamedTuple

import numpy as np

from headrace.backends.interface import Cancellation
from headrace.backends.native import signals
from headrace.backends.native.llvm.convention import Block, Context
from headrace.backends.native.memory import aligned_bytes
from headrace.dtypes import Array, DType

_libc = ctypes.CDLL(None)
_libc.free.argtypes = [ctypes.c_void_p]
_Anywhere = ctypes.c_char * (1 << 47)


class Needs(NamedTuple):
    arena: int
    details: int
    blocks: int


class Allocator:
    """Where blocks get their memory."""

    reallocate = ctypes.cast(_libc.realloc, ctypes.c_void_p).value

    def free(self, address: int) -> None:
        _libc.free(address)


class Workspace:
    """A context, an arena and the blocks of the heap."""

    def __init__(self, needs: Needs, allocator: Allocator) -> None:
        self.needs = needs
        self._arena = aligned_bytes(needs.arena)
        self.blocks = np.zeros((needs.blocks, len(Block)), np.int64)
        self.context = (ctypes.c_int64 * (Context.DETAILS + 2 * needs.details))()
        self.context[Context.ARENA] = self._arena.ctypes.data
        self.context[Context.WATCH] = signals.RECORD_ADDRESS
        self.context[Context.REALLOCATE] = allocator.reallocate
        self.context[Context.BLOCKS] = self.blocks.ctypes.data
        self.array = np.frombuffer(memoryview(self.context), np.int64)
        self.cancellation: Cancellation | None = None
        self.has_pool = False
        if needs.blocks:  # not at exit, when a daemon thread may still be using them
            weakref.finalize(self, _free, self.blocks, allocator).atexit = False


def _free(blocks: Array, allocator: Allocator) -> None:
    for address in filter(None, blocks[:, Block.DATA].tolist()):
        allocator.free(address)


def published(record: Array, dtype: DType) -> Array:
    """A copy of the result that a program has described."""
    address, *shape = record.tolist()
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, _Anywhere.from_address(address)).copy()
