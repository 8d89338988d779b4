"""Updates of chosen rows, each in turn, so that one row may be chosen more than once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT64, Array
from headrace.ir import sizes, strings
from headrace.ir.core import Operand, Value
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.sizes import Size
from headrace.ir.strings import span_of, text_of
from headrace.ops.arrays.grouping import sort_by_group
from headrace.ops.builder import OpBuilder

RowRule = Callable[[list[Value], Value], Sequence[Value]]
"""Takes some rows of each table and as many updates, and gives the new rows."""


def scatter(
    b: OpBuilder, kind: str, x: Value, updates: Value, *indices: Value, in_range: bool = False
) -> Value:
    """`Builder.scatter`, with `sub` and `div` too, `mul` of complex numbers, `add` of strings."""
    if kind == "sub":
        return b.scatter("add", x, -updates, *indices, in_range=in_range)
    if kind == "add" and x.dtype == dtypes.STRING:
        return _appended(b, x, updates, indices)
    if kind != "div" and not (kind == "mul" and dtypes.is_complex(x.dtype)):
        return b.scatter(kind, x, updates, *indices, in_range=in_range)
    (index,) = indices
    rows = b.reshape(b.broadcast_to(updates, index.shape + x.shape[1:]), (index.size, *x.shape[1:]))
    (result,) = update_rows(
        b, [x], b.reshape(index, [index.size]), rows, lambda old, y: [b.elementwise(kind, *old, y)]
    )
    return result


@routine
def _join_groups(
    spans: Span[int],
    data: Span[uint8],
    owners: Span[int],
    count: int,
    out: Vector[int],
    text: Vector[uint8],
) -> None:
    """The last group is left out."""
    order: Vector[int] = Vector(INT64)
    splits: Vector[int] = Vector(INT64)
    sort_by_group(owners, count + 1, order, splits)
    for group in range(count):
        start = len(text)
        for position in range(splits[group], splits[group + 1]):
            text.extend(text_of(spans[order[position]], data))
        out.append(span_of(start, len(text)))


def _appended(b: OpBuilder, x: Value, updates: Value, indices: Sequence[Value]) -> Value:
    """Strings, each followed by the updates for it."""
    own = b.iota(x.size, INT64)
    targets = b.gather(b.reshape(own, x.shape), *indices)
    for index, size in zip(indices, x.shape):
        is_inside = ((index >= 0) & (index < size))[(..., *[None] * (x.rank - len(indices)))]
        targets = b.select(is_inside, targets, x.size)
    parts = (b.reshape(y, [y.size]) for y in (x, b.broadcast_to(updates, targets.shape)))
    texts = strings.unpacked(b, b.concat([*parts]))
    owners, count = b.concat([own, b.reshape(targets, [targets.size])]), b.const(x.size, INT64)
    joined = b.routine(_join_groups, texts.spans, texts.data, owners, count, shapes=[x.shape, None])
    return strings.packed(b, *joined)


def scatter_into(
    b: OpBuilder, kind: str, shape: Sequence[Size], fill: Operand, updates: Value, *indices: Value
) -> Value:
    """Into a new tensor, whose sizes may turn out to be 0. Indices out of range are dropped."""
    # A dropped update still touches the nearest element, so there has to be one.
    indexed = [sizes.maximum(n, 1) if sizes.computed(n) else n for n in shape[: len(indices)]]
    start = b.full((*indexed, *shape[len(indices) :]), fill, updates.dtype)
    result = scatter(b, kind, start, updates, *indices)
    return b.emit(
        "slice", [result], starts=(0,) * len(shape), shape=tuple(shape), steps=(1,) * len(shape)
    )


def update_rows(
    b: OpBuilder, tables: Sequence[Value], indices: Value, updates: Value, rule: RowRule
) -> list[Value]:
    """Apply `rule` at each of a vector of indices. Those out of range are dropped."""

    def apply(tables: Sequence[Value], at: Value, update: Value) -> list[Value]:
        rows = rule([b.gather(table, at) for table in tables], update)
        return [b.scatter("set", table, row, at) for table, row in zip(tables, rows)]

    if b.eager:
        # On the host each step copies the tables, so take as few as the repeats allow.
        for positions in map(b.const, _by_occurrence(b.array(indices))):
            tables = apply(tables, b.gather(indices, positions), b.gather(updates, positions))
        return list(tables)

    def step(i: Value, *tables: Value) -> list[Value]:
        return [i + 1, *apply(tables, b.gather(indices, i), b.gather(updates, i))]

    start = b.const(0, INT64)
    return b.while_loop(lambda i, *_: i < indices.shape[0], step, [start, *tables])[1:]


def _by_occurrence(indices: Array) -> list[Array]:
    """The positions of every index's first occurrence, then of the second ones, and so on."""
    order = np.argsort(indices, kind="stable")
    earlier = np.arange(len(order)) - np.searchsorted(indices[order], indices[order])
    return np.split(order[np.argsort(earlier)], np.cumsum(np.bincount(earlier))[:-1])
