"""Trimming segments to a common length, by giving each in turn room for one more token."""

from __future__ import annotations

from headrace.dtypes import INT64
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, int32, routine
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import check_splits, integer


def _total(lengths: Span[int], level: int) -> int:
    total = 0
    for length in lengths:
        total += min(length, level)
    return total


@routine
def _share(lengths: Span[int], segments: int, budget: int, kept: Vector[int]) -> None:
    """`lengths` and `kept` have a column for each segment."""
    for first in range(0, len(lengths), segments):
        row, level, too_high = lengths[first : first + segments], 0, 0
        for length in row:
            too_high = max(too_high, min(length, budget) + 1)
        while level + 1 < too_high:
            middle = level + too_high >> 1
            level, too_high = (
                (middle, too_high) if _total(row, middle) <= budget else (level, middle)
            )
        spare = budget - _total(row, level)
        for length in row:
            kept.append(min(length, level + int(spare > 0)))
            spare -= int(length > level)


@routine
def _select(
    splits: Span[int],
    count: int,
    kept: Span[int],
    mask: Vector[bool],
    positions: Vector[int32],
    new_splits: Vector[int],
) -> None:
    check_splits(splits, min(splits[len(splits) - 1], count))
    new_splits.append(0)
    for row, length in enumerate(kept):
        for at in range(splits[row], splits[row] + length):
            positions.append(at)
        mask.resize(splits[row] + length, True)
        mask.resize(splits[row + 1], False)
        new_splits.append(len(positions))


def _selections(
    b: OpBuilder, budget: Value, values: list[Value], splits: list[Value]
) -> list[list[Value]]:
    require_rank(0, max_sequence_length=budget)
    for each in splits:
        require_rank(1, input_row_splits=each)
        if each.size != splits[0].size or each.size < 1:
            raise InvalidArgumentError("the segments must have the same number of rows")
    lengths = b.stack([b.convert(each[1:] - each[:-1], INT64) for each in splits], 1)
    (kept,) = b.routine(_share, lengths, integer(b, len(splits)), budget, shapes=[lengths.shape])
    return [
        b.routine(_select, each, integer(b, x.size), kept[:, i], shapes=[None, None, each.shape])
        for i, (x, each) in enumerate(zip(values, splits))
    ]


@lowering("TFText>RoundRobinGenerateMasks")
def masks(b: OpBuilder, budget: Value, values: list[Value], splits: list[Value]) -> list[Value]:
    return [mask for mask, _, _ in _selections(b, budget, values, splits)]


@lowering("TFText>RoundRobinTrim")
def trim(
    b: OpBuilder, budget: Value, values: list[Value], splits: list[Value]
) -> tuple[list[Value], list[Value]]:
    _, positions, new_splits = zip(*_selections(b, budget, values, splits))
    trimmed = [
        b.gather(b.reshape(x, [x.size]), at, in_range=True) for x, at in zip(values, positions)
    ]
    return trimmed, [b.convert(each, splits[0].dtype) for each in new_splits]
