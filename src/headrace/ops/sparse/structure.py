"""Moving the entries of sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence

from headrace.dtypes import BOOL, INT64
from headrace.errors import InvalidArgumentError, OpInternalError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine
from headrace.ir.shaping import normalize_axis
from headrace.ops.arrays.checks import count_of
from headrace.ops.arrays.grouping import sort_by_group
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering
from headrace.ops.sparse.entries import (
    Sparse,
    index_at,
    ordered,
    require_parts,
    sparse_tensor,
    union,
)

_HIGHEST = 2**63 - 1


def _element_count(shape: Span[int], skipped: int) -> int:
    count, is_empty = 1, False
    for axis, size in enumerate(shape):
        if axis == skipped:
            continue
        if size < 0:
            raise InvalidArgumentError(f"a size cannot be {size}")
        if count > _HIGHEST // max(size, 1):
            raise InvalidArgumentError("the sizes multiply beyond int64")
        count, is_empty = count * max(size, 1), is_empty or size == 0
    return 0 if is_empty else count


@routine
def _reshape(
    indices: Span[int],
    count: int,
    old: Span[int],
    wanted: Span[int],
    moved: Vector[int],
    new: Vector[int],
) -> None:
    inferred = -1
    for axis, size in enumerate(wanted):
        inferred = axis if size == -1 else inferred
    total, given = _element_count(old, -1), _element_count(wanted, inferred)
    if total != given if inferred < 0 else given == 0 or total % given != 0:
        raise InvalidArgumentError(f"cannot reshape {total} elements by sizes that give {given}")
    new.extend(wanted)
    if inferred >= 0:
        new[inferred] = total // given
    if old == new:
        moved.extend(indices)
        return
    if count > 0 and total == 0:
        raise InvalidArgumentError("a tensor with no elements can have no entries")
    moved.resize(count * len(new))
    for entry in range(count if len(new) else 0):
        offset = 0
        for axis, index in enumerate(index_at(indices, len(old), entry)):
            offset = offset * old[axis] + index
        sign, rest = -1 if offset < 0 else 1, abs(offset)  # C divides towards zero
        for axis in range(len(new) - 1, 0, -1):
            moved[entry * len(new) + axis], rest = sign * (rest % new[axis]), rest // new[axis]
        moved[entry * len(new)] = sign * rest


@lowering("SparseReshape")
def reshape(b: OpBuilder, indices: Value, shape: Value, new_shape: Value) -> tuple[Value, Value]:
    require_rank(2, indices=indices)
    require_rank(1, shape=shape, new_shape=new_shape)
    if indices.shape[1] != shape.size:
        raise InvalidArgumentError(f"indices of shape {list(indices.shape)} do not suit {shape}")
    old, wanted, count = b.sizes(shape), b.sizes(new_shape), indices.shape[0]
    if sizes.same_shape(old, wanted):
        if any(sizes.low(size) < 0 for size in old):
            b.check(b.all(shape >= 0), "the sparse tensor's shape has a negative size")
        return indices, shape
    operands = indices, b.const(count, INT64), shape, new_shape
    moved, new = b.routine(_reshape, *operands, shapes=[[count, len(wanted)], [len(wanted)]])
    # What was known of a size stays known.
    known = [b.const(n, INT64) if sizes.low(n) >= 0 else new[i] for i, n in enumerate(wanted)]
    return moved, b.stack(known) if known else new


@lowering("SparseReorder")
def reorder(b: OpBuilder, indices: Value, values: Value, shape: Value) -> tuple[Value, Value]:
    return ordered(b, sparse_tensor(b, indices, values, shape))[:2]


@routine
def _fill_rows(
    rows: Span[int],
    row_count: int,
    new_rows: Vector[int],
    sources: Vector[int],
    is_empty: Vector[bool],
    destinations: Vector[int],
) -> None:
    """The source of a new entry is the position after all the old ones."""
    order: Vector[int] = Vector(INT64)
    splits: Vector[int] = Vector(INT64)
    sort_by_group(rows, row_count, order, splits)
    destinations.resize(len(rows))
    for row in range(row_count):
        is_empty.append(splits[row] == splits[row + 1])
        if is_empty[row]:
            sources.append(len(rows))
        for position in range(splits[row], splits[row + 1]):
            destinations[order[position]] = len(sources)
            sources.append(order[position])
        new_rows.resize(len(sources), row)


def _fill_empty_rows(
    b: OpBuilder, indices: Value, values: Value, row_count: Value, default: Value
) -> tuple[Value, Value, Value, Value]:
    require_rank(0, default_value=default)
    shapes = None, None, [count_of(b, row_count, "the count of rows")], values.shape
    rows, sources, *rest = b.routine(_fill_rows, indices[:, 0], row_count, shapes=shapes)
    others = b.gather(b.pad(indices[:, 1:], [0, 0], [1, 0]), sources)
    new_indices = b.concat([b.shaped(rows, [sources.size, 1]), others], 1)
    return new_indices, b.gather(b.concat([values, default[None]]), sources), rest[0], rest[1]


@lowering("SparseFillEmptyRows")
def fill_empty_rows(
    b: OpBuilder, indices: Value, values: Value, shape: Value, default: Value
) -> tuple[Value, ...]:
    require_parts(indices, values, shape)
    if shape.size == 0:
        raise InvalidArgumentError("a sparse scalar has no rows")
    return _fill_empty_rows(b, indices, values, shape[0], default)


@lowering("RaggedFillEmptyRows")
def ragged_fill_empty_rows(
    b: OpBuilder, row_ids: Value, values: Value, nrows: Value, default: Value
) -> tuple[Value, ...]:
    require_rank(1, value_rowids=row_ids)
    require_parts(row_ids[:, None], values, nrows[None])
    indices, *rest = _fill_empty_rows(b, row_ids[:, None], values, nrows, default)
    return indices[:, 0], *rest


@lowering("SparseConcat")
def concat(
    b: OpBuilder, indices: list[Value], values: list[Value], shapes: list[Value], *, concat_dim: int
) -> Sparse:
    parts = [sparse_tensor(b, *each) for each in zip(indices, values, shapes)]
    rank = parts[0].rank
    if any(part.rank != rank for part in parts):
        raise InvalidArgumentError("the sparse tensors must have the same rank")
    axis = normalize_axis(concat_dim, rank)
    is_along = b.equal(b.iota(rank), axis)
    moved, offset = [], b.zeros([rank], INT64)
    for part in parts:
        fits = b.all(is_along | b.equal(part.shape, shapes[0]))
        b.check(fits, f"the shapes may differ only along axis {axis}")
        moved.append(part.indices + offset)
        offset += b.select(is_along, part.shape, 0)
    shape = b.select(is_along, offset, shapes[0])
    return ordered(b, Sparse(b.concat(moved), b.concat(values), shape))


def _slice(b: OpBuilder, whole: Sparse, start: Value, size: Value) -> Sparse:
    moved = whole.indices - start
    kept = b.nonzero(b.reduce("and", (moved >= 0) & (moved < size), [1]))
    shape = b.minimum(size, b.maximum(whole.shape - start, 0))
    return sparse_tensor(b, moved, whole.values, shape).take(kept)


@lowering("SparseSlice")
def sparse_slice(
    b: OpBuilder, indices: Value, values: Value, shape: Value, start: Value, size: Value
) -> Sparse:
    whole = sparse_tensor(b, indices, values, shape)
    if not shape.shape == start.shape == size.shape:
        raise InvalidArgumentError(f"start and size must each have {shape.size} elements")
    return _slice(b, whole, start, size)


@lowering("SparseSliceGrad")
def slice_gradient(
    b: OpBuilder, gradient: Value, indices: Value, start: Value, kept_indices: Value
) -> Value:
    require_rank(1, backprop_val_grad=gradient, input_start=start)
    require_rank(2, input_indices=indices, output_indices=kept_indices)
    if kept_indices.shape != (gradient.size, start.size):
        raise InvalidArgumentError("the gradient does not suit the slice's indices")
    moved = kept_indices + start
    is_given = values_at(b, moved, indices, b.full(indices.shape[:1], True, BOOL))
    b.check(b.all(is_given), "the slice has an entry that its input lacks", error=OpInternalError)
    return values_at(b, indices, moved, gradient)


def values_at(b: OpBuilder, indices: Value, known_indices: Value, values: Value) -> Value:
    """A sparse tensor's elements at `indices`."""
    merged, wanted, known = union(b, indices, known_indices)
    spread = b.scatter("set", b.zeros(merged.shape[:1], values.dtype), values, known, in_range=True)
    return b.gather(spread, wanted, in_range=True)


@lowering("SparseSplit")
def split(
    b: OpBuilder, split_dim: Value, indices: Value, values: Value, shape: Value, *, num_split: int
) -> list[Sequence[Value]]:
    require_rank(0, split_dim=split_dim)
    whole = sparse_tensor(b, indices, values, shape).require_inside()
    axis = normalize_axis(b.integer(split_dim), whole.rank)
    extent, is_along = shape[axis], b.equal(b.iota(whole.rank), axis)
    b.check(extent >= num_split, f"cannot split a size of {{}} into {num_split} parts", extent)
    parts, start = [], b.const(0, INT64)
    for number in range(num_split):
        size = extent // num_split + b.convert(extent % num_split > number, INT64)
        parts.append(
            _slice(b, whole, b.select(is_along, start, 0), b.select(is_along, size, shape))
        )
        start += size
    return list(zip(*parts))
