"""Move constants into TF1 loops and branches, in place of the Enter or Switch that brings each."""

from __future__ import annotations

from dataclasses import replace

from headrace import dtypes
from headrace.dtypes import Array
from headrace.graph.model import Function, Node, Port
from headrace.graph.passes.editing import new_node
from headrace.optimize.scope import Scope
from headrace.optimize.sweep import Sweep

_MAX_COPIED_ELEMENTS = 64


def move_constants_in(function: Function, scope: Scope) -> Function:
    if not scope.work.has(function, ("Enter", "Switch")):
        return function
    return Sweep(function, scope).run(_Mover().visit)


class _Mover:
    def __init__(self) -> None:
        self._pivots: dict[Port, str] = {}
        """By predicate, a Switch on it that takes it as its data too."""

    def visit(self, sweep: Sweep, node: Node) -> None:
        if node.op == "Switch":
            self._switch(sweep, node)
        elif sweep.waits_for_all(node) and len(node.inputs) > 1:
            _take_constants_directly(sweep, node)

    def _switch(self, sweep: Sweep, node: Node) -> None:
        data, predicate = node.inputs
        if node.controls or sweep.value(predicate) is not None:
            return
        if data == predicate:
            self._pivots.setdefault(predicate, node.name)
        source = sweep.producer(data, "Const")
        sides = [port for side in (0, 1) if sweep.uses[port := Port(node.name, side)]]
        value = sweep.value(data) if source else None
        if source is None or value is None or sweep.nodes[predicate.node].op == "LoopCond":
            return
        if value.size > _MAX_COPIED_ELEMENTS and (len(sides) > 1 or not sweep.is_private(source)):
            return
        if predicate not in self._pivots:
            pivot = new_node(sweep.fresh(node, "pivot"), "Switch", [predicate] * 2, T=dtypes.BOOL)
            self._pivots[predicate] = sweep.put(pivot).node
        for port in sides:
            side = sweep.anchor(Port(self._pivots[predicate], port.output), dtypes.BOOL)
            sweep.aliases[port] = sweep.constant(node, "constant", value, source.controls + side)


def _entering_constant(sweep: Sweep, port: Port) -> Array | None:
    """The value, if it is a constant that every iteration gets and that waits for nothing."""
    is_private, start = True, port
    while (enter := sweep.producer(port, "Enter")) and enter.attrs["is_constant"]:
        if enter.controls:
            return None
        is_private &= sweep.is_private(enter)
        port = enter.inputs[0]
    source = sweep.producer(port, "Const")
    if port == start or source is None or source.controls or (value := sweep.value(port)) is None:
        return None
    is_private &= sweep.is_private(source)
    return value if is_private or value.size <= _MAX_COPIED_ELEMENTS else None


def _take_constants_directly(sweep: Sweep, node: Node) -> None:
    values = [_entering_constant(sweep, port) for port in node.inputs]
    others = [i for i, value in enumerate(values) if value is None]
    if not others or len(others) == len(values):
        return
    # Any other input of the node is in its frame, and is there whenever the node runs.
    position = min(others, key=lambda i: not sweep.is_anchor(node.inputs[i]))
    if sweep.is_reference(node.inputs[position]):
        return
    frame = sweep.anchor(node.inputs[position], sweep.behaviour(node).inputs[position])
    inputs = (
        port if value is None else sweep.constant(node, "constant", value, frame)
        for port, value in zip(node.inputs, values)
    )
    sweep.put(replace(node, inputs=tuple(inputs)))
