"""Remove the nodes that only pass a value on."""

from __future__ import annotations

from dataclasses import replace

from headrace.graph.control_flow import SWITCH
from headrace.graph.model import Function, Node, Port
from headrace.graph.passes.editing import distinct, identity, rewired
from headrace.graph.traversal import pruned
from headrace.optimize.behaviour import COPIES
from headrace.optimize.scope import Scope
from headrace.optimize.sweep import MAX_CONTROLS, Sweep


def remove_identities(function: Function, scope: Scope) -> Function:
    return _hand_names_up(Sweep(function, scope).run(_bypass), scope)


def _bypass(sweep: Sweep, node: Node) -> None:
    if node.inputs and sweep.waits_for_all(node):
        node = _take_over_controls(sweep, node)
    if node.op == "IdentityN":
        _untie(sweep, node)
    elif node.op in COPIES and not node.controls and not sweep.is_reference(node.inputs[0]):
        if node.op == "Snapshot" and sweep.may_change(node):
            return
        # Converters look for this Identity on each side of a Switch, and it has to stay anyway.
        if sweep.nodes[node.inputs[0].node].op not in SWITCH or node.name not in sweep.awaited:
            sweep.aliases[Port(node.name)] = node.inputs[0]


def _take_over_controls(sweep: Sweep, node: Node) -> Node:
    """Skip an Identity that is there for its control inputs, by waiting for them instead."""
    inputs, controls = list(node.inputs), list(node.controls)
    for position, port in enumerate(inputs):
        copy = sweep.producer(port, "Identity")
        if copy is None or not copy.controls or sweep.is_reference(copy.inputs[0]):
            continue
        is_last = copy.name not in sweep.awaited and sweep.uses[port] * len(copy.controls) <= 4
        if is_last and len(controls) < MAX_CONTROLS:
            inputs[position] = copy.inputs[0]
            controls += copy.controls
    new = rewired(node, inputs, controls)
    if new is not node:
        sweep.put(new)
    return new


def _untie(sweep: Sweep, node: Node) -> None:
    """An IdentityN also makes each output wait for all inputs."""
    if len(node.inputs) == 1:
        sweep.put(identity(node.name, node.inputs[0], node.attrs["T"][0], node.controls))
        return
    if node.controls or len(node.inputs) > MAX_CONTROLS:
        return
    for position, port in enumerate(node.inputs):
        others = [i for i, each in enumerate(node.inputs) if each != port]
        if sweep.is_reference(port) or not all(sweep.is_anchor(node.inputs[i]) for i in others):
            continue
        if sweep.implied([port]).issuperset(sweep.waits(node, *others)):
            sweep.aliases[Port(node.name, position)] = port


def _hand_names_up(function: Function, scope: Scope) -> Function:
    """An Identity that is there for its name gives the name to the node before it."""
    view = Sweep(function, scope)
    renamed: dict[str, Node] = {}
    for name in function.control_results if view.pinned else ():
        copy = function.nodes[name]
        if copy.op != "Identity" or not view.behaviour(copy).is_valid:
            continue
        source = function.nodes[copy.inputs[0].node]
        behaviour = view.behaviour(source)
        is_movable = (behaviour.kernel or source.op == "Const") and len(behaviour.outputs) == 1
        if not is_movable or source.name in view.pinned or source.name in renamed:
            continue
        if view.is_private(source) or not (name in scope.fed or copy.controls):
            controls = distinct(c for c in source.controls + copy.controls if c != source.name)
            # A node that read a reference variable must not do so any later.
            if not (copy.controls and view.may_change(source)):
                renamed[source.name] = replace(source, name=name, controls=controls)
    if not renamed:
        return function
    names = {old: node.name for old, node in renamed.items()}
    moved = {node.name: node for node in renamed.values()}
    nodes = {
        name: rewired(
            node,
            (Port(names[p.node]) if p.node in names else p for p in node.inputs),
            (names.get(control, control) for control in node.controls),
        )
        for name, node in (function.nodes | moved).items()
        if name not in names
    }
    return pruned(replace(function, nodes=nodes))
