"""The passes that run in front of the compiler.

Lowering already folds, shares and simplifies, so only what it cannot see is done here, and a
function that has none of it costs one look at each op.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from headrace.dtypes import Array
from headrace.errors import MODEL_ERRORS
from headrace.graph.control_flow import FRAMES, SWITCH
from headrace.graph.model import Function, FunctionRef, Graph, Node
from headrace.graph.passes import bodies
from headrace.graph.traversal import pruned

_SMALLEST_WEIGHT = 64
"""Elements. Smaller constants are not worth a function of their own."""


class AheadOfCompiler:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # The arrays are held, so that no other object can get their ids.
        self._bound: dict[Hashable, tuple[FunctionRef, dict[int, Array]]] = {}

    def __call__(self, function: Function) -> Function:
        ops = {node.op for node in function.nodes.values()}
        if "BatchToSpaceND" in ops:
            from headrace.optimize.dilation import use_dilation
            from headrace.optimize.scope import Scope, Workspace

            scope = Scope(Workspace(self._graph.library, self._graph.producer), depth=1)
            function = use_dilation(pruned(function), scope, for_tensorflow=False)
        if ops & {"Unique", "SparseFillEmptyRows"} and ops.isdisjoint({*SWITCH, FRAMES}):
            from headrace.graph.passes.embeddings import fuse_embeddings

            function = fuse_embeddings(function)
        if "BroadcastGradientArgs" in ops:
            function = _with_ranks_kept(function)
        if "DecodeImage" in ops:
            from headrace.optimize.image_ranks import with_image_ranks

            function = with_image_ranks(function)
        if "Const" in ops and not ops.isdisjoint(bodies.WITH_BODIES):
            function = self._with_weights_inside(function)
        return function

    def _with_weights_inside(self, function: Function) -> Function:
        """In a body, a constant is packed once. As an argument, it is packed on each run."""
        users = [node for node in function.nodes.values() if node.op in bodies.WITH_BODIES]
        changed = {}
        try:
            weights = {node.name: _weights(function, node) for node in users}
            _keep_calls_shared(users, weights)
            for node in users:
                if weights[node.name]:
                    changed[node.name] = self._bind(node, weights[node.name])
        except MODEL_ERRORS:  # a malformed node is reported when it is lowered
            return function
        return replace(function, nodes=function.nodes | changed) if changed else function

    def _bind(self, node: Node, weights: dict[int, Array]) -> Node:
        library, references = self._graph.library, bodies.references(node)
        functions = [library.instantiate(reference) for reference in references]
        if node.op in bodies.LOOPS:
            weights = {i: weights[i] for i in bodies.invariants(functions[-1]) if i in weights}
        for index, function in enumerate(functions):
            values = {i: weights[i] for i in bodies.read_arguments(function) if i in weights}
            if not values or _draws_random_numbers(function):
                continue
            is_body = node.op in bodies.LOOPS and index == 1
            key = function, is_body, *((i, id(value)) for i, value in sorted(values.items()))
            if key not in self._bound:
                bound = bodies.with_constants(function, values, is_body)
                self._bound[key] = library.define(bound), values
            references[index] = self._bound[key][0]
        return bodies.with_bodies(node, references)


def _with_ranks_kept(function: Function) -> Function:
    """A gradient's sum that is only reshaped may keep its rank, which data then cannot change."""
    nodes = function.nodes
    others = {port.node for port in function.results}
    for node in nodes.values():
        others.update(port.node for port in node.inputs[node.op == "Reshape" :])
    changed = {
        node.name: replace(node, attrs={**node.attrs, "keep_dims": True})
        for node in nodes.values()
        if node.op == "Sum" and node.name not in others and not node.attrs.get("keep_dims")
        if any(nodes[port.node].op == "BroadcastGradientArgs" for port in node.inputs[1:])
    }
    return replace(function, nodes=nodes | changed) if changed else function


def _weights(function: Function, node: Node) -> dict[int, Array]:
    ports = node.inputs[bodies.first_argument(node) :]
    sources = (function.nodes[bodies.origin(function.nodes, port).node] for port in ports)
    values = (
        (i, source.attrs["value"]) for i, source in enumerate(sources) if source.op == "Const"
    )
    return {i: value for i, value in values if value.size >= _SMALLEST_WEIGHT}


def _keep_calls_shared(users: list[Node], weights: dict[str, dict[int, Array]]) -> None:
    """A function that several nodes run gets only the weights that all of them pass."""
    common: dict[Hashable, dict[int, Array]] = {}
    keys = [tuple(f.name for f in bodies.references(node)) for node in users]
    for node, key in zip(users, keys):
        own = weights[node.name]
        common[key] = {i: x for i, x in common.get(key, own).items() if own.get(i) is x}
    weights.update((node.name, common[key]) for node, key in zip(users, keys))


def _draws_random_numbers(function: Function) -> bool:
    """A seeded op's stream belongs to its function, so a copy would start another."""
    ops = {node.op for node in function.nodes.values()}
    return any(op.startswith(("Random", "Multinomial", "TruncatedNormal")) for op in ops)
