"""Prune a graph to the nodes that one call needs."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

from headrace.errors import InvalidArgumentError, NotFoundError
from headrace.graph import op_table
from headrace.graph.model import ARGUMENT, PLACEHOLDERS, Function, FunctionRef, Graph, Node, Port
from headrace.graph.passes.editing import UniqueNames, distinct, rewired
from headrace.graph.traversal import parse_port


def extract(
    graph: Graph, feeds: Sequence[Port], fetches: Sequence[Port], targets: Sequence[str]
) -> Function:
    """The ancestors of the fetches and targets, with an argument in place of each fed tensor.

    As in TensorFlow, a control edge from a fed placeholder is satisfied, while one from any other
    fed node still runs that node. A signature may name one tensor twice; the last feed counts.
    """
    for port in (*feeds, *fetches):
        _check_port(graph, port)
    for name in targets:
        _find_node(graph, name)
    fed = set(feeds)
    satisfied = {port.node for port in feeds if graph.nodes[port.node].op in PLACEHOLDERS}
    control_results = distinct(name for name in targets if name not in satisfied)

    roots = [*(port.node for port in fetches if port not in fed), *control_results]
    needed = _needed_nodes(graph, roots, fed, satisfied)
    names = UniqueNames(needed)
    argument_names = tuple(names.claim(port.node) for port in feeds)
    arguments = {port: Port(name) for port, name in zip(feeds, argument_names)}

    nodes = {name: Node(name, ARGUMENT) for name in argument_names}
    for name, node in needed.items():
        nodes[name] = rewired(
            node,
            (arguments.get(port, port) for port in node.inputs),
            (control for control in node.controls if control not in satisfied),
        )
    return Function(
        "main",
        nodes,
        argument_names,
        tuple(arguments.get(port, port) for port in fetches),
        control_results,
    )


def check_name(graph: Graph, name: str) -> None:
    """Raise NotFoundError unless it is a node, or a tensor as `node:output`."""
    port = parse_port(name)
    if port.node == name:
        _find_node(graph, name)
    else:
        _check_port(graph, port)


def _needed_nodes(
    graph: Graph, roots: list[str], fed: set[Port], satisfied: set[str]
) -> dict[str, Node]:
    needed = {name: graph.nodes[name] for name in roots}
    pending = list(needed.values())
    while pending:
        node = pending.pop()
        sources = [port.node for port in node.inputs if port not in fed]
        sources += [name for name in node.controls if name not in satisfied]
        for name in sources:
            if name not in graph.nodes:
                message = f"its input {name!r} does not exist"
                raise InvalidArgumentError(message).at_node(node.name, node.op)
            if name not in needed:
                needed[name] = graph.nodes[name]
                pending.append(needed[name])
    return needed


def _find_node(graph: Graph, name: str) -> Node:
    if name in graph.nodes:
        return graph.nodes[name]
    # A name without its scope is a common slip, and is far from the full name by edit distance.
    close = [other for other in graph.nodes if other.endswith(f"/{name}")][:3]
    close = close or difflib.get_close_matches(name, graph.nodes)
    hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise NotFoundError(f"the graph has no node {name!r}{hint}")


def _check_port(graph: Graph, port: Port) -> None:
    node = _find_node(graph, port.node)
    count = _output_count(graph, node)
    if count is None or 0 <= port.output < count:
        return
    if count == 0:
        hint = "has no outputs; run it as a target"
    elif count == 1:
        hint = f"has only '{node.name}:0'"
    else:
        hint = f"has '{node.name}:0' to '{node.name}:{count - 1}'"
    raise NotFoundError(f"the graph has no tensor '{port}': node {node.name!r} ({node.op}) {hint}")


def _output_count(graph: Graph, node: Node) -> int | None:
    """None for an unknown op, which is no obstacle if all that is needed of it is fed."""
    if node.op in graph.library:
        return len(graph.library.instantiate(FunctionRef(node.op, node.attrs)).results)
    definition = op_table.find(node.op)
    if definition is None:
        return None
    return sum(output.count(node.attrs) for output in definition.outputs)
