"""Refuses a broadcast tensor that would not fit in memory if it were stored."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from headrace import dtypes
from headrace.errors import ResourceExhaustedError
from headrace.platforms import system

T = TypeVar("T")

_ALWAYS_FITS = 1 << 28  # bytes


def with_room(value: T) -> T:
    """`value`, unless TensorFlow would fail to allocate it: a walk over it could take years."""
    if isinstance(value, np.ndarray) and value.nbytes > _ALWAYS_FITS and 0 in value.strides:
        _require_fits(value)
    return value


def _require_fits(value: dtypes.Array) -> None:
    if value.nbytes > system.memory_limit():
        what = f"a {dtypes.name(value.dtype)} tensor of shape {list(value.shape)}"
        raise ResourceExhaustedError(f"out of memory: {what} takes {value.nbytes:,} bytes")
