"""How many cores this process may use, and how large their caches are."""

from __future__ import annotations

import os
import sys

from headrace.backends.cpu.system.cores import count_cores

_SC_LEVEL1_DCACHE_SIZE, _SC_LEVEL2_CACHE_SIZE = 188, 191


def usable_cores() -> int:
    return count_cores() if sys.platform == "linux" else os.cpu_count() or 1


def cache_sizes() -> tuple[int, int] | None:
    """Of the first two levels. Only glibc tells, and not on every processor."""
    try:
        first, second = map(os.sysconf, (_SC_LEVEL1_DCACHE_SIZE, _SC_LEVEL2_CACHE_SIZE))
    except OSError:
        return None
    return (first, second) if 0 < first < second else None
