"""From a ragged tensor's row partitions to the coordinates of its values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from headrace.dtypes import INT64
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank


class Level(NamedTuple):
    """Each item's row and its column there, and the length of the longest row."""

    rows: Value
    columns: Value
    longest: Value


@routine
def _from_splits(
    splits: Span[int],
    least: int,
    most: int,
    rows: Vector[int],
    columns: Vector[int],
    longest: Vector[int],
) -> None:
    if len(splits) == 0 or splits[0] != 0:
        raise InvalidArgumentError("row splits must start with 0")
    end = splits[len(splits) - 1]
    if not least <= end <= most:
        raise InvalidArgumentError(f"row splits end at {end}, but there are {most} values")
    longest.append(0)
    for row in range(len(splits) - 1):
        if not splits[row] <= splits[row + 1] <= end:
            raise InvalidArgumentError("row splits must not decrease")
        length = splits[row + 1] - splits[row]
        longest[0] = max(longest[0], length)
        rows.resize(splits[row + 1], row)
        for column in range(length):
            columns.append(column)


def from_splits(b: OpBuilder, splits: Value, count: Size, *, is_exact: bool = True) -> Level:
    """The rows hold `count` items, or at most so many."""
    require_rank(1, splits=splits)
    bounds = (b.const(n, INT64) for n in (count if is_exact else 0, count))
    shapes = [count] if is_exact else None, None, ()
    rows, columns, longest = b.routine(_from_splits, splits, *bounds, shapes=shapes)
    return Level(rows, b.shaped(columns, rows.shape), longest)


@routine
def _from_row_ids(rows: Span[int], count: int, columns: Vector[int], longest: Vector[int]) -> None:
    longest.append(0)
    for item, row in enumerate(rows):
        if not 0 <= row < count:
            raise InvalidArgumentError(f"row id {row} is not in [0, {count})")
        columns.append(columns[item - 1] + 1 if item > 0 and rows[item - 1] == row else 0)
        longest[0] = max(longest[0], columns[item] + 1)


def from_row_ids(b: OpBuilder, rows: Value, row_count: Size) -> Level:
    require_rank(1, value_rowids=rows)
    found = b.routine(_from_row_ids, rows, b.const(row_count, INT64), shapes=[rows.shape, ()])
    return Level(b.convert(rows, INT64), *found)


def coordinates(b: OpBuilder, levels: Sequence[Level]) -> list[Value]:
    """Along the first axis and each ragged one, the position of every innermost item."""
    axes = [levels[0].rows, levels[0].columns]
    for level in levels[1:]:
        axes = [*(b.gather(axis, level.rows, in_range=True) for axis in axes), level.columns]
    return axes
