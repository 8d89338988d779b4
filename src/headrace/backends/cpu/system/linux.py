"""`portable.py` on Linux. Most of it counts the cores that a container may use."""

from __future__ import annotations

from headrace.backends.cpu.system.libc import (
    atoll,
    calloc,
    fclose,
    fgets,
    fopen,
    free,
    memset,
    snprintf,
    strchr,
    strrchr,
    strstr,
)
from headrace.backends.cpu.system.posix import *  # noqa: F403
from headrace.backends.cpu.system.posix import open_file, read_clock
from headrace.backends.cpu.system.raw import External

errno_location = External("ptr @__errno_location()")
_madvise = External("i32 @madvise(ptr, i64, i32)")
_cpucount = External("i32 @__sched_cpucount(i64, ptr)")
_getaffinity = External("i32 @sched_getaffinity(i32, i64, ptr)")

_CLOCK_MONOTONIC, _CLOCK_THREAD_CPUTIME_ID = 1, 3
_O_CLOEXEC, _O_NONBLOCK = 0o2000000, 0o4000
_MADV_HUGEPAGE = 14
_ROOM = 8192  # bytes, for a line, a path or a mask
_NO_LIMIT = 1 << 30


def now() -> int:
    return read_clock(_CLOCK_MONOTONIC)


def thread_time() -> int:
    return read_clock(_CLOCK_THREAD_CPUTIME_ID)


def prefer_huge_pages(address: int, size: int) -> None:
    _madvise(address, size, _MADV_HUGEPAGE)


def open_to_read(path: int) -> int:
    return open_file(path, _O_CLOEXEC | _O_NONBLOCK)  # opening a pipe must not block


def count_cores() -> int:
    """The smaller of the CPU affinity and the cgroups' quotas."""
    mask = calloc(_ROOM, 1)
    is_known = mask != 0 and _getaffinity(0, _ROOM, mask) == 0
    count = _cpucount(_ROOM, mask) if is_known else 1
    free(mask)
    return min(count, least_quota("/"))


def least_quota(root: str) -> int:
    """In whole cores. One may be set on the process's own group or on any above it."""
    line, least = calloc(_ROOM, 2), _NO_LIMIT
    if not line:
        return least
    scratch = line + _ROOM
    snprintf(scratch, _ROOM, "%s/proc/self/cgroup", root)
    file = fopen(scratch, "re")
    while file != 0 and fgets(line, _ROOM, file) != 0:  # number:controllers:group
        _cut(line, ord("\n"))
        controllers = _cut(line, ord(":"))
        group = _cut(controllers, ord(":")) if controllers else 0
        if group:
            least = min(least, _quota_above(root, controllers, group, scratch))
    if file:
        fclose(file)
    free(line)
    return least


def _cut(text: int, separator: int) -> int:
    """Ends the text there. Gives what follows, or null."""
    found = strchr(text, separator)
    return memset(found, 0, 1) + 1 if found else 0


def _quota_above(root: str, controllers: int, group: int, scratch: int) -> int:
    is_version_2 = snprintf(scratch, _ROOM, ",%s,", controllers) == 2
    least = _NO_LIMIT
    if not is_version_2 and not strstr(scratch, ",cpu,"):
        return least
    while True:
        if is_version_2:
            quota = _number_in(root, controllers, group, "cpu.max", scratch)
            period = atoll(strchr(scratch, ord(" "))) if strchr(scratch, ord(" ")) else 0
        else:
            quota = _number_in(root, controllers, group, "cpu.cfs_quota_us", scratch)
            period = _number_in(root, controllers, group, "cpu.cfs_period_us", scratch)
        if quota > 0 and period > 0:
            least = min(least, (quota + period - 1) // period)
        slash = strrchr(group, ord("/"))
        if not slash:
            return least
        memset(slash, 0, 1)


def _number_in(root: str, controllers: int, group: int, name: str, scratch: int) -> int:
    """0 if the file starts with none. Its first line is left in `scratch`."""
    snprintf(scratch, _ROOM, "%s/sys/fs/cgroup/%s%s/%s", root, controllers, group, name)
    file = fopen(scratch, "re")
    memset(scratch, 0, 1)
    if file:
        fgets(scratch, _ROOM, file)
        fclose(file)
    return atoll(scratch)
