"""`portable.py` on macOS."""

from __future__ import annotations

from headrace.backends.cpu.system.posix import *  # noqa: F403
from headrace.backends.cpu.system.posix import open_file, read_clock
from headrace.backends.cpu.system.raw import External

errno_location = External("ptr @__error()")
_sysconf = External("i64 @sysconf(i32)")

_CLOCK_UPTIME_RAW, _CLOCK_THREAD_CPUTIME_ID = 8, 16
_O_CLOEXEC, _O_NONBLOCK = 0x100_0000, 4
_SC_NPROCESSORS_ONLN = 58


def now() -> int:
    return read_clock(_CLOCK_UPTIME_RAW)


def thread_time() -> int:
    return read_clock(_CLOCK_THREAD_CPUTIME_ID)


def prefer_huge_pages(address: int, size: int) -> None:
    """macOS takes no such advice."""


def open_to_read(path: int) -> int:
    return open_file(path, _O_CLOEXEC | _O_NONBLOCK)


def count_cores() -> int:
    return max(_sysconf(_SC_NPROCESSORS_ONLN), 1)
