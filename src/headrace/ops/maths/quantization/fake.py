"""Ops that round floats to the levels that a quantised model would have.

A last-place difference before the rounding moves a result by a whole level, so these keep
TensorFlow's order of operations and its precision.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import require_same_shape, round_half_away
from headrace.ops.registry import lowering


class _Grid(NamedTuple):
    """A range, moved a little so that zero is one of its levels."""

    low: Value
    high: Value
    step: Value
    inverse_step: Value
    is_unset: Value


def nudge(b: OpBuilder, low: Value, high: Value, num_bits: int, narrow_range: bool) -> _Grid:
    first, last = int(narrow_range), (1 << num_bits) - 1
    step = (high - low) / (last - first)
    zero = round_half_away(b, b.clip(first - low / step, first, last))
    inverse_step, is_unset = (last - first) / (high - low), b.equal(low, 0) & b.equal(high, 0)
    return _Grid((first - zero) * step, (last - zero) * step, step, inverse_step, is_unset)


def _snap(b: OpBuilder, x: Value, grid: _Grid, *, by_division: bool = False) -> Value:
    zero = b.floor(-grid.low * grid.inverse_step + 0.5)
    offset = b.maximum(b.minimum(x, grid.high), grid.low) - grid.low
    level = offset / grid.step if by_division else offset * grid.inverse_step
    return b.select(grid.is_unset, 0, b.floor(level - zero + 0.5) * grid.step)


def _where(b: OpBuilder, condition: Value, gradients: Value) -> Value:
    return gradients * b.convert(condition, gradients.dtype)


def _validate_bits(*, num_bits: int) -> None:
    if not 2 <= num_bits <= 16:
        raise InvalidArgumentError(f"num_bits must be between 2 and 16, not {num_bits}")


def _validate_range(*, min: float, max: float, num_bits: int) -> None:
    _validate_bits(num_bits=num_bits)
    if not min < max:
        raise InvalidArgumentError(f"min has to be smaller than max, but they are {min} and {max}")


def _fixed_grid(b: OpBuilder, low: float, high: float, num_bits: int, narrow_range: bool) -> _Grid:
    return nudge(b, b.const(np.float32(low)), b.const(np.float32(high)), num_bits, narrow_range)


@lowering("FakeQuantWithMinMaxArgs", validate=_validate_range)
def fake_quant_args(
    b: OpBuilder, x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool
) -> Value:
    return _snap(b, x, _fixed_grid(b, min, max, num_bits, narrow_range))


@lowering("FakeQuantWithMinMaxArgsGradient", validate=_validate_range)
def fake_quant_args_gradient(
    b: OpBuilder,
    gradients: Value,
    x: Value,
    *,
    min: float,
    max: float,
    num_bits: int,
    narrow_range: bool,
) -> Value:
    grid = _fixed_grid(b, min, max, num_bits, narrow_range)
    return _where(b, (x >= grid.low) & (x <= grid.high), b.reshape(gradients, x.shape))


def _check_bounds(b: OpBuilder, x: Value, low: Value, high: Value) -> None:
    require_same_shape(low, high)
    if "PerChannel" not in b.node_op:
        require_rank(low, 0, "min")
    elif not x.rank or low.shape != x.shape[-1:]:
        shapes = f"{list(low.shape)} does not fit the last axis of {list(x.shape)}"
        raise InvalidArgumentError(f"a range of shape {shapes}")


@lowering("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel", validate=_validate_bits)
def fake_quant_vars(
    b: OpBuilder, x: Value, low: Value, high: Value, *, num_bits: int, narrow_range: bool
) -> Value:
    _check_bounds(b, x, low, high)
    return _snap(b, x, nudge(b, low, high, num_bits, narrow_range), by_division=not low.rank)


@lowering(
    "FakeQuantWithMinMaxVarsGradient",
    "FakeQuantWithMinMaxVarsPerChannelGradient",
    validate=_validate_bits,
)
def fake_quant_vars_gradient(
    b: OpBuilder,
    gradients: Value,
    x: Value,
    low: Value,
    high: Value,
    *,
    num_bits: int,
    narrow_range: bool,
) -> tuple[Value, Value, Value]:
    require_same_shape(gradients, x)
    _check_bounds(b, x, low, high)
    grid = nudge(b, low, high, num_bits, narrow_range)

    def total_where(condition: Value) -> Value:
        total = b.sum(_where(b, condition, gradients), range(x.rank - low.rank))
        return b.select(grid.is_unset, 0, total)

    inside = grid.is_unset | ((x >= grid.low) & (x <= grid.high))
    return _where(b, inside, gradients), total_where(x < grid.low), total_where(x > grid.high)
