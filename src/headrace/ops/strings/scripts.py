"""The writing system of a code point."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np

from headrace.dtypes import INT32, Array
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, int32, routine
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import count_up_to

TABLE = Path(__file__).with_name("scripts.txt")
"""Where each run of code points starts, and ICU's code for it. See generate_unicode_tables.py."""
_INVALID = -1


@functools.cache
def _runs() -> tuple[Array, Array]:
    fields = TABLE.read_text().split()
    starts = np.array([int(start, 16) for start in fields[::2]], INT32)
    return starts, np.array([_INVALID, *map(int, fields[1::2])], INT32)


@routine
def _look_up(
    code_points: Span[int32], starts: Span[int32], codes: Span[int32], out: Vector[int32]
) -> None:
    for code_point in code_points:
        out.append(codes[count_up_to(starts, code_point)])


@lowering("UnicodeScript")
def unicode_script(b: OpBuilder, code_points: Value) -> Value:
    return b.routine(_look_up, code_points, *map(b.constant, _runs()), shapes=[code_points.shape])[
        0
    ]
