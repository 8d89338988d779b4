"""What the conversions of loops and of conditionals share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.graph.control_flow import ENTER, FRAMES, MERGE, NEXT_ITERATION, SWITCH
from headrace.graph.model import ARGUMENT, Function, Node, Port
from headrace.graph.passes.editing import (
    UniqueNames,
    distinct,
    follow,
    identity,
    port_dtype,
    rewired,
)
from headrace.graph.traversal import predecessors, pruned, topological_order

_IDLE_OPS = frozenset({ARGUMENT, "Const", "Identity", "NoOp", "RefIdentity"})


def constant(name: str, value: int, dtype: DType, controls: tuple[str, ...] = ()) -> Node:
    array = np.array(value, dtype)
    array.flags.writeable = False
    return Node(name, "Const", (), controls, {"dtype": dtype, "value": array})


def forwarding(original: Node, name: str, port: Port, controls: tuple[str, ...] = ()) -> Node:
    """An identity in place of a control flow node. It keeps a reference if that node did."""
    op = "RefIdentity" if original.op.startswith("Ref") else "Identity"
    return Node(name, op, (port,), distinct(controls), {"T": original.attrs["T"]})


def scalar_check(name: str, predicate: Port, controls: tuple[str, ...] = ()) -> Node:
    """If and While take a predicate of any shape, where a Switch fails."""
    return Node(name, "EnsureShape", (predicate,), controls, {"T": dtypes.BOOL, "shape": ()})


def dependency(port: Port, nodes: Mapping[str, Node], names: UniqueNames, added: list[Node]) -> str:
    """A node that is live just when `port` is, to hang a control edge on. May add to `added`."""
    if nodes[port.node].op not in SWITCH | {FRAMES}:
        return port.node
    added.append(identity(names.claim(f"{port.node}/side"), port, port_dtype(nodes, port)))
    return added[-1].name


class Constants:
    """Finds the Const behind a tensor, so that a body can have its own copy."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self._copies: dict[Port, Port] = {}
        for node in nodes.values():
            if node.op in SWITCH:
                self._copies[Port(node.name, 0)] = self._copies[Port(node.name, 1)] = node.inputs[0]
            elif (node.op == "Identity" and node.inputs) or is_loop_constant(node):
                self._copies[Port(node.name)] = node.inputs[0]

    def behind(self, port: Port) -> Node | None:
        node = self._nodes.get(follow(self._copies, port).node)
        return node if node is not None and node.op == "Const" else None


def is_loop_constant(node: Node) -> bool:
    return node.op in ENTER and bool(node.attrs["is_constant"])


def is_loop_merge(node: Node, nodes: Mapping[str, Node]) -> bool:
    return node.op in MERGE and any(nodes[port.node].op in NEXT_ITERATION for port in node.inputs)


def without_idle_controls(function: Function) -> Function:
    """Drop the control edges that order nothing. Most of them placed a node in a branch or loop."""
    idle = set(function.arguments)
    nodes = {}
    for node in topological_order(function):
        if node.op in _IDLE_OPS and idle.issuperset(predecessors(node)):
            idle.add(node.name)
        controls = (name for name in node.controls if name not in idle)
        nodes[node.name] = rewired(node, node.inputs, controls)
    control_results = distinct(name for name in function.control_results if name not in idle)
    return pruned(replace(function, nodes=nodes, control_results=control_results))
