"""Reuses the memory of large batches once their consumer has dropped them.

The system clears each new page, and for a batch of images that takes as long as decoding them.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import deque

import numpy as np

from headrace.dtypes import Array, DType

LARGE_BYTES = 1 << 24  # the C library keeps smaller blocks by itself
_KEPT = 2


class Recycler:
    def __init__(self) -> None:
        self._free = deque[Array](maxlen=_KEPT)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size, memory = math.prod(shape) * dtype.itemsize, None
        with contextlib.suppress(IndexError):
            memory = self._free.pop()
        if memory is None or memory.size != size:
            memory = np.empty(size, np.uint8)
        flat = np.frombuffer(memory.data, dtype)  # every view of it keeps this one alive
        weakref.finalize(flat, self._free.append, memory)
        return flat.reshape(shape)
