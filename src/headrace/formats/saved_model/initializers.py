"""The nodes that a loader runs once, after restoring."""

from __future__ import annotations

from collections.abc import Iterable

from headrace.errors import FailedPreconditionError, InvalidArgumentError
from headrace.formats import schema
from headrace.formats.messages import parse_binary
from headrace.formats.saved_model.graph_def import parse_port
from headrace.formats.schema import Message
from headrace.graph.model import PLACEHOLDERS, Graph
from headrace.graph.traversal import ancestors

INIT_SIGNATURE = "__saved_model_init_op"
MAIN_OP_COLLECTIONS = "saved_model_main_op", "legacy_init_op"
DEFAULT_INIT_COLLECTIONS = "local_variables", "table_initializer"
"""What `tf.saved_model.load` initialises in a model that names no main op."""


def collection(meta_graph: Message, name: str) -> Message:
    """Empty if there is none. Indexing a protobuf map would add the key."""
    collections = meta_graph.collection_def
    return collections[name] if name in collections else schema.new("Collection")


def main_op(meta_graph: Message) -> str | None:
    if INIT_SIGNATURE in meta_graph.signature_def:
        outputs = meta_graph.signature_def[INIT_SIGNATURE].outputs
        if INIT_SIGNATURE not in outputs:
            raise InvalidArgumentError(f"the signature {INIT_SIGNATURE} names no op")
        return parse_port(outputs[INIT_SIGNATURE].name).node
    for name in MAIN_OP_COLLECTIONS:
        if name in meta_graph.collection_def:
            ops = list(collection(meta_graph, name).node_list.value)
            if len(ops) != 1:
                raise FailedPreconditionError(
                    f"the collection {name} must hold one op, but holds {len(ops)}"
                )
            return parse_port(ops[0]).node
    return None


def default_initializers(meta_graph: Message, graph: Graph) -> list[str]:
    """A frozen graph may still list nodes that it has lost."""
    variables, tables = (collection(meta_graph, name) for name in DEFAULT_INIT_COLLECTIONS)
    names = [
        parse_binary("Variable", serialized, "the list of variables").initializer_name
        for serialized in variables.bytes_list.value
    ]
    nodes = (parse_port(name).node for name in (*names, *tables.node_list.value))
    return [name for name in dict.fromkeys(nodes) if name in graph.nodes]


def is_dispensable(initializer: str, graph: Graph, used: Iterable[str], fed: Iterable[str]) -> bool:
    """Whether only a caller can feed it, or it fills nothing that the `used` tensors depend on."""
    needed = {node.name: node for node in ancestors(graph.nodes, [initializer])}
    unfed = needed.keys() - {parse_port(name).node for name in fed}
    if any(needed[name].op in PLACEHOLDERS for name in unfed):
        return True
    ends = graph.nodes.keys() & {parse_port(name).node for name in used}
    if not ends:  # with nothing to go by, take a table to matter, and a local variable not
        return needed[initializer].op in ("Assign", "AssignVariableOp")
    reached = {node.name for node in ancestors(graph.nodes, ends)}
    return not any("shared_name" in needed[name].attrs for name in reached & needed.keys())
