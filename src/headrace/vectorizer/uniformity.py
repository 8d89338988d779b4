"""Finds the tensors that have one shape in all rows of any batch that does not fail."""

from __future__ import annotations

from collections.abc import Iterable

from headrace.graph.model import Function, Node, Port
from headrace.graph.traversal import topological_order
from headrace.vectorizer import families
from headrace.vectorizer.values import declared_shape, is_complete


def uniform_ports(function: Function, promised: Iterable[Port]) -> set[Port]:
    uniform = set(promised)
    for node in reversed(topological_order(function)):
        shapes = node.attrs.get("_output_shapes", ())
        uniform.update(Port(node.name, i) for i, shape in enumerate(shapes) if is_complete(shape))
        if Port(node.name) in uniform:
            uniform.update(_inputs_fixed_by_output(node, function))
    return uniform


def _inputs_fixed_by_output(node: Node, function: Function) -> Iterable[Port]:
    def shape_of(port: Port) -> tuple[int | None, ...] | None:
        return declared_shape(function.nodes[port.node], port.output)

    if node.op in families.UNARY | families.UNARY_CHECKED | {"EnsureShape"}:
        return node.inputs
    if node.op in families.BROADCASTING:
        larger = [port for port in node.inputs if shape_of(port) != ()]
        return larger if len(larger) == 1 else ()
    if node.op == "LookupTableFindV2":
        return node.inputs[1:2]
    if node.op == "Reshape":  # the number of values is fixed, which settles one open size
        shape = shape_of(node.inputs[0])
        if shape is not None and shape.count(None) == 1 and 0 not in shape:
            return node.inputs[:1]
    return ()
