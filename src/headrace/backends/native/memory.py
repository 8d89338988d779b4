"""Memory that starts on a cache line."""

from __future__ import annotations

import numpy as np

from headrace.backends.native.plan.arena import ALIGNMENT
from headrace.dtypes import Array


def aligned_bytes(count: int) -> Array:
    memory = np.empty(count + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + count]


def aligned_copy(array: Array) -> Array:
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
