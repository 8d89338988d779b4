"""Linux: what it tells of the processor and the process, and the rest from `posix.py`."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

from headrace.platforms.posix import *  # noqa: F403

assert sys.platform != "win32"

NAME = "linux"

_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU impl", "CPU part")
_SC_LEVEL1_DCACHE_SIZE, _SC_LEVEL2_CACHE_SIZE = 188, 191


def cache_folder() -> Path:
    """As platformdirs has it. Importing that would add a tenth to a container's warm start."""
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (chosen if chosen.is_absolute() else Path.home() / ".cache") / "headrace"


def processor() -> str:
    """Differs between two that LLVM would compile differently for."""
    try:
        with Path("/proc/cpuinfo").open(errors="replace") as file:
            lines = file.read(1 << 13).partition("\n\n")[0].splitlines()
    except OSError:
        lines = []
    return "\n".join([os.uname().machine, *(x for x in lines if x.startswith(_CPU_FIELDS))])


def cache_sizes() -> tuple[int, int]:
    """The bytes of a core's first two data caches, or zeros. Only glibc tells, and not always."""
    try:
        return os.sysconf(_SC_LEVEL1_DCACHE_SIZE), os.sysconf(_SC_LEVEL2_CACHE_SIZE)
    except OSError:
        return 0, 0


def peak_memory() -> int | None:
    """Resident bytes. `getrusage` would also count the process that started this one."""
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return None
