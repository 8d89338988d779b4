"""The process's one pool of worker threads, which all models share."""

from __future__ import annotations

import ctypes
import functools
import os
import threading

from headrace.backends.native.llvm import toolchain
from headrace.backends.native.llvm.assembler import Module
from headrace.backends.native.llvm.pool import PARALLEL, WORKER, Pool, Share, emit_pool
from headrace.backends.native.memory import aligned_bytes
from headrace.backends.native.target import host_target

MAX_THREADS = 256


class ThreadPool:
    def __init__(self) -> None:
        target = host_target()
        module = Module(target)
        emit_pool(module)
        library = toolchain.Library(
            toolchain.object_code(module.text(), target), [PARALLEL, WORKER]
        )
        self._memory = aligned_bytes(Pool.SHARES + MAX_THREADS * Share.SIZE)
        # Workers outlive the interpreter's clean-up, so their code and memory are never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, self._memory)))
        self.address, self.parallel = self._memory.ctypes.data, library.address(PARALLEL)
        self._worker = library.address(WORKER)
        self._libc = ctypes.CDLL(None)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """A forked child has none of its parent's threads. It starts its own when it needs them."""
        self._lock = threading.Lock()
        self._memory[:] = 0
        self._libc.pthread_mutex_init(ctypes.c_void_p(self.address + Pool.MUTEX), None)
        self._libc.pthread_cond_init(ctypes.c_void_p(self.address + Pool.CONDITION), None)
        self.threads = 1

    def grow(self, threads: int) -> None:
        """If the system refuses a thread, the others do its share."""
        with self._lock:
            for number in range(self.threads, threads):
                share = self.address + Pool.SHARES + number * Share.SIZE
                ctypes.c_int64.from_address(share + Share.POOL).value = self.address
                ctypes.c_int64.from_address(share + Share.NUMBER).value = number
                handle, start = ctypes.c_void_p(), ctypes.c_void_p(self._worker)
                self._libc.pthread_create(ctypes.byref(handle), None, start, ctypes.c_void_p(share))
            self.threads = max(self.threads, threads)


@functools.cache
def shared_pool() -> ThreadPool:
    return ThreadPool()
