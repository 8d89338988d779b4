"""The nodes that run functions: calls, loops and branches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from headrace.dtypes import Array
from headrace.graph.control_flow import CALLS as CALLS
from headrace.graph.model import ARGUMENT, Function, FunctionRef, Node, Port
from headrace.graph.passes.editing import UniqueNames, const

LOOPS = frozenset({"While", "StatelessWhile"})
BRANCHING = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
WITH_BODIES = CALLS | LOOPS | BRANCHING


def first_argument(node: Node) -> int:
    """The position of the input that is the first argument of its functions."""
    return int(node.op in BRANCHING)


def argument_types_attr(node: Node) -> str:
    return "T" if node.op in LOOPS else "Tin"


def runs_whole(node: Node) -> bool:
    """Whether TensorFlow runs it as one kernel, rather than as the needed nodes of its bodies."""
    return node.op not in CALLS and not node.attrs.get("_lower_using_switch_merge")


def _function_attrs(node: Node) -> tuple[str, ...]:
    if node.op in BRANCHING:
        return "then_branch", "else_branch"
    return ("cond", "body") if node.op in LOOPS else ("f",)


def references(node: Node) -> list[FunctionRef]:
    """A loop's body comes last."""
    if node.op.endswith("Case"):
        return list(node.attrs["branches"])
    return [node.attrs[name] for name in _function_attrs(node)]


def with_bodies(
    node: Node, bodies: Sequence[FunctionRef], inputs: Iterable[Port] | None = None, **attrs: Any
) -> Node:
    if node.op.endswith("Case"):
        attrs["branches"] = list(bodies)
    else:
        attrs.update(zip(_function_attrs(node), bodies, strict=True))
    ports = node.inputs if inputs is None else tuple(inputs)
    return Node(node.name, node.op, ports, node.controls, {**node.attrs, **attrs})


def origin(nodes: Mapping[str, Node], port: Port) -> Port:
    """Where a chain of Identity nodes starts."""
    while (node := nodes[port.node]).op == "Identity" and len(node.inputs) == 1:
        port = node.inputs[0]
    return port


def invariants(body: Function) -> set[int]:
    """The positions of a loop's state that its body passes on unchanged."""
    pairs = enumerate(zip(body.arguments, body.results))
    return {i for i, (name, port) in pairs if origin(body.nodes, port).node == name}


def read_arguments(function: Function) -> set[int]:
    """The positions of the arguments that some node takes."""
    read = {port.node for node in function.nodes.values() for port in node.inputs}
    return {i for i, name in enumerate(function.arguments) if name in read}


def with_constants(function: Function, values: Mapping[int, Array], is_body: bool) -> Function:
    """The same signature, but constants stand in for the arguments at some positions.

    A loop's body still passes those arguments on, so that they are still seen to be invariant.
    """
    nodes, names = dict(function.nodes), UniqueNames(function.nodes)
    arguments, results = list(function.arguments), list(function.results)
    control_results = list(function.control_results)
    for position, value in values.items():
        name = arguments[position]
        nodes[name] = const(name, value)
        arguments[position] = unused = names.claim(f"{name}_unused")
        nodes[unused] = Node(unused, ARGUMENT)
        if is_body:
            port, results[position] = results[position], Port(unused)
            while port.node != name:
                control_results += nodes[port.node].controls
                port = nodes[port.node].inputs[0]
    return replace(
        function,
        nodes=nodes,
        arguments=tuple(arguments),
        results=tuple(results),
        control_results=tuple(dict.fromkeys(control_results)),
    )
