"""Identifies headrace's own source, since a version number would not tell edits apart."""

from __future__ import annotations

import functools
import hashlib
import marshal
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PACKAGE = str(Path(__file__).parents[2])

_SETTLED_NANOSECONDS = 2 * 10**9  # within one tick of a file system's clock, an edit may not show


class Stamp(NamedTuple):
    """Like Git's index, it changes whenever a file is written, replaced or moved."""

    digest: str
    is_settled: bool


def stamp_of(folder: str) -> Stamp:
    paths, numbers, newest = list[str](), list[int](), 0
    for file in _files(folder):
        found = file.stat()
        paths.append(file.path)
        numbers += found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns
        newest = max(newest, found.st_mtime_ns, found.st_ctime_ns)
    # Formatting the numbers would take as long as asking for them. Version 2 ignores identity.
    digest = hashlib.sha256(marshal.dumps((paths, numbers), 2)).hexdigest()[:40]
    return Stamp(digest, time.time_ns() - newest > _SETTLED_NANOSECONDS)


def content_digest(folder: str) -> str:
    """Of names and content alone, since images and package stores rewrite or fix all times."""
    hashed = hashlib.sha256()
    for file in _files(folder):
        hashed.update(os.fsencode(file.path[len(folder) :]) + b"\0")
        hashed.update(Path(file).read_bytes())
    return hashed.hexdigest()


def _files(folder: str) -> Iterator[os.DirEntry[str]]:
    for each in sorted(os.scandir(folder), key=lambda each: each.name):
        if each.name.endswith((".py", ".pyc", ".txt", ".npz")):
            if each.is_file():  # an editor's lock is a link to nowhere
                yield each
        elif each.name != "__pycache__" and each.is_dir():
            yield from _files(each.path)


ON_IMPORT = stamp_of(PACKAGE)
"""It describes the code that runs, even if the files change later."""


def is_unchanged() -> bool:
    """Modules are imported late, so after an upgrade a process may run parts of two versions."""
    return _digest_now(len(sys.modules)) == ON_IMPORT.digest


@functools.lru_cache(1)
def _digest_now(modules_imported: int) -> str | None:
    try:
        return stamp_of(PACKAGE).digest
    except (OSError, ValueError):
        return None
