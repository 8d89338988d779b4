"""Allocates arrays that are aligned to a cache line."""

from __future__ import annotations

import numpy as np

from headrace.dtypes import Array

_CACHE_LINE = 128  # on Apple's processors; twice that of the others


def aligned_bytes(count: int) -> Array:
    memory = np.empty(count + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + count]


def aligned_copy(array: Array) -> Array:
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
