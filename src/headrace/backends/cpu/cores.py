"""How many cores this process may use."""

from __future__ import annotations

from headrace.backends.cpu.system.portable import count_cores


def usable_cores() -> int:
    """As a C library counts them."""
    return count_cores()
