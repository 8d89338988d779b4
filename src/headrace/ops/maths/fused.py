"""The fused matrix product that TensorFlow's graph optimiser leaves in some saved graphs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.maths import activations
from headrace.ops.maths.products import bias_add, matmul
from headrace.ops.registry import lowering


def _approximate_gelu(b: OpBuilder, x: Value) -> Value:
    return x * 0.5 * (b.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


_ACTIVATIONS: dict[str, Callable[[OpBuilder, Value], Value]] = {
    "Elu": activations.elu,
    "GeluApproximate": _approximate_gelu,
    "GeluExact": lambda b, x: x * 0.5 * b.erfc(x * -math.sqrt(0.5)),
    "Identity": lambda b, x: x,
    "Relu": activations.relu,
    "Relu6": activations.relu6,
    "Sigmoid": OpBuilder.logistic,
    "Tanh": OpBuilder.tanh,
    "_FusedHardSwish": lambda b, x: x * b.clip(x + 3, 0, 6) / 6,
    "_MklSwish": lambda b, x: x * b.logistic(x),
}


def activate(b: OpBuilder, name: str, x: Value, leak: float = 0) -> Value:
    """An activation by the name that a fused op gives it."""
    if name == "LeakyRelu":
        return activations.leaky_relu(b, x, alpha=leak)
    if name not in _ACTIVATIONS:
        raise UnimplementedError(f"a fusion with {name} is not supported")
    return _ACTIVATIONS[name](b, x)


def _validate(*, fused_ops: Sequence[str], num_args: int) -> None:
    if not fused_ops:
        raise InvalidArgumentError("it must have at least one fused op")
    first, *rest = fused_ops
    if first != "BiasAdd" or len(rest) > 1 or set(rest) - {"Add", "LeakyRelu", *_ACTIVATIONS}:
        raise UnimplementedError(f"the fusion {list(fused_ops)} is not supported")
    if num_args != 1 + rest.count("Add"):
        raise InvalidArgumentError(f"{num_args} arguments do not fit {list(fused_ops)}")


@lowering("_FusedMatMul", validate=_validate)
def fused_matmul(
    b: OpBuilder,
    x: Value,
    y: Value,
    args: list[Value],
    *,
    transpose_a: bool,
    transpose_b: bool,
    fused_ops: Sequence[str],
    leakyrelu_alpha: float,
) -> Value:
    product = matmul(b, b.widen(x), b.widen(y), transpose_a=transpose_a, transpose_b=transpose_b)
    result = bias_add(b, product, b.widen(args[0]))
    if fused_ops[-1] == "Add":
        result = result + b.widen(args[1])
    elif len(fused_ops) > 1:
        result = activate(b, fused_ops[-1], result, leakyrelu_alpha)
    return b.convert(result, x.dtype)
