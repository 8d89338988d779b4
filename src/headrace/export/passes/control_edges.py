"""Remove control edges that say nothing new, and the nodes that only such edges need."""

from __future__ import annotations

from dataclasses import replace

from headrace.graph.control_flow import ENTER, SWITCH
from headrace.graph.model import ARGUMENT, Function, Node
from headrace.graph.passes.editing import const, distinct, rewired
from headrace.graph.traversal import descendants
from headrace.optimize.scope import Scope
from headrace.optimize.shapes import Shapes
from headrace.optimize.sweep import MAX_CONTROLS, Sweep

_MAX_COPIED_ELEMENTS = 64


def remove_control_edges(function: Function, scope: Scope) -> Function:
    if not any(node.controls for node in function.nodes.values()):
        return function
    return Sweep(function, scope).run(_Thinning(function, scope).visit)


class _Thinning:
    def __init__(self, function: Function, scope: Scope) -> None:
        self._idle = _idle_nodes(function, scope)
        self._in_frames = descendants(function.nodes.values(), lambda node: node.op in ENTER)

    def visit(self, sweep: Sweep, node: Node) -> None:
        if node.controls and (sweep.waits_for_all(node) or sweep.behaviour(node).calls):
            node = _without_implied(sweep, node)
        if node.inputs and node.name not in self._in_frames and sweep.waits_for_all(node):
            node = _with_free_constants(sweep, node)
        if (node.name in self._idle or node.op == "Const") and all(
            map(sweep.is_anchor, node.inputs)
        ):
            sources = sweep.waits_for_inputs(node)
            sources = distinct(c for s in sources for c in sweep.control_aliases.get(s, (s,)))
            if len(sources) <= (2 if node.op == "NoOp" else MAX_CONTROLS):
                sweep.control_aliases[node.name] = sources


def _idle_nodes(function: Function, scope: Scope) -> set[str]:
    """Those that cannot fail, have no effect, and give no value that is needed."""
    shapes, behaviours = Shapes(function.nodes, scope), scope.work.behaviours
    needed = {*(port.node for port in function.results), *function.control_results}
    idle = set()
    for name, node in reversed(function.nodes.items()):
        is_plain = name not in needed and node.op != ARGUMENT and behaviours.of(node).kernel
        if is_plain and not shapes.can_fail(name):
            idle.add(name)
        else:
            needed.update(port.node for port in node.inputs)
    return idle


def _without_implied(sweep: Sweep, node: Node) -> Node:
    controls = node.controls
    if node.op == "Const":  # an argument is there before anything runs
        controls = tuple(name for name in controls if sweep.nodes[name].op != ARGUMENT)
    implied = sweep.implied(node.inputs) if sweep.waits_for_all(node) else set()
    if 1 < len(controls) <= 4 * MAX_CONTROLS:
        for source in map(sweep.nodes.__getitem__, controls):
            if sweep.waits_for_all(source):
                implied |= sweep.implied(source.inputs, source.controls)
    new = rewired(node, node.inputs, (name for name in controls if name not in implied))
    if new is not node:
        sweep.put(new)
    return new


def _with_free_constants(sweep: Sweep, node: Node) -> Node:
    """A constant need not wait for what the node's other inputs have waited for."""
    constants = [sweep.producer(port, "Const") for port in node.inputs]
    if node.op in SWITCH or not any(each and each.controls for each in constants):
        return node
    implied = sweep.implied((p for p, c in zip(node.inputs, constants) if not c), node.controls)
    inputs = list(node.inputs)
    for position, each in enumerate(constants):
        if each and each.controls and implied.issuperset(each.controls):
            value = sweep.value(inputs[position])
            if value is not None and (value.size <= _MAX_COPIED_ELEMENTS or sweep.is_private(each)):
                inputs[position] = sweep.put(const(sweep.fresh(each, "free"), value))
    if tuple(inputs) != node.inputs:
        sweep.put(node := replace(node, inputs=tuple(inputs)))
    return node
