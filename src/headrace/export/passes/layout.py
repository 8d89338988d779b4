"""Cancel transposes, reshapes and the other ops that only move elements."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from headrace.export.passes.algebra import keeps_shape
from headrace.graph.model import Function, Node, Port
from headrace.graph.passes.editing import distinct, new_node
from headrace.ir.sizes import Sym
from headrace.optimize.scope import Scope
from headrace.optimize.sweep import Sweep

_RESHAPES = "Reshape", "ExpandDims", "Squeeze"
_UNARY = "Relu", "Relu6", "Elu", "LeakyRelu", "Sigmoid", "Tanh", "Abs", "Neg", "Exp", "Square"
# With the position of the data. If one of these keeps the shape, it keeps every element in place.
_KEEP_ORDER = {
    **dict.fromkeys((*_RESHAPES, "Slice", "Tile", "Pad", "PadV2", "BroadcastTo", "EnsureShape"), 0),
    "StridedSlice": 0,
    "Split": 1,
}


def cancel_moves(function: Function, scope: Scope) -> Function:
    return Sweep(function, scope).run(_cancel, {*_RULES, *_KEEP_ORDER})


def _cancel(sweep: Sweep, node: Node) -> None:
    if sweep.may_change(node):
        return
    if rule := _RULES.get(node.op):
        rule(sweep, node)
    node = sweep.nodes[node.name]
    if node.op == "StridedSlice":
        strides = sweep.value(node.inputs[3])
        if strides is None or (strides < 1).any():
            return
    if node.op in _KEEP_ORDER and len(sweep.behaviour(node).outputs) == 1:
        position = _KEEP_ORDER[node.op]
        if keeps_shape(sweep, node, position):
            sweep.forward(node, node.inputs[position], sweep.waits_for_inputs(node, but=position))


def _order(sweep: Sweep, transpose: Node | None) -> list[int] | None:
    value = sweep.value(transpose.inputs[1]) if transpose else None
    if value is None or value.ndim != 1 or sorted(value.tolist()) != list(range(value.size)):
        return None
    return list(value.tolist())


def _transpose(sweep: Sweep, node: Node) -> None:
    """Two transposes are one, also with an element-wise op between them."""
    if (order := _order(sweep, node)) is None:
        return
    x, controls = node.inputs[0], sweep.waits(node, 1)
    between = sweep.producer(x, *_UNARY)
    if between and not sweep.is_private(between):
        between = None
    inner = sweep.producer(between.inputs[0] if between else x, "Transpose")
    first = _order(sweep, inner)
    if inner and first is not None and len(first) == len(order):
        order = [first[axis] for axis in order]
        x, controls = inner.inputs[0], controls + sweep.waits(inner, 1)
        if between:
            x = sweep.put(replace(between, name=sweep.fresh(node, between.op), inputs=(x,)))
    shape = sweep.shapes[x].shape
    # Even a transpose that moves nothing checks the rank.
    if order == sorted(order) and shape is not None and len(shape) == len(order):
        sweep.forward(node, x, controls)
    elif x != node.inputs[0]:
        permutation = np.array(order, node.attrs["Tperm"])
        inputs = x, sweep.constant(node, "perm", permutation, sweep.waits(node, 1))
        sweep.put(replace(node, inputs=inputs, controls=distinct(controls)))


def _matmul(sweep: Sweep, node: Node) -> None:
    """A product transposes its operands itself."""
    inputs, attrs, controls = list(node.inputs), dict(node.attrs), node.controls
    for position, flag in enumerate(("transpose_a", "transpose_b")):
        inner = sweep.producer(inputs[position], "Transpose")
        if inner and _order(sweep, inner) == [1, 0]:
            inputs[position], attrs[flag] = inner.inputs[0], not attrs[flag]
            controls += sweep.waits(inner, 1)
    if tuple(inputs) != node.inputs:
        sweep.put(Node(node.name, node.op, tuple(inputs), distinct(controls), attrs))


def _reshape(sweep: Sweep, node: Node) -> None:
    """Only the last of several reshapes counts, and a single open size can be written as -1."""
    shape = sweep.shapes[Port(node.name)].shape
    if shape is None or sweep.shapes.can_fail(node.name):
        return
    target = [-1 if isinstance(size, Sym) else size for size in shape]
    if target.count(-1) > 1 or (-1 in target and 0 in target):
        return
    x, controls = node.inputs[0], sweep.waits_for_inputs(node, but=0)
    inner = sweep.producer(x, *_RESHAPES)
    if inner and not sweep.shapes.can_fail(inner.name):
        x, controls = inner.inputs[0], controls + sweep.waits_for_inputs(inner, but=0)
    elif node.op != "Reshape" or sweep.value(node.inputs[1]) is not None:
        return
    # The edge from the data puts the constant in the right frame.
    frame = sweep.anchor(x, node.attrs["T"]) if sweep.is_guarded(node.name) else ()
    dtype = np.dtype(np.int32 if max(target, default=0) < 1 << 31 else np.int64)
    inputs = x, sweep.constant(node, "shape", np.array(target, dtype), frame)
    sweep.put(new_node(node.name, "Reshape", inputs, controls, T=node.attrs["T"], Tshape=dtype))


def _concat(sweep: Sweep, node: Node) -> None:
    """A concatenation takes over the parts of another along the same axis."""
    axis = sweep.value(node.inputs[-1])
    inputs, controls = list[Port](), node.controls
    for port in node.inputs[:-1]:
        inner = sweep.producer(port, "ConcatV2")
        inner_axis = sweep.value(inner.inputs[-1]) if inner else None
        is_alike = axis is not None and inner_axis is not None and np.array_equal(axis, inner_axis)
        if inner and is_alike and sweep.is_private(inner) and len(inner.inputs) < 64:
            inputs += inner.inputs[:-1]
            controls += sweep.waits(inner, len(inner.inputs) - 1)
        else:
            inputs.append(port)
    if len(inputs) >= len(node.inputs):
        attrs = {**node.attrs, "N": len(inputs)}
        sweep.put(Node(node.name, node.op, (*inputs, node.inputs[-1]), distinct(controls), attrs))


_RULES: dict[str, Callable[[Sweep, Node], None]] = {
    **dict.fromkeys(_RESHAPES, _reshape),
    "Transpose": _transpose,
    "MatMul": _matmul,
    "ConcatV2": _concat,
}
