"""Opens a model's files. The disk cache spares parsing its graph and restoring it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.artifact.cache.copies import Copies
from headrace.artifact.cache.folder import configured_folder
from headrace.artifact.cache.keys import digest, environment
from headrace.artifact.cache.packs import Packs
from headrace.backends.cpu.cores import usable_cores
from headrace.forking import new_lock
from headrace.formats.filesystem.snapshot import Snapshot, in_memory
from headrace.graph import custom
from headrace.graph.model import Graph, parse_port
from headrace.runtime.function_cache import FunctionCache
from headrace.runtime.manifest import Manifest, manifest_of, map_variables, stored_variables
from headrace.runtime.session import Session
from headrace.runtime.settings import Settings

if TYPE_CHECKING:
    from headrace.formats.saved_model.model_file import ModelFile
    from headrace.formats.saved_model.traces import SavedFunctions, Trace


def open_model(
    path: str | os.PathLike[str], tags: Iterable[str] | None, settings: Settings
) -> ModelSource:
    tags = None if tags is None else [tags] if isinstance(tags, str) else sorted(set(tags))
    folder = configured_folder() if settings.backend == "native" and not settings.guard else None
    copies = Copies(folder) if folder else None
    snapshot = Snapshot(Path(path), settings.readable, copies.keep if copies else in_memory)
    if copies is None:
        return ModelSource.of(_decode(snapshot, tags))

    graph = snapshot.digest([snapshot.graph])
    files = digest(environment(), graph, snapshot.checkpoint_digest())
    entry = _Entry(copies, f"model-{digest(files, tags, _plugins())}")
    # With plugins the graph is read now, while they are the ones that it is loaded with.
    manifest: Manifest | None = None if custom.REGISTERED else entry.get()
    file = None
    if manifest is None:
        manifest = manifest_of(file := _decode(snapshot, tags))
    source = ModelSource(snapshot, tags, manifest, file, entry)
    options = settings.threads or usable_cores(), settings.numerics
    key = digest(environment(), graph, tags, manifest.restore is None, _plugins(), options)
    source.plans = FunctionCache(
        Packs(copies.folder, files), key, manifest.producer, manifest.functions, source.feeds
    )
    return source


def _decode(
    snapshot: Snapshot, tags: list[str] | None, has_checkpoint: bool | None = None
) -> ModelFile:
    from headrace.formats.saved_model.model_file import decode_model

    return decode_model(snapshot, tags, has_checkpoint=has_checkpoint)


def _plugins() -> list[object]:
    ops = sorted(custom.REGISTERED.items())
    return [(name, op.is_lowering, op.is_stateful) for name, op in ops]


class _Entry:
    """A model's entry in the cache, and the smaller ones beside it."""

    def __init__(self, copies: Copies, name: str) -> None:
        self.copies, self._name = copies, name

    def get(self, suffix: str = "") -> Any:
        return self.copies.folder.get(self._name + suffix)

    def put(self, content: Any, suffix: str = "") -> None:
        self.copies.folder.put(self._name + suffix, content)


class ModelSource:
    """A model's files and their manifest. The graph is parsed only when `file` is asked for."""

    def __init__(
        self,
        snapshot: Snapshot,
        tags: list[str] | None,
        manifest: Manifest,
        file: ModelFile | None,
        entry: _Entry | None,
    ) -> None:
        self.snapshot, self.manifest, self.folder = snapshot, manifest, snapshot.folder
        self._tags, self._file, self._entry = tags, file, entry
        self._lock = new_lock()
        self._traces: list[Trace] = []
        """Those to connect once the graph is read."""
        self.signatures, self.feeds = manifest.signatures, dict(manifest.feeds)
        self.asset_feeds = {key: self.folder / path for key, path in manifest.asset_feeds.items()}
        self.restore = manifest.restore_in(self.folder)
        self.plans: FunctionCache | None = None

    @classmethod
    def of(cls, file: ModelFile) -> ModelSource:
        """With no cache."""
        return cls(file.snapshot, None, manifest_of(file), file, None)

    @property
    def graph(self) -> Graph:
        return (self._file or self.file).graph

    @property
    def file(self) -> ModelFile:
        with self._lock:
            if self._file is None:
                file = _decode(self.snapshot, self._tags, has_checkpoint=self.restore is not None)
                file.graph.library.registered_ops = {}  # there were none on loading
                for trace in self._traces:
                    file.connect(trace)
                self._file = file
            return self._file

    @functools.cached_property
    def functions(self) -> SavedFunctions:
        """They have an entry of their own, since few loads need them."""
        found: SavedFunctions | None = self._entry.get("-functions") if self._entry else None
        if found is None:
            found = self.file.functions
            if self._entry:
                self._entry.put(found, "-functions")
        return found

    def connect(self, trace: Trace) -> None:
        with self._lock:
            # A trace that has once been connected will be again, so that can wait for the graph.
            if self._file is None and self._entry and self._entry.get(f"-{trace.node}"):
                self._traces.append(trace)
            else:
                self.file.connect(trace)
                if self._entry:
                    self._entry.put(True, f"-{trace.node}")
            for info in trace.signature.inputs.values():
                for part in info.components or (info,):
                    self.feeds[parse_port(part.name)] = part.dtype, part.shape

    def restore_into(self, session: Session, run_restore_op: Callable[[], None]) -> None:
        manifest, is_new = self.manifest, self._file is not None
        if manifest.variables is not None:
            map_variables(manifest.variables, self.snapshot, session)
        else:
            session.files_read = files_read = set[Path]()
            run_restore_op()
            session.files_read = None
            if self._entry and is_new and not custom.REGISTERED:
                variables = stored_variables(session, manifest, self.snapshot, files_read)
                self._entry.put(replace(manifest, variables=variables))
        if self._entry:
            self._entry.copies.remember()
