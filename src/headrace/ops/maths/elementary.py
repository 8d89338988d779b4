"""Signs, rounding, roots, exponentials and logarithms."""

from __future__ import annotations

from headrace import dtypes
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import rounded_once
from headrace.ops.registry import lowering

_PRIMITIVES = {
    "Abs": "abs",
    "Ceil": "ceil",
    "ComplexAbs": "abs",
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
