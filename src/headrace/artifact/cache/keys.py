"""Cache keys: digests of headrace's source, its libraries and the processor."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
from pathlib import Path

import numpy as np

from headrace.artifact.cache import source
from headrace.artifact.cache.folder import configured_folder
from headrace.platforms import system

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
    return digest(_source(), _libraries(), _processor(), sorted(variables))


@functools.cache
def _source() -> str:
    """Reading all the files would add a tenth to a warm start, so the cache remembers this."""
    folder, name = configured_folder(), f"source-{source.ON_IMPORT.digest}"
    if folder and (known := folder.get(name)):
        return str(known)
    with contextlib.suppress(OSError):
        found = source.content_digest(source.PACKAGE)
        if source.stamp_of(source.PACKAGE).digest == source.ON_IMPORT.digest:
            if folder and source.ON_IMPORT.is_settled:
                folder.put(name, found)
            return found
    return source.ON_IMPORT.digest  # the files have changed since, so no entry is for this code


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
