"""Compiles programs for this machine, and calls them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from headrace import dtypes
from headrace.artifact.cache.keys import digest, environment
from headrace.artifact.cache.packs import Packs
from headrace.backends.cpu import signals
from headrace.backends.cpu.builtins import builtin
from headrace.backends.cpu.codegen.convention import (
    CANCELLED,
    MAX_THREADS,
    OUT_OF_MEMORY,
    PYTHON_ADMISSION,
    PYTHON_ENTRY,
    REFUSED,
    Context,
    SizeTable,
)
from headrace.backends.cpu.cores import usable_cores
from headrace.backends.cpu.linker import Library, link
from headrace.backends.cpu.prepare import Prepared, Weights, WeightTransform
from headrace.backends.cpu.target import Target, host_target
from headrace.backends.cpu.threads import shared_pool
from headrace.backends.cpu.workspace import (
    LARGE_BYTES,
    Allocator,
    Needs,
    Workspace,
    Workspaces,
    published,
)
from headrace.backends.interface import (
    DEFAULT_NUMERICS,
    Deadline,
    Host,
    Launch,
    Numerics,
    StringCodec,
)
from headrace.dtypes import Array, DType
from headrace.errors import DeadlineExceededError, ResourceExhaustedError
from headrace.ir.core import HostFunction, Program
from headrace.ir.failure import Failure

if TYPE_CHECKING:  # code that comes from the cache needs neither the compiler nor LLVM
    from headrace.backends.cpu.compiler import Generated


@dataclass
class Binary:
    """A program's object code and what is needed to call it, in a form that the cache can keep."""

    code: bytes
    transforms: list[WeightTransform]
    symbols: list[str]
    routines: dict[str, bytes]
    """The object code of each, by its symbol."""
    host_functions: dict[int, HostFunction]
    table: SizeTable
    blocks: int
    checks: list[tuple[Failure, list[DType]]]
    is_parallel: bool
    polls: bool


class NativeBackend:
    """One for each model. Its programs share their weights and their arenas."""

    def __init__(
        self,
        threads: int | None = None,
        numerics: Numerics = DEFAULT_NUMERICS,
        packs: Packs | None = None,
    ) -> None:
        self.threads, self.numerics = min(threads or usable_cores(), MAX_THREADS), numerics
        self.weights = Weights(packs)
        self.folder = packs.folder if packs else None
        self.workspaces = Workspaces(Allocator())

    @property
    def target(self) -> Target:
        return host_target()

    def generate(self, program: Program) -> Generated:
        from headrace.backends.cpu.compiler import generate

        return generate(program, self.target, self.numerics, threads=self.threads)

    def compile(self, program: Program) -> Compiled:
        return Compiled(self, self.generate(program))

    def link(self, binary: Binary) -> Linked:
        return Linked(self, binary)

    def object_code(self, text: str) -> bytes:
        """By its text, the cache serves even programs that it cannot keep whole."""
        from headrace.backends.cpu.codegen import toolchain

        if self.folder is None:
            return toolchain.object_code(text, self.target)
        name = f"code-{digest(environment(), text)}"
        code: bytes | None = self.folder.get(name)
        if code is None:
            code = toolchain.object_code(text, self.target)
            self.folder.put(name, code)
        return code


class Linked:
    def __init__(self, backend: NativeBackend, binary: Binary, *exports: str) -> None:
        self._library = link(binary.code, [PYTHON_ADMISSION, PYTHON_ENTRY, *exports])
        self._admit = builtin(self._library, PYTHON_ADMISSION)
        self._entry = builtin(self._library, PYTHON_ENTRY)
        self._backend, self.binary = backend, binary
        routines = [_linked_routine(*x).address(x[0]) for x in binary.routines.items()]
        unfilled = binary.table.length - len(binary.symbols) - len(routines)
        self._rest_of_table = routines + [0] * unfilled
        self._pool = shared_pool(backend.folder) if binary.is_parallel else None
        if binary.polls or binary.host_functions:
            signals.link_watch(backend.folder)
        self._details = max((len(details) for _, details in binary.checks), default=0)

    def prepare(self, weights: Sequence[Array]) -> Prepared:
        return self._backend.weights.prepare(self.binary.transforms, weights)

    def string_codec(self) -> StringCodec:
        from headrace.backends.cpu.strings import native_strings

        return native_strings(self._backend.folder)

    def specialize(self, symbols: Mapping[str, int]) -> Launch | int:
        binary, workspaces, pool = self.binary, self._backend.workspaces, self._pool
        entry, threads, layout = self._entry, self._backend.threads, binary.table
        table = np.array([symbols[name] for name in binary.symbols] + self._rest_of_table, np.int64)
        if (status := self._admit(table)) == OUT_OF_MEMORY:
            needed = table.view(np.float64)[0]
            raise ResourceExhaustedError(f"the call needs about {needed:.3g} bytes of memory")
        if status:
            return status - 1
        words = table.tolist()
        capacity = words[layout.capacity_at]
        needs = Needs(capacity, self._details, blocks := binary.blocks)
        types = [
            ((1 + rank,), dtypes.INT64) if at is None else (tuple(words[at : at + rank]), dtype)
            for dtype, rank, at in layout.results
        ]
        described = [(i, x.dtype) for i, x in enumerate(layout.results) if x.shape_at is None]
        empty, (shape, dtype) = np.empty, types[0] if len(types) == 1 else ((), None)
        is_large = capacity > LARGE_BYTES
        is_simple = not (is_large or blocks or described)

        def launch(
            weights: Prepared, others: Sequence[Array], deadline: Deadline, host: Host | None
        ) -> list[Array]:
            nonlocal is_large
            try:
                space = (workspaces.large if is_large else workspaces.small).pop()
            except IndexError:
                space = None
            if space is None or space.last_needs is not needs:
                space = workspaces.fitting(needs, space)
            results = [*starmap(empty, types)] if dtype is None else [empty(shape, dtype)]
            if space.deadline is not deadline:
                space.deadline, space.context[Context.DEADLINE] = deadline, deadline.address
            if pool and (pool.threads < threads or not space.has_pool):
                self._attach_pool(space)
            if host:
                serve = functools.partial(space.serve, binary.host_functions, host)
                space.context[Context.HOST] = id(serve)
            if status := entry(space.array, weights.table, table, *others, *results):
                if status == REFUSED:
                    others = [*map(np.ascontiguousarray, others)]
                    status = entry(space.array, weights.table, table, *others, *results)
                if status:
                    self._fail(status, space)
            if is_simple:
                workspaces.small.append(space)
                return results
            for position, kind in described:
                results[position] = published(results[position], kind)
            is_large = self._put_back(space)
            return results

        return launch

    def _put_back(self, space: Workspace) -> bool:
        """Returns whether it is a large one."""
        if is_large := space.size() > LARGE_BYTES:
            self._backend.workspaces.keep_a_while(space)
        else:
            self._backend.workspaces.small.append(space)
        return is_large

    def _attach_pool(self, space: Workspace) -> None:
        assert self._pool
        self._pool.grow(self._backend.threads)
        space.context[Context.POOL] = self._pool.address
        space.context[Context.PARALLEL] = self._pool.parallel
        space.context[Context.THREADS] = self._backend.threads
        space.has_pool = True

    def _fail(self, status: int, space: Workspace) -> NoReturn:
        signals.raise_what_python_raised(space.context)
        if status == CANCELLED:
            raise DeadlineExceededError("the call ran past its timeout")
        if status == OUT_OF_MEMORY:
            raise ResourceExhaustedError("out of memory for a tensor whose size depends on data")
        fields = bytes(space.context)
        self._put_back(space)
        failure, types = self.binary.checks[status - 1]
        starts = range(8 * Context.DETAILS, len(fields), 16)
        raise failure.exception(
            [np.frombuffer(fields, t, 1, at)[0] for t, at in zip(types, starts)]
        )


@functools.cache
def _linked_routine(symbol: str, code: bytes) -> Library:
    """All programs share it, for as long as the process lasts."""
    return link(code, [symbol])


class Compiled(Linked):
    def __init__(self, backend: NativeBackend, generated: Generated, *exports: str) -> None:
        binary = Binary(
            backend.object_code(generated.text),
            generated.transforms,
            generated.symbols,
            {x.symbol: x.object_code(backend.folder) for x in generated.routines},
            generated.host_functions,
            generated.table,
            generated.blocks,
            generated.checks,
            generated.is_parallel,
            generated.polls,
        )
        super().__init__(backend, binary, *exports)
        self._generated = generated
        generated.text = ""
