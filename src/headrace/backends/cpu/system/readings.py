"""The clock and the thread's id, for generated programs."""

from __future__ import annotations

from headrace.backends.cpu.system.portable import now, thread_id


def clock() -> int:
    return now()


def this_thread() -> int:
    return thread_id()
