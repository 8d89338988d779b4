"""What the names of entries are made from."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

import numpy as np

from headrace.cache.folder import Folder
from headrace.mapping import FileIdentity

_REMEMBERED_FROM = 1 << 18  # bytes; a smaller file is hashed sooner than an entry is read
_SECOND = 10**9
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU impl", "CPU part")
_NO_BEARING_ON_CODE = ("HEADRACE_CACHE", "HEADRACE_TRACEBACK")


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


def file_digest(file: BufferedReader, folder: Folder) -> tuple[str, FileIdentity]:
    """A hash of the content. That of a large file is remembered for as long as its identity."""
    start = time.time_ns()
    identity = FileIdentity.of(os.fstat(file.fileno()))
    is_large, name = identity.size >= _REMEMBERED_FROM, f"hash-{digest(file.name, identity)}"
    if is_large and (found := folder.get(name)):
        return found, identity
    found = hashlib.file_digest(file, "sha256").hexdigest()
    # A write in the same tick of the file system's clock as the last would leave no mark.
    tick = _SECOND // 20 if identity.changed % _SECOND else 2 * _SECOND
    is_settled = max(identity.changed, identity.modified) + tick < start
    if is_large and is_settled and identity.is_at(Path(file.name)):
        folder.put(name, found)
    return found, identity


def _source_files(folder: str) -> Iterator[tuple[str, int, int]]:
    for each in sorted(os.scandir(folder), key=lambda each: each.name):
        if each.name.endswith((".py", ".txt")):
            status = each.stat()
            yield each.name, status.st_size, status.st_mtime_ns
        elif each.name != "__pycache__" and each.is_dir():
            yield from _source_files(each.path)


# A version number would not tell one edit of the source from the next. This is taken on import,
# so that it describes the code that runs even if the files change later.
_SOURCE = digest(*_source_files(str(Path(__file__).parent.parent)))


@functools.cache
def _libraries() -> str:
    """LLVM's version is read from its files, since importing it is what a warm start avoids."""
    spec = importlib.util.find_spec("llvmlite")
    files = _source_files(str(Path(spec.origin).parent)) if spec and spec.origin else ()
    return digest(sys.version, np.__version__, *files)


@functools.cache
def _processor() -> str:
    """An emulator shows the host's /proc, so what NumPy has asked the processor counts too."""
    asked = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    try:
        with Path("/proc/cpuinfo").open(errors="replace") as file:
            lines = file.read(1 << 13).partition("\n\n")[0].splitlines()
    except OSError:
        lines = []
    return digest(os.uname().machine, asked, [x for x in lines if x.startswith(_CPU_FIELDS)])
