"""Compiles programs for this machine, and calls them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from itertools import starmap
from typing import NoReturn

import numpy as np

from headrace.backends.interface import Cancellation, Launch
from headrace.backends.native.compiler import PYTHON_ENTRY, Generated, generate
from headrace.backends.native.cores import usable_cores
from headrace.backends.native.llvm import toolchain
from headrace.backends.native.llvm.convention import CANCELLED, Context
from headrace.backends.native.memory import aligned_bytes
from headrace.backends.native.prepare import Cache, Prepared
from headrace.backends.native.target import host_target
from headrace.backends.native.threads import MAX_THREADS, shared_pool
from headrace.dtypes import Array
from headrace.errors import InternalError, ResourceExhaustedError
from headrace.ir import sizes
from headrace.ir.core import Program

_POINTER = ctypes.c_void_p
_ENTRY_TYPE = ctypes.CFUNCTYPE(ctypes.c_int32, _POINTER, _POINTER, ctypes.py_object, _POINTER)

_MAX_BYTES = 1 << 47


class NativeBackend:
    """One for each model. Its programs share their weights and their arenas."""

    def __init__(self, threads: int | None = None, *, exact: bool = False) -> None:
        self.threads, self.exact = min(threads or usable_cores(), MAX_THREADS), exact
        self.target = host_target()
        self.weights = Cache()
        self.idle_workspaces: list[_Workspace] = []

    def generate(self, program: Program) -> Generated:
        return generate(program, self.target, exact=self.exact, use_threads=self.threads > 1)

    def compile(self, program: Program) -> Compiled:
        return Compiled(self, self.generate(program))


class _Workspace:
    """The context and the arena of one call at a time."""

    def __init__(self, capacity: int, details: int) -> None:
        self.capacity, self.details = capacity, details
        self._arena = aligned_bytes(capacity)
        self.context = (ctypes.c_int64 * (Context.DETAILS + 2 * details))()
        self.context[Context.ARENA] = self._arena.ctypes.data
        self.pointer = _POINTER(ctypes.addressof(self.context))
        self.cancellation: Cancellation | None = None
        self.has_pool = False


class Compiled:
    def __init__(self, backend: NativeBackend, generated: Generated, *exports: str) -> None:
        code = toolchain.object_code(generated.text, backend.target)
        self._library = toolchain.Library(code, [PYTHON_ENTRY, *exports])
        self._entry = _ENTRY_TYPE(self._library.address(PYTHON_ENTRY))
        self._backend, self._generated = backend, generated
        self._pool = shared_pool() if generated.is_parallel else None
        self._details = max((len(details) for _, details in generated.checks), default=0)
        generated.text = ""

    def prepare(self, weights: Sequence[Array]) -> Prepared:
        cache = self._backend.weights
        return Prepared([recipe.weight(weights, cache) for recipe in self._generated.recipes])

    def specialize(self, symbols: Mapping[str, int]) -> Launch:
        generated, idle, pool = self._generated, self._backend.idle_workspaces, self._pool
        entry, threads, details = self._entry, self._backend.threads, self._details
        *offsets, capacity = generated.arena.offsets(symbols)
        if capacity > _MAX_BYTES:
            raise ResourceExhaustedError(f"the call needs {capacity} bytes of memory")
        numbers = [*(symbols[name] for name in generated.symbols), *offsets]
        table = ctypes.cast((ctypes.c_int64 * len(numbers))(*numbers), _POINTER)
        types = [
            (tuple(sizes.evaluate(size, symbols) for size in shape), dtype)
            for dtype, shape in generated.results
        ]
        empty, contiguous = np.empty, np.ascontiguousarray

        def launch(weights: Prepared, others: Iterable[Array], cancel: Cancellation) -> list[Array]:
            try:
                space = idle.pop()
            except IndexError:
                space = None
            try:
                if space is None or space.capacity < capacity or space.details < details:
                    space = self._larger_than(space, capacity)
                results = [*starmap(empty, types)]
                arrays = (*map(contiguous, others), *results)
            except (MemoryError, ValueError) as problem:
                raise ResourceExhaustedError(f"out of memory: {problem}") from None
            if space.cancellation is not cancel:
                space.cancellation, space.context[Context.CANCEL_FLAG] = cancel, cancel.address
            if pool and (pool.threads < threads or not space.has_pool):
                self._attach_pool(space)
            if status := entry(space.pointer, weights.pointer, arrays, table):
                self._fail(status, space, cancel)
            idle.append(space)
            return results

        return launch

    def _larger_than(self, old: _Workspace | None, capacity: int) -> _Workspace:
        if old is None:
            return _Workspace(capacity, self._details)
        return _Workspace(max(capacity, old.capacity), max(self._details, old.details))

    def _attach_pool(self, space: _Workspace) -> None:
        assert self._pool
        self._pool.grow(self._backend.threads)
        space.context[Context.POOL] = self._pool.address
        space.context[Context.PARALLEL] = self._pool.parallel
        space.context[Context.THREADS] = self._backend.threads
        space.has_pool = True

    def _fail(self, status: int, space: _Workspace, cancellation: Cancellation) -> NoReturn:
        fields = bytes(space.context)
        self._backend.idle_workspaces.append(space)
        if status == CANCELLED:
            cancellation.check()
            raise InternalError("a program stopped as if it had been cancelled")
        failure, types = self._generated.checks[status - 1]
        starts = range(8 * Context.DETAILS, len(fields), 16)
        raise failure.exception(
            [np.frombuffer(fields, t, 1, at)[0] for t, at in zip(types, starts)]
        )
