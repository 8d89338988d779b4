"""A model's files as they were on loading, whatever happens to them afterwards."""

from __future__ import annotations

import copy
import errno
import fnmatch
import hashlib
import io
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from headrace.errors import Error, FailedPreconditionError, PermissionDeniedError
from headrace.formats.filesystem.file_access import require_file
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.filesystem.foreign import refuse_foreign
from headrace.formats.filesystem.locate import checkpoint_prefixes, companion_files, find_model_file
from headrace.mapping import FileIdentity, MappedFile, mapped_file

Keep: TypeAlias = Callable[[io.FileIO, FileIdentity, str | None], MappedFile]
"""Gives a lasting copy of a file. A checkpoint's shard comes with the digest of its index."""

_EXTRAS = {
    "SavedModel": ("assets", "assets.extra", "keras_metadata.pb"),
    "MetaGraph": ("assets",),
    "GraphDef": (),
}


def in_memory(file: io.FileIO, identity: FileIdentity, index: str | None) -> MappedFile:
    return MappedFile.copy_of(file, identity.size)


class Snapshot:
    """It takes the graph at once, and the other files when `complete` is first called.

    A file that cannot be read, or may not be, is an error only for whoever asks for it.
    """

    def __init__(self, path: Path, allowed: Iterable[Path] = (), keep: Keep = in_memory) -> None:
        with translate_os_errors(path):
            self.named = find_model_file(path)
            """The graph's file, as the user would write it."""
            refuse_foreign(self.named)
            self.folder = self.named.parent.resolve()
            self.graph = self.folder / self.named.name
            self._allowed, self._keep = (self.folder, *allowed), keep
            self._taken: dict[Path, FileIdentity] = {}
            self._by_identity: dict[FileIdentity, memoryview] = {}
            self._files: dict[Path, memoryview | Error] = {self.graph: self._read(self.graph)}
            self._companions = companion_files(self.graph)
        self._folders = {self.folder, *(each.parent for each in self._companions)}
        self._extras: list[Path] | None = None

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(identity.size for identity in self._taken.values())

    def checkpoint_digest(self) -> str:
        self._take_checkpoint()
        return self.digest(self._companions)

    def complete(self, kind: str) -> SnapshotPath:
        """Gives the model's folder. What belongs to a model depends on its kind."""
        if self._extras is None:
            if kind != "GraphDef":
                self._take_checkpoint()
            extras = [self.folder / name for name in _EXTRAS[kind]]
            for path in filter(os.path.lexists, extras):
                self._take_tree(path)
            self._require_unchanged()
            self._extras = extras
        return SnapshotPath(self, self.folder)

    def find(self, path: Path, *, with_checkpoint: bool) -> SnapshotPath | None:
        """None unless it names a part of the model, which may be one that was missing."""
        if path in checkpoint_prefixes(self.graph):
            is_part = with_checkpoint
        elif any(map(path.is_relative_to, self._extras or ())):
            is_part = self._files.keys().isdisjoint(path.parents)  # no folder that was left out
        else:
            is_part = path == self.graph
        return SnapshotPath(self, path) if is_part else None

    def content(self, path: Path) -> memoryview:
        found = self._files.get(path)
        if isinstance(found, memoryview):
            return found
        if found:
            raise copy.copy(found)
        number = errno.EISDIR if path in self._folders else errno.ENOENT
        raise OSError(number, os.strerror(number), str(path))

    def path_of(self, mapped: MappedFile) -> Path | None:
        held = ((path, x) for path, x in self._files.items() if isinstance(x, memoryview))
        return next((path for path, content in held if content.obj is mapped), None)

    def digest(self, paths: Iterable[Path]) -> str:
        """Of these files' names within the folder, and their content."""
        named = [(str(x.relative_to(self.folder)), _digest(self._files[x])) for x in sorted(paths)]
        return hashlib.sha256(repr(named).encode()).hexdigest()

    def digest_without_checkpoint(self) -> str:
        return self.digest(self._files.keys() - set(self._companions))

    def is_file(self, path: Path) -> bool:
        return path in self._files

    def is_folder(self, path: Path) -> bool:
        return path in self._folders

    def children(self, folder: Path) -> list[Path]:
        return sorted(x for x in (*self._files, *self._folders) if x.parent == folder != x)

    def _take_checkpoint(self) -> None:
        indices: dict[str, str] = {}
        missing = (each for each in self._companions if each not in self._files)
        for path in sorted(missing, key=lambda each: each.suffix != ".index"):
            prefix = str(path.with_suffix(""))
            self._take(path, indices.get(prefix) if path.suffix.startswith(".data-") else None)
            if path.suffix == ".index":
                indices[prefix] = self.digest([path])

    def _take_tree(self, top: Path) -> None:
        pending = [top]
        while pending:
            if not os.path.isdir(path := pending.pop()):  # noqa: PTH112 - it raises nothing
                if os.path.exists(path):  # noqa: PTH110 - a killed write leaves links to nothing
                    self._take(path)
                continue
            try:
                require_file(os.fsencode(path), self._allowed)
                with translate_os_errors(path):
                    if path != top and _is_link(path):  # it could lead back, or to a data set
                        raise PermissionDeniedError(f"{path} is a link to a folder")
                    pending += sorted(path.iterdir())
                self._folders.add(path)
            except Error as error:
                self._files[path] = copy.copy(error)

    def _take(self, path: Path, index: str | None = None) -> None:
        try:
            require_file(os.fsencode(path), self._allowed)
            with translate_os_errors(path):
                if path.exists() and not path.is_file():  # opening a pipe would block
                    raise PermissionDeniedError(f"{str(path)!r} is a pipe or a device")
                self._files[path] = self._read(path, index)
        except Error as error:
            self._files[path] = copy.copy(error)  # which holds on to no frame

    def _read(self, path: Path, index: str | None = None) -> memoryview:
        with io.FileIO(path) as file:
            identity = self._taken[path] = FileIdentity.of(os.fstat(file.fileno()))
            content = self._keep(file, identity, index) if identity.size else b""
        view = memoryview(content).toreadonly()
        # An archive can give one large file thousands of names, which must not each take memory.
        first = self._by_identity.setdefault(identity, view)
        return first if first is not view and _digest(first) == _digest(view) else view

    def _require_unchanged(self) -> None:
        """Otherwise the graph of one version could meet the weights of the next."""
        try:
            are_same = self._companions == companion_files(self.graph) and all(
                FileIdentity.of(path.stat())._replace(changed=0) == was._replace(changed=0)
                for path, was in self._taken.items()
            )
        except OSError:
            are_same = False
        if not are_same:
            problem = f"the model in {self.folder} changed while it was being loaded"
            raise FailedPreconditionError(f"{problem}. Load it again.")


def _is_link(folder: Path) -> bool:
    """Or one of Windows' junctions, which `is_symlink` does not count."""
    return folder.resolve() != folder.parent.resolve() / folder.name


def _digest(content: memoryview | Error) -> str | None:
    return None if isinstance(content, Error) else digest_of_content(content)


def digest_of_content(content: memoryview) -> str:
    """Of a whole file. It is worked out once for each of a model's own."""
    if (mapped := mapped_file(content)) is None:
        return hashlib.sha256(content).hexdigest()
    mapped.digest = mapped.digest or hashlib.sha256(content).hexdigest()
    return mapped.digest


@dataclass(frozen=True)
class SnapshotPath:
    """Reads as a `Path` does, but from the snapshot."""

    snapshot: Snapshot
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str | Path) -> SnapshotPath:
        return SnapshotPath(self.snapshot, self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> SnapshotPath:
        return SnapshotPath(self.snapshot, self.path.parent)

    def is_file(self) -> bool:
        return self.snapshot.is_file(self.path)

    def is_dir(self) -> bool:
        return self.snapshot.is_folder(self.path)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator[SnapshotPath]:
        return (SnapshotPath(self.snapshot, x) for x in self.snapshot.children(self.path))

    def glob(self, pattern: str) -> Iterator[SnapshotPath]:
        return (each for each in self.iterdir() if fnmatch.fnmatchcase(each.name, pattern))

    def content(self) -> memoryview:
        """Read-only, and with no copy."""
        return self.snapshot.content(self.path)

    def read_bytes(self) -> bytes:
        return bytes(self.content())

    def open(self, mode: str = "rb", buffering: int = -1) -> BinaryIO:
        assert mode == "rb"
        return io.BufferedReader(_Reader(self.content()))


class _Reader(io.RawIOBase):
    """`io.BytesIO` would copy the whole."""

    def __init__(self, content: memoryview) -> None:
        self._rest = content

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        part, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(part)] = part
        return len(part)


Readable: TypeAlias = Path | SnapshotPath
