"""The greatest elements of rows, and searches in sorted rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.sizes import Size, Sym
from headrace.ops.arrays.checks import count_of, require_min_rank, require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering

_FEW_BOUNDARIES = 32
"""Up to this many, comparing with all of them is quicker than a binary search."""


def _extremes(b: OpBuilder, x: Value, count: Size, *, greatest: bool) -> tuple[Value, Value]:
    """The first `count` of each row in order, and their positions. Of equals, the earlier wins."""
    keys = b.widen(require_min_rank(x, 1, "the input"))
    if greatest:
        keys = ~keys if dtypes.is_integer(x.dtype) else -keys
    positions = b.argsort(keys, count)
    return b.take_along_axis(x, positions, -1, in_range=True), positions


@lowering("TopK")
def top_k(b: OpBuilder, x: Value, *, k: int) -> tuple[Value, Value]:
    return _extremes(b, x, k, greatest=True)


@lowering("TopKV2")
def top_k_v2(b: OpBuilder, x: Value, k: Value, *, index_type: DType) -> tuple[Value, Value]:
    """With `sorted=False` any order is allowed, so this one serves too."""
    values, positions = _extremes(b, x, count_of(b, k, "k"), greatest=True)
    return values, b.convert(positions, index_type)


@lowering("ApproxTopK")
def approx_top_k(
    b: OpBuilder,
    x: Value,
    *,
    k: int,
    reduction_dimension: int,
    recall_target: float,
    is_max_k: bool,
    reduction_input_size_override: int,
    aggregate_to_topk: bool,
) -> tuple[Value, Value]:
    """Exact, as TensorFlow's is on a CPU."""
    if not 0 < recall_target <= 1:
        raise InvalidArgumentError(f"recall_target must be in (0, 1], but is {recall_target}")
    rows = b.move_axis(x, reduction_dimension, -1)
    if not aggregate_to_topk:
        tile = 1024 if x.rank == 1 else 128
        k = _candidates(int(rows.shape[-1]), reduction_input_size_override, tile, k, recall_target)
    values, positions = (
        b.move_axis(result, -1, reduction_dimension)
        for result in _extremes(b, rows, k, greatest=is_max_k)
    )
    return values, positions


def _candidates(size: int, override: int, tile: int, k: int, recall: float) -> int:
    """How many results a TPU leaves: it halves a row's tiles for as long as the recall allows."""
    if size <= tile:
        return size
    if 0 <= override < size:
        raise InvalidArgumentError(f"reduction_input_size_override is less than {size}")
    if k == 1:
        return tile
    if recall == 1:
        return size
    needed = min(max(int((1 - k) / math.log(recall)), tile), size)
    halvings = (max(size, override) // needed).bit_length() - 1
    return math.ceil(math.ceil(size / tile) / 2**halvings) * tile if halvings else size


@lowering("NthElement")
def nth_element(b: OpBuilder, x: Value, n: Value, *, reverse: bool) -> Value:
    return _extremes(b, x, count_of(b, n, "n") + 1, greatest=reverse)[0][..., -1]


@lowering("InTopK", "InTopKV2")
def in_top_k(
    b: OpBuilder, predictions: Value, targets: Value, given: Value | None = None, *, k: int = 0
) -> Value:
    batch, classes = require_rank(predictions, 2, "predictions").shape
    require_shape(targets.shape, [batch], "targets")
    limit = b.const(k, dtypes.INT64) if given is None else require_rank(given, 0, "k")
    chosen = b.take_along_axis(predictions, targets[:, None], 1)
    better = b.sum(b.convert(predictions > chosen, dtypes.INT32), [1])
    is_finite = b.reduce("and", b.abs(predictions) < np.inf, [1])
    is_class = (targets >= 0) & (targets < classes)
    return is_class & is_finite & (b.convert(better, limit.dtype) < limit)


def _bisect(b: OpBuilder, values: Value, size: Size, lies_after: Callable[[Value], Value]) -> Value:
    """For each value, the first of `size` positions that it does not lie after."""

    def halve(low: Value, high: Value) -> list[Value]:
        middle = low + ((high - low) >> 1)
        after = lies_after(middle) & (low < high)
        return [b.select(after, middle + 1, low), b.select(after, high, middle)]

    bounds = [b.zeros(values.shape, dtypes.INT32), b.full(values.shape, size, dtypes.INT32)]
    if isinstance(size, Sym):
        return b.while_loop(
            lambda left, *_: left > 0,
            lambda left, low, high: [left >> 1, *halve(low, high)],
            [b.const(size, dtypes.INT32), *bounds],
        )[1]
    for _ in range(size.bit_length()):
        bounds = halve(*bounds)
    return bounds[0]


@lowering("LowerBound", "UpperBound")
def search_sorted(b: OpBuilder, rows: Value, values: Value, *, out_type: DType) -> Value:
    batch, size = require_rank(rows, 2, "sorted_inputs").shape
    require_shape(values.shape[:-1], [batch], "the batch of values")
    is_lower = b.node_op == "LowerBound"

    def lies_after(position: Value) -> Value:
        element = b.take_along_axis(rows, position, 1)
        return element < values if is_lower else ~(values < element)

    return b.convert(_bisect(b, values, size, lies_after), out_type)


def _validate_boundaries(*, boundaries: list[float]) -> None:
    if any(later < earlier for earlier, later in pairwise(boundaries)):
        raise InvalidArgumentError("the boundaries must be sorted")


@lowering("Bucketize", validate=_validate_boundaries)
def bucketize(b: OpBuilder, x: Value, *, boundaries: list[float]) -> Value:
    values = x if x.dtype == dtypes.FLOAT64 else b.convert(x, dtypes.FLOAT32)
    edges = b.const(np.array(boundaries, np.float32), values.dtype)
    # A NaN is below no boundary, so it falls in the last bucket.
    if len(boundaries) > _FEW_BOUNDARIES:
        return _bisect(b, values, len(boundaries), lambda at: ~(values < b.gather(edges, at)))
    return b.sum(b.convert(~(values[..., None] < edges), dtypes.INT32), [-1])
