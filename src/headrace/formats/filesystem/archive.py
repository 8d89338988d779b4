"""Unpacks a zip or tar archive. It makes only plain files, so that none can lead elsewhere."""

from __future__ import annotations

import bz2
import gzip
import lzma
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO, Any

from headrace.errors import (
    DataLossError,
    InvalidArgumentError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnimplementedError,
)
from headrace.platforms import system

MAX_MEMBERS, MAX_DEPTH = 1 << 14, 64
MAX_EXPANSION, FREE_BYTES = 100, 1 << 30
"""An archive may unpack to so many times its size, and so many bytes more."""

_HEADER_BYTES = 1 << 20  # for a member's header, or the padding after the last
_LINK_BYTES = 1 << 12
_CHUNK = 1 << 18
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zX": lzma.open}
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError),
    *(EOFError, ValueError, OverflowError, RecursionError),
)


def unpack(archive: Path, folder: Path) -> list[PurePosixPath]:
    """Into an empty folder. Returns the files that it then holds."""
    target = _Target(archive, folder)
    with archive.open("rb") as file:
        magic = file.peek(4)[:4]
        try:
            if magic == b"PK\3\4":
                _unzip(file, target)
            else:
                opener = next((x for start, x in _OPENERS.items() if magic.startswith(start)), None)
                _untar(opener(file) if opener else file, target)
            return target.finish()
        except _DAMAGE as problem:
            what = "cut short, damaged, or no zip or tar archive"
            raise DataLossError(f"{archive} is {what}: {problem}") from None
        except NotImplementedError as problem:
            raise UnimplementedError(f"{archive} needs {problem}. Unpack it first.") from None
        except (FileExistsError, NotADirectoryError, IsADirectoryError):
            raise DataLossError(f"{archive} has a file and a folder of the same name") from None
        except OSError as problem:
            if problem.errno is not None:
                raise
            raise DataLossError(f"{archive} is damaged: {problem}") from None  # as bzip2 says it


class _Target:
    def __init__(self, archive: Path, folder: Path) -> None:
        self._archive, self._folder, self._count = archive, folder, 0
        self._room = MAX_EXPANSION * archive.stat().st_size + FREE_BYTES
        self._files: set[PurePosixPath] = set()
        self._links: dict[PurePosixPath, PurePosixPath] = {}

    def admit(self, name: str) -> PurePosixPath:
        self._count += 1
        if self._count > MAX_MEMBERS:
            raise self._too_much(f"has over {MAX_MEMBERS} members")
        return self._inside(name, f"the member {name!r}")

    def _inside(self, name: str, what: str) -> PurePosixPath:
        path = PurePosixPath(posixpath.normpath(name))
        if path.is_absolute() or ".." in path.parts:
            raise PermissionDeniedError(f"{what} leads out of the archive {self._archive}")
        if not all(map(system.is_plain_name, path.parts)):
            problem = "leads out of its folder on this system, or is no file name"
            raise PermissionDeniedError(f"{what} of {self._archive} {problem}")
        if len(path.parts) > MAX_DEPTH:
            raise self._too_much(f"has folders more than {MAX_DEPTH} deep")
        return path

    def _too_much(self, problem: str) -> ResourceExhaustedError:
        return ResourceExhaustedError(f"{self._archive} {problem}. If you trust it, unpack it.")

    def add_file(self, path: PurePosixPath, size: int, content: IO[bytes]) -> None:
        """Both readers stop at the size that a member declares."""
        self._room -= max(size, 0)
        if self._room < 0:
            raise self._too_much(f"unpacks to over {MAX_EXPANSION} times its size")
        if size > shutil.disk_usage(self._folder).free:
            where = f"{self._folder.parent}. Set TMPDIR to a larger place"
            raise ResourceExhaustedError(f"{self._archive} does not fit in {where}")
        with self._place(path).open("wb") as file:
            shutil.copyfileobj(content, file, _CHUNK)

    def add_link(self, path: PurePosixPath, to: str) -> None:
        self._links[path] = self._inside(to, f"the link {str(path)!r}")

    def _place(self, path: PurePosixPath) -> Path:
        self._files.add(path)
        (self._folder / path).parent.mkdir(parents=True, exist_ok=True)
        return self._folder / path

    def finish(self) -> list[PurePosixPath]:
        """A link to a file becomes a second name for it. Links to anything else are left out."""
        for path, to in self._links.items():
            for _ in range(MAX_DEPTH):
                to = self._links.get(to, to)
            if to in self._files and path not in self._files:
                self._place(path).hardlink_to(self._folder / to)
        return list(self._files)


def _unzip(file: IO[bytes], target: _Target) -> None:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            path = target.admit(member.filename.replace("\\", "/"))
            if member.filename.endswith(("/", "\\")):
                continue
            if member.flag_bits & 1:
                raise NotImplementedError("a password")
            # The other methods' readers put no bound on what they hold in memory.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise NotImplementedError(f"compression method {member.compress_type}")
            with archive.open(member) as content:
                if stat.S_ISLNK(member.external_attr >> 16):
                    target.add_link(path, str(path.parent / content.read(_LINK_BYTES).decode()))
                else:
                    target.add_file(path, member.file_size, content)


class _Rationed:
    """Keeps `tarfile` from reading a header of gigabytes into memory."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.left = stream, _HEADER_BYTES

    def read(self, size: int) -> bytes:
        data: bytes = self._stream.read(size)
        self.left -= len(data)
        if self.left < 0:
            raise ValueError("a header or the padding is too long")
        return data


def _untar(stream: Any, target: _Target) -> None:
    rationed: Any = _Rationed(stream)
    with tarfile.open(fileobj=rationed, mode="r|") as archive:
        for member in archive:
            path = target.admit(member.name)
            if member.issym() or member.islnk():
                start = path.parent if member.issym() else PurePosixPath()
                target.add_link(path, str(start / member.linkname))
            elif member.isfile() and (content := archive.extractfile(member)):
                rationed.left += member.size
                target.add_file(path, member.size, content)
            elif not member.isdir():
                raise InvalidArgumentError(f"{member.name!r} in the archive is not a plain file")
            member.pax_headers, member.sparse = {}, None  # the archive keeps every member
            rationed.left = _HEADER_BYTES
    while rationed.read(_CHUNK):  # the checksum comes last
        pass
