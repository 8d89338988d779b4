"""Picking elements by index."""

from __future__ import annotations

import functools
import operator

from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.shaping import normalize_axis
from headrace.ops.arrays.checks import (
    as_indices,
    check_range,
    coordinates,
    is_empty,
    require_min_rank,
    require_rank,
    require_shape,
    validate_policy,
)
from headrace.ops.arrays.selection import flat_positions
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


def gather_along(b: OpBuilder, params: Value, indices: Value, axis: int, batch: int = 0) -> Value:
    """The first `batch` axes of `params` and `indices` run together."""
    axis = normalize_axis(axis, require_min_rank(params, 1, "params").rank)
    if not 0 <= batch <= min(axis, indices.rank):
        problem = f"batch_dims is {batch}, with axis {axis} and indices of rank {indices.rank}"
        raise InvalidArgumentError(problem)
    require_shape(indices.shape[:batch], params.shape[:batch], "the batch of indices")
    indices = as_indices(b, indices)
    work = sizes.product(params.shape[batch:axis] + params.shape[axis + 1 :])
    check_range(b, indices, params.shape[axis], work=work)
    rows = [b.positions(indices.shape, i, indices.dtype) for i in range(batch)]
    taken = b.gather(b.move_axis(params, axis, batch), *rows, indices, in_range=True)
    picked, end = indices.rank, indices.rank + axis - batch
    order = [*range(batch), *range(picked, end), *range(batch, picked), *range(end, taken.rank)]
    return b.transpose(taken, order)


@lowering("Gather")
def gather(b: OpBuilder, params: Value, indices: Value) -> Value:
    return gather_along(b, params, indices, 0)


@lowering("GatherV2")
def gather_v2(
    b: OpBuilder, params: Value, indices: Value, axis: Value, *, batch_dims: int
) -> Value:
    batch = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    return gather_along(b, params, indices, b.integer(require_rank(axis, 0, "axis")), batch)


@lowering("GatherNd", validate=validate_policy)
def gather_nd(
    b: OpBuilder, params: Value, indices: Value, *, bad_indices_policy: str = ""
) -> Value:
    require_min_rank(params, 1, "params")
    if require_min_rank(indices, 1, "indices").shape[-1] > params.rank:
        shapes = f"{list(indices.shape)} reach past the last axis of {list(params.shape)}"
        raise InvalidArgumentError(f"indices of shape {shapes}")
    if (flat := flat_positions(b, indices, params)) is not None:
        return b.gather(b.reshape(params, [params.size]), flat, in_range=True)
    has_source = ~is_empty(b, params.size) | is_empty(b, sizes.product(indices.shape[:-1]))
    b.check(has_source, "cannot gather from an empty tensor")
    at = coordinates(b, indices)
    if not at:
        return b.broadcast_to(params, indices.shape[:-1] + params.shape)
    if bad_indices_policy == "IGNORE":
        inside = ((index >= 0) & (index < size) for index, size in zip(at, params.shape))
        valid = functools.reduce(operator.and_, inside)
        taken = b.gather(params, *at, in_range=True)  # there is an element to clamp to
        valid = b.reshape(valid, valid.shape + (1,) * (taken.rank - valid.rank))
        return b.select(valid, taken, b.zeros((), params.dtype))
    for axis, index in enumerate(at):
        check_range(b, index, params.shape[axis], f"along axis {axis}, index")
    return b.gather(params, *at, in_range=True)
