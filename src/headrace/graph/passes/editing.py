"""What the passes share: fresh names, rewired edges and the nodes that they add."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, cast

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.graph import op_table
from headrace.graph.control_flow import ENTER, SWITCH
from headrace.graph.model import ARGUMENT, Node, Port
from headrace.graph.traversal import descendants

UNKNOWN_DTYPE = dtypes.VARIANT
"""Fills a type attr where the graph does not say, as for an argument. No value depends on it."""


class UniqueNames:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._last_suffix = dict.fromkeys(taken, 0)

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._last_suffix:
            self._last_suffix[wanted] += 1
            name = f"{wanted}_{self._last_suffix[wanted]}"
        self._last_suffix[name] = 0
        return name


def validate(node: Node) -> None:
    """Check the attrs and the input count of a node that a pass takes apart before it can run."""
    definition = op_table.find(node.op)
    if definition is not None:
        definition.validate(node, producer=0)  # deprecation is judged when a node runs


def required_attr(node: Node, name: str) -> Any:
    if name not in node.attrs:
        message = f"the required attr {name!r} is missing"
        raise InvalidArgumentError(message).at_node(node.name, node.op)
    return node.attrs[name]


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def rewired(node: Node, inputs: Iterable[Port], controls: Iterable[str]) -> Node:
    """The node with other edges, or the node itself if they are the same."""
    edges = tuple(inputs), distinct(controls)
    if edges == (node.inputs, node.controls):
        return node
    return Node(node.name, node.op, *edges, node.attrs)


def guarded_nodes(nodes: Iterable[Node]) -> set[str]:
    """Those downstream of a Switch or an Enter, which may be dead or in a frame."""
    return descendants(nodes, lambda node: node.op in SWITCH or node.op in ENTER)


def follow(aliases: dict[Port, Port], port: Port) -> Port:
    """The end of a chain of aliases. The chain is shortened, so that it is walked only once."""
    chain = []
    while port in aliases:
        chain.append(port)
        port = aliases[port]
    for link in chain:
        aliases[link] = port
    return port


def const(name: str, value: Array, controls: Iterable[str] = ()) -> Node:
    return Node(name, "Const", (), distinct(controls), {"dtype": value.dtype, "value": value})


def new_node(
    name: str, op: str, inputs: Iterable[Port], controls: Iterable[str] = (), **attrs: Any
) -> Node:
    definition = op_table.find(op)
    assert definition is not None
    return Node(name, op, tuple(inputs), distinct(controls), {**definition.defaults, **attrs})


def identity(name: str, port: Port, dtype: DType, controls: Iterable[str] = ()) -> Node:
    return Node(name, "Identity", (port,), distinct(controls), {"T": dtype})


def no_op(name: str, controls: Iterable[str]) -> Node:
    return Node(name, "NoOp", (), distinct(controls))


def port_dtype(nodes: Mapping[str, Node], port: Port) -> DType:
    node = nodes[port.node]
    definition = None if node.op == ARGUMENT else op_table.find(node.op)
    position = port.output
    for output in definition.outputs if definition else ():
        try:
            count = output.count(node.attrs)
            if position < count:
                if output.type_list_attr:
                    return cast(DType, node.attrs[output.type_list_attr][position])
                if output.type_attr:
                    return cast(DType, node.attrs[output.type_attr])
                return dtypes.from_name(output.type_name)
        except (KeyError, InvalidArgumentError):  # a missing attr is reported when the node runs
            break
        position -= count
    return UNKNOWN_DTYPE
