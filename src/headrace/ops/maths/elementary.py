"""Signs, rounding, roots, exponentials and logarithms."""

from __future__ import annotations

import math

from headrace import dtypes
from headrace.ir.core import Value
from headrace.ir.real_math import signed_bits
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import piecewise, rounded_once
from headrace.ops.registry import lowering

_PRIMITIVES = {
    "Abs": "abs",
    "Ceil": "ceil",
    "Cos": "cos",
    "Erf": "erf",
    "Erfc": "erfc",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "Invert": "not",
    "Log": "log",
    "Log1p": "log1p",
    "LogicalNot": "not",
    "Neg": "neg",
    "Rint": "round",
    "Sigmoid": "logistic",
    "Sin": "sin",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}


def _define(op: str, primitive: str) -> None:
    @lowering(op)
    def apply_primitive(b: OpBuilder, x: Value) -> Value:
        return b.elementwise(primitive, x)


for _op, _primitive in _PRIMITIVES.items():
    _define(_op, _primitive)


@lowering("Round")
def round_to_even(b: OpBuilder, x: Value) -> Value:
    return x if dtypes.is_integer(x.dtype) else b.round(x)


@lowering("Square")
def square(b: OpBuilder, x: Value) -> Value:
    return x * x


@lowering("Reciprocal", "Inv")
def reciprocal(b: OpBuilder, x: Value) -> Value:
    return 1 / x


@lowering("Rsqrt")
@rounded_once
def rsqrt(b: OpBuilder, x: Value) -> Value:
    return 1 / b.sqrt(x)


@lowering("Sign")
def sign(b: OpBuilder, x: Value) -> Value:
    if dtypes.is_complex(x.dtype):
        size = b.abs(x)
        return b.select(b.equal(size, 0), 0, b.complex(b.real(x) / size, b.imag(x) / size))
    return b.select(x > 0, 1, b.select(x < 0, -1, b.abs(x)))


@lowering("NextAfter")
def next_after(b: OpBuilder, x: Value, target: Value) -> Value:
    bits = signed_bits(b, x)
    outwards = ~((target > x) ^ (x > 0))
    stepped = b.bitcast(b.select(outwards, bits + 1, bits - 1), x.dtype)
    least = b.bitcast((signed_bits(b, target) & dtypes.lowest(bits.dtype)) | 1, x.dtype)
    return piecewise(
        b,
        (b.is_nan(x) | b.is_nan(target), math.nan),
        (b.equal(x, target), target),
        (b.equal(x, 0), least),
        otherwise=stepped,
    )


@lowering("Xlogy")
@rounded_once
def x_log_y(b: OpBuilder, x: Value, y: Value) -> Value:
    return b.select(b.equal(x, 0), x, x * b.log(y))


@lowering("Xlog1py")
@rounded_once
def x_log1p_y(b: OpBuilder, x: Value, y: Value) -> Value:
    return b.select(b.equal(x, 0), x, x * b.log1p(y))


@lowering("Xdivy")
def x_div_y(b: OpBuilder, x: Value, y: Value) -> Value:
    return b.select(b.equal(x, 0), x, x / y)
