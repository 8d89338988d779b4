"""Read a model in any of TensorFlow's forms, and write one back with new variables."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from headrace.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
)
from headrace.formats import schema
from headrace.formats.checkpoint import Entry, checkpoint_exists
from headrace.formats.default_saver import add_default_saver
from headrace.formats.detect import StoredModel, parse_stored_model
from headrace.formats.graph_def import decode_graph, parse_port
from headrace.formats.header import Restore
from headrace.formats.messages import parse_binary
from headrace.formats.schema import Message
from headrace.formats.signature_def import SignatureDef, TensorInfo, decode_signature
from headrace.formats.snapshot import Snapshot, SnapshotPath
from headrace.graph.model import Graph

__all__ = ["ModelFile", "Restore", "SignatureDef", "TensorInfo", "read_model", "write_saved_model"]

_INIT_SIGNATURE = "__saved_model_init_op"
_TRAIN_SIGNATURE = "__saved_model_train_op"


@dataclass(eq=False)
class ModelFile:
    graph: Graph
    folder: Path
    kind: str
    """One of SavedModel, GraphDef and MetaGraph."""
    stored: StoredModel = field(repr=False)
    snapshot: Snapshot = field(repr=False)
    tags: frozenset[str] = frozenset()
    signatures: dict[str, SignatureDef] = field(default_factory=dict)
    asset_feeds: dict[str, Path] = field(default_factory=dict)
    """By tensor name, the file whose path is fed to it while restoring and initialising."""
    restore: Restore | None = None
    init_ops: list[str] = field(default_factory=list)
    """The nodes to run once, after restoring."""

    def own(self, path: Path | str = "") -> SnapshotPath:
        """A file or folder of the model as it was on loading. By default, the model's folder."""
        return self.snapshot.complete(self.kind) / path


def read_model(path: str | os.PathLike[str], tags: Iterable[str] | None = None) -> ModelFile:
    """With no `tags`, take the only MetaGraph, or else the one that is tagged `serve`."""
    return decode_model(Snapshot(Path(path)), tags)


def decode_model(
    snapshot: Snapshot, tags: Iterable[str] | None, *, has_checkpoint: bool | None = None
) -> ModelFile:
    """`has_checkpoint` is for a model that was restored earlier, whatever is on disk now."""
    stored = parse_stored_model(snapshot.named, snapshot.content(snapshot.graph))
    folder = snapshot.folder
    if stored.kind == "GraphDef":
        return ModelFile(decode_graph(stored.message), folder, stored.kind, stored, snapshot)

    if stored.kind == "SavedModel":
        meta_graph = _choose_meta_graph(stored.message.meta_graphs, tags)
        prefix = folder / "variables" / "variables"
    else:
        meta_graph = stored.message
        prefix = folder / stored.path.stem
    graph = decode_graph(meta_graph.graph_def, meta_graph.meta_info_def.stripped_op_list.op)
    # Nothing else would fill the tables of a training graph or a TF1 Hub module.
    has_no_loader = stored.kind == "MetaGraph" or not meta_graph.meta_info_def.tags
    has_no_loader |= snapshot.is_hub_module
    init_ops = _main_op(meta_graph)
    if not init_ops and has_no_loader:
        init_ops = _collection(meta_graph, "table_initializer").node_list.value[:]
    if has_checkpoint is None:
        has_checkpoint = _has_checkpoint(prefix)
    return ModelFile(
        graph,
        folder,
        stored.kind,
        stored,
        snapshot,
        tags=frozenset(meta_graph.meta_info_def.tags),
        signatures={
            name: decode_signature(meta_graph.signature_def[name], graph)
            for name in sorted(meta_graph.signature_def)
            if name not in (_INIT_SIGNATURE, _TRAIN_SIGNATURE)
        },
        asset_feeds=_asset_feeds(meta_graph, folder),
        restore=_restore(meta_graph, graph, prefix) if has_checkpoint else None,
        init_ops=[parse_port(name).node for name in init_ops],
    )


def write_saved_model(
    model: ModelFile, destination: str | os.PathLike[str], entries: Iterable[Entry]
) -> None:
    """Write the graph and assets that were read, with `entries` as the checkpoint."""
    from headrace.formats import saved_model_writer

    if model.kind == "GraphDef":
        raise FailedPreconditionError(
            f"{model.stored.path} is a bare GraphDef. It has no signatures and no way to restore "
            "variables, so it cannot be saved as a SavedModel."
        )
    saved_model_writer.write(model.stored, model.own(), Path(destination), entries)


def _choose_meta_graph(meta_graphs: Sequence[Message], tags: Iterable[str] | None) -> Message:
    if tags is None and len(meta_graphs) == 1:
        return meta_graphs[0]
    wanted = {"serve"} if tags is None else {tags} if isinstance(tags, str) else set(tags)
    for meta_graph in meta_graphs:
        if set(meta_graph.meta_info_def.tags) == wanted:
            return meta_graph
    available = ", ".join(str(sorted(each.meta_info_def.tags)) for each in meta_graphs)
    raise NotFoundError(
        f"the SavedModel has no graph tagged {sorted(wanted)}. Pass one of its tag sets as tags: "
        f"{available}"
    )


def _collection(meta_graph: Message, name: str) -> Message:
    """Empty if there is none. Indexing a protobuf map would add the key."""
    collections = meta_graph.collection_def
    return collections[name] if name in collections else schema.new("Collection")


def _main_op(meta_graph: Message) -> list[str]:
    if _INIT_SIGNATURE in meta_graph.signature_def:
        outputs = meta_graph.signature_def[_INIT_SIGNATURE].outputs
        if _INIT_SIGNATURE not in outputs:
            raise InvalidArgumentError(f"the signature {_INIT_SIGNATURE} names no op")
        return [outputs[_INIT_SIGNATURE].name]
    for name in ("saved_model_main_op", "legacy_init_op"):
        if name in meta_graph.collection_def:
            ops = list(_collection(meta_graph, name).node_list.value)
            if len(ops) != 1:
                raise FailedPreconditionError(
                    f"the collection {name} must hold one op, but holds {len(ops)}"
                )
            return ops
    return []


def _asset_feeds(meta_graph: Message, folder: Path) -> dict[str, Path]:
    assets = list(meta_graph.asset_file_def) or [
        parse_binary("AssetFile", packed.value, "the list of assets")
        for packed in _collection(meta_graph, "saved_model_assets").any_list.value
    ]
    feeds = {}
    for asset in assets:
        name = PurePosixPath(asset.filename)
        if name.is_absolute() or ".." in name.parts or "\0" in asset.filename:
            raise PermissionDeniedError(
                f"the asset {asset.filename!r} lies outside the model's assets folder"
            )
        feeds[asset.tensor_info.name] = folder / "assets" / name
    return feeds


def _has_checkpoint(prefix: Path) -> bool:
    if checkpoint_exists(prefix):
        return True
    if any(x.exists() for x in prefix.parent.glob(f"{glob.escape(prefix.name)}.data-*")):
        raise NotFoundError(f"the checkpoint has data, but {prefix}.index does not exist")
    return False


def _restore(meta_graph: Message, graph: Graph, prefix: Path) -> Restore | None:
    saver = meta_graph.saver_def
    if not saver.restore_op_name:
        variables = _collection(meta_graph, "variables").bytes_list.value
        if not variables:
            return None
        saver = add_default_saver(graph, variables)
    restore_op = parse_port(saver.restore_op_name).node
    return Restore(saver.filename_tensor_name, restore_op, saver.save_tensor_name, prefix)
