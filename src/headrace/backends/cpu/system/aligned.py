"""Memory that starts on a boundary. Windows has no `aligned_alloc`."""

from __future__ import annotations

from headrace.backends.cpu.system.libc import free, malloc
from headrace.backends.cpu.system.raw import get, put


def allocate_aligned(alignment: int, size: int) -> int:
    """Null if there is no room. The address that `malloc` gave is kept just before it."""
    whole = malloc(size + alignment)
    if not whole:
        return 0
    start = (whole + alignment) & -alignment
    put(start, -1, whole)
    return start


def free_aligned(start: int) -> None:
    if start:
        free(get(start, -1))
