"""Reads, writes and trims the cache's folder. A failure here only costs time."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from headrace.artifact.cache import source
from headrace.artifact.cache.entry import VERSION, DamagedEntry, Entry, Substitute, Writer
from headrace.errors import InvalidArgumentError
from headrace.platforms import system

DEFAULT_LIMIT = 4 * 10**9
MAX_ENTRIES = 8192

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_ENTRY, _UNFINISHED, _USED = ".entry", ".unfinished", ".used"
_NEVER_TOUCHED_FROM = 1 << 20  # bytes
_ABANDONED_AFTER = 3600  # seconds


class Usage(NamedTuple):
    last_used: float
    size: int
    path: Path

    @property
    def kind(self) -> str:
        return self.path.name.partition("-")[0]


def configured_folder() -> Folder | None:
    """None if the cache is turned off, or the user has no home."""
    chosen = os.environ.get("HEADRACE_CACHE")
    if chosen == "off":
        return None
    try:
        root = Path(chosen).expanduser() if chosen else system.cache_folder()
        return Folder(root.absolute(), _configured_limit())
    except (RuntimeError, OSError):
        return None


def _configured_limit() -> int:
    if not (text := os.environ.get("HEADRACE_CACHE_SIZE")):
        return DEFAULT_LIMIT
    if not (size := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([KMGT]?)B?", text.upper())):
        raise InvalidArgumentError(f"HEADRACE_CACHE_SIZE is a size such as 500M, not {text!r}")
    return int(float(size[1]) * _UNITS[size[2]])


@dataclass(unsafe_hash=True)
class Folder:
    """Entries appear whole, by renaming, and are never changed. So readers need no lock."""

    root: Path
    limit: int = DEFAULT_LIMIT

    def __post_init__(self) -> None:
        self.path = self.root / f"entries-v{VERSION}"
        self._room = 0
        """The bytes that this process may write before it looks at the total again."""

    def get(self, name: str, substitute: Substitute | None = None) -> Any:
        """None if there is no sound entry."""
        if not (entry := self.open(name)):
            return None
        with contextlib.suppress(DamagedEntry):
            return entry.content(substitute)
        del entry  # Windows removes no file that is mapped
        self.remove(name)
        return None

    def put(self, name: str, content: Any, substitute: Substitute | None = None) -> bool:
        return self.write(name, lambda writer: writer.finish(content, substitute))

    def open(self, name: str) -> Entry | None:
        try:
            with contextlib.suppress(DamagedEntry), self.reading(name) as file:
                return Entry(file, name) if file else None
        except OSError:
            return None
        self.remove(name)
        return None

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[BinaryIO | None]:
        """None if there is no such file that can be trusted."""
        try:
            file = self._path_of(name).open("rb")
        except OSError:
            yield None
            return
        with file:
            status = os.fstat(file.fileno())
            with contextlib.suppress(OSError):
                self._note_use(name, status.st_size)
            yield file if system.is_trusted(status) else None

    def write(self, name: str, fill: Callable[[Writer], None]) -> bool:
        """There is no fsync: the checksums show what a crash has torn."""
        if not self.is_writable() or not source.is_unchanged():
            return False
        return self.store(name, lambda file: fill(Writer(file, name, self.limit)))

    def is_writable(self) -> bool:
        try:
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            return system.is_trusted(self.path.stat()) and os.access(self.path, os.W_OK)
        except OSError:
            return False

    def store(self, name: str, fill: Callable[[BinaryIO], None]) -> bool:
        """The file is read-only, since a write in place would reach the processes that map it."""
        if not self.is_writable():
            return False
        staged = self.path / f"{name}.{os.urandom(8).hex()}{_UNFINISHED}"
        try:
            with open(staged, "xb", opener=partial(os.open, mode=system.SEALED_MODE)) as file:
                fill(file)
                size = file.tell()
            if size > self.limit:
                return False
            staged.replace(self._path_of(name))
        except OSError:
            return False
        finally:
            _unlink(staged)
        self._room -= max(size, self.limit // MAX_ENTRIES)
        if self._room < 0:
            self._trim(self._path_of(name))
        return True

    def names(self, prefix: str) -> list[str]:
        files = (name for name in self._listing() if name.startswith(prefix))
        return [name.removesuffix(_ENTRY) for name in files if name.endswith(_ENTRY)]

    def remove(self, name: str) -> None:
        _unlink(self._path_of(name))

    def usage(self) -> list[Usage]:
        """Our files, the least lately used first."""
        found, listing = [], set(self._listing())
        for name in listing:
            if name.endswith((_ENTRY, _UNFINISHED)):
                with contextlib.suppress(OSError):
                    status = (path := self.path / name).stat()
                    mark = path.with_suffix(_USED)
                    used = mark.stat().st_mtime if mark.name in listing else 0
                    found.append(Usage(max(used, status.st_mtime), status.st_size, path))
        return sorted(found)

    def clear(self) -> list[Usage]:
        """Gives what was removed. A process that has an entry mapped keeps it."""
        return [each for each in self.usage() if _unlink(each.path)]

    def _note_use(self, name: str, size: int) -> None:
        """A large entry has an empty file beside it for that, and keeps the time of its writing.

        A container would copy all of it out of its image to give it a new one.
        """
        if size < _NEVER_TOUCHED_FROM:
            os.utime(self._path_of(name))
        else:
            self._path_of(name).with_suffix(_USED).touch(0o600)

    def _trim(self, newest: Path) -> None:
        files, long_ago = self.usage(), time.time() - _ABANDONED_AFTER
        total, count = sum(each.size for each in files), len(files)
        for each in files:
            if each.path.suffix == _UNFINISHED:
                goes = each.last_used < long_ago
            else:
                goes = (total > self.limit or count > MAX_ENTRIES) and each.path != newest
            if goes and _unlink(each.path):
                total, count = total - each.size, count - 1
        self._room = min(self.limit - total, self.limit // 100)

    def _listing(self) -> list[str]:
        try:
            return os.listdir(self.path)  # noqa: PTH208 - several times as quick
        except OSError:
            return []

    def _path_of(self, name: str) -> Path:
        return self.path / f"{name}{_ENTRY}"


def _unlink(path: Path) -> bool:
    try:
        path.with_suffix(_USED).unlink(missing_ok=True)
        path.unlink()
    except OSError:
        return False
    return True
