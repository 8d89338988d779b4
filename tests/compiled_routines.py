"""Calls a translated routine by its native convention, with no program around it."""

import ctypes
import functools

import numpy as np

from headrace.backends.native.linker import link
from headrace.backends.native.llvm.convention import OUT_OF_MEMORY, Block, Context
from headrace.backends.native.routines import translate
from headrace.backends.native.target import host_target
from headrace.errors import ResourceExhaustedError

libc = ctypes.CDLL(None)
libc.free.argtypes = [ctypes.c_void_p]
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)


class Compiled:
    """Its blocks keep their memory from call to call."""

    def __init__(self, routine, dtypes):
        self.translation = translation = translate(routine, dtypes, host_target())
        self._library = link(translation.object_code(None), [translation.symbol])
        self.entry = _ENTRY(self._library.address(translation.symbol))
        self._outputs = routine.output_dtypes(dtypes)
        self.blocks = np.zeros((translation.blocks, len(Block)), np.int64)
        self.context = np.zeros(Context.DETAILS + 32, np.int64)
        self.context[Context.REALLOCATE] = ctypes.cast(libc.realloc, ctypes.c_void_p).value

    def arguments(self, arrays):
        fields = [x for array in arrays for x in (array.ctypes.data, array.size)]
        return np.array(fields + [block.ctypes.data for block in self.blocks], np.int64)

    def __call__(self, arrays):
        arrays = [np.ascontiguousarray(x) for x in arrays]
        arguments = self.arguments(arrays)
        status = self.entry(self.context.ctypes.data, arguments.ctypes.data)
        if status == OUT_OF_MEMORY:
            raise ResourceExhaustedError("out of memory")
        if status:
            error, template, dtypes = self.translation.failures[status - 1]
            places = (self.context[Context.DETAILS + 2 * i :] for i in range(len(dtypes)))
            raise error(template.format(*(str(x.view(t)[0]) for x, t in zip(places, dtypes))))
        return [
            np.frombuffer(ctypes.string_at(data, length * dtype.itemsize), dtype)
            for (data, _, length), dtype in zip(self.blocks.tolist(), self._outputs)
        ]

    def __del__(self):
        for block in self.blocks.tolist():
            libc.free(block[Block.DATA])


compiled = functools.cache(Compiled)


def run_compiled(routine, arrays):
    return compiled(routine, tuple(x.dtype for x in arrays))(arrays)
