"""Tensors made from a few numbers: fills, ranges and one-hot codes."""

from __future__ import annotations

import math

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import (
    as_indices,
    count_of,
    require_countable,
    require_rank,
    size_from,
)
from headrace.ops.arrays.shapes import shape_input
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering

_TENSORS = {"T": lambda dtype: dtype not in (dtypes.VARIANT, dtypes.RESOURCE)}


def _scalar(b: OpBuilder, x: Value, name: str) -> Value:
    """Old graphs give a vector of one for a scalar."""
    if x.rank > 1 or x.size != 1:
        raise InvalidArgumentError(f"{name} must be a scalar, but has shape {list(x.shape)}")
    return b.reshape(x, ())


@lowering("Fill")
def fill(b: OpBuilder, dims: Value, value: Value) -> Value:
    return b.broadcast_to(_scalar(b, value, "value"), shape_input(b, dims))


@lowering("Empty")
def empty(b: OpBuilder, shape: Value, *, dtype: DType) -> Value:
    return b.zeros(b.sizes(require_rank(shape, 1, "shape")), dtype)


@lowering("ZerosLike", types=_TENSORS)
def zeros_like(b: OpBuilder, x: Value) -> Value:
    return b.zeros(x.shape, x.dtype)


@lowering("OnesLike")
def ones_like(b: OpBuilder, x: Value) -> Value:
    return b.full(x.shape, 1, x.dtype)


@lowering("Range")
def range_(b: OpBuilder, start: Value, limit: Value, delta: Value) -> Value:
    start, limit, delta = (_scalar(b, x, "a bound or step") for x in (start, limit, delta))
    if dtypes.is_integer(start.dtype):
        count = _whole_steps(_distance(b, start, limit), b.size(delta))
    else:
        count = _float_steps(b, start, limit, delta)
    return start + b.iota(count, start.dtype) * delta


def _distance(b: OpBuilder, start: Value, limit: Value) -> Size:
    # The length of `range(i, i + n)` is known in a loop over i.
    if limit.op == "add" and start in limit.operands:
        return b.size(limit.operands[limit.operands[0] is start])
    return b.size(limit) - b.size(start)


def _whole_steps(distance: Size, delta: Size) -> Size:
    if delta < 0:
        distance, delta = -distance, -delta
    if delta < 1 or distance < 0:
        raise InvalidArgumentError("steps of delta must lead from start to limit")
    return sizes.ceildiv(distance, delta)


def _float_steps(b: OpBuilder, start: Value, limit: Value, delta: Value) -> Size:
    first, last, step = (_as_size(b, x) for x in (start, limit, delta))
    if not (first is None or last is None or step is None or sizes.is_static([first, last, step])):
        return _whole_steps(last - first, step)
    if b.computes_sizes and any(x.constant is None for x in (start, limit, delta)):
        count = b.convert(b.ceil((limit - start) / delta), dtypes.FLOAT64)
        leads = b.select(delta > 0, start <= limit, (delta < 0) & (start >= limit))
        problem = "steps of delta must lead from start to limit"
        b.check(leads & (count < 2.0**63), problem)
        return size_from(b, b.convert(count, dtypes.INT64))
    low, high, stride = (b.array(x) for x in (start, limit, delta))
    with np.errstate(all="ignore"):
        steps = float((high - low) / stride)
    if not 0 <= steps < 2**63:
        raise InvalidArgumentError(f"steps of {stride} do not lead from {low} to {high}")
    return math.ceil(steps)


def _as_size(b: OpBuilder, x: Value) -> Size | None:
    """The whole number that a float is known to be, so that a range up to a size stays symbolic."""
    if x.constant is not None:
        return int(x.constant) if float(x.constant).is_integer() else None
    if x.op == "convert" and dtypes.is_integer(x.operands[0].dtype) and x.dtype.itemsize > 2:
        return b.size(x.operands[0])
    return None


@lowering("LinSpace")
def lin_space(b: OpBuilder, start: Value, stop: Value, num: Value) -> Value:
    count = require_countable(count_of(b, num, "num"), "points")
    if count < 1:
        raise InvalidArgumentError("num must be positive")
    first, last = b.widen(require_rank(start, 0, "start")), b.widen(require_rank(stop, 0, "stop"))
    index = b.iota(count)
    step = (last - first) / b.const(count - 1, first.dtype)
    points = b.select(index < count - 1, first + step * b.convert(index, first.dtype), last)
    return b.convert(b.select(index > 0, points, first), start.dtype)


@lowering("OneHot")
def one_hot(
    b: OpBuilder, indices: Value, depth: Value, on_value: Value, off_value: Value, *, axis: int
) -> Value:
    if axis < -1:
        raise InvalidArgumentError(f"axis must be -1 or more, but is {axis}")
    hot = b.expand_dims(as_indices(b, indices), axis)
    shape = list(hot.shape)
    shape[axis] = count_of(b, depth, "depth")
    on, off = require_rank(on_value, 0, "on_value"), require_rank(off_value, 0, "off_value")
    return b.select(b.equal(hot, b.positions(shape, axis, hot.dtype)), on, off)
