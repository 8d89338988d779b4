"""Where TensorFlow's gradient of an op is not the derivative of the op's lowering.

A rule takes the node and its inputs, and gives a surrogate: a value whose derivative is
TensorFlow's gradient, whatever its own elements are. That of an elementwise op may instead list the
slope for each input. Only `to_jax` asks for them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from headrace import dtypes
from headrace.graph.model import Node
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.linalg.cholesky import cholesky
from headrace.ops.maths import activations
from headrace.ops.maths.quantization import fake, ranges
from headrace.ops.maths.special import gamma, integrals
from headrace.state.resources import CompositeValue

Rule = Callable[..., Value | list[Value] | None]
"""None stands for no gradient."""

R = TypeVar("R", bound=Rule)

_RULES: dict[str, Rule] = {}
_OVERRIDE = "_gradient_op_type"
# How the names of the ops start whose series and fractions JAX would differentiate to NaN.
_UNKNOWN = (
    "Bessel",
    "Igamma",
    "Betainc",
    "Zeta",
    "Polygamma",
    "Dawsn",
    "Expint",
    "Fresnel",
    "Spence",
)


def _rule(*ops: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        _RULES.update(dict.fromkeys(ops, function))
        return function

    return register


class Gradient:
    """Gives one node's outputs the gradient that TensorFlow has for it."""

    def __init__(self, node: Node, nodes: Mapping[str, Node], *, is_custom: bool) -> None:
        self._node = node
        op = node.attrs.get(_OVERRIDE, node.op)
        if op.startswith("PartitionedCall") or _is_swish(node, nodes):
            op = node.op  # such a gradient is the derivative
        is_plain = op == node.op and not (
            is_custom or op.startswith(("PreventGradient", *_UNKNOWN))
        )
        self._rule = _RULES.get(op) if is_plain else _pass_through if op == "Identity" else None
        self._refusal = ""
        if not (is_plain or self._rule):
            kind = "a custom gradient" if is_custom or op != node.op else "no gradient here"
            where = f"node {node.name!r} ({node.op})"
            self._refusal = f"{where} has {kind}, so JAX cannot differentiate it"

    @property
    def is_derivative(self) -> bool:
        return not (self._rule or self._refusal)

    def attached(self, b: OpBuilder, inputs: Sequence[Any], output: Any) -> Any:
        if isinstance(output, CompositeValue):
            return output.with_parts([self.attached(b, [x], x) for x in output.parts()])
        if not _varies(output):
            return output
        if not self._rule:
            sources = list(filter(_varies, inputs))
        elif (surrogate := self._rule(b, self._node, *map(b.dereference, inputs))) is None:
            sources = []
        else:
            if isinstance(surrogate, list):
                sources = [x for pair in zip(map(b.dereference, inputs), surrogate) for x in pair]
            else:
                sources = [surrogate]
            sources = [b.broadcast_to(b.convert(x, output.dtype), output.shape) for x in sources]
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


@_rule("StopGradient", "Sign", "Range", "LinSpace")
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


@_rule("ComplexAbs")
def _complex_abs(b: OpBuilder, node: Node, z: Value) -> Value:
    is_zero = b.equal(z, 0)
    return b.select(is_zero, 0, b.abs(b.select(is_zero, 1, z)))


@_rule("Softplus")
def _softplus(b: OpBuilder, node: Node, x: Value) -> Value:
    return _relu(b, node, x) + b.log1p(b.exp(b.select(x > 0, -x, x)))


# An infinity in the side of a selection that is not taken would make the derivative NaN.


@_rule("Elu", "Selu")
def _exponential(b: OpBuilder, node: Node, x: Value) -> Value:
    unit = activations.elu if node.op == "Elu" else activations.selu
    scale = 1 if node.op == "Elu" else activations.SELU_SCALE
    return b.select(x < 0, unit(b, b.select(x < 0, x, -1)), scale * x)


def _unless_zero(b: OpBuilder, test: Value, x: Value, y: Value) -> Value:
    """`x / y`, but 0 where `test` is."""
    return b.select(b.equal(test, 0), 0, x / b.select(b.equal(test, 0), 1, y))


@_rule("DivNoNan", "Xdivy")
def _guarded_division(b: OpBuilder, node: Node, x: Value, y: Value) -> Value:
    return _unless_zero(b, y if node.op == "DivNoNan" else x, x, y)


@_rule("MulNoNan")
def _guarded_product(b: OpBuilder, node: Node, x: Value, y: Value) -> list[Value]:
    return [y, b.select(b.equal(y, 0) & b.not_equal(x - x, 0), 0, x)]


@_rule("Xlogy", "Xlog1py")
def _guarded_logarithm(b: OpBuilder, node: Node, x: Value, y: Value) -> list[Value]:
    logarithm, argument = (b.log(y), y) if node.op == "Xlogy" else (b.log1p(y), y + 1)
    # JAX would multiply an infinite slope by the zero tangent of an `x` that is held fixed.
    return [
        b.select(b.equal(x, 0) & b.equal(argument, 0), 0, logarithm),
        _unless_zero(b, x, x, argument),
    ]


@_rule("Asinh")
def _asinh(b: OpBuilder, node: Node, x: Value) -> list[Value]:
    return [1 / b.sqrt(1 + x * x)]


@_rule("Lgamma", "Digamma")
def _gamma(b: OpBuilder, node: Node, x: Value) -> list[Value]:
    is_first = node.op == "Lgamma"
    return [gamma.digamma(b, x) if is_first else gamma.polygamma(b, b.const(1, x.dtype), x)]


@_rule("Erfinv")
def _erfinv(b: OpBuilder, node: Node, x: Value) -> list[Value]:
    y = integrals.erfinv(b, x)
    return [math.sqrt(math.pi) / 2 * b.exp(y * y)]


@_rule("Ndtri")
def _ndtri(b: OpBuilder, node: Node, p: Value) -> list[Value]:
    y = integrals.ndtri(b, p)
    return [math.sqrt(2 * math.pi) * b.exp(y * y / 2)]


@_rule("Cholesky")
def _cholesky(b: OpBuilder, node: Node, matrix: Value) -> Value:
    """It reads one triangle, but TensorFlow shares the gradient between the two."""
    symmetric = (matrix + b.conj(b.move_axis(matrix, matrix.rank - 1, matrix.rank - 2))) / 2
    return cholesky(b, b.emit("with_gradient", [matrix, symmetric], refusal=""))
