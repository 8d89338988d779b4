"""Read a model in any of TensorFlow's forms, and write one back with new variables."""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from threading import RLock
from typing import TYPE_CHECKING

from headrace.errors import (
    FailedPreconditionError,
    NotFoundError,
    PermissionDeniedError,
    translate_errors,
)
from headrace.forking import new_lock
from headrace.formats.checkpoints.checkpoint import Entry, checkpoint_exists, open_checkpoint
from headrace.formats.filesystem.locate import checkpoint_prefixes
from headrace.formats.filesystem.snapshot import Snapshot, SnapshotPath
from headrace.formats.messages import parse_binary
from headrace.formats.saved_model import initializers, object_graph
from headrace.formats.saved_model.default_saver import add_saver, listed_variables
from headrace.formats.saved_model.detect import StoredModel, parse_stored_model
from headrace.formats.saved_model.graph_def import decode_graph, parse_port
from headrace.formats.saved_model.header import Restore, tensor_names
from headrace.formats.saved_model.signature_def import SignatureDef, TensorInfo, decode_signature
from headrace.formats.schema import Message
from headrace.graph.model import Graph
from headrace.platforms import system

if TYPE_CHECKING:  # few loads need these
    from headrace.formats.saved_model.captures import Captures
    from headrace.formats.saved_model.traces import SavedFunctions, Trace

__all__ = ["ModelFile", "Restore", "SignatureDef", "TensorInfo", "read_model", "write_saved_model"]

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
    has_main_op: bool = False
    """Otherwise `init_ops` are the initializers of its tables and local variables."""
    _lock: RLock = field(default_factory=new_lock, repr=False)
    _has_followed_saver: bool = False

    def own(self, path: Path | str = "") -> SnapshotPath:
        """A file or folder of the model as it was on loading. By default, the model's folder."""
        return self.snapshot.complete(self.kind) / path

    def can_do_without(self, init_op: str, also_used: Iterable[str] = ()) -> bool:
        """An initializer that the model did not ask for must not keep it from loading."""
        outputs = (info for each in self.signatures.values() for info in each.outputs.values())
        used = *tensor_names(outputs), *also_used
        return not self.has_main_op and initializers.is_dispensable(
            init_op, self.graph, used, self.asset_feeds
        )

    @property
    def meta_graph(self) -> Message:
        if self.kind == "MetaGraph":
            return self.stored.message
        return _choose_meta_graph(self.stored.message.meta_graphs, self.tags)

    @property
    def checkpoint_prefix(self) -> Path:
        of_saved_model, of_meta_graph = checkpoint_prefixes(self.snapshot.graph)
        return of_saved_model if self.kind == "SavedModel" else of_meta_graph

    @functools.cached_property
    def saver(self) -> Restore | None:
        """It is `restore`, if there is a checkpoint. It may add nodes to the graph."""
        if self.kind == "GraphDef":
            return None
        meta_graph, graph, prefix = self.meta_graph, self.graph, self.checkpoint_prefix
        saver, objects = meta_graph.saver_def, meta_graph.object_graph_def
        restore_op = parse_port(saver.restore_op_name).node
        is_lacking = objects.nodes and not object_graph.restores_all(graph, objects, restore_op)
        if is_lacking and checkpoint_exists(self.own(prefix)):
            checkpoint = open_checkpoint(self.own(prefix))
            make = self._captures.port_if_used
            saver = add_saver(graph, object_graph.saveables(graph, objects, checkpoint, make))
        elif not saver.restore_op_name:
            variables = initializers.collection(meta_graph, "variables").bytes_list.value
            saver = add_saver(graph, listed_variables(graph, variables))
        if not saver.restore_op_name:
            return None
        restore_op = parse_port(saver.restore_op_name).node
        return Restore(saver.filename_tensor_name, restore_op, saver.save_tensor_name, prefix)

    @property
    def has_objects(self) -> bool:
        """Whether it is from TF2."""
        return self.kind != "GraphDef" and bool(self.meta_graph.object_graph_def.nodes)

    @functools.cached_property
    def functions(self) -> SavedFunctions:
        from headrace.formats.saved_model.saved_functions import decode_functions
        from headrace.formats.saved_model.traces import SavedFunctions

        if not self.has_objects:
            return SavedFunctions()
        return decode_functions(self.meta_graph.object_graph_def, self.graph.library)

    @functools.cached_property
    def _captures(self) -> Captures:
        from headrace.formats.saved_model.captures import Captures

        return Captures(self.graph, self.meta_graph)

    @translate_errors()
    def connect(self, trace: Trace) -> None:
        """Add the nodes that its signature names to the graph."""
        with self._lock:
            captures = self._captures
            if self.restore and not self._has_followed_saver and captures.lacks_handles(trace):
                checkpoint = open_checkpoint(self.own(self.restore.prefix))
                captures.follow_saver(self.restore.restore_op, checkpoint)
                self._has_followed_saver = True
            captures.connect(trace)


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
    else:
        meta_graph = stored.message
    graph = decode_graph(meta_graph.graph_def, meta_graph.meta_info_def.stripped_op_list.op)
    if meta_graph.object_graph_def.nodes:
        object_graph.name_resources(graph)
    main_op = initializers.main_op(meta_graph)
    model = ModelFile(
        graph,
        folder,
        stored.kind,
        stored,
        snapshot,
        tags=frozenset(meta_graph.meta_info_def.tags),
        signatures={
            name: decode_signature(meta_graph.signature_def[name], graph)
            for name in sorted(meta_graph.signature_def)
            if name not in (initializers.INIT_SIGNATURE, _TRAIN_SIGNATURE)
        },
        asset_feeds=_asset_feeds(meta_graph, folder),
        init_ops=[main_op] if main_op else initializers.default_initializers(meta_graph, graph),
        has_main_op=bool(main_op),
    )
    if has_checkpoint is None:
        has_checkpoint = _has_checkpoint(model.checkpoint_prefix)
    model.restore = model.saver if has_checkpoint else None
    return model


def write_saved_model(
    model: ModelFile, destination: str | os.PathLike[str], entries: Iterable[Entry]
) -> None:
    """Write the graph and assets that were read, and the checkpoint with `entries` put in."""
    from headrace.formats.saved_model import writer

    if model.kind == "GraphDef":
        raise FailedPreconditionError(
            f"{model.stored.path} is a bare GraphDef. It has no signatures and no way to restore "
            "variables, so it cannot be saved as a SavedModel."
        )
    if checkpoint_exists(prefix := model.own(model.checkpoint_prefix)):
        entries = open_checkpoint(prefix).updated(entries)
    assets = model.asset_feeds.values()
    writer.write(model.stored, model.own(), Path(destination), entries, assets=assets)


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


def _asset_feeds(meta_graph: Message, folder: Path) -> dict[str, Path]:
    assets = list(meta_graph.asset_file_def) or [
        parse_binary("AssetFile", packed.value, "the list of assets")
        for packed in initializers.collection(meta_graph, "saved_model_assets").any_list.value
    ]
    feeds = {}
    for asset in assets:
        name = PurePosixPath(asset.filename)
        is_plain = "\0" not in asset.filename and all(map(system.is_plain_name, name.parts))
        if name.is_absolute() or ".." in name.parts or not is_plain:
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
