"""Identities of arithmetic that hold for every input: NaN, infinities and both zeros too.

So `x * 0`, `x + 0.0`, `0 - x`, `x / c` and `(x + a) + b` on floats are left as they are.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.graph.model import Function, Node, Port
from headrace.graph.passes.editing import distinct, new_node
from headrace.ir import sizes
from headrace.optimize.inference import is_splat
from headrace.optimize.scope import Scope
from headrace.optimize.sweep import Sweep

# For each op, the operand that changes nothing, and the positions where it may stand.
_NEUTRAL: dict[str, tuple[float, tuple[int, ...]]] = {
    "Add": (-0.0, (0, 1)),
    "AddV2": (-0.0, (0, 1)),
    "Sub": (0.0, (1,)),
    "Mul": (1, (0, 1)),
    "Div": (1, (1,)),
    "RealDiv": (1, (1,)),
    "LogicalAnd": (1, (0, 1)),
    "LogicalOr": (0, (0, 1)),
}
_SMALLEST_MERGED_FACTOR = 2.0**-12


def simplify_algebra(function: Function, scope: Scope) -> Function:
    return Sweep(function, scope).run(lambda sweep, node: _RULES[node.op](sweep, node), _RULES)


def _is_all(value: Array | None, number: float) -> bool:
    # A complex product with one mixes the parts, so an infinity in one makes a NaN of the other.
    if value is None or not value.size or value.dtype.kind in "cO":
        return False
    elements = value.flat[:1] if is_splat(value) else value
    return elements.tobytes() == np.array(number).astype(value.dtype).tobytes() * elements.size


def _broadcasts_into(sweep: Sweep, small: Port, large: Port) -> bool:
    inner, outer = sweep.shapes[small].shape, sweep.shapes[large].shape
    if inner is None or outer is None or len(inner) > len(outer):
        return inner == ()
    return all(sizes.same(a, 1) or sizes.same(a, b) for a, b in zip(inner[::-1], outer[::-1]))


def _binary(sweep: Sweep, node: Node) -> None:
    neutral, positions = _NEUTRAL[node.op]
    for position in positions:
        operand, x = node.inputs[position], node.inputs[1 - position]
        if _is_all(sweep.value(operand), neutral) and _broadcasts_into(sweep, operand, x):
            if not sweep.may_change(node):
                sweep.forward(node, x, sweep.waits(node, position))
            return
    if node.op == "Mul":
        _merge_factors(sweep, node)
    elif node.op in ("Add", "AddV2", "Sub"):
        _absorb_negation(sweep, node)


def _drop_added_zero(sweep: Sweep, node: Node) -> None:
    """x + 0.0 differs from x only in the sign of a zero, which this op does not pass on."""
    inner = sweep.producer(node.inputs[0], "Add", "AddV2", "BiasAdd")
    if inner is None or sweep.may_change(node):
        return
    if _is_all(sweep.value(inner.inputs[1]), 0.0) and keeps_shape(sweep, inner, 0):
        controls = distinct(node.controls + sweep.waits(inner, 1))
        sweep.put(replace(node, inputs=inner.inputs[:1], controls=controls))


def _absorb_negation(sweep: Sweep, node: Node) -> None:
    """x + -y == x - y, and x - -y == x + y."""
    negation = sweep.producer(node.inputs[1], "Neg")
    if negation and not sweep.may_change(node) and node.attrs["T"].kind == "f":
        inputs, controls = (node.inputs[0], *negation.inputs), node.controls + negation.controls
        op = "Add" if node.op == "Sub" else "Sub"
        sweep.put(new_node(node.name, op, inputs, controls, T=node.attrs["T"]))


def _factor(sweep: Sweep, node: Node) -> tuple[int, Array] | None:
    for position in (1, 0):
        if (value := sweep.value(node.inputs[position])) is not None:
            return position, value
    return None


def _merge_factors(sweep: Sweep, node: Node) -> None:
    """(x * a) * b == x * (a * b), to rounding, where neither factor can make a number overflow."""
    if node.attrs["T"] not in (dtypes.FLOAT32, dtypes.FLOAT64) or sweep.may_change(node):
        return
    if not (outer := _factor(sweep, node)):
        return
    inner = sweep.producer(node.inputs[1 - outer[0]], "Mul")
    if not inner or not sweep.is_private(inner) or not (first := _factor(sweep, inner)):
        return
    a, b = first[1], outer[1]
    if (a.ndim and b.ndim and a.shape != b.shape) or is_splat(a) or is_splat(b):
        return
    if all(np.all((abs(x) <= 1) & (abs(x) >= _SMALLEST_MERGED_FACTOR)) for x in (a, b)):
        controls = sweep.waits(node, outer[0]) + sweep.waits(inner, first[0])
        factor = sweep.constant(node, "factor", np.asarray(a * b), sweep.waits(node, outer[0]))
        inputs = inner.inputs[1 - first[0]], factor
        sweep.put(replace(node, inputs=inputs, controls=distinct(controls)))


def _involution(sweep: Sweep, node: Node) -> None:
    """f(f(x)) == x."""
    if (inner := sweep.producer(node.inputs[0], node.op)) and not sweep.may_change(node):
        sweep.forward(node, inner.inputs[0], node.controls + inner.controls)


def _idempotent(sweep: Sweep, node: Node) -> None:
    """f(f(x)) == f(x)."""
    if sweep.producer(node.inputs[0], node.op):
        sweep.forward(node, node.inputs[0], node.controls)


def _holds_all(wide: DType, narrow: DType) -> bool:
    """Floats are left out: a conversion flushes denormals."""
    return narrow.kind in "biu" and wide.kind in "iu" and np.can_cast(narrow, wide)


def _cast(sweep: Sweep, node: Node) -> None:
    if sweep.may_change(node):
        return
    target = dtypes.name(node.attrs["DstT"])
    if dtypes.name(node.attrs["SrcT"]) == target:
        sweep.forward(node, node.inputs[0], node.controls)
    elif inner := sweep.producer(node.inputs[0], "Cast"):
        source = inner.attrs["SrcT"]
        if dtypes.name(source) == target and _holds_all(inner.attrs["DstT"], source):
            sweep.forward(node, inner.inputs[0], node.controls + inner.controls)


def _select(sweep: Sweep, node: Node) -> None:
    condition = sweep.value(node.inputs[0])
    if not (_is_all(condition, 1) or _is_all(condition, 0)) or sweep.may_change(node):
        return
    taken = 1 if _is_all(condition, 1) else 2
    if keeps_shape(sweep, node, taken):
        sweep.forward(node, node.inputs[taken], sweep.waits_for_inputs(node, but=taken))


def keeps_shape(sweep: Sweep, node: Node, position: int) -> bool:
    before, after = sweep.shapes[node.inputs[position]].shape, sweep.shapes[Port(node.name)].shape
    if before is None or after is None or sweep.shapes.can_fail(node.name):
        return False
    return sizes.same_shape(before, after)


def _sum_of_one(sweep: Sweep, node: Node) -> None:
    if len(node.inputs) == 1:
        sweep.forward(node, node.inputs[0], node.controls)


_RULES: dict[str, Callable[[Sweep, Node], None]] = {
    **dict.fromkeys(_NEUTRAL, _binary),
    **dict.fromkeys(("Neg", "LogicalNot", "Invert", "Conj"), _involution),
    **dict.fromkeys(("Relu", "Relu6", "Abs", "Floor", "Ceil"), _idempotent),
    **dict.fromkeys(("Select", "SelectV2"), _select),
    **dict.fromkeys(("Sigmoid", "Softmax", "Softplus", "Exp"), _drop_added_zero),
    "Cast": _cast,
    "AddN": _sum_of_one,
}
