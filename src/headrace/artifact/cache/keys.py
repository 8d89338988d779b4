"""Cache keys: digests of headrace's source, its libraries and the processor."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from headrace.platforms import system

_NO_BEARING_ON_CODE = ("HEADRACE_CACHE", "HEADRACE_TRACEBACK")
_CHUNK = 1 << 16


def digest(*parts: object) -> str:
    """The parts' `repr` must be the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def environment() -> str:
    """All that code and packed weights depend on, apart from the model and its options."""
    variables = (
        (name, value)
        for name, value in os.environ.items()
        if name.startswith("HEADRACE_") and not name.startswith(_NO_BEARING_ON_CODE)
    )
    return digest(_SOURCE, _libraries(), _processor(), sorted(variables))


def source_digest(folder: str) -> str:
    """Of names and content alone, since images and package stores rewrite or fix all times."""
    hashed = hashlib.sha256()
    for path in _source_files(folder):
        hashed.update(os.fsencode(path[len(folder) :]) + b"\0")
        file = os.open(path, system.READ_BYTES)  # half the time of a file object, for each
        try:
            while len(chunk := os.read(file, _CHUNK)) == _CHUNK:
                hashed.update(chunk)
            hashed.update(chunk)
        finally:
            os.close(file)
    return hashed.hexdigest()


def _source_files(folder: str) -> Iterator[str]:
    for each in sorted(os.scandir(folder), key=lambda each: each.name):
        if each.name.endswith((".py", ".pyc", ".txt", ".npz")):
            if each.is_file():  # an editor's lock is a link to nowhere
                yield each.path
        elif each.name != "__pycache__" and each.is_dir():
            yield from _source_files(each.path)


# A version number would not tell one edit of the source from the next. This is taken on import,
# so that it describes the code that runs even if the files change later.
_PACKAGE = str(Path(__file__).parents[2])
_SOURCE = source_digest(_PACKAGE)


def source_is_unchanged() -> bool:
    """Modules are imported late, so after an upgrade a process may run parts of two versions."""
    return _source_now(len(sys.modules)) == _SOURCE


@functools.lru_cache(1)
def _source_now(modules_imported: int) -> str | None:
    try:
        return source_digest(_PACKAGE)
    except OSError:
        return None


@functools.cache
def _libraries() -> str:
    """llvmlite is known by its files, since importing it is what a warm start avoids."""
    spec = importlib.util.find_spec("llvmlite")
    assert spec
    assert spec.origin
    folder = Path(spec.origin).parent
    version = [each.read_bytes() for each in sorted(folder.glob("_version.py*"))]
    builds = sorted((each.name, each.stat().st_size) for each in folder.glob("binding/*llvmlite*"))
    return digest(sys.version, np.__version__, version, builds)


@functools.cache
def _processor() -> str:
    """An emulator shows the host's /proc, so what NumPy has asked the processor counts too."""
    asked = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return digest(asked, system.processor())
