"""A counting sort, which brings together the items of each group."""

from __future__ import annotations

from headrace.dtypes import INT64
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder


def sort_by_group(owners: Span[int], count: int, order: Vector[int], splits: Vector[int]) -> None:
    """For routines. Group `g` has the items at `order[splits[g] : splits[g + 1]]`, in turn."""
    if not 0 <= count < 1 << 62:
        raise InvalidArgumentError(f"there cannot be {count} rows")
    splits.resize(count + 2)
    for owner in owners:
        if not 0 <= owner < count:
            raise InvalidArgumentError(f"index {owner} is not in [0, {count})")
        splits[owner + 2] += 1
    for group in range(2, count + 1):
        splits[group] += splits[group - 1]
    order.resize(len(owners))
    for item, owner in enumerate(owners):
        order[splits[owner + 1]] = item
        splits[owner + 1] += 1
    splits.pop()


@routine
def _by_group(owners: Span[int], count: int, order: Vector[int], splits: Vector[int]) -> None:
    sort_by_group(owners, count, order, splits)


def by_group(b: OpBuilder, owners: Value, count: Size) -> list[Value]:
    """The order and the splits of `sort_by_group`."""
    return b.routine(_by_group, owners, b.const(count, INT64), shapes=[[owners.size], [count + 1]])
