"""A debug mode in which generated code faults as soon as it leaves a buffer.

With `HEADRACE_GUARD=after` each buffer ends where inaccessible memory starts, and with `before` it
starts where such memory ends. Temporaries leave the arena and become further arguments of the
entry, so that none shares a slot. Only what a kernel keeps on its own stack is not guarded.
"""

from __future__ import annotations

import copy
import ctypes
import mmap
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from headrace.backends.cpu.backend import Compiled, NativeBackend
from headrace.backends.cpu.compiler import generate
from headrace.backends.cpu.prepare import Cache, Prepared, Weight
from headrace.backends.cpu.schedule.arena import Arena
from headrace.backends.cpu.schedule.loops import Buffer, Slabs, Step, blocks_of
from headrace.backends.cpu.workspace import Allocator, Workspaces
from headrace.backends.interface import DEFAULT_NUMERICS, Launch, Numerics
from headrace.dtypes import Array
from headrace.errors import ResourceExhaustedError
from headrace.ir import sizes
from headrace.ir.core import Program, Role
from headrace.ir.sizes import Size
from headrace.platforms import system

_GAP = 1 << 20  # far more than a page, or a step of one row too many could jump over it
_POISON = 0xFF  # a NaN in every float type, so that reading what was never written shows


class GuardedBackend(NativeBackend):
    def __init__(
        self, side: str, threads: int | None = None, numerics: Numerics = DEFAULT_NUMERICS
    ) -> None:
        super().__init__(threads, numerics)
        self.side = side
        self.workspaces = Workspaces(_GuardedAllocator(side))

    def compile(self, program: Program) -> Guarded:
        return Guarded(self, program)


class _GuardedAllocator(Allocator):
    def __init__(self, side: str) -> None:
        self._side, self._blocks = side, dict[int, Array]()
        signature = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
        self.reallocate: Any = signature(self._reallocate)

    def _reallocate(self, address: int | None, count: int) -> int | None:
        try:
            new = _open(_inaccessible(count, self._side))
        except ResourceExhaustedError:
            return None
        if address:
            kept = self._blocks.pop(address)[:count]
            new[: len(kept)] = kept
        self._blocks[new.ctypes.data] = new
        return int(new.ctypes.data)

    def free(self, address: int) -> None:
        del self._blocks[address]


class Guarded(Compiled):
    """Runs the ordinary call, on guarded copies of its arrays."""

    def __init__(self, backend: GuardedBackend, program: Program) -> None:
        self._side, self._threads = backend.side, backend.threads
        self._roles = [role for role in program.roles if role is not Role.WEIGHT]
        self._temporaries: list[Buffer] = []
        self._in_use = threading.local()
        self._slabs_by_scratch: dict[Buffer, Slabs] = {}
        generated = generate(
            program,
            backend.target,
            backend.numerics,
            threads=backend.threads,
            set_apart=self._set_apart,
        )
        super().__init__(backend, generated)

    def prepare(self, weights: Sequence[Array]) -> Prepared:
        arrays = (transform.weight(weights, Cache()).array for transform in self.binary.transforms)
        return Prepared([Weight(self._copy(x, is_writable=False), []) for x in arrays])

    def specialize(self, symbols: Mapping[str, int]) -> Launch | int:
        twin: Any = copy.copy(self)
        twin._entry = partial(self._enter, self._entry, dict(symbols))
        return Compiled.specialize(twin, symbols)

    def _enter(
        self,
        entry: Callable[..., int],
        symbols: Mapping[str, int],
        context: object,
        weights: object,
        table: object,
        *arrays: Array,
    ) -> int:
        given, results = arrays[: len(self._roles)], arrays[len(self._roles) :]
        copies = [self._copy(x, is_writable=r is Role.STATE) for x, r in zip(given, self._roles)]
        copies += [self._poisoned(x.nbytes).view(x.dtype).reshape(x.shape) for x in results]
        temporaries = [self._temporary(buffer, symbols) for buffer in self._temporaries]
        self._in_use.copies = copies  # a result may lie in an input, and is read afterwards
        status = entry(context, weights, table, *copies, *temporaries)
        for array, guarded in zip(arrays, copies):
            if guarded.flags.writeable:
                array[...] = guarded
        return status

    def _set_apart(self, steps: list[Step]) -> list[Buffer]:
        self._spread_slabs(steps)
        arena = Arena(steps)
        self._temporaries = [*arena.on_stack, *arena.slot_of]
        return self._temporaries

    def _spread_slabs(self, steps: list[Step]) -> None:
        """Lay each thread's scratch out anew: whole pages for each buffer, with gaps between."""
        for step in steps:
            for block in blocks_of(step):
                self._spread_slabs(block)
            if isinstance(step, Slabs) and not step.scratch.is_on_heap:
                self._spread_slabs(step.steps)
                step.stride = 0
                for buffer in step.private:
                    step.private[buffer] = step.stride + _start(buffer.bytes, self._side)
                    step.stride += _GAP + _whole_pages(buffer.bytes)
                step.scratch.size = self._threads * step.stride
                self._slabs_by_scratch[step.scratch] = step

    def _parts(self, buffer: Buffer, symbols: Mapping[str, int]) -> Iterator[tuple[int, int]]:
        """The start and the length of each run of bytes in it that may be touched."""
        if (slabs := self._slabs_by_scratch.get(buffer)) is None:
            yield 0, sizes.evaluate(buffer.bytes, symbols)
            return
        for thread in range(self._threads):
            for private, offset in slabs.private.items():
                assert offset is not None
                base = sizes.evaluate(thread * slabs.stride + offset, symbols)
                yield from ((base + start, count) for start, count in self._parts(private, symbols))

    def _temporary(self, buffer: Buffer, symbols: Mapping[str, int]) -> Array:
        memory = _inaccessible(sizes.evaluate(buffer.bytes, symbols), self._side)
        for start, count in self._parts(buffer, symbols):
            _open(memory[start : start + count])
        return memory

    def _poisoned(self, count: int) -> Array:
        return _open(_inaccessible(count, self._side))

    def _copy(self, array: Array, *, is_writable: bool) -> Array:
        guarded = self._poisoned(array.nbytes).view(array.dtype).reshape(array.shape)
        guarded[...] = array
        if not is_writable:
            guarded.flags.writeable = False
            _protect(guarded, system.READ_ONLY)
        return guarded


def _start(count: Size, side: str) -> Size:
    """Where so many bytes start, in a gap that is followed by their pages."""
    return _GAP + (_whole_pages(count) - count if side == "after" else 0)


def _inaccessible(count: int, side: str) -> Array:
    try:
        mapping = memoryview(system.new_pages(int(_whole_pages(count)) + 2 * _GAP))
    except OSError as problem:
        raise ResourceExhaustedError(f"out of memory for guard pages: {problem}") from None
    _protect(np.frombuffer(mapping, np.uint8), system.NO_ACCESS)
    return np.frombuffer(mapping, np.uint8, count, int(_start(count, side)))


def _whole_pages(count: Size) -> Size:
    return sizes.ceildiv(count, mmap.PAGESIZE) * mmap.PAGESIZE


def _open(memory: Array) -> Array:
    _protect(memory, system.WRITABLE)
    memory[...] = _POISON
    return memory


def _protect(array: Array, access: int) -> None:
    """Set the access to every page that the array touches."""
    slack = array.ctypes.data % mmap.PAGESIZE
    try:
        if array.nbytes:
            system.protect(array.ctypes.data - slack, slack + array.nbytes, access)
    except MemoryError:
        raise ResourceExhaustedError("the process has too many mappings for guard pages") from None
