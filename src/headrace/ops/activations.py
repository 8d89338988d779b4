"""Activation functions and their gradients."""

from __future__ import annotations

from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


@lowering("Relu")
def relu(b: OpBuilder, features: Value) -> Value:
    return b.maximum(features, 0)


@lowering("Softplus")
def softplus(b: OpBuilder, features: Value) -> Value:
    x = b.widen(features)
    # log(1 + exp(x)) overflows for large x; here the exponent is never positive.
    return b.convert(b.maximum(x, 0) + b.log1p(b.exp(-b.abs(x))), features.dtype)
