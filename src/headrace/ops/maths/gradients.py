"""Gradients of elementary functions, from the function's result `y` and its gradient `dy`.

The two need only have as many elements. A zero gradient outweighs a pole.
"""

from __future__ import annotations

from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import rounded_once
from headrace.ops.registry import lowering


@lowering("TanhGrad")
@rounded_once
def tanh_grad(b: OpBuilder, y: Value, dy: Value) -> Value:
    return b.reshape(dy, y.shape) * (1 - y * y)


@lowering("SigmoidGrad")
@rounded_once
def sigmoid_grad(b: OpBuilder, y: Value, dy: Value) -> Value:
    return b.reshape(dy, y.shape) * (y * (1 - y))


@lowering("ReciprocalGrad", "InvGrad")
@rounded_once
def reciprocal_grad(b: OpBuilder, y: Value, dy: Value) -> Value:
    y, dy = b.conj(y), b.reshape(dy, y.shape)
    return b.select(b.equal(dy, 0), 0, -(y * y) * dy)


@lowering("SqrtGrad")
@rounded_once
def sqrt_grad(b: OpBuilder, y: Value, dy: Value) -> Value:
    y, dy = b.conj(y), b.reshape(dy, y.shape)
    return b.select(b.equal(dy, 0), 0, 0.5 * dy / y)


@lowering("RsqrtGrad")
@rounded_once
def rsqrt_grad(b: OpBuilder, y: Value, dy: Value) -> Value:
    y, dy = b.conj(y), b.reshape(dy, y.shape)
    return b.select(b.equal(dy, 0), 0, -0.5 * (dy * y) * (y * y))
