"""Elements of any dtype as int64 *words*, so that one routine can move them all."""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import INT32, INT64, DType
from headrace.ir.builder import Builder
from headrace.ir.core import Value
from headrace.ir.routine import Span, uint8


def to_words(b: Builder, x: Value) -> Value:
    """For numbers. A float keeps its bits. Strings have their spans."""
    if dtypes.is_float(x.dtype):
        x = b.bitcast(b.widen(x), INT64 if x.dtype.itemsize == 8 else INT32)
    return b.convert(x, INT64)


def from_words(b: Builder, words: Value, dtype: DType) -> Value:
    """Only the low half of a word counts for a dtype that fits in it."""
    x = b.convert(words, INT64 if dtype.itemsize == 8 else INT32)
    if dtypes.is_float(dtype):
        x = b.bitcast(x, dtypes.FLOAT64 if dtype.itemsize == 8 else dtypes.FLOAT32)
    return b.convert(x, dtype)


def half_word_at(data: Span[uint8], at: int) -> int:
    """For routines: four bytes, the lowest first. LLVM makes it one load."""
    four = data[at : at + 4]
    return four[0] | four[1] << 8 | four[2] << 16 | four[3] << 24
