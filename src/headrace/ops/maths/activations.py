"""Activation functions and their gradients."""

from __future__ import annotations

from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import require_same_shape, rounded_once
from headrace.ops.registry import lowering

SELU_SCALE = 1.0507009873554805
_SELU_LIMIT = 1.7580993408473768  # the scale times alpha


@lowering("Relu")
def relu(b: OpBuilder, features: Value) -> Value:
    return b.maximum(features, 0)


@lowering("ReluGrad")
def relu_grad(b: OpBuilder, gradients: Value, features: Value) -> Value:
    require_same_shape(gradients, features)
    # A product and not a selection, so that a gradient that is not finite gives NaN.
    return gradients * b.convert(features > 0, gradients.dtype)


@lowering("Relu6")
def relu6(b: OpBuilder, features: Value) -> Value:
    return b.clip(features, 0, 6)


@lowering("Relu6Grad")
def relu6_grad(b: OpBuilder, gradients: Value, features: Value) -> Value:
    require_same_shape(gradients, features)
    return gradients * b.convert((features > 0) & (features < 6), gradients.dtype)


@lowering("LeakyRelu")
def leaky_relu(b: OpBuilder, features: Value, *, alpha: float) -> Value:
    return b.select(features > 0, features, features * alpha)


@lowering("LeakyReluGrad")
def leaky_relu_grad(b: OpBuilder, gradients: Value, features: Value, *, alpha: float) -> Value:
    require_same_shape(gradients, features)
    return b.select(features > 0, gradients, gradients * alpha)


@lowering("Elu")
@rounded_once
def elu(b: OpBuilder, features: Value) -> Value:
    return b.select(features < 0, b.expm1(features), features)


@lowering("EluGrad")
@rounded_once
def elu_grad(b: OpBuilder, gradients: Value, outputs: Value) -> Value:
    require_same_shape(gradients, outputs)
    return b.select(outputs < 0, (outputs + 1) * gradients, gradients)


@lowering("Selu")
@rounded_once
def selu(b: OpBuilder, features: Value) -> Value:
    return b.select(features < 0, _SELU_LIMIT * b.expm1(features), SELU_SCALE * features)


@lowering("SeluGrad")
@rounded_once
def selu_grad(b: OpBuilder, gradients: Value, outputs: Value) -> Value:
    require_same_shape(gradients, outputs)
    return gradients * b.select(outputs >= 0, SELU_SCALE, outputs + _SELU_LIMIT)


@lowering("Softplus")
@rounded_once
def softplus(b: OpBuilder, features: Value) -> Value:
    # log(1 + exp(x)) overflows for large x; here the exponent is never positive.
    return b.maximum(features, 0) + b.log1p(b.exp(-b.abs(features)))


@lowering("SoftplusGrad")
@rounded_once
def softplus_grad(b: OpBuilder, gradients: Value, features: Value) -> Value:
    require_same_shape(gradients, features)
    return gradients / (1 + b.exp(-features))


@lowering("Softsign")
@rounded_once
def softsign(b: OpBuilder, features: Value) -> Value:
    return features / (1 + b.abs(features))


@lowering("SoftsignGrad")
@rounded_once
def softsign_grad(b: OpBuilder, gradients: Value, features: Value) -> Value:
    require_same_shape(gradients, features)
    denominator = 1 + b.abs(features)
    return gradients / (denominator * denominator)
