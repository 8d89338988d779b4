"""Write a model with another graph in place of its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from google.protobuf.message import EncodeError

from headrace.errors import InvalidArgumentError, ResourceExhaustedError
from headrace.formats import schema
from headrace.formats.checkpoints.checkpoint import Entry
from headrace.formats.filesystem.drafts import protect_model, write_file
from headrace.formats.messages import parse_binary
from headrace.formats.saved_model import writer
from headrace.formats.saved_model.function_def import unused_name
from headrace.formats.saved_model.graph_writer import encode_graph, used_ops
from headrace.formats.saved_model.initializers import (
    DEFAULT_INIT_COLLECTIONS,
    INIT_SIGNATURE,
    MAIN_OP_COLLECTIONS,
)
from headrace.formats.saved_model.library import StoredLibrary
from headrace.formats.saved_model.model_file import ModelFile
from headrace.formats.schema import Message
from headrace.graph.model import Function, Node

MAX_GRAPH_BYTES = (1 << 31) - 1
"""Protobuf's limit."""

_ASSETS = "saved_model_assets", "asset_filepaths"
_TRAIN_OP = "saved_model_train_op"

_SEALING_ATTRS = "_noinline", "_XlaMustCompile", "_implements", "api_implements"


@dataclass
class Rewritten:
    nodes: dict[str, Node]
    checkpoint: list[Entry] | Path | None
    """Its entries, or the prefix of one to copy. None for a model that restores nothing."""
    finish: Callable[[Function], Function]
    init_ops: list[str]
    """What the main op runs."""


def graph_bytes(model: ModelFile) -> int:
    return int(model.stored.message.ByteSize())


def is_sealed(library: StoredLibrary, name: str) -> bool:
    """Whether a function is marked to stay whole, or holds an op whose outputs have no names."""
    stored = library.stored(name)
    if stored is None:
        return False
    marks = (stored.attr[key] for key in _SEALING_ATTRS if key in stored.attr)
    if any(mark.WhichOneof("kind") != "b" or mark.b for mark in marks):
        return True
    return any(library.find_op(node.op) is None for node in stored.node_def)


def _kept_collections(model: ModelFile) -> dict[str, Message]:
    """Those that a loader reads. The rest describe the training graph."""
    names = (*_ASSETS, _TRAIN_OP, *(() if model.has_main_op else DEFAULT_INIT_COLLECTIONS))
    collections = model.meta_graph.collection_def
    return {name: collections[name] for name in names if name in collections}


def names_for_loaders(model: ModelFile) -> list[str]:
    """The tensors and nodes that the kept collections and the train op's signature name."""
    if model.kind == "GraphDef":
        return []
    meta_graph, names = model.meta_graph, list[str]()
    for collection in _kept_collections(model).values():
        names += collection.node_list.value
        for serialized in collection.bytes_list.value:
            variable = parse_binary("Variable", serialized, "the list of variables")
            names += (variable.variable_name, variable.initializer_name, variable.snapshot_name)
            names.append(variable.initial_value_name)
    if f"__{_TRAIN_OP}" in meta_graph.signature_def:
        names += (info.name for info in meta_graph.signature_def[f"__{_TRAIN_OP}"].outputs.values())
    return [name for name in names if name]


def check_destination(model: ModelFile, destination: Path, inputs: Iterable[Path]) -> None:
    target, file = destination.resolve(), model.stored.path.resolve()
    overlaps = file.is_relative_to(target) or model.folder.is_relative_to(target)
    if model.kind == "SavedModel":
        overlaps |= target.is_relative_to(model.folder)
    if overlaps or (target.exists() and target.samefile(file)):
        raise InvalidArgumentError(f"writing {destination} would change the model that is read")
    protect_model([destination], inputs)
    if model.kind == "GraphDef" and target.suffix == ".pbtxt":
        raise InvalidArgumentError(
            f"the result is a binary GraphDef, so do not name it {target.name}"
        )


def write(
    model: ModelFile, rewritten: Rewritten, destination: Path, inputs: Iterable[Path]
) -> None:
    """A GraphDef stays one. Anything else becomes a SavedModel with one MetaGraph."""
    library = model.graph.library
    assert isinstance(library, StoredLibrary)
    if model.kind == "GraphDef":
        versions = model.stored.message.versions
        graph = encode_graph(rewritten.nodes.values(), library, versions, rewritten.finish)
        write_file(_serialized(graph), destination)
        return
    message = schema.new("SavedModel", saved_model_schema_version=1)
    _fill(message.meta_graphs.add(), model, library, rewritten)
    _serialized(message)
    stored = replace(model.stored, kind="SavedModel", message=message, content=None)
    companions = "assets", "assets.extra"
    writer.write(stored, model.own(), destination, rewritten.checkpoint or [], companions, inputs)


def _fill(new: Message, model: ModelFile, library: StoredLibrary, rewritten: Rewritten) -> None:
    old, nodes = model.meta_graph, list(rewritten.nodes.values())
    for name, collection in _kept_collections(model).items():
        new.collection_def[name].CopyFrom(collection)
    if len(init_ops := rewritten.init_ops) > 1:
        nodes.append(_group(init_ops, rewritten.nodes))
    if init_ops:
        main_op = nodes[-1].name if len(init_ops) > 1 else init_ops[0]
        new.collection_def[MAIN_OP_COLLECTIONS[0]].node_list.value.append(main_op)
    new.graph_def.CopyFrom(encode_graph(nodes, library, old.graph_def.versions, rewritten.finish))
    new.meta_info_def.CopyFrom(old.meta_info_def)
    if model.kind == "MetaGraph" and not model.tags:
        new.meta_info_def.tags.append("serve")
    used, listed = used_ops(new.graph_def), new.meta_info_def.stripped_op_list.op
    del listed[:]
    listed.extend(op for op in old.meta_info_def.stripped_op_list.op if op.name in used)
    for key, signature in old.signature_def.items():
        # With no object graph, `tf.saved_model.load` would take it for a function with no assets.
        if key != INIT_SIGNATURE:
            new.signature_def[key].CopyFrom(signature)
    new.asset_file_def.extend(old.asset_file_def)
    if model.restore and rewritten.checkpoint:
        saver = new.saver_def
        saver.CopyFrom(old.saver_def)
        saver.filename_tensor_name = model.restore.filename_tensor
        saver.save_tensor_name = model.restore.save_tensor
        saver.restore_op_name = model.restore.restore_op
        if isinstance(rewritten.checkpoint, list):
            saver.version, saver.sharded = 2, False


def _group(names: Iterable[str], taken: Collection[str]) -> Node:
    return Node(unused_name("main_op", taken), "NoOp", controls=tuple(names))


def _serialized(message: Message) -> bytes:
    try:
        content: bytes = message.SerializeToString(deterministic=True)
        if len(content) <= MAX_GRAPH_BYTES:
            return content
    except (EncodeError, ValueError):
        pass
    raise ResourceExhaustedError(
        "the graph would pass protobuf's limit of 2 GiB; try again with --skip freeze"
    )
