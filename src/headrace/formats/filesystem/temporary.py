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

_UNPACKED = "headrace-unpacked-"
_AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class TemporaryFolder:
    def __init__(self, parent: Path | None = None, prefix: str = _UNPACKED) -> None:
        if parent is None:
            parent = Path(tempfile.gettempdir()).resolve()
            _sweep_on_exit(parent, prefix)
        sweep(parent, prefix)
        self.path = parent / f"{prefix}{os.urandom(16).hex()}"
        lock = make_locked(self.path, fcntl.LOCK_SH)
        self.release = weakref.finalize(self, _release, self.path, lock)


def make_locked(path: Path, kind: int) -> int:
    """Make a private folder unless it exists, and give the descriptor that holds its lock."""
    while True:  # another process may remove it before the lock is taken
        with contextlib.suppress(FileExistsError):
            path.mkdir(0o700)
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as unless_held:
            unless_held.callback(os.close, lock := os.open(path, _AS_FOLDER))
            fcntl.flock(lock, kind)
            if os.path.samestat(os.fstat(lock), path.stat()):
                unless_held.pop_all()
                return lock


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


def sweep(parent: Path, prefix: str) -> None:
    """A process that is killed, or that ends as a `multiprocessing` child does, removes nothing."""
    with contextlib.suppress(OSError):
        for path in parent.glob(f"{prefix}*"):
            if re.fullmatch("[0-9a-f]{32}", path.name.removeprefix(prefix)):
                _remove_if_unlocked(path)


@functools.cache
def _sweep_on_exit(parent: Path, prefix: str) -> None:
    atexit.register(sweep, parent, prefix)
