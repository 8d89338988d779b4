"""Which files a model may read."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from headrace.errors import InvalidArgumentError, PermissionDeniedError


def require_readable(name: bytes, allowed: Iterable[Path]) -> Path:
    """The path, if all that it leads to is allowed, wherever its links point."""
    if b"\0" in name:
        raise InvalidArgumentError(f"{name!r} is no file name")
    path = Path(os.path.normpath(Path(os.fsdecode(name)).absolute()))
    roots = [root for each in allowed for root in _roots(each)]
    for file in _files_behind(path):
        real = Path(os.path.realpath(file))
        if not any(real.is_relative_to(root) for root in roots):
            link = f", a link to {str(real)!r}," if real != file else ""
            where = f"{str(file)!r}{link} is outside the model's folder"
            raise PermissionDeniedError(f"{where}; to let it be read, load with allow_files=[...]")
    return path


def _roots(allowed: Path) -> Iterator[Path]:
    """A model in a Hugging Face cache is a folder of links to its repository's blobs."""
    real = Path(os.path.realpath(allowed))
    yield real
    for parent in real.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            yield parent.parent / "blobs"


def _files_behind(path: Path) -> Iterator[Path]:
    """A checkpoint's name is a prefix of its files' names, or a pattern for them."""
    yield path
    stem = glob.escape(re.sub(r"-\?{5}-of-[\d?]{5}$", "", path.name))
    for suffix in ".index", ".data-*", "-?????-of-?????":
        yield from path.parent.glob(stem + suffix)
