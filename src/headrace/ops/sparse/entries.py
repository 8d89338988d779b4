"""Checking, ordering and grouping the entries of sparse tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from headrace.dtypes import INT64, STRING
from headrace.errors import InvalidArgumentError
from headrace.ir import strings
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.strings import compare, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank

K = TypeVar("K")


class Sparse(NamedTuple):
    indices: Value
    values: Value
    shape: Value

    @property
    def rank(self) -> int:
        return int(self.shape.size)

    def take(self, entries: Value) -> Sparse:
        indices, values = (x.builder.gather(x, entries, in_range=True) for x in self[:2])
        return Sparse(indices, values, self.shape)

    def require_inside(self) -> Sparse:
        b, inside = self.shape.builder, (self.indices >= 0) & (self.indices < self.shape)
        b.check(b.all(inside), "an index of the sparse tensor is outside its shape")
        return self


def require_parts(indices: Value, values: Value, shape: Value) -> None:
    require_rank(2, indices=indices)
    require_rank(1, values=values, shape=shape)
    if indices.shape != (values.size, shape.size):
        raise InvalidArgumentError(f"{indices}, {values} and {shape} are not one sparse tensor")


def sparse_tensor(b: OpBuilder, indices: Value, values: Value, shape: Value) -> Sparse:
    """Checks the shapes of the parts, and not the indices themselves."""
    require_parts(indices, values, shape)
    b.check(b.all(shape >= 0), "the sparse tensor's shape has a negative size")
    return Sparse(indices, values, shape)


def index_at(indices: Span[int], rank: int, entry: int) -> Span[int]:
    """For routines, as is the next."""
    return indices[entry * rank : entry * rank + rank]


def compare_indices(first: Span[int], second: Span[int]) -> int:
    """-1, 0 or 1, in row-major order."""
    for axis in range(len(first)):
        if first[axis] != second[axis]:
            return -1 if first[axis] < second[axis] else 1
    return 0


def _compare_entries(keys: tuple[Span[int], int], i: int, j: int) -> int:
    indices, rank = keys
    return compare_indices(index_at(indices, rank, i), index_at(indices, rank, j))


def _compare_texts(keys: tuple[Span[int], Span[uint8]], i: int, j: int) -> int:
    spans, data = keys
    return compare(text_of(spans[i], data), text_of(spans[j], data))


def _sort(keys: K, count: int, order_of: Callable[[K, int, int], int], order: Vector[int]) -> None:
    """A stable merge sort, which takes linear time on what is already in order."""
    for item in range(count):
        order.append(item)
    run: Vector[int] = Vector(INT64)
    length = 1
    while length < count:
        middle = length
        while middle < count:
            if order_of(keys, order[middle - 1], order[middle]) > 0:
                run.clear()
                for position in range(middle - length, middle):
                    run.append(order[position])
                left, right, end = 0, middle, min(middle + length, count)
                while left < length:
                    target = right - length + left
                    if right < end and order_of(keys, run[left], order[right]) > 0:
                        order[target], right = order[right], right + 1
                    else:
                        order[target], left = run[left], left + 1
            middle += 2 * length
        length *= 2


def _number_groups(
    keys: K,
    order_of: Callable[[K, int, int], int],
    order: Vector[int],
    firsts: Vector[int],
    groups: Vector[int],
) -> None:
    groups.resize(len(order))
    for position in range(len(order)):
        if position == 0 or order_of(keys, order[position - 1], order[position]) != 0:
            firsts.append(order[position])
        groups[order[position]] = len(firsts) - 1


@routine
def _group_entries(
    indices: Span[int], count: int, order: Vector[int], firsts: Vector[int], groups: Vector[int]
) -> None:
    keys = indices, len(indices) // max(count, 1)
    _sort(keys, count, _compare_entries, order)
    _number_groups(keys, _compare_entries, order, firsts, groups)


@routine
def _rank_texts(spans: Span[int], data: Span[uint8], ranks: Vector[int]) -> None:
    order: Vector[int] = Vector(INT64)
    firsts: Vector[int] = Vector(INT64)
    _sort((spans, data), len(spans), _compare_texts, order)
    _number_groups((spans, data), _compare_texts, order, firsts, ranks)


class Groups(NamedTuple):
    """Equal indices make a group, and the groups are in row-major order."""

    order: Value
    """The entries, group by group."""
    firsts: Value
    """Each group's first entry."""
    groups: Value
    """Each entry's group."""


def grouped(b: OpBuilder, indices: Value) -> Groups:
    count = indices.shape[0]
    shapes = [count], None, [count]
    return Groups(*b.routine(_group_entries, indices, b.const(count, INT64), shapes=shapes))


def ordered(b: OpBuilder, x: Sparse) -> Sparse:
    return x.take(grouped(b, x.indices).order)


def union(b: OpBuilder, first: Value, second: Value) -> tuple[Value, Value, Value]:
    """The different indices of two tensors in order, and which of them each one's entries are."""
    if first.shape[1] != second.shape[1]:
        raise InvalidArgumentError("the sparse tensors must have the same rank")
    _, firsts, groups = grouped(b, joined := b.concat([first, second]))
    return b.gather(joined, firsts, in_range=True), *halves(b, groups, first, second)


def halves(b: OpBuilder, x: Value, first: Value, second: Value) -> tuple[Value, Value]:
    """The parts of `x` that belong to two tensors which were joined."""
    count = first.shape[0]
    return b.slice_axis(x, 0, 0, count), b.slice_axis(x, 0, count, second.shape[0])


def sort_keys(b: OpBuilder, x: Value) -> Value:
    """For a vector of integers or strings, int64s that are in the same order."""
    if x.dtype != STRING:
        return b.convert(x, INT64)
    texts = strings.unpacked(b, x)
    return b.routine(_rank_texts, texts.spans, texts.data, shapes=[x.shape])[0]
