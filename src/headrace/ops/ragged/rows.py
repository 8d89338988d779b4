"""Making and selecting ragged rows."""

from __future__ import annotations

from typing import TypeVar

from headrace import dtypes
from headrace.dtypes import INT64, DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, float32, routine, uint64
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_min_rank, require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering

T = TypeVar("T", int, float32, float)
F = TypeVar("F", float32, float)


def _require_room(length: float, splits: Vector[int], most: int) -> None:
    if not length <= float(most - splits[len(splits) - 1]) or length >= float(1 << 62):
        raise InvalidArgumentError(f"the ranges are too long for splits that end at {most}")


def _step_through(starts: Span[T], deltas: Span[T], splits: Vector[int], values: Vector[T]) -> None:
    """TensorFlow adds the delta again and again, and its rounding errors pile up."""
    values.resize(splits[len(starts)])
    for row, start in enumerate(starts):
        value = start
        for position in range(splits[row], splits[row + 1]):
            values[position], value = value, value + deltas[row]


@routine
def _integer_ranges(
    starts: Span[int],
    limits: Span[int],
    deltas: Span[int],
    most: int,
    splits: Vector[int],
    values: Vector[int],
) -> None:
    splits.append(0)
    for row, delta in enumerate(deltas):
        low, high = (starts[row], limits[row]) if delta > 0 else (limits[row], starts[row])
        # Unsigned, since the distance between two int64 need not be one.
        length = (uint64(high - low) - 1) // uint64(abs(delta)) + 1 if low < high else uint64(0)
        _require_room(float(length), splits, most)
        splits.append(splits[row] + int(length))
    _step_through(starts, deltas, splits, values)


@routine
def _float_ranges(
    starts: Span[F],
    limits: Span[F],
    deltas: Span[F],
    most: int,
    splits: Vector[int],
    values: Vector[F],
) -> None:
    splits.append(0)
    for row, delta in enumerate(deltas):
        is_empty = limits[row] <= starts[row] if delta > 0 else limits[row] >= starts[row]
        steps = 0.0 if is_empty else abs(float((limits[row] - starts[row]) / delta))
        _require_room(steps, splits, most)
        splits.append(splits[row] + int(steps) + int(float(int(steps)) < steps))
    _step_through(starts, deltas, splits, values)


@lowering("RaggedRange")
def ragged_range(b: OpBuilder, *bounds: Value, Tsplits: DType) -> tuple[Value, Value]:
    shape, *others = [x.shape for x in bounds if x.rank] or [(1,)]
    if len(shape) > 1 or any(other != shape for other in others):
        raise InvalidArgumentError("the inputs must be scalars, or vectors of one length")
    dtype = bounds[0].dtype
    is_whole = dtypes.is_integer(dtype)
    rows = [b.broadcast_to(b.convert(x, INT64) if is_whole else b.widen(x), shape) for x in bounds]
    b.check(b.all(b.not_equal(rows[2], 0)), "a delta is zero")
    splits, values = b.routine(
        _integer_ranges if is_whole else _float_ranges,
        *rows,
        b.const(dtypes.highest(Tsplits), INT64),
        shapes=[[shape[0] + 1], None],
    )
    return b.convert(splits, Tsplits), b.convert(values, dtype)


@routine
def _gather_rows(
    splits: Span[int], count: int, rows: Span[int], new_splits: Vector[int], items: Vector[int]
) -> None:
    """The chosen rows' splits, and which of the `count` items below they hold."""
    if len(splits) == 0 or splits[0] < 0 or splits[len(splits) - 1] > count:
        raise InvalidArgumentError(f"row splits must lie between 0 and {count}")
    for row in range(len(splits) - 1):
        if splits[row] > splits[row + 1]:
            raise InvalidArgumentError("row splits must not decrease")
    new_splits.append(0)
    for row in rows:
        if not 0 <= row < len(splits) - 1:
            raise InvalidArgumentError(f"row {row} is not in [0, {len(splits) - 1})")
        for item in range(splits[row], splits[row + 1]):
            items.append(item)
        new_splits.append(len(items))


@lowering("RaggedGather")
def ragged_gather(
    b: OpBuilder, nested_splits: list[Value], values: Value, indices: Value, *, Tsplits: DType
) -> tuple[list[Value], Value]:
    require_min_rank(values, 1, "the values")
    result = []
    row_count: Size = 1
    for outer, inner in zip(indices.shape, indices.shape[1:]):
        row_count *= outer
        result.append(b.iota(row_count + 1, Tsplits) * inner)
    rows = b.reshape(b.convert(indices, INT64), [indices.size])
    counts = [splits.size - 1 for splits in nested_splits[1:]] + [values.shape[0]]
    for splits, count in zip(nested_splits, counts):
        operands = require_rank(splits, 1, "splits"), b.const(count, INT64), rows
        new_splits, rows = b.routine(_gather_rows, *operands, shapes=[[rows.size + 1], None])
        result.append(b.convert(new_splits, Tsplits))
    return result if indices.rank else result[1:], b.gather(values, rows, in_range=True)
