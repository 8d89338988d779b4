"""Makes NumPy take subnormal numbers for zero, as TensorFlow's kernels and compiled code do.

It is a mode of the processor, which each thread has for itself. What only moves a number keeps it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy as np

from headrace.platforms import system

P = ParamSpec("P")
T = TypeVar("T")

# Before 2.4, NumPy warns if it first works these out while subnormals are flushed.
np.finfo(np.float32), np.finfo(np.float64)


def flushing(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, with subnormal operands and results taken for zero while it runs."""
    return system.in_float_mode(function, flushes=True)


def keeping(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, in the mode that a process starts in."""
    return system.in_float_mode(function, flushes=False)
