"""The process's one pool of worker threads, which all models share."""

from __future__ import annotations

import ctypes
import functools
import os
import threading

from headrace.backends.native.linker import link
from headrace.backends.native.llvm.pool import PARALLEL, WORKER, Pool, Share, emit_pool
from headrace.backends.native.memory import aligned_bytes
from headrace.backends.native.support_code import support_code
from headrace.cache.folder import Folder

MAX_THREADS = 256

_pool: list[ThreadPool] = []


class ThreadPool:
    def __init__(self, code: bytes) -> None:
        library = link(code, [PARALLEL, WORKER])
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
def shared_pool(folder: Folder | None = None) -> ThreadPool:
    """Each folder gets the code, even if this process has its pool already."""
    code = support_code("pool", emit_pool, folder)
    if not _pool:
        _pool.append(ThreadPool(code))
    return _pool[0]
