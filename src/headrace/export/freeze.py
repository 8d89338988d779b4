"""Turn variables that are only read into constants, through branches, loops and calls."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.export.passes.specialize import MAX_DEPTH, open_bodies
from headrace.graph.model import Function, FunctionRef, Node, Port
from headrace.graph.passes import bodies
from headrace.graph.passes.editing import UniqueNames, const, identity, new_node, no_op
from headrace.graph.traversal import pruned
from headrace.optimize.scope import Workspace

VARIABLES = frozenset({"VarHandleOp", "Variable", "VariableV2"})

# The ops that pass a handle on, each with the op that passes a value on.
_CARRIERS = {"Identity": "Identity", "Enter": "Enter", "Switch": "Switch"}
_REFERENCE_CARRIERS = {f"Ref{op}": op for op in _CARRIERS}
_TESTS = frozenset({"VarIsInitializedOp", "IsVariableInitialized"})
_READERS = _TESTS | {
    "ReadVariableOp",
    "ResourceGather",
    "ResourceGatherNd",
    "VariableShape",
    "DisableCopyOnRead",
}


def variable_key(node: Node) -> Hashable:
    """Equal for the nodes that stand for one variable."""
    return node.attrs["container"], node.attrs["shared_name"] or node.name


class Freezer:
    def __init__(self, work: Workspace) -> None:
        self._work = work
        self._changed_arguments: dict[Hashable, set[Hashable]] = {}
        self._retyped: dict[Hashable, FunctionRef] = {}

    def _takes_handle(self, node: Node, position: int) -> bool:
        """Otherwise it takes the value of a reference variable."""
        behaviour = self._work.behaviours.of(node)
        if not behaviour.is_valid or position >= len(behaviour.inputs):
            return True
        return behaviour.takes_reference[position] or behaviour.inputs[position] == dtypes.RESOURCE

    def changed(
        self, nodes: Iterable[Node], handles: dict[Port, Hashable], depth: int = 0
    ) -> set[Hashable]:
        """The labels of the `handles` that `nodes` do more than read. Adds the handles' copies."""
        changed: set[Hashable] = set()
        for node in nodes:
            taken = {
                i: handles[port]
                for i, port in enumerate(node.inputs)
                if port in handles and self._takes_handle(node, i)
            }
            if not taken:
                continue
            behaviour = self._work.behaviours.of(node)
            if not behaviour.is_valid:
                changed.update(taken.values())
            elif node.op in _CARRIERS or node.op in _REFERENCE_CARRIERS:
                handles.update(
                    (Port(node.name, i), taken[0]) for i in range(len(behaviour.outputs))
                )
            elif depth < MAX_DEPTH and (functions := open_bodies(node, self._work)):
                first = bodies.first_argument(node)
                for index, (reference, body) in enumerate(zip(bodies.references(node), functions)):
                    is_body = node.op in bodies.LOOPS and index == 1
                    inner = self._changed_in(reference, body, is_body, depth)
                    changed.update(label for i, label in taken.items() if i - first in inner)
                if node.op in bodies.LOOPS:
                    handles.update((Port(node.name, i), label) for i, label in taken.items())
            elif node.op not in _READERS or node.attrs.get("batch_dims", 0) < 0:
                changed.update(taken.values())
        return changed

    def _changed_in(
        self, reference: FunctionRef, function: Function, is_body: bool, depth: int
    ) -> set[Hashable]:
        key = self._work.library.instantiate(reference), is_body
        if key not in self._changed_arguments:
            positions = range(len(function.arguments))
            self._changed_arguments[key] = set(positions)  # which is what a recursion will find
            handles: dict[Port, Hashable] = {Port(function.arguments[i]): i for i in positions}
            changed = self.changed(function.nodes.values(), handles, depth + 1)
            for position, port in enumerate(function.results):
                if not is_body or handles.get(port) != position:
                    changed.update([handles.get(port), position if is_body else None])
            self._changed_arguments[key] = changed
        return self._changed_arguments[key]

    def frozen(self, function: Function, values: Mapping[str, Array]) -> Function:
        """`values` is by the names of variable nodes, which nothing may change."""
        nodes = dict(function.nodes)
        nodes.update((name, const(name, x, nodes[name].controls)) for name, x in values.items())
        types = {Port(name): value.dtype for name, value in values.items()}
        return self._retype(replace(function, nodes=nodes), types)

    def _retype(self, function: Function, types: dict[Port, DType]) -> Function:
        """`types` gives the tensors that were handles and are now values."""
        nodes, names = dict(function.nodes), UniqueNames(function.nodes)
        for node in function.nodes.values():
            taken = {
                i: types[port]
                for i, port in enumerate(node.inputs)
                if port in types and self._takes_handle(node, i)
            }
            if not taken:
                continue
            if op := _CARRIERS.get(node.op) or _REFERENCE_CARRIERS.get(node.op):
                nodes[node.name] = replace(node, op=op, attrs={**node.attrs, "T": taken[0]})
                types.update((Port(node.name, i), taken[0]) for i in range(2))
            elif node.op in _READERS:
                nodes.update((each.name, each) for each in _reader(node, taken[0], names))
            else:
                nodes[node.name] = self._retype_bodies(node, taken)
                if node.op in bodies.LOOPS:
                    types.update((Port(node.name, i), dtype) for i, dtype in taken.items())
        return pruned(replace(function, nodes=nodes))

    def _retype_bodies(self, node: Node, taken: dict[int, DType]) -> Node:
        arguments = {i - bodies.first_argument(node): dtype for i, dtype in taken.items()}
        references = []
        for reference in bodies.references(node):
            function = self._work.library.instantiate(reference)
            key = function, *((i, dtypes.name(dtype)) for i, dtype in arguments.items())
            if key not in self._retyped:
                types = {Port(function.arguments[i]): dtype for i, dtype in arguments.items()}
                self._retyped[key] = self._work.define(self._retype(pruned(function), types))
            references.append(self._retyped[key])
        name = bodies.argument_types_attr(node)
        attrs: dict[str, Any] = {
            name: [arguments.get(*each) for each in enumerate(node.attrs[name])]
        }
        if node.op in bodies.LOOPS:
            shapes = enumerate(node.attrs["output_shapes"])
            attrs["output_shapes"] = [None if i in arguments else shape for i, shape in shapes]
        return bodies.with_bodies(node, references, **attrs)


def _reader(node: Node, dtype: DType, names: UniqueNames) -> list[Node]:
    """Nodes that do with a value what `node` did with a handle. The last has its name."""
    name, inputs, controls, attrs = node.name, node.inputs, node.controls, node.attrs
    if node.op == "ReadVariableOp":
        return [identity(name, inputs[0], dtype, controls)]
    if node.op == "VariableShape":
        return [new_node(name, "Shape", inputs, controls, T=dtype, out_type=attrs["out_type"])]
    if node.op == "ResourceGatherNd":
        types = {"Tparams": dtype, "Tindices": attrs["Tindices"]}
        return [new_node(name, "GatherNd", inputs, controls, **types)]
    # A constant takes its frame and its branch from the handle.
    anchor = identity(names.claim(f"{name}/value"), inputs[0], dtype)
    if node.op in _TESTS:
        return [anchor, const(name, np.array(True), (*controls, anchor.name))]
    if node.op == "DisableCopyOnRead":
        return [anchor, no_op(name, (*controls, anchor.name))]
    batch_dims = attrs["batch_dims"]
    axis = const(names.claim(f"{name}/axis"), np.array(batch_dims, np.int32), [anchor.name])
    types = {"Tparams": dtype, "Tindices": attrs["Tindices"], "Taxis": dtypes.INT32}
    inputs = (*inputs, Port(axis.name))
    return [
        anchor,
        axis,
        new_node(name, "GatherV2", inputs, controls, batch_dims=batch_dims, **types),
    ]
