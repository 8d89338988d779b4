"""Calls a routine's native code from Python, for a node that runs outside any program."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import numpy as np

from headrace.backends.native.linker import link
from headrace.backends.native.llvm.convention import OUT_OF_MEMORY, Block, Context
from headrace.backends.native.routines import translate
from headrace.backends.native.target import host_target
from headrace.backends.native.workspace import Allocator, Needs, Workspace, published
from headrace.cache.folder import Folder
from headrace.dtypes import Array, DType
from headrace.errors import ResourceExhaustedError
from headrace.ir.routine import Routine

_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)


class Compiled:
    def __init__(self, routine: Routine, dtypes: Sequence[DType], folder: Folder | None) -> None:
        translation = translate(routine, dtypes, host_target())
        self._library = link(translation.object_code(folder), [translation.symbol])
        self._entry = _Entry(self._library.address(translation.symbol))
        self._outputs, self._failures = routine.output_dtypes(dtypes), translation.failures
        details = max((len(failure.details) for failure in self._failures), default=0)
        self.needs = Needs(0, details, translation.blocks)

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
            raise error(template.format(*(str(x.view(t)[0]) for x, t in zip(places, dtypes))))
        return [*map(published, blocks[:, [Block.DATA, Block.LENGTH]], self._outputs)]


_compiled = functools.cache(Compiled)


def run_compiled(
    routine: Routine, arrays: Sequence[Array], folder: Folder | None = None
) -> list[Array]:
    """Gives what `routine.run` does."""
    compiled = _compiled(routine, tuple(x.dtype for x in arrays), folder)
    return compiled.run(arrays, Workspace(compiled.needs, Allocator()))
