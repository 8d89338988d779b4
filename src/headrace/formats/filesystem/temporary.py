"""A temporary folder that forked processes share, and that the last of them removes.

`tempfile`'s would go with the first, and stay for ever after a kill. Here each holder has a lock
that the system drops however the process ends, so a folder that nobody has locked is garbage.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import re
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from headrace.platforms import system

_UNPACKED = "headrace-unpacked-"


class TemporaryFolder:
    def __init__(self, parent: Path | None = None, prefix: str = _UNPACKED) -> None:
        if parent is None:
            parent = Path(tempfile.gettempdir()).resolve()
            _sweep_on_exit(parent, prefix)
        sweep(parent, prefix)
        self.path = parent / f"{prefix}{os.urandom(16).hex()}"
        let_go = system.hold_folder(self.path, with_forks=True)
        self.release = weakref.finalize(self, _release, self.path, let_go)


def _release(path: Path, let_go: Callable[[], None]) -> None:
    let_go()
    with contextlib.suppress(OSError):
        system.remove_unless_held(path)


def sweep(parent: Path, prefix: str) -> None:
    """A process that is killed, or that ends as a `multiprocessing` child does, removes nothing."""
    with contextlib.suppress(OSError):
        for path in parent.glob(f"{prefix}*"):
            if re.fullmatch("[0-9a-f]{32}", path.name.removeprefix(prefix)):
                with contextlib.suppress(OSError):
                    system.remove_unless_held(path)


@functools.cache
def _sweep_on_exit(parent: Path, prefix: str) -> None:
    atexit.register(sweep, parent, prefix)
