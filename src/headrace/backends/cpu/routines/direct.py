"""Calls a routine's native code from Python, for a node that runs outside any program."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headrace.artifact.cache.folder import Folder
from headrace.artifact.cache.keys import digest, environment
from headrace.backends.cpu.codegen.convention import OUT_OF_MEMORY, Block, Context
from headrace.backends.cpu.linker import link
from headrace.backends.cpu.routines import translate
from headrace.backends.cpu.routines.code import FailureKind
from headrace.backends.cpu.target import host_target
from headrace.backends.cpu.workspace import Allocator, Needs, Workspace, published
from headrace.dtypes import Array, DType
from headrace.errors import ResourceExhaustedError
from headrace.ir.failure import filled
from headrace.ir.routine import Routine

_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)


class _Object(NamedTuple):
    symbol: str
    code: bytes
    blocks: int
    failures: list[FailureKind]


def _object_for(routine: Routine, dtypes: Sequence[DType], folder: Folder | None) -> _Object:
    """By its name, so that a warm start need not translate it."""
    name = f"code-{digest(environment(), routine.name, dtypes)}"
    found: _Object | None = folder.get(name) if folder else None
    if found is None:
        x = translate(routine, dtypes, host_target())
        found = _Object(x.symbol, x.object_code(folder), x.blocks, x.failures)
        if folder:
            folder.put(name, found)
    return found


class Compiled:
    def __init__(self, routine: Routine, dtypes: Sequence[DType], folder: Folder | None) -> None:
        symbol, code, blocks, self._failures = _object_for(routine, dtypes, folder)
        self._library = link(code, [symbol])
        self._entry = _Entry(self._library.address(symbol))
        self._outputs = routine.output_dtypes(dtypes)
        details = max((len(failure.details) for failure in self._failures), default=0)
        self.needs = Needs(0, details, blocks)

    def run(self, arrays: Sequence[Array], space: Workspace) -> list[Array]:
        arrays = [*map(np.ascontiguousarray, arrays)]
        fields = [x for array in arrays for x in (array.ctypes.data, array.size)]
        blocks = np.ctypeslib.as_array(space.blocks).reshape(-1, len(Block))
        arguments = np.array(fields + [block.ctypes.data for block in blocks], np.int64)
        status = self._entry(space.context, arguments.ctypes.data)
        if status == OUT_OF_MEMORY:
            raise ResourceExhaustedError("out of memory")
        if status:
            error, template, dtypes = self._failures[status - 1]
            places = space.array[Context.DETAILS :].reshape(-1, 2)
            raise error(filled(template, [x.view(t)[0] for x, t in zip(places, dtypes)]))
        return [*map(published, blocks[:, [Block.DATA, Block.LENGTH]], self._outputs)]


_compiled = functools.cache(Compiled)


def run_compiled(
    routine: Routine, arrays: Sequence[Array], folder: Folder | None = None
) -> list[Array]:
    """Gives what `routine.run` does."""
    compiled = _compiled(routine, tuple(x.dtype for x in arrays), folder)
    return compiled.run(arrays, Workspace(compiled.needs, Allocator()))
