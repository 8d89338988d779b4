"""Loads a model through the disk cache, which spares parsing its graph and restoring it."""

from __future__ import annotations

import hashlib
import os
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.backends.native.cores import usable_cores
from headrace.cache.folder import Folder, configured_folder
from headrace.cache.keys import digest, environment, file_digest
from headrace.cache.packs import Packs
from headrace.errors import Error, FailedPreconditionError, PermissionDeniedError
from headrace.forking import new_lock
from headrace.formats.file_access import are_within
from headrace.formats.locate import companion_files, find_model_file
from headrace.graph import custom
from headrace.graph.model import Graph
from headrace.mapping import FileIdentity, MappedFile, mapped_file
from headrace.runtime.manifest import Manifest, manifest_of, map_variables, stored_variables
from headrace.runtime.plan_cache import PlanCache
from headrace.runtime.session import Session
from headrace.runtime.settings import Settings

if TYPE_CHECKING:
    from headrace.formats.model_file import ModelFile

_HELD_IN_MEMORY = 1 << 24  # bytes; a larger graph is held as an open file
_MAX_GRAPH = 1 << 31


def open_model(
    path: str | os.PathLike[str], tags: Iterable[str] | None, settings: Settings
) -> CachedModel | ModelFile:
    """Whatever is wrong with a model, it is the ordinary reader that says so."""
    tags = None if tags is None else [tags] if isinstance(tags, str) else sorted(set(tags))
    cache = configured_folder() if settings.backend == "native" and not settings.guard else None
    try:
        files = ModelFiles(find_model_file(Path(path)), cache, settings.readable) if cache else None
    except (Error, OSError):
        files = None
    if files:
        name = f"model-{digest(environment(), files.digest, tags, _plugins())}"
        # With plugins the graph is read now, while they are the ones that it is loaded with.
        if not custom.REGISTERED and (manifest := files.cache.get(name)):
            return CachedModel(files, name, manifest, tags, settings, None)

    from headrace.formats.model_file import read_model

    file = read_model(path, tags)
    if not files or not files.are_unchanged():
        return file
    return CachedModel(files, name, manifest_of(file), tags, settings, file)


def _plugins() -> list[object]:
    ops = sorted(custom.REGISTERED.items())
    return [(name, op.is_lowering, op.is_stateful) for name, op in ops]


class ModelFiles:
    """A model's files as they were on loading. The graph stays readable if they go."""

    def __init__(self, graph: Path, cache: Folder, allowed: Iterable[Path]) -> None:
        self.cache, self.folder = cache, graph.parent.resolve()
        self.graph = self.folder / graph.name
        companions = companion_files(self.graph)
        # A warm start maps the checkpoint, with no restore op to ask whether it may.
        if not are_within(companions, [self.folder, *allowed]):
            raise PermissionDeniedError("a link leads out of the model's folder")
        self.identities: dict[Path, FileIdentity] = {}
        self.digests: dict[Path, str] = {}
        self._file = self.graph.open("rb")
        close = weakref.finalize(self, self._file.close)
        self._content: bytes | None = None
        identity = self.identities[self.graph] = FileIdentity.of(os.fstat(self._file.fileno()))
        if identity.size >= _MAX_GRAPH:
            raise OSError("it is too large to be a graph")
        if identity.size <= _HELD_IN_MEMORY:
            self._content = self._file.read()
            self.digests[self.graph] = hashlib.sha256(self._content).hexdigest()
            close()
        else:
            self.digests[self.graph], _ = file_digest(self._file, cache)
        for path in companions:
            with path.open("rb") as file:
                self.digests[path], self.identities[path] = file_digest(file, cache)
        self.digest = digest([(self.relative(path), x) for path, x in self.digests.items()])

    def relative(self, path: Path) -> str:
        return str(path.relative_to(self.folder))

    def are_unchanged(self) -> bool:
        try:
            are_same = [self.graph, *companion_files(self.graph)] == list(self.identities)
        except OSError:
            return False
        return are_same and all(identity.is_at(path) for path, identity in self.identities.items())

    def vouch_for(self, mapped: MappedFile | None) -> bool:
        """Give it its digest, if it is one of these files."""
        if mapped is None or self.identities.get(mapped.path) != mapped.identity:
            return False
        mapped.digest = self.digests[mapped.path]
        return True

    def graph_content(self) -> bytes:
        if self._content is not None:
            return self._content
        # A forked process shares the file's position, which a mapping does without.
        size = os.fstat(self._file.fileno()).st_size
        content = MappedFile.of(self._file)[:] if size else b""
        if hashlib.sha256(content).hexdigest() != self.digests[self.graph]:
            raise FailedPreconditionError(f"{self.graph} has been overwritten; load it again")
        return content


class CachedModel:
    """Stands in for a `ModelFile`, and reads that only when its graph is asked for."""

    def __init__(
        self,
        files: ModelFiles,
        name: str,
        manifest: Manifest,
        tags: list[str] | None,
        settings: Settings,
        file: ModelFile | None,
    ) -> None:
        self._files, self._name, self._manifest, self._tags = files, name, manifest, tags
        self._file, self._lock = file, new_lock()
        self.folder = folder = files.folder
        self.graph_bytes = files.identities[files.graph].size
        self.signatures, self.init_ops = manifest.signatures, manifest.init_ops
        self.asset_feeds = {key: folder / path for key, path in manifest.asset_feeds.items()}
        self.restore = manifest.restore_in(folder)
        graph = files.digests[files.graph], tags, self.restore is None, _plugins()
        options = settings.threads or usable_cores(), settings.exact, settings.always_compile
        self.plans = PlanCache(
            Packs(files.cache, digest(environment(), files.digest)),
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
        from headrace.formats.detect import parse_stored_model
        from headrace.formats.model_file import decode_model

        with self._lock:
            if self._file is None:
                stored = parse_stored_model(self._files.graph, self._files.graph_content())
                file = decode_model(stored, self._tags, has_checkpoint=self.restore is not None)
                file.graph.library.registered_ops = {}  # there were none on loading
                self._file = file
            return self._file

    def restore_into(self, session: Session, run_restore_op: Callable[[], None]) -> None:
        files, manifest, is_new = self._files, self._manifest, self._file is not None
        if manifest.variables is not None and map_variables(manifest.variables, files, session):
            return
        session.files_read = files_read = set[Path]()
        run_restore_op()
        session.files_read = None
        if not files.are_unchanged():
            return
        for variable in session.variables.values():
            files.vouch_for(mapped_file(variable.content))
        if is_new and not custom.REGISTERED:
            manifest.variables = stored_variables(session, manifest, files, files_read)
            files.cache.put(self._name, manifest)
            manifest.variables = None
