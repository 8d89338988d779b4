"""A temporary folder that forked processes share, and that the last of them removes.

A holder has a shared lock on the folder, which a fork inherits and the system drops however the
process ends. So a folder that nobody has locked is garbage, whoever made it.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path

_PREFIX = "headrace-unpacked-"
_NAME = re.compile(_PREFIX + "[0-9a-f]{32}")
_AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class TemporaryFolder:
    def __init__(self) -> None:
        parent = Path(tempfile.gettempdir()).resolve()
        _sweep(parent)
        _sweep_on_exit(parent)
        while (lock := _make_locked(path := parent / f"{_PREFIX}{os.urandom(16).hex()}")) is None:
            pass
        self.path, self.release = path, weakref.finalize(self, _release, path, lock)


def _make_locked(path: Path) -> int | None:
    """None if another process has swept it away before the lock was taken."""
    path.mkdir(0o700)
    try:
        lock = os.open(path, _AS_FOLDER)
    except FileNotFoundError:
        return None
    fcntl.flock(lock, fcntl.LOCK_SH)
    if path.exists():
        return lock
    os.close(lock)
    return None


def _release(path: Path, lock: int) -> None:
    os.close(lock)
    _remove_if_unlocked(path)


def _remove_if_unlocked(path: Path) -> None:
    with contextlib.suppress(OSError):
        lock = os.open(path, _AS_FOLDER)
        try:
            if os.fstat(lock).st_uid == os.geteuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
        finally:
            os.close(lock)


def _sweep(parent: Path) -> None:
    """A process that is killed, or that ends as a `multiprocessing` child does, removes nothing."""
    with contextlib.suppress(OSError):
        for path in parent.glob(f"{_PREFIX}*"):
            if _NAME.fullmatch(path.name):
                _remove_if_unlocked(path)


@functools.cache
def _sweep_on_exit(parent: Path) -> None:
    atexit.register(_sweep, parent)
