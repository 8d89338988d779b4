"""Runs the garbage collector when models that are no longer used have piled up.

A session, its plans and its programs refer to each other, so only the cycle collector frees them.
That counts objects and not bytes: in a large process it leaves gigabytes of weights lying.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable

from headrace.runtime.session import Session

MAX_BYTES, MAX_MODELS = 1 << 25, 64

_dropped: dict[weakref.ref[Session], int] = {}
"""The size of each."""


def watch(session: Session, holders: Iterable[object], file_bytes: int) -> None:
    """`holders` are what the user may keep of it."""
    contents = (variable.content for variable in session.variables.values())
    size = max(file_bytes, sum(getattr(content, "nbytes", 0) for content in contents))
    key = weakref.ref(session, lambda gone: _dropped.pop(gone, None))
    hash(key)  # which a reference can no longer work out once its object has gone
    for holder in holders:
        weakref.finalize(holder, _note, key, size)


def _note(key: weakref.ref[Session], size: int) -> None:
    if key():
        _dropped[key] = size


def collect() -> None:
    """If enough is lying about to be worth the time."""
    sizes = _dropped.copy().values()
    if (sum(sizes) >= MAX_BYTES or len(sizes) >= MAX_MODELS) and gc.isenabled():
        _dropped.clear()
        gc.collect()
