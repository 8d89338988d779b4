"""Ops that find equal elements. No NaN equals another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT32, Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, bits, float32, int32, routine, uint64
from headrace.ir.shaping import normalize_axis
from headrace.ops import host_arrays
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import host_kernel, lowering

T = TypeVar("T", bool, int, uint64, float32, float)

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_MOST_ROWS = 2**31 - 1

_UNIQUE = "Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2"
_REAL = {"T": lambda dtype: dtype != dtypes.STRING and not dtypes.is_complex(dtype)}
_TEXT = {"T": lambda dtype: dtype == dtypes.STRING}


def _key(x: T) -> int:
    return bits(x) if x else 0


def _are_equal(a: Span[T], b: Span[T]) -> bool:
    column = 0
    while column < len(a) and a[column] == b[column]:
        column += 1
    return column == len(a)


def _group(x: Span[T], rows: int, width: int, firsts: Vector[int32], which: Vector[int32]) -> None:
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
        row, mixed = x[number * width : number * width + width], uint64(0)
        for element in row:
            mixed = (mixed ^ mixed >> 32 ^ uint64(_key(element))) * _GOLDEN_RATIO
        link, depth = int(mixed >> shift), 0
        is_findable = _are_equal(row, row)
        group = links[link] - 1 if is_findable else -1
        while group >= 0 and not _are_equal(row, x[firsts[group] * width :]):
            link = buckets + 2 * group + (_key(row[depth >> 6]) >> (depth & 63) & 1)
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
        _group(x, rows, 1, firsts, which)  # a copy without the loops over columns
    elif rows > 0:
        _group(x, rows, len(x) // rows, firsts, which)


def _comparable(b: OpBuilder, x: Value) -> Value:
    """TensorFlow hashes halves by their bits, apart from rows of bfloat16, so two zeros differ."""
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
    firsts, which = b.routine(group_rows, keys, b.const(rows, dtypes.INT64))
    which = b.reshape(which, (rows,))
    results = b.take(x, firsts, along), b.convert(which, out_idx)
    if "Counts" not in b.node_op:
        return results
    return *results, b.scatter("add", b.zeros(firsts.shape, out_idx), b.const(1, out_idx), which)


@host_kernel(*_UNIQUE, types=_TEXT)
def unique_strings(x: Array, axis: Array | None = None, *, out_idx: DType) -> tuple[Array, ...]:
    along = (
        _axis(x.ndim, (0,), [])
        if axis is None
        else _axis(x.ndim, axis.shape, axis.ravel().tolist())
    )
    rows = np.moveaxis(x, along, 0)
    table = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    keys = x.tolist() if x.ndim == 1 else map(tuple, table.tolist())
    seen: dict[object, int] = {}
    leaders = np.fromiter(map(seen.setdefault, keys, range(len(rows))), np.int64, len(rows))
    is_first = leaders == np.arange(len(rows))
    which = (np.cumsum(is_first, dtype=out_idx) - 1)[leaders]
    return x.compress(is_first, along), which, np.bincount(which).astype(out_idx)


@routine
def absent(both: Span[T], known: int, positions: Vector[int32]) -> None:
    """Where the elements after the first `known` are none of those."""
    firsts: Vector[int32] = Vector(INT32)
    which: Vector[int32] = Vector(INT32)
    _group(both, len(both), 1, firsts, which)
    for position in range(known, len(both)):
        if firsts[which[position]] >= known:
            positions.append(position - known)


@lowering("ListDiff", types=_REAL)
def list_diff(b: OpBuilder, x: Value, y: Value, *, out_idx: DType) -> tuple[Value, Value]:
    both = b.concat([require_rank(y, 1, "y"), require_rank(x, 1, "x")])
    (kept,) = b.routine(absent, _comparable(b, both), b.const(y.shape[0], dtypes.INT64))
    return b.gather(x, kept), b.convert(kept, out_idx)


@host_kernel("ListDiff", types=_TEXT)
def list_diff_of_strings(x: Array, y: Array, *, out_idx: DType) -> tuple[Array, Array]:
    host_arrays.require_rank(1, x=x, y=y)
    is_known = np.fromiter(map(set(y.tolist()).__contains__, x.tolist()), bool, len(x))
    kept = np.flatnonzero(~is_known)
    return x[kept], kept.astype(out_idx)
