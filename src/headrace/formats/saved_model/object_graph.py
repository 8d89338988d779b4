"""Restores a TF2 model's objects as `tf.saved_model.load` does, by nodes of its graph."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from headrace import dtypes
from headrace.errors import DataLossError, Error
from headrace.formats.checkpoints.checkpoint import Checkpoint
from headrace.formats.messages import parse_binary
from headrace.formats.saved_model.default_saver import Saveable, SavedTensor
from headrace.formats.schema import Message
from headrace.graph import op_table
from headrace.graph.model import ANONYMOUS_NAME, FunctionRef, Graph, Library, Node, Port
from headrace.graph.traversal import ancestors

_OBJECTS_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_CALLS = "StatefulPartitionedCall", "PartitionedCall"
_NAMED_TABLES = {
    f"Anonymous{op}": f"{op}V2"
    for op in (
        "HashTable",
        "MutableHashTable",
        "MutableHashTableOfTensors",
        "MutableDenseHashTable",
    )
}
_MAX_DEPTH = 32
"""Each time that a loaded model is saved again, its resources move further into calls."""


def name_resources(graph: Graph) -> None:
    """An object makes its resource once, but an anonymous node would make one in each call."""
    for node in list(graph.nodes.values()):
        with contextlib.suppress(Error):  # a node that is wrong matters only if a call needs it
            graph.nodes[node.name] = made_once(node, node.name, graph.library)


def made_once(node: Node, name: str, library: Library, depth: int = 0) -> Node:
    """The node itself, unless it makes an anonymous resource."""
    if (op := _NAMED_TABLES.get(node.op)) and (definition := op_table.find(op)):
        return replace(node, op=op, attrs={**definition.defaults, **node.attrs, **_own(name)})
    if node.op == "VarHandleOp" and node.attrs["shared_name"] == ANONYMOUS_NAME:
        return replace(node, attrs={**node.attrs, **_own(name)})
    if node.op not in _CALLS or node.attrs["Tout"] != [dtypes.RESOURCE] or depth > _MAX_DEPTH:
        return node
    function = library.instantiate(node.attrs["f"])
    maker = _maker(function.nodes, function.results[0]) if function.results else None
    if maker is None or (named := made_once(maker, name, library, depth + 1)) is maker:
        return node
    nodes = function.nodes | {maker.name: named}
    copy = library.define(replace(function, name=f"{function.name}_once", nodes=nodes))
    return replace(node, attrs={**node.attrs, "f": copy})


def _own(name: str) -> dict[str, str]:
    """In a container that no node of the model uses."""
    return {"container": "anonymous", "shared_name": name}


def _maker(nodes: Mapping[str, Node], port: Port) -> Node | None:
    for _ in nodes:  # a damaged function may have a cycle
        if (node := nodes[port.node]).op != "Identity" or not node.inputs:
            return node
        port = node.inputs[0]
    return None


def bound_handles(graph: Graph, objects: Message) -> dict[int, Port]:
    """By an object's number, its tensor: a function takes what it has captured last."""
    found: dict[int, Port] = {}
    for node in graph.nodes.values():
        function = node.attrs.get("f") if node.op in _CALLS else None
        if isinstance(function, FunctionRef) and function.name in objects.concrete_functions:
            bound = objects.concrete_functions[function.name].bound_inputs
            found.update(zip(reversed(bound), reversed(node.inputs)))
    return {number: port for number, port in found.items() if 0 <= number < len(objects.nodes)}


def restores_all(graph: Graph, objects: Message, restore_op: str) -> bool:
    """Whether it reaches each variable that a signature uses.

    A Keras 3 variable is exported twice, and the saver restores the one that nothing uses.
    """
    roots = graph.nodes.keys() & {restore_op}
    reached = {node.name for node in ancestors(graph.nodes, roots)}
    bound = bound_handles(graph, objects).items()
    variables = (port for number, port in bound if objects.nodes[number].HasField("variable"))
    return bool(roots) and all(port.node in reached for port in variables)


def _other_variables(graph: Graph, objects: Message, bound: Mapping[int, Port]) -> dict[int, Port]:
    """Those that no signature uses go by name. Namesakes are exported last one first."""
    taken = {port.node for port in bound.values()}
    of_assets = (node.inputs for node in graph.nodes.values() if node.op == "AssignVariableOp")
    taken.update(port.node for inputs in of_assets for port in inputs)
    groups: dict[str, tuple[list[int], list[Port]]] = defaultdict(lambda: ([], []))
    for number, each in enumerate(objects.nodes):
        if each.HasField("variable") and number not in bound:
            groups[_stem(each.variable.name)][0].insert(0, number)
    for node in graph.nodes.values():
        if node.op == "VarHandleOp" and node.name not in taken:
            groups[_stem(node.name)][1].append(Port(node.name))
    matched = (zip(*group) for group in groups.values() if len(group[0]) == len(group[1]))
    return {number: port for pairs in matched for number, port in pairs}


def _stem(name: str) -> str:
    return re.sub(r"(_\d{1,9}){1,9}$", "", name)


def saveables(
    graph: Graph, objects: Message, checkpoint: Checkpoint, make: Callable[[int], Port | None]
) -> Iterator[Saveable]:
    """The variables and tables that the checkpoint has values for.

    `make` is asked for the handle of an object that the graph does not show.
    """
    bound = bound_handles(graph, objects)
    others = _other_variables(graph, objects, bound)
    for number, saved in counterparts(objects, checkpoint):
        keys = [attribute.checkpoint_key for attribute in saved.attributes]
        if not keys:
            continue
        handle = bound.get(number)
        if objects.nodes[number].HasField("variable"):
            tensor = SavedTensor(keys[0], checkpoint.dtype(keys[0]))
            if number in others and tensor.dtype == graph.nodes[others[number].node].attrs["dtype"]:
                handle = others[number]
            if handle := handle or make(number):
                yield Saveable(handle, (tensor,))
        elif objects.nodes[number].HasField("resource"):
            stem = min(keys).removesuffix("-keys")
            pair = f"{stem}-keys", f"{stem}-values"
            if pair[0] in checkpoint and (handle := handle or make(number)):
                yield Saveable(handle, tuple(SavedTensor(x, checkpoint.dtype(x)) for x in pair))


def counterparts(objects: Message, checkpoint: Checkpoint) -> Iterator[tuple[int, Message]]:
    """Each object's number, and the object of the checkpoint that the same attributes lead to."""
    serialized = checkpoint.read(_OBJECTS_KEY)
    if serialized.shape or not isinstance(serialized.item(), bytes):
        raise DataLossError("the checkpoint's list of objects is no string")
    saved = parse_binary("CheckpointObjects", serialized.item(), "the checkpoint's objects").nodes
    matches: dict[int, int] = {}
    pending = [(0, 0)]
    for own, theirs in pending:
        if own not in matches and 0 <= own < len(objects.nodes) and 0 <= theirs < len(saved):
            matches[own] = theirs
            named = {child.local_name: child.node_id for child in saved[theirs].children}
            children = objects.nodes[own].children
            pending += ((x.node_id, named[x.local_name]) for x in children if x.local_name in named)
    # An optimiser's slot is nobody's attribute: it goes by its variable and its name.
    for own, theirs in list(matches.items()):
        slots = {
            (x.original_variable_node_id, x.slot_name): x.slot_variable_node_id
            for x in saved[theirs].slot_variables
        }
        for slot in objects.nodes[own].slot_variables:
            match = slots.get((matches.get(slot.original_variable_node_id), slot.slot_name), -1)
            if 0 <= match < len(saved):
                matches[slot.slot_variable_node_id] = match
    return ((own, saved[theirs]) for own, theirs in matches.items())
