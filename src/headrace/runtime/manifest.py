"""What a warm start needs in place of the graph, such as where each variable is stored."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from headrace.dtypes import Array, DType
from headrace.errors import Error
from headrace.formats.filesystem.snapshot import Snapshot
from headrace.formats.saved_model.header import Restore, SignatureDef
from headrace.graph.model import Graph, PartialShape, Port, parse_port
from headrace.mapping import mapped_file
from headrace.runtime.feeds import PLACEHOLDERS, Feed
from headrace.runtime.session import Session

if TYPE_CHECKING:
    from headrace.formats.saved_model.model_file import ModelFile

# The ops with state that a restore may use, and still have the same result every time.
_REPEATABLE = frozenset(
    {
        *("Restore", "RestoreSlice", "RestoreV2", "StatefulPartitionedCall"),
        *("Assign", "AssignVariableOp", "VarHandleOp", "Variable", "VariableV2"),
    }
)


class InFile(NamedTuple):
    file: str
    offset: int
    shape: tuple[int, ...]


class StoredVariable(NamedTuple):
    key: Hashable
    name: str
    dtype: DType
    content: InFile | Array | None


@dataclass
class Manifest:
    """Its paths are relative to the model's folder."""

    kind: str
    signatures: dict[str, SignatureDef]
    asset_feeds: dict[str, Path]
    restore: Restore | None
    init_ops: list[str]
    producer: int
    functions: frozenset[str]
    feeds: dict[Port, tuple[DType, PartialShape]]
    variables: list[StoredVariable] | None = None
    """None if the restore op does more than fill variables from the checkpoint."""

    def restore_in(self, folder: Path) -> Restore | None:
        return self.restore and self.restore._replace(prefix=folder / self.restore.prefix)


def manifest_of(file: ModelFile) -> Manifest:
    graph, folder, restore = file.graph, file.folder, file.restore
    return Manifest(
        file.kind,
        file.signatures,
        {name: path.relative_to(folder) for name, path in file.asset_feeds.items()},
        restore and restore._replace(prefix=restore.prefix.relative_to(folder)),
        [name for name in file.init_ops if not _does_nothing(graph, name)],
        graph.producer,
        frozenset(graph.library.names()),  # type: ignore[attr-defined]
        _feeds(graph),
    )


def _does_nothing(graph: Graph, name: str) -> bool:
    node = graph.nodes.get(name)
    return node is not None and node.op == "NoOp" and not node.controls and not node.inputs


def _feeds(graph: Graph) -> dict[Port, tuple[DType, PartialShape]]:
    found = {}
    for name in (name for name, node in graph.nodes.items() if node.op in PLACEHOLDERS):
        try:
            feed = Feed.of(graph, Port(name), name)
        except Error:  # it matters only if it is fed
            continue
        found[feed.port] = feed.dtype, feed.shape
    return found


def stored_variables(
    session: Session, manifest: Manifest, files: Snapshot, files_read: set[Path]
) -> list[StoredVariable] | None:
    """What the restore op has just left in the session, if that stands for running it."""
    if (restore := manifest.restore_in(files.folder)) is None:
        return []
    if session.resources or files_read - {restore.prefix}:
        return None
    if not _is_repeatable(session, restore, manifest.asset_feeds):
        return None
    found = []
    for key, variable in session.variables.items():
        content: Any = variable.content
        if type(content) not in (np.ndarray, type(None)):
            return None
        mapped = mapped_file(content)
        if mapped is not None and content.flags.c_contiguous and (path := files.path_of(mapped)):
            name = str(path.relative_to(files.folder))
            content = InFile(name, mapped.offset_of(content), content.shape)
        found.append(StoredVariable(key, variable.name, variable.dtype, content))
    return found


def _is_repeatable(session: Session, restore: Restore, assets: Iterable[str]) -> bool:
    from headrace.graph import op_table
    from headrace.graph.passes.prune import extract

    fed = [parse_port(restore.filename_tensor)]
    function = extract(session.graph, fed, [], [restore.restore_op])
    if any(parse_port(name).node in function.nodes for name in assets):
        return False
    ops = session.scheduler.ops_reached_by(function) - _REPEATABLE
    return not any((definition := op_table.find(op)) and definition.stateful for op in ops)


def map_variables(variables: list[StoredVariable], files: Snapshot, session: Session) -> None:
    """Nothing is read: these very bytes passed their checksums."""
    content_of = functools.cache(lambda name: files.content(files.folder / name))
    for key, name, dtype, content in variables:
        if isinstance(content, InFile):
            content = np.ndarray(content.shape, dtype, content_of(content.file), content.offset)
        session.variable(key, name, dtype).restore(content)
