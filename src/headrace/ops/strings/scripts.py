"""The writing system of a code point."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np

from headrace.dtypes import INT32, Array
from headrace.ops.registry import host_kernel

TABLE = Path(__file__).with_name("scripts.txt")
"""Where each run of code points starts, and ICU's code for it. See generate_unicode_tables.py."""
_INVALID = -1


@functools.cache
def _runs() -> tuple[Array, Array]:
    fields = TABLE.read_text().split()
    starts = np.array([int(start, 16) for start in fields[::2]], INT32)
    return starts, np.array([_INVALID, *map(int, fields[1::2])], INT32)


@host_kernel("UnicodeScript")
def unicode_script(code_points: Array) -> Array:
    starts, codes = _runs()
    return np.asarray(codes[starts.searchsorted(code_points, "right")])
