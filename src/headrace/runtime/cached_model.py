"""Loads a model through the disk cache, which spares parsing its graph and restoring it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.artifact.cache.copies import Copies
from headrace.artifact.cache.folder import configured_folder
from headrace.artifact.cache.keys import digest, environment
from headrace.artifact.cache.packs import Packs
from headrace.backends.cpu.cores import usable_cores
from headrace.forking import new_lock
from headrace.formats.filesystem.snapshot import Snapshot, in_memory
from headrace.graph import custom
from headrace.graph.model import Graph
from headrace.runtime.function_cache import FunctionCache
from headrace.runtime.manifest import Manifest, manifest_of, map_variables, stored_variables
from headrace.runtime.session import Session
from headrace.runtime.settings import Settings

if TYPE_CHECKING:
    from headrace.formats.saved_model.model_file import ModelFile


def open_model(
    path: str | os.PathLike[str], tags: Iterable[str] | None, settings: Settings
) -> CachedModel | ModelFile:
    tags = None if tags is None else [tags] if isinstance(tags, str) else sorted(set(tags))
    cache = configured_folder() if settings.backend == "native" and not settings.guard else None
    copies = Copies(cache) if cache else None
    snapshot = Snapshot(Path(path), settings.readable, copies.keep if copies else in_memory)
    if copies:
        return CachedModel(snapshot, copies, tags, settings)

    from headrace.formats.saved_model.model_file import decode_model

    return decode_model(snapshot, tags)


def _plugins() -> list[object]:
    ops = sorted(custom.REGISTERED.items())
    return [(name, op.is_lowering, op.is_stateful) for name, op in ops]


class CachedModel:
    """Stands in for a `ModelFile`, and reads that only when its graph is asked for."""

    def __init__(
        self, snapshot: Snapshot, copies: Copies, tags: list[str] | None, settings: Settings
    ) -> None:
        self.snapshot, self._copies, self._tags = snapshot, copies, tags
        self._file: ModelFile | None = None
        self._lock = new_lock()
        graph_digest = snapshot.digest([snapshot.graph])
        files = digest(environment(), graph_digest, snapshot.checkpoint_digest())
        self._name = f"model-{digest(files, tags, _plugins())}"
        # With plugins the graph is read now, while they are the ones that it is loaded with.
        manifest: Manifest | None = None if custom.REGISTERED else copies.folder.get(self._name)
        if manifest is None:
            from headrace.formats.saved_model.model_file import decode_model

            self._file = decode_model(snapshot, tags)
            manifest = manifest_of(self._file)
        self._manifest, self.kind = manifest, manifest.kind
        self.folder = folder = snapshot.folder
        self.signatures, self.init_ops = manifest.signatures, manifest.init_ops
        self.asset_feeds = {key: folder / path for key, path in manifest.asset_feeds.items()}
        self.restore = manifest.restore_in(folder)
        graph = graph_digest, tags, self.restore is None, _plugins()
        options = settings.threads or usable_cores(), settings.exact
        self.plans = FunctionCache(
            Packs(copies.folder, files),
            digest(environment(), graph, options),
            manifest.producer,
            manifest.functions,
            manifest.feeds,
        )

    @property
    def graph(self) -> Graph:
        return (self._file or self.file).graph

    @property
    def file(self) -> ModelFile:
        from headrace.formats.saved_model.model_file import decode_model

        with self._lock:
            if self._file is None:
                has_checkpoint = self.restore is not None
                file = decode_model(self.snapshot, self._tags, has_checkpoint=has_checkpoint)
                file.graph.library.registered_ops = {}  # there were none on loading
                self._file = file
            return self._file

    def restore_into(self, session: Session, run_restore_op: Callable[[], None]) -> None:
        manifest, is_new = self._manifest, self._file is not None
        if manifest.variables is not None:
            map_variables(manifest.variables, self.snapshot, session)
        else:
            session.files_read = files_read = set[Path]()
            run_restore_op()
            session.files_read = None
            if is_new and not custom.REGISTERED:
                variables = stored_variables(session, manifest, self.snapshot, files_read)
                self._copies.folder.put(self._name, replace(manifest, variables=variables))
        self._copies.remember()
