"""Makes `fork` safe: the locks that it waits for, and what the child has to renew.

A child has only the thread that forked. Had another thread been compiling or writing variables, the
child would find that work half done and its lock taken for ever.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable

from headrace.platforms import system

_PATIENCE_SECONDS = 0.05

_locks: set[weakref.ref[threading.RLock]] = set()
_making = threading.RLock()
_held: dict[int, list[threading.RLock]] = {}
"""By the thread that is forking."""
_renewals: set[weakref.WeakMethod[Callable[[], None]]] = set()


def new_lock() -> threading.RLock:
    """It is reentrant. One that nobody else knows serves to put off a fork."""
    lock = threading.RLock()
    with _making:
        _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def in_each_child(method: Callable[[], None]) -> None:
    """Have a forked child call this bound method, for as long as its object lives."""
    _renewals.add(weakref.WeakMethod(method, _renewals.discard))


def _take_all() -> None:
    """Other threads take locks in their own order, so it lets go of all when one stays busy."""
    held = _held[threading.get_ident()] = []
    busy, patience = _making, _PATIENCE_SECONDS
    while True:
        busy.acquire()
        held.append(busy)
        if (found := _take_the_rest(held, patience)) is None:
            return
        busy, patience = found, 2 * patience  # or two busy models could take turns for ever
        while held:
            held.pop().release()


def _take_the_rest(held: list[threading.RLock], patience: float) -> threading.RLock | None:
    """Returns the first that it cannot get."""
    if not _making.acquire(timeout=patience):
        return _making
    held.append(_making)
    for reference in _locks.copy():
        if lock := reference():
            if not lock.acquire(timeout=patience):
                return lock
            held.append(lock)
    return None


def _release_all() -> None:
    for lock in _held.pop(threading.get_ident(), ()):
        lock.release()


def _start_child() -> None:
    _release_all()
    for reference in _renewals.copy():
        if method := reference():
            method()


system.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_start_child)
