"""The process's one pool of worker threads, which all models share."""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import TYPE_CHECKING

from headrace.artifact.cache.folder import Folder
from headrace.backends.cpu.linker import link
from headrace.backends.cpu.memory import aligned_bytes
from headrace.backends.cpu.support_code import support_code
from headrace.platforms import system

if TYPE_CHECKING:
    from headrace.backends.cpu.codegen.assembler import Module

_EXPORTS = "headrace_size", "headrace_reset", "headrace_grow", "headrace_parallel"

_pool: list[ThreadPool] = []


class ThreadPool:
    def __init__(self, code: bytes) -> None:
        library = link(code, _EXPORTS)
        size, reset, grow, self.parallel = map(library.address, _EXPORTS)
        memory = aligned_bytes(ctypes.CFUNCTYPE(ctypes.c_int64)(size)())
        # Workers outlive the interpreter's clean-up, so their code and memory are never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, memory)))
        self.address = memory.ctypes.data
        self._reset = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(reset)
        self._grow = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(grow)
        self._start_empty()
        system.register_at_fork(after_in_child=self._start_empty)

    def _start_empty(self) -> None:
        """A forked child has none of its parent's threads. It starts its own when it needs them."""
        self._lock = threading.Lock()
        self._reset(self.address)
        self.threads = 1

    def grow(self, threads: int) -> None:
        with self._lock:
            self._grow(self.address, threads)
            self.threads = max(self.threads, threads)


def _emit(module: Module) -> None:
    from headrace.backends.cpu.routines.system import export_functions
    from headrace.backends.cpu.system import pool

    functions = pool.size, pool.reset, pool.grow, pool.parallel
    export_functions(module, dict(zip(_EXPORTS, functions)))


@functools.cache
def shared_pool(folder: Folder | None = None) -> ThreadPool:
    """Each folder gets the code, even if this process has its pool already."""
    code = support_code("pool", _emit, folder, thorough=True)
    if not _pool:
        _pool.append(ThreadPool(code))
    return _pool[0]
