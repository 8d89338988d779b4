"""Confines a model to its own folder and to the files that the user allows."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from headrace.errors import (
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from headrace.formats.filesystem.files import translate_os_errors
from headrace.platforms import system

_ADVICE = "; to let it be read, load with allow_files=[...]"
_HUB_REPOSITORIES = "models--", "datasets--", "spaces--"
_URI = re.compile(rb"([a-zA-Z][0-9a-zA-Z.]*)://[^/]*(.*)", re.DOTALL)


def require_file(name: bytes, allowed: Iterable[Path]) -> Path:
    """The path of one file, if it is allowed, wherever its links point."""
    _require_allowed(path := path_of(name), [path], allowed, _ADVICE)
    return path


def require_readable(name: bytes, allowed: Iterable[Path], advice: str = _ADVICE) -> Path:
    """Like `require_file`, for a name that may be a checkpoint's. It lists the folder."""
    _require_allowed(path := path_of(name), _files_behind(path), allowed, advice)
    return path


def path_of(name: bytes) -> Path:
    """As in TensorFlow, a `file://` name loses its host, and a `%` in it is no escape."""
    if b"\0" in name or not _is_decodable(name):
        raise InvalidArgumentError(f"{name!r} is no file name")
    if uri := _URI.fullmatch(name):
        if uri[1] != b"file":
            raise UnimplementedError(f"headrace reads only local files, not {os.fsdecode(name)!r}")
        if not uri[2]:
            raise NotFoundError(f"{os.fsdecode(name)!r} names a host, and no file")
        name = uri[2]
    return Path(os.path.normpath(Path(os.fsdecode(name)).absolute()))


def _is_decodable(name: bytes) -> bool:
    """Windows takes only UTF-8."""
    try:
        os.fsdecode(name)
    except UnicodeDecodeError:
        return False
    return True


def _require_allowed(
    path: Path, files: Iterable[Path], allowed: Iterable[Path], advice: str
) -> None:
    allowed = list(allowed)
    roots = [root for each in allowed for root in _roots(each)]
    # Even to resolve a name on a network share, Windows would log in to that server.
    if Path(path.drive) not in {Path(each.drive) for each in (*allowed, *roots)}:
        raise PermissionDeniedError(f"{str(path)!r} is outside the model's folder{advice}")
    with translate_os_errors(path):
        for file in files:
            if problem := _objection(file, roots):
                raise PermissionDeniedError(problem + advice)


def require_own_graph(folder: Path, allowed: Sequence[Path], advice: str = _ADVICE) -> None:
    """The user names a SavedModel's folder, so where its graph's link leads is the model's say."""
    for name in "saved_model.pb", "saved_model.pbtxt":
        if (folder / name).is_symlink():
            require_readable(os.fsencode(folder / name), allowed, advice)


def _objection(file: Path, roots: Sequence[Path]) -> str | None:
    real = Path(os.path.realpath(file))
    if not any(real.is_relative_to(root) for root in roots):
        link = f", a link to {str(real)!r}," if real != file else ""
        return f"{str(file)!r}{link} is outside the model's folder"
    # An archive can hold a pipe, and reading that would never end.
    is_special = not all(map(system.is_plain_name, real.parts[1:])) or (
        real.exists() and not real.is_file() and not real.is_dir()
    )
    if is_special and real not in roots and Path(real.anchor) not in roots:
        return f"{str(file)!r} is a pipe or a device"
    return None


def _roots(allowed: Path) -> Iterator[Path]:
    """A model in a Hugging Face cache is a folder of links to its repository's blobs."""
    real = Path(os.path.realpath(allowed))
    yield real
    for parent in real.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith(_HUB_REPOSITORIES):
            yield parent.parent / "blobs"


def _files_behind(path: Path) -> Iterator[Path]:
    """A checkpoint's name is a prefix of its files' names, or a pattern for them."""
    yield path
    for name in {path.name, re.sub(r"-\?{5}-of-[\d?]{5}$", "", path.name)}:
        for suffix in ".index", ".data-*", "-?????-of-?????":
            yield from path.parent.glob(glob.escape(name) + suffix)
