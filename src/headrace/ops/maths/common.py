"""What the elementwise ops share: precision, shape checks and small formulas."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir.builder import Builder
from headrace.ir.core import Operand, Value
from headrace.ops.builder import OpBuilder

Formula = Callable[..., Value]


def rounded_once(formula: Formula) -> Formula:
    """Compute half types in float32 from the inputs to the result."""

    @functools.wraps(formula)
    def widened(b: OpBuilder, *inputs: Value, **attrs: Any) -> Value:
        return b.convert(formula(b, *map(b.widen, inputs), **attrs), inputs[0].dtype)

    return widened


def in_double(formula: Formula) -> Formula:
    """Compute in float64, for a formula whose terms cancel."""

    @functools.wraps(formula)
    def widened(b: OpBuilder, *inputs: Value) -> Value:
        doubles = (b.convert(x, dtypes.FLOAT64) for x in inputs)
        return b.convert(formula(b, *doubles), inputs[0].dtype)

    return widened


def require_same_shape(*values: Value) -> None:
    for value in values[1:]:
        if value.shape != values[0].shape:
            shapes = f"{list(values[0].shape)} and {list(value.shape)}"
            raise InvalidArgumentError(f"the inputs must have one shape, but have {shapes}")


def is_finite(b: OpBuilder, x: Value) -> Value:
    return b.abs(x) < math.inf


def truncate(b: OpBuilder, x: Value) -> Value:
    return b.select(x < 0, b.ceil(x), b.floor(x))


def piecewise(b: OpBuilder, *pieces: tuple[Value, Operand], otherwise: Value) -> Value:
    """The value that goes with the first condition that holds."""
    for condition, value in reversed(pieces):
        otherwise = b.select(condition, value, otherwise)
    return otherwise


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. The constant term comes first."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def round_half_away(b: OpBuilder, x: Value) -> Value:
    """C's `round`."""
    size = b.abs(x)
    whole = b.floor(size)
    rounded = b.select(size - whole >= 0.5, whole + 1, whole)
    return b.select(x < 0, -rounded, rounded)


def adjoint_of(b: Builder, x: Value) -> Value:
    return b.conj(b.move_axis(x, -1, -2))


def along(b: OpBuilder, vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor."""
    return b.reshape(vector, (*vector.shape, *[1] * (rank - 1 - axis)))
