"""The thread pool's memory. What different threads write lies in different cache lines."""

from __future__ import annotations

from enum import IntEnum

from headrace.backends.cpu.codegen.convention import MAX_THREADS
from headrace.backends.cpu.system.raw import field


class Pool(IntEnum):
    CALLERS = 0  # those in a job now, apart from nested ones
    THREADS = 16  # the workers and one caller
    FIELDS = 32


class Slot(IntEnum):
    """It holds one job at a time."""

    IS_TAKEN = 0
    OWED = 1  # the grains of its jobs since it last woke workers
    TICKET = 16
    KERNEL = 17
    ARGUMENTS = 18
    TASKS = 19
    FIRST = 20  # the thread at position `p` of the job is worker `FIRST + p * STRIDE`
    STRIDE = 21
    SHARES = 22  # null until it is first taken
    FIELDS = 32


class Worker(IntEnum):
    WATCHED = 0  # the slot whose jobs it joins; null once it is to end
    IS_ASLEEP = 1
    RESTS_UNTIL = 2  # nanoseconds of the monotonic clock
    NUMBER = 3
    THREAD = 4  # 0 if the system refused it
    MUTEX = 16
    CONDITION = 24
    FIELDS = 32


SLOTS = 40
SHARE_FIELDS = 16
"""A share has one: the last job's number, how many of its pieces were taken, and how many run."""

_WORKERS = Pool.FIELDS + SLOTS * Slot.FIELDS
_SHARES = _WORKERS + MAX_THREADS * Worker.FIELDS
HEADER_BYTES, SHARES_BYTES = 8 * _WORKERS, 8 * MAX_THREADS * SHARE_FIELDS
POOL_BYTES, POOL_ALIGNMENT = 8 * _SHARES + SLOTS * SHARES_BYTES, 8 * SHARE_FIELDS
"""Most of it is never touched."""


def slot_at(pool: int, number: int) -> int:
    return field(pool, Pool.FIELDS + number * Slot.FIELDS)


def worker_at(pool: int, number: int) -> int:
    return field(pool, _WORKERS + number * Worker.FIELDS)


def shares_at(pool: int, slot_number: int) -> int:
    return field(pool, _SHARES) + slot_number * SHARES_BYTES
