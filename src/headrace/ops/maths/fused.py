"""The fused matrix product that TensorFlow's graph optimiser leaves in some saved graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.maths import activations
from headrace.ops.maths.products import bias_add, matmul
from headrace.ops.registry import lowering

_ACTIVATIONS: dict[str, Callable[[OpBuilder, Value], Value]] = {
    "Elu": activations.elu,
    "Relu": activations.relu,
    "Relu6": activations.relu6,
    "Sigmoid": OpBuilder.logistic,
    "Tanh": OpBuilder.tanh,
}


def _validate(*, fused_ops: Sequence[str], num_args: int) -> None:
    if not fused_ops:
        raise InvalidArgumentError("it must have at least one fused op")
    first, *rest = fused_ops
    if first != "BiasAdd" or len(rest) > 1 or set(rest) - {"LeakyRelu", *_ACTIVATIONS}:
        raise UnimplementedError(f"the fusion {list(fused_ops)} is not supported")
    if num_args != 1:
        raise InvalidArgumentError(f"it takes one extra argument, the bias, and not {num_args}")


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
    if fused_ops[-1] == "LeakyRelu":
        result = activations.leaky_relu(b, result, alpha=leakyrelu_alpha)
    elif len(fused_ops) > 1:
        result = _ACTIVATIONS[fused_ops[-1]](b, result)
    return b.convert(result, x.dtype)
