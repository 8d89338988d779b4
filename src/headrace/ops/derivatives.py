"""Where TensorFlow's gradient of an op is not the derivative of the op's lowering.

A rule takes the node and its inputs, and gives a surrogate: a value whose derivative is
TensorFlow's gradient, whatever its own elements are. Only `to_jax` asks for them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from headrace import dtypes
from headrace.graph.model import Node
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.maths import activations
from headrace.ops.maths.quantization import fake, ranges
from headrace.ops.resources import Bundle

Rule = Callable[..., Value | None]
"""None stands for no gradient."""

R = TypeVar("R", bound=Rule)

_RULES: dict[str, Rule] = {}
_OVERRIDE = "_gradient_op_type"


def _rule(*ops: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        _RULES.update(dict.fromkeys(ops, function))
        return function

    return register


class Gradient:
    """Gives one node's outputs the gradient that TensorFlow has for it."""

    def __init__(self, node: Node, nodes: Mapping[str, Node]) -> None:
        self._node = node
        op = node.attrs.get(_OVERRIDE, node.op)
        if op.startswith("PartitionedCall") or _is_swish(node, nodes):
            op = node.op  # such a gradient is the derivative
        is_plain = op == node.op and op != "PreventGradient"
        self._rule = _pass_through if op == "Identity" and not is_plain else None
        self._rule = self._rule or (_RULES.get(op) if is_plain else None)
        self._refusal = ""
        if not (is_plain or self._rule):
            kind = "forbids a" if op == "PreventGradient" else "has a custom"
            self._refusal = f"node {node.name!r} {kind} gradient, so JAX cannot differentiate it"

    @property
    def is_derivative(self) -> bool:
        return not (self._rule or self._refusal)

    def attached(self, b: OpBuilder, inputs: Sequence[Any], output: Any) -> Any:
        if isinstance(output, Bundle):
            return output.with_parts([self.attached(b, [x], x) for x in output.parts()])
        if not _varies(output):
            return output
        if not self._rule:
            sources = list(filter(_varies, inputs))
        elif (surrogate := self._rule(b, self._node, *map(b.dereference, inputs))) is None:
            sources = []
        else:
            sources = [b.broadcast_to(b.convert(surrogate, output.dtype), output.shape)]
        return b.emit("with_gradient", [output, *sources], refusal=self._refusal)


def _varies(x: Any) -> bool:
    is_real = isinstance(x, Value) and (dtypes.is_float(x.dtype) or dtypes.is_complex(x.dtype))
    return is_real and x.constant is None


def _is_swish(node: Node, nodes: Mapping[str, Node]) -> bool:
    """`tf.nn.silu` has a custom gradient only to save memory. It is `x * sigmoid(beta * x)`."""
    if node.op != "IdentityN" or len(node.inputs) != 3:
        return False
    result, x, beta = node.inputs
    product = nodes[result.node]
    if product.op != "Mul" or product.inputs[0] != x:
        return False
    gate = nodes[product.inputs[1].node]
    scaled = nodes[gate.inputs[0].node] if gate.op == "Sigmoid" else gate
    return gate.op == "Sigmoid" and scaled.op == "Mul" and scaled.inputs == (beta, x)


@_rule("StopGradient")
def _nothing(b: OpBuilder, node: Node, *_: Value) -> None:
    return None


@_rule("QuantizeAndDequantize", "QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3")
def _pass_through(b: OpBuilder, node: Node, x: Value, *_: Value) -> Value:
    return x


@_rule("QuantizeAndDequantizeV4")
def _inside_range(b: OpBuilder, node: Node, x: Value, low: Value, high: Value) -> Value:
    return b.select(ranges.is_inside(b, x, low, high, node.attrs["axis"]), x, 0)


@_rule("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def _straight_through(b: OpBuilder, node: Node, x: Value, *bounds: Value) -> Value:
    attrs = node.attrs
    low, high = bounds or (b.const(attrs[name], x.dtype) for name in ("min", "max"))
    grid = fake.nudge(b, low, high, attrs["num_bits"], attrs["narrow_range"])
    clipped = b.select(x < grid.low, low, b.select(x > grid.high, high, x))
    return b.select(grid.is_unset, x, clipped)


# At a tie JAX gives each side half, and TensorFlow gives one side all.


@_rule("Maximum")
def _maximum(b: OpBuilder, node: Node, x: Value, y: Value) -> Value:
    return b.select(x >= y, x, y)


@_rule("Minimum")
def _minimum(b: OpBuilder, node: Node, x: Value, y: Value) -> Value:
    return b.select(x <= y, x, y)


@_rule("ClipByValue")
def _clip(b: OpBuilder, node: Node, x: Value, low: Value, high: Value) -> Value:
    return b.select(x < low, low, b.select(x > high, high, x))


@_rule("Relu")
def _relu(b: OpBuilder, node: Node, x: Value) -> Value:
    return b.select(x > 0, x, 0)


@_rule("Relu6")
def _relu6(b: OpBuilder, node: Node, x: Value) -> Value:
    return b.select((x > 0) & (x < 6), x, 0)


@_rule("Abs")
def _abs(b: OpBuilder, node: Node, x: Value) -> Value:
    return b.select(x > 0, x, b.select(x < 0, -x, 0))


@_rule("Softplus")
def _softplus(b: OpBuilder, node: Node, x: Value) -> Value:
    return _relu(b, node, x) + b.log1p(b.exp(b.select(x > 0, -x, x)))


# An infinity in the side of a selection that is not taken would make the derivative NaN.


@_rule("Elu", "Selu")
def _exponential(b: OpBuilder, node: Node, x: Value) -> Value:
    unit = activations.elu if node.op == "Elu" else activations.selu
    scale = 1 if node.op == "Elu" else activations.SELU_SCALE
    return b.select(x < 0, unit(b, b.select(x < 0, x, -1)), scale * x)


@_rule("DivNoNan")
def _div_no_nan(b: OpBuilder, node: Node, x: Value, y: Value) -> Value:
    return b.select(b.equal(y, 0), 0, x / b.select(b.equal(y, 0), 1, y))
