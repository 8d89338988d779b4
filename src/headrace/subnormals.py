"""Makes NumPy take subnormal numbers for zero, as TensorFlow's kernels and compiled code do.

It is a mode of the processor, which each thread has for itself. What only moves a number keeps it.
"""

from __future__ import annotations

import ctypes
import platform
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
T = TypeVar("T")

_Environment = ctypes.c_uint32 * 8  # room for C's fenv_t

# Which word of it is the control register (MXCSR or FPCR), and the bits there that flush.
_WORD, _FLUSH = {
    ("linux", "x86_64"): (7, 0x8040),
    ("linux", "aarch64"): (0, 1 << 24),
    ("darwin", "x86_64"): (1, 0x8040),
    ("darwin", "arm64"): (2, 1 << 24),
}.get((sys.platform, platform.machine()), (0, 0))

_LIBC = ctypes.PyDLL(None)  # unlike CDLL, it holds on to the GIL
_get, _set = _LIBC.fegetenv, _LIBC.fesetenv

# Before 2.4, NumPy warns if it first works these out while subnormals are flushed.
np.finfo(np.float32), np.finfo(np.float64)


def flushing(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, with subnormal operands and results taken for zero while it runs."""
    return _in_mode(function, _FLUSH)


def keeping(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, in the mode that a process starts in."""
    return _in_mode(function, 0)


def _in_mode(function: Callable[P, T], bits: int) -> Callable[P, T]:
    def in_mode(*arguments: P.args, **keywords: P.kwargs) -> T:
        environment = _Environment()
        _get(environment)
        before = environment[_WORD]
        environment[_WORD] = before & ~_FLUSH | bits
        try:
            _set(environment)
            return function(*arguments, **keywords)
        finally:
            environment[_WORD] = before
            _set(environment)

    return in_mode
