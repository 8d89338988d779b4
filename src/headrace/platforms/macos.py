"""macOS: what it tells of the processor and the process, and the rest from `posix.py`."""

from __future__ import annotations

import ctypes
import resource
import sys
from pathlib import Path

import platformdirs

from headrace.platforms import posix
from headrace.platforms.posix import *  # noqa: F403

assert sys.platform != "win32"

NAME = "macos"


def _sysctl(name: str) -> bytes:
    """Empty if the system has no such value."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    ask = posix.c_function("sysctlbyname")
    failed = ask(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def cache_folder() -> Path:
    return platformdirs.user_cache_path("headrace")


def processor() -> str:
    return _sysctl("machdep.cpu.brand_string").hex()


def cache_sizes() -> tuple[int, int]:
    first, second = _sysctl("hw.l1dcachesize"), _sysctl("hw.l2cachesize")
    sharers = int.from_bytes(_sysctl("hw.perflevel0.cpusperl2"), "little") or 1
    return int.from_bytes(first, "little"), int.from_bytes(second, "little") // sharers


def peak_memory() -> int | None:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
