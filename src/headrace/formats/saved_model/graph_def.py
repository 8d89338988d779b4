"""Turn a GraphDef into a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from headrace.errors import InvalidArgumentError
from headrace.formats.messages import parse_binary
from headrace.formats.saved_model.attrs import NodeAttrs
from headrace.formats.saved_model.function_def import is_index
from headrace.formats.saved_model.library import StoredLibrary
from headrace.formats.schema import Message
from headrace.graph.model import Graph, Node, Port

GRAPH_VERSION = 2474
"""The GraphDef version of TensorFlow 2.22, whose rules this reader follows."""

_LAST_VERSION_WITHOUT_SCALAR_PLACEHOLDERS = 21
_NO_BINDINGS: Mapping[str, Any] = {}


def parse_graph(data: bytes) -> Graph:
    return decode_graph(parse_binary("GraphDef", data, "the GraphDef"))


def decode_graph(graph: Message, custom_ops: Iterable[Message] = ()) -> Graph:
    _check_versions(graph.versions)
    producer = graph.versions.producer
    library = StoredLibrary(graph.library.function, custom_ops)
    library.gradients = {x.function_name: x.gradient_func for x in graph.library.gradient}
    nodes: dict[str, Node] = {}
    for stored in graph.node:
        node = library.with_gradient_called(_decode_node(stored, library, producer))
        if nodes.setdefault(node.name, node) is not node:
            raise InvalidArgumentError(f"two nodes are named {node.name!r}")
    _check_edges(nodes)
    return Graph(nodes, library, producer)


def parse_port(tensor_name: str) -> Port:
    """`node` or `node:k`."""
    name, colon, index = tensor_name.rpartition(":")
    return Port(name, int(index)) if colon and is_index(index) else Port(tensor_name)


def _check_versions(versions: Message) -> None:
    if versions.producer < 0:
        raise InvalidArgumentError(f"the graph has the invalid version {versions.producer}")
    if versions.min_consumer > GRAPH_VERSION:
        raise InvalidArgumentError(
            f"the graph needs a reader of GraphDef version {versions.min_consumer} or later, but "
            f"headrace reads version {GRAPH_VERSION}. Upgrade headrace."
        )
    if GRAPH_VERSION in versions.bad_consumers:
        raise InvalidArgumentError(
            f"the graph rules out readers of GraphDef version {GRAPH_VERSION}, such as this one"
        )


def _decode_node(stored: Message, library: StoredLibrary, producer: int) -> Node:
    name, op = stored.name, stored.op
    if not name or not op:
        raise InvalidArgumentError(f"a node lacks a name or an op: name {name!r}, op {op!r}")
    inputs: list[Port] = []
    controls: list[str] = []
    for reference in stored.input[:]:
        if reference[:1] == "^":
            controls.append(reference[1:])
        elif controls:
            error = InvalidArgumentError(f"input {reference!r} comes after a control input")
            raise error.at_node(name, op)
        else:
            inputs.append(parse_port(reference))
    attrs: Mapping[str, Any] = NodeAttrs(stored, library.find_op(op), _NO_BINDINGS)
    is_legacy = producer <= _LAST_VERSION_WITHOUT_SCALAR_PLACEHOLDERS
    if is_legacy and op == "Placeholder" and attrs.get("shape") == ():
        attrs = {**attrs, "shape": None}
    return Node(name, op, tuple(inputs), tuple(controls), attrs)


def _check_edges(nodes: Mapping[str, Node]) -> None:
    for node in nodes.values():
        for source in [port.node for port in node.inputs] + list(node.controls):
            if source not in nodes:
                error = InvalidArgumentError(f"its input {source!r} is not in the graph")
                raise error.at_node(node.name, node.op)
