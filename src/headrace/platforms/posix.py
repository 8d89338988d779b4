"""What Linux and macOS have in common. `windows.py` has the same names."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import resource
import signal
import stat
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

assert sys.platform != "win32"

P = ParamSpec("P")
T = TypeVar("T")

# Processes

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
register_at_fork = os.register_at_fork


def is_quotable(word: str) -> bool:
    """Whether `shell_line` can keep the shell from interpreting it."""
    return word.isascii() and word.isprintable()


def shell_line(program: str, arguments: Iterable[str]) -> str:
    import shlex

    return shlex.join([program, *arguments])


# Native code

_PROCESS = ctypes.PyDLL(None, use_errno=True)  # unlike CDLL, it holds on to the GIL


def c_function(name: str) -> Any:
    """From the C library or from Python's, or None. Each result has its own `argtypes`."""
    try:
        return _PROCESS[name]
    except AttributeError:
        return None


_Environment = ctypes.c_uint32 * 8  # room for C's fenv_t

# Which word of it is the control register (MXCSR or FPCR), and the bits there that flush.
_WORD, _FLUSH = {
    ("linux", "x86_64"): (7, 0x8040),
    ("linux", "aarch64"): (0, 1 << 24),
    ("darwin", "x86_64"): (1, 0x8040),
    ("darwin", "arm64"): (2, 1 << 24),
}.get((sys.platform, os.uname().machine), (0, 0))

_get_environment, _set_environment = map(ctypes.PyDLL(None).__getitem__, ("fegetenv", "fesetenv"))


def in_float_mode(function: Callable[P, T], *, flushes: bool) -> Callable[P, T]:
    """`function`, with the thread set to take subnormal numbers for zero, or not to."""
    bits = _FLUSH * flushes

    def in_mode(*arguments: P.args, **keywords: P.kwargs) -> T:
        environment = _Environment()
        _get_environment(environment)
        before = environment[_WORD]
        environment[_WORD] = before & ~_FLUSH | bits
        try:
            _set_environment(environment)
            return function(*arguments, **keywords)
        finally:
            environment[_WORD] = before
            _set_environment(environment)

    return in_mode


# Memory

PRIVATE_ACCESS = mmap.ACCESS_COPY
"""Makes an anonymous `mmap` the process's own."""

NO_ACCESS, READ_ONLY = 0, mmap.PROT_READ
WRITABLE, EXECUTABLE = READ_ONLY | mmap.PROT_WRITE, READ_ONLY | mmap.PROT_EXEC


def new_pages(size: int) -> ctypes.Array[ctypes.c_ubyte]:
    """Zeros, whose access `protect` can change. They last as long as the result."""
    return (ctypes.c_ubyte * size).from_buffer(mmap.mmap(-1, size, access=PRIVATE_ACCESS))


def protect(address: int, size: int, access: int) -> None:
    """Raises `MemoryError` if the process has too many mappings, and else `PermissionError`."""
    if _PROCESS.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access):
        raise MemoryError if ctypes.get_errno() == errno.ENOMEM else PermissionError


def memory_limit() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    allowed, _ = resource.getrlimit(resource.RLIMIT_AS)
    return installed if allowed == resource.RLIM_INFINITY else min(installed, allowed)


# Files

SEALED_MODE = 0o400
"""For a file that processes map, so that nobody writes it in place."""
CAN_SWAP_LINKS = True
"""Whether one rename can turn a link to another folder."""

_AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def is_plain_name(part: str) -> bool:
    """Whether one part of a POSIX path names a file in its folder here too, and nothing else."""
    return True


def is_trusted(status: os.stat_result) -> bool:
    """Whether only this user can have written the file, or root, who makes container images."""
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (os.geteuid(), 0) and not is_shared


def copy_permissions(old: Path, new: Path) -> None:
    """The mode and access control list, and the owner and group as far as this user may."""
    import shutil  # a warm start does without it

    status = old.stat()
    for owner in (-1, status.st_gid), (status.st_uid, -1):
        with contextlib.suppress(OSError):
            os.chown(new, *owner)
    times = new.stat()
    shutil.copystat(old, new)
    os.utime(new, ns=(times.st_atime_ns, times.st_mtime_ns))
    if times.st_gid != status.st_gid:  # another group gets no more than everyone does
        new.chmod(status.st_mode & 0o1707 | (status.st_mode & 0o007) << 3)


def hold_folder(path: Path, *, with_forks: bool) -> Callable[[], None]:
    """Make a private folder unless it exists, and lock it. Returns the function that lets go.

    The system drops the lock however the process ends. `with_forks`, children hold it too.
    """
    while True:  # another process may remove it before the lock is taken
        with contextlib.suppress(FileExistsError):
            path.mkdir(0o700)
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as unless_held:
            unless_held.callback(os.close, lock := os.open(path, _AS_FOLDER))
            fcntl.flock(lock, fcntl.LOCK_SH if with_forks else fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(lock), path.stat()):
                unless_held.pop_all()
                return functools.partial(os.close if with_forks else _unlock, lock)


def _unlock(lock: int) -> None:
    fcntl.flock(lock, fcntl.LOCK_UN)  # also for a child that was forked meanwhile
    os.close(lock)


def remove_unless_held(path: Path) -> None:
    """Only a folder of this user's. Raises `OSError` if it stays."""
    import shutil

    lock = os.open(path, _AS_FOLDER)
    try:
        if os.fstat(lock).st_uid == os.geteuid():
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path)
    finally:
        os.close(lock)
