"""System functions that read and check the weights file, whose format is in `weights_file.py`.

The file is read and not mapped, so that no later write to it reaches a handle. All the handles of a
process share one copy, which goes with the last of them.
"""

from __future__ import annotations

from headrace.backends.cpu.c_abi.interface import Library, fail
from headrace.backends.cpu.c_abi.weights_file import MAGIC, VERSION
from headrace.backends.cpu.schedule.arena import ALIGNMENT
from headrace.backends.cpu.system.aligned import allocate_aligned, free_aligned
from headrace.backends.cpu.system.libc import (
    EACCES,
    EINTR,
    ENOENT,
    ENOMEM,
    ENOTDIR,
    SEEK_END,
    SEEK_SET,
    memcmp,
    strerror,
)
from headrace.backends.cpu.system.portable import (
    close_file,
    errno_location,
    nap,
    open_to_read,
    process_id,
    read,
    seek,
)
from headrace.backends.cpu.system.raw import (
    atomic_put,
    exchange,
    field,
    get,
    get_c_int,
    put,
    stack,
)
from headrace.errors import StatusCode

_COMPARED_AT_ONCE = 1 << 13  # bytes, on the stack
_READ_AT_ONCE = 1 << 30  # Windows and macOS refuse 2 GB
_DAMAGED = "%s is damaged: its checksum is wrong"


def acquire_weights(library: int, path: int, error: int) -> int:
    """If the status is OK, `release_weights` has to follow."""
    file = open_to_read(path)
    if file < 0:
        number = get_c_int(errno_location())
        return fail(error, _status_of(number), "cannot open %s: %s", path, strerror(number))
    status = _check_header(library, file, path, error)
    if status == StatusCode.OK:
        status = _share(library, file, path, error)
    close_file(file)
    return status


def release_weights(library: int) -> None:
    _lock(library)
    put(library, Library.HANDLES, get(library, Library.HANDLES) - 1)
    if get(library, Library.HANDLES) == 0:
        free_aligned(exchange(library, Library.WEIGHTS, 0))
    atomic_put(library, Library.LOCKED_BY, 0)


def _lock(library: int) -> None:
    """The lock names its holder's process, so that a forked child never waits for its parent."""
    while exchange(library, Library.LOCKED_BY, process_id()) == process_id():
        nap()


def _status_of(errno: int) -> int:
    if errno == ENOENT or errno == ENOTDIR:  # noqa: SIM109  the subset has no `in`
        return StatusCode.NOT_FOUND
    if errno == EACCES:
        return StatusCode.PERMISSION_DENIED
    return StatusCode.RESOURCE_EXHAUSTED if errno == ENOMEM else StatusCode.FAILED_PRECONDITION


def _check_header(library: int, file: int, path: int, error: int) -> int:
    head = stack(4)
    if not _read(file, head, 32, 0) or memcmp(head, MAGIC, 8) != 0:
        return fail(error, StatusCode.DATA_LOSS, "%s is not a headrace weights file", path)
    if get(head, 1) != VERSION:
        problem = "%s is of version %lld, but this object reads version %lld"
        return fail(error, StatusCode.UNIMPLEMENTED, problem, path, get(head, 1), VERSION)
    if memcmp(field(head, 2), field(library, Library.IDENTITY), 16):
        other = "%s was not compiled together with this object"
        return fail(error, StatusCode.FAILED_PRECONDITION, other, path)
    size, expected = seek(file, 0, SEEK_END), get(library, Library.FILE_BYTES)
    if size != expected:
        return fail(
            error, StatusCode.DATA_LOSS, "%s has %lld bytes, not %lld", path, size, expected
        )
    return StatusCode.OK


def _share(library: int, file: int, path: int, error: int) -> int:
    """The first handle reads the file. A later one compares it, so that damage shows alike."""
    _lock(library)
    is_first = get(library, Library.WEIGHTS) == 0
    status = _load(library, file, path, error) if is_first else StatusCode.OK
    if status == StatusCode.OK:
        put(library, Library.HANDLES, get(library, Library.HANDLES) + 1)
    atomic_put(library, Library.LOCKED_BY, 0)
    if is_first or _is_same(file, get(library, Library.WEIGHTS), get(library, Library.FILE_BYTES)):
        return status
    release_weights(library)
    return fail(error, StatusCode.DATA_LOSS, _DAMAGED, path)


def _load(library: int, file: int, path: int, error: int) -> int:
    size = get(library, Library.FILE_BYTES)
    weights = allocate_aligned(ALIGNMENT, size)
    if not weights:
        return fail(error, StatusCode.RESOURCE_EXHAUSTED, "%s does not fit in memory", path)
    if _read(file, weights, size, 0) and _has_checksum(library, weights, size):
        put(library, Library.WEIGHTS, weights)
        return StatusCode.OK
    free_aligned(weights)
    return fail(error, StatusCode.DATA_LOSS, _DAMAGED, path)


def _has_checksum(library: int, weights: int, size: int) -> bool:
    first, second = 0, 0
    for i in range(ALIGNMENT // 8, size // 8):
        first += get(weights, i)
        second += first
    return first == get(library, Library.CHECKSUM) and second == get(library, Library.CHECKSUM + 1)


def _is_same(file: int, weights: int, size: int) -> bool:
    buffer = stack(_COMPARED_AT_ONCE // 8)
    for start in range(0, size, _COMPARED_AT_ONCE):
        count = min(size - start, _COMPARED_AT_ONCE)
        if not _read(file, buffer, count, start) or memcmp(buffer, weights + start, count) != 0:
            return False
    return True


def _read(file: int, target: int, size: int, offset: int) -> bool:
    if seek(file, offset, SEEK_SET) < 0:
        return False
    done = 0
    while done < size:
        count = read(file, target + done, min(size - done, _READ_AT_ONCE))
        if count == 0 or (count < 0 and get_c_int(errno_location()) != EINTR):
            return False
        done += max(count, 0)
    return True
