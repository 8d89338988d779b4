"""Ops that find equal elements. No NaN equals another."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from headrace import dtypes
from headrace.dtypes import INT32, DType
from headrace.errors import InvalidArgumentError
from headrace.ir import strings
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, bits, float32, int32, routine, uint8, uint64
from headrace.ir.shaping import normalize_axis
from headrace.ir.strings import text_of
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering

T = TypeVar("T", bool, int, uint64, float32, float)
L = TypeVar("L")

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_MOST_ROWS = 2**31 - 1

_UNIQUE = "Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2"
_REAL = {"T": lambda dtype: not dtypes.is_complex(dtype)}


def _key(x: T) -> int:
    return bits(x) if x else 0


def _are_equal(a: Span[T], b: Span[T]) -> bool:
    if len(a) != len(b):
        return False
    column = 0
    while column < len(a) and a[column] == b[column]:
        column += 1
    return column == len(a)


def _row(x: Span[T], width: int, number: int) -> Span[T]:
    return x[number * width : number * width + width]


def _row_bit(row: Span[T], depth: int) -> int:
    return _key(row[depth >> 6]) >> (depth & 63) & 1


def _text(data: Span[uint8], spans: Span[int], number: int) -> Span[uint8]:
    return text_of(spans[number], data)


def _text_bit(text: Span[uint8], depth: int) -> int:
    """A bit before each byte says that there is one, so a prefix differs from the whole."""
    return (2 * text[depth // 9] + 1) >> depth % 9 & 1 if depth // 9 < len(text) else 0


def _group(
    x: Span[T],
    layout: L,
    rows: int,
    row_at: Callable[[Span[T], L, int], Span[T]],
    bit_at: Callable[[Span[T], int], int],
    firsts: Vector[int32],
    which: Vector[int32],
) -> None:
    """Each bucket of the hash table is a digital search tree, which forks on a row's own bits.

    So rows chosen to collide cost at most a step for each bit.
    """
    if rows > _MOST_ROWS:
        raise InvalidArgumentError(f"it takes at most {_MOST_ROWS} elements, not {rows}")
    shift = 63
    while 1 << 63 - shift < rows:
        shift -= 1
    buckets = 2 << 63 - shift
    links: Vector[int32] = Vector(INT32)  # to groups, from 1: the buckets, then two for each group
    links.resize(buckets + 2 * rows)
    which.resize(rows)
    for number in range(rows):
        row, mixed = row_at(x, layout, number), uint64(0)
        for element in row:
            mixed = (mixed ^ mixed >> 32 ^ uint64(_key(element))) * _GOLDEN_RATIO
        link, depth = int(mixed >> shift), 0
        is_findable = _are_equal(row, row)
        group = links[link] - 1 if is_findable else -1
        while group >= 0 and not _are_equal(row, row_at(x, layout, firsts[group])):
            link = buckets + 2 * group + bit_at(row, depth)
            group, depth = links[link] - 1, depth + 1
        if group < 0:
            group = len(firsts)
            firsts.append(number)
            if is_findable:
                links[link] = group + 1
        which[number] = group


@routine
def group_rows(x: Span[T], rows: int, firsts: Vector[int32], which: Vector[int32]) -> None:
    """For equal rows, in order of appearance: the first of each group, and each row's group."""
    if len(x) == rows:
        _group(x, 1, rows, _row, _row_bit, firsts, which)  # a copy without the loops over columns
    elif rows > 0:
        _group(x, len(x) // rows, rows, _row, _row_bit, firsts, which)


@routine
def group_texts(
    spans: Span[int], data: Span[uint8], firsts: Vector[int32], which: Vector[int32]
) -> None:
    _group(data, spans, len(spans), _text, _text_bit, firsts, which)


def text_labels(b: OpBuilder, x: Value) -> Value:
    """Integers that are equal where the strings are."""
    texts = strings.unpacked(b, x)
    return b.routine(group_texts, texts.spans, texts.data, shapes=[None, x.shape])[1]


def _comparable(b: OpBuilder, x: Value) -> Value:
    """TensorFlow hashes halves by their bits, apart from rows of bfloat16, so two zeros differ."""
    if x.dtype == dtypes.STRING:
        return text_labels(b, x)
    if not dtypes.is_half(x.dtype) or (x.dtype != dtypes.FLOAT16 and x.rank > 1):
        return b.widen(x)
    return b.select(b.is_nan(x), math.nan, b.convert(b.bitcast(x, dtypes.UINT16), dtypes.FLOAT32))


def _axis(rank: int, axis_shape: Sequence[object], axes: Sequence[int]) -> int:
    if len(axis_shape) != 1 or len(axes) > 1:
        raise InvalidArgumentError(f"axis must be a vector of at most one, but is {list(axes)}")
    if not axes and rank != 1:
        raise InvalidArgumentError(f"x must have rank 1, but has rank {rank}")
    return normalize_axis(axes[0], rank) if axes else 0


@lowering(*_UNIQUE, types=_REAL)
def unique(
    b: OpBuilder, x: Value, axis: Value | None = None, *, out_idx: DType
) -> tuple[Value, ...]:
    along = _axis(x.rank, (0,), []) if axis is None else _axis(x.rank, axis.shape, b.integers(axis))
    rows = x.shape[along]
    keys = _comparable(b, b.move_axis(x, along, 0))
    firsts, which = b.routine(group_rows, keys, b.const(rows, dtypes.INT64), shapes=[None, [rows]])
    results = b.take(x, firsts, along, in_range=True), b.convert(which, out_idx)
    if "Counts" not in b.node_op:
        return results
    return *results, b.scatter(
        "add", b.zeros(firsts.shape, out_idx), b.const(1, out_idx), which, in_range=True
    )


@routine
def absent(both: Span[T], known: int, positions: Vector[int32]) -> None:
    """Where the elements after the first `known` are none of those."""
    firsts: Vector[int32] = Vector(INT32)
    which: Vector[int32] = Vector(INT32)
    _group(both, 1, len(both), _row, _row_bit, firsts, which)
    for position in range(known, len(both)):
        if firsts[which[position]] >= known:
            positions.append(position - known)


@lowering("ListDiff", types=_REAL)
def list_diff(b: OpBuilder, x: Value, y: Value, *, out_idx: DType) -> tuple[Value, Value]:
    both = b.concat([require_rank(y, 1, "y"), require_rank(x, 1, "x")])
    (kept,) = b.routine(absent, _comparable(b, both), b.const(y.shape[0], dtypes.INT64))
    return b.gather(x, kept, in_range=True), b.convert(kept, out_idx)
