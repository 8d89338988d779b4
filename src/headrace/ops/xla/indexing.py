"""XLA's general gather and scatter, which move a window of the operand for each index."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from headrace import dtypes
from headrace.ir import sizes
from headrace.ir.core import Operand, Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.builder import OpBuilder
from headrace.ops.linalg.matrices import repeat
from headrace.ops.xla.computations import Computation, ScalarFunction, only
from headrace.ops.xla.layout import shape_in
from headrace.ops.xla.rules import (
    Ints,
    as_indices,
    common_shape,
    one_for_each,
    other_axes,
    picked,
    require,
    rule,
)

Starts = dict[int, Value]
"""For some axes of the operand, where each window starts. On the others that is 0."""


def _starts(
    b: OpBuilder,
    x: Value,
    indices: Value,
    vector_axis: int,
    indexed: Ints,
    batched: Ints,
    index_batches: Ints,
) -> tuple[Shape, Starts]:
    """Also the shape of the batch of windows."""
    other_axes(x.rank, [*indexed, *batched])
    if vector_axis == indices.rank:
        indices = indices[..., None]
    other_axes(indices.rank, [vector_axis, *index_batches])
    if picked(x.shape, batched) != picked(indices.shape, index_batches):
        require(False, f"{x} and its indices {indices} differ in their batch")
    vectors = b.move_axis(as_indices(b, indices), vector_axis, -1)
    require(vectors.shape[-1] == len(indexed), f"each index must have {len(indexed)} elements")
    batch = vectors.shape[:-1]
    starts = {axis: vectors[..., i] for i, axis in enumerate(indexed)}
    for axis, along in zip(batched, index_batches):
        starts[axis] = b.positions(batch, along - (along > vector_axis), vectors.dtype)
    return batch, starts


def _require_fit(x: Value, window: Sequence[Size]) -> None:
    if not all(0 <= part <= whole for part, whole in zip(window, x.shape)):
        require(False, f"a window of {list(window)} does not fit in {x}")


def _cells(b: OpBuilder, start: Value, window: Shape, axis: int | None) -> Value:
    """[*batch, *window]: the index of each cell on the window's `axis`, if it spans that."""
    start = start[(..., *[None] * len(window))]
    if axis is None or sizes.same(window[axis], 1):
        return start
    return start + b.positions(window, axis, start.dtype)


@rule("gather", "dynamic_gather")
def gather(
    b: OpBuilder,
    x: Value,
    indices: Value,
    shape: Value | None = None,
    *,
    offset_dims: Ints,
    collapsed_slice_dims: Ints,
    start_index_map: Ints,
    index_vector_dim: int,
    slice_sizes: Ints = (),
    operand_batching_dims: Ints = (),
    start_indices_batching_dims: Ints = (),
) -> Value:
    window: Sequence[Size] = slice_sizes if shape is None else shape_in(b, shape)
    batched = operand_batching_dims, start_indices_batching_dims
    batch, starts = _starts(b, x, indices, index_vector_dim, start_index_map, *batched)
    one_for_each(x.rank, slice_sizes=window)
    dropped = [*collapsed_slice_dims, *operand_batching_dims]
    kept = other_axes(x.rank, dropped)
    one_for_each(len(kept), offset_dims=offset_dims)
    places = [*other_axes(len(batch) + len(kept), offset_dims), *offset_dims]
    require(all(window[axis] <= 1 for axis in dropped), "an axis that it drops is longer than 1")
    if any(sizes.same(size, 0) for size in (*batch, *window)):
        taken = b.zeros((*batch, *picked(window, kept)), x.dtype)
    else:
        _require_fit(x, [0 if axis in batched[0] else n for axis, n in enumerate(window)])
        taken = _windows_at(b, x, batch, starts, window, kept)
    return b.transpose(taken, map(places.index, range(taken.rank)))


def _windows_at(
    b: OpBuilder, x: Value, batch: Shape, starts: Starts, window: Sequence[Size], kept: Ints
) -> Value:
    """[*batch, *kept axes of the window]. A start is clamped so that its window fits."""
    shape = (*batch, *picked(window, kept))
    if sizes.same(sizes.product(batch), 1):
        return b.reshape(b.dynamic_slice(x, _corner(starts, x.rank), window), shape)
    indexed = [a for a in sorted(starts) if a not in kept or not sizes.same(window[a], x.shape[a])]
    rest = other_axes(x.rank, indexed)
    cut = [x.shape[axis] if axis in indexed else window[axis] for axis in range(x.rank)]
    source = b.transpose(b.slice(x, [0] * x.rank, cut), [*indexed, *rest])
    if not indexed:
        return b.broadcast_to(b.reshape(source, shape[len(batch) :]), shape)
    spanned = [axis for axis in indexed if axis in kept]
    span, cells = picked(window, spanned), []
    for axis in indexed:
        start = starts[axis]
        if not sizes.same(window[axis], 1):  # else `gather` clamps it
            start = b.clip(start, 0, x.shape[axis] - window[axis])
        cells.append(_cells(b, start, span, spanned.index(axis) if axis in spanned else None))
    order = [*spanned, *(axis for axis in rest if axis in kept)]
    taken = b.reshape(b.gather(source, *cells), (*batch, *picked(window, order)))
    return b.transpose(taken, [*range(len(batch)), *(len(batch) + order.index(a) for a in kept)])


def _corner(starts: Starts, rank: int) -> list[Operand]:
    return [starts.get(axis, 0) for axis in range(rank)]


@rule("scatter")
def scatter(
    b: OpBuilder,
    *operands: Value,
    regions: list[Computation],
    update_window_dims: Ints,
    inserted_window_dims: Ints,
    scatter_dims_to_operand_dims: Ints,
    index_vector_dim: int,
    input_batching_dims: Ints = (),
    scatter_indices_batching_dims: Ints = (),
) -> list[Value]:
    count = len(operands) // 2
    require(len(operands) % 2, "it takes operands, indices, and updates for each operand")
    inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    rank, given = len(common_shape(inputs)), common_shape(updates)
    require(all(x.dtype == y.dtype for x, y in zip(inputs, updates)), "an update has another type")
    axes = scatter_dims_to_operand_dims, input_batching_dims, scatter_indices_batching_dims
    batch, starts = _starts(b, inputs[0], indices, index_vector_dim, *axes)
    kept = other_axes(rank, [*inserted_window_dims, *input_batching_dims])
    one_for_each(len(kept), update_window_dims=update_window_dims)
    leading = other_axes(len(given), update_window_dims)
    require(picked(given, leading) == batch, f"updates {updates[0]} do not fit indices {indices}")
    extents = dict(zip(kept, picked(given, update_window_dims)))
    _require_fit(inputs[0], [extents.get(axis, 0) for axis in range(rank)])
    window = tuple(extents.get(axis, 1) for axis in range(rank))
    order = [*leading, *update_window_dims]
    windows = [b.emit("reshape", [b.transpose(x, order)], shape=batch + window) for x in updates]
    combine = only(regions).on_scalars(b, [*inputs, *inputs], [x.dtype for x in inputs])
    return scatter_windows(b, inputs, starts, windows, combine)


def scatter_windows(
    b: OpBuilder,
    inputs: Sequence[Value],
    starts: Starts,
    updates: Sequence[Value],
    combine: ScalarFunction,
) -> list[Value]:
    """Updates are [*batch, *window]. A window that does not fit is left out whole."""
    shape, split = inputs[0].shape, updates[0].rank - inputs[0].rank
    batch, window = updates[0].shape[:split], updates[0].shape[split:]
    if any(sizes.same(size, 0) for size in (*shape, *batch, *window)):
        return list(inputs)
    tests = ((x >= 0) & (x <= shape[axis] - window[axis]) for axis, x in starts.items())
    fits = functools.reduce(operator.and_, tests, b.full(batch, True, dtypes.BOOL))
    if not (starts and (kinds := combine.kinds())) or sizes.same(sizes.product(batch), 1):
        return _one_by_one(b, inputs, starts, fits, updates, combine)
    partial = [
        axis for axis, (n, whole) in enumerate(zip(window, shape)) if not sizes.same(n, whole)
    ]
    span = window[: max([*starts, *partial]) + 1]
    if not all(sizes.same(window[axis], 1) for axis in starts):  # else `scatter` drops them
        starts = {axis: b.select(fits, x, -window[axis]) for axis, x in starts.items()}
    origin = b.zeros(batch, dtypes.INT32)
    cells = [_cells(b, starts.get(axis, origin), span, axis) for axis in range(len(span))]
    return [b.scatter(kind, x, update, *cells) for kind, x, update in zip(kinds, inputs, updates)]


def _one_by_one(
    b: OpBuilder,
    inputs: Sequence[Value],
    starts: Starts,
    fits: Value,
    updates: Sequence[Value],
    combine: ScalarFunction,
) -> list[Value]:
    count, window = fits.size, updates[0].shape[fits.rank :]

    def step(i: Value, *state: Value) -> list[Value]:
        def row(x: Value) -> Value:
            shape = x.shape[fits.rank :]
            rows = b.emit("reshape", [x], shape=(count, *shape))
            return b.reshape(b.dynamic_slice(rows, [i, *[0] * len(shape)], (1, *shape)), shape)

        corner = _corner({axis: row(x) for axis, x in starts.items()}, len(window))
        old = [b.dynamic_slice(x, corner, window) for x in state]
        new = combine(b, *old, *map(row, updates))
        changed = [b.select(row(fits), *pair) for pair in zip(new, old)]
        return [b.dynamic_update_slice(x, part, corner) for x, part in zip(state, changed)]

    if inputs[0].size == 0:
        return list(inputs)
    if sizes.same(count, 1):
        return step(b.const(0, dtypes.INT32), *inputs)
    return repeat(b, count, step, *inputs)
