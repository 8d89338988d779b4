"""A worker thread's loop: it joins jobs, spins, sleeps, and backs off on a busy machine.

A worker that shares its core with other work is a loss: it spins on time that others need, and is
put off in the middle of a piece for which its caller waits. So one that is awake but gets little of
its core sleeps, and is not woken for a while. That time grows for as long as the machine is busy.
"""

from __future__ import annotations

from headrace.backends.cpu.system.jobs import ticket_of, work
from headrace.backends.cpu.system.pool_records import Slot, Worker
from headrace.backends.cpu.system.portable import (
    lock,
    notify_all,
    now,
    thread_time,
    thread_time_step,
    unlock,
    wait,
    yield_core,
)
from headrace.backends.cpu.system.raw import (
    Address,
    atomic_get,
    atomic_put,
    call_flushing_subnormals,
    field,
    get,
    pause,
    prefetch,
)

EAGER_SPINS = 4000
"""After about a tenth of a millisecond, a thread that waits lets others have its core."""

_SPINS_BETWEEN_LOOKS = 64
_MILLISECOND = 10**6
_AWAKE = _MILLISECOND // 2  # with no job, which bridges the gap between two calls
_WINDOW = 20 * _MILLISECOND
_SHORTEST_REST, _LONGEST_REST = 5 * _MILLISECOND, 640 * _MILLISECOND
_SHARES_LOOKED_AT = 4


def wake(worker: int) -> None:
    lock(field(worker, Worker.MUTEX))
    atomic_put(worker, Worker.IS_ASLEEP, 0)
    unlock(field(worker, Worker.MUTEX))
    notify_all(field(worker, Worker.CONDITION))


def start_worker(worker: Address) -> Address:
    call_flushing_subnormals(_serve, worker)
    return 0


def _serve(worker: int) -> None:
    slot, word, rest = atomic_get(worker, Worker.WATCHED), 0, _SHORTEST_REST
    time = now()
    last_job, window = time, time
    used = thread_time()
    while slot:
        has_news = _spin(worker, slot, word, time - last_job)
        slot = atomic_get(worker, Worker.WATCHED)
        if not slot:
            return
        word = atomic_get(slot, Slot.TICKET) if has_news else word
        has_worked = has_news and _join(slot, word, get(worker, Worker.NUMBER))
        time = now()
        last_job = time if has_worked else last_job
        is_crowded = False
        if time - window > max(_WINDOW, 8 * thread_time_step()):
            before, used = used, thread_time()
            is_crowded = 0 < 3 * (used - before) < 2 * (time - window)
            atomic_put(worker, Worker.RESTS_UNTIL, time + rest if is_crowded else 0)
            rest = min(4 * rest, _LONGEST_REST) if is_crowded else max(rest // 4, _SHORTEST_REST)
            window = time
        if is_crowded or time - last_job > _AWAKE:
            _sleep(worker)
            last_job = now()
            time, window = last_job, window + last_job - time


def _spin(worker: int, slot: int, word: int, idle: int) -> bool:
    """For a moment. Returns whether there is another job, or another slot to watch."""
    if idle > 0:
        yield_core()
    for _ in range(_SPINS_BETWEEN_LOOKS if idle > 0 else EAGER_SPINS):
        if atomic_get(worker, Worker.WATCHED) != slot or atomic_get(slot, Slot.TICKET) != word:
            return True
        pause()
    return False


def _join(slot: int, word: int, number: int) -> bool:
    """These fields may be those of a later job. Then no piece of this one is left to take."""
    ticket, offset = ticket_of(word), number - atomic_get(slot, Slot.FIRST)
    stride = max(atomic_get(slot, Slot.STRIDE), 1)
    position = offset if stride == 1 else offset // stride
    if position <= 0 or position >= ticket.threads or position * stride != offset:
        return False
    prefetch(atomic_get(slot, Slot.ARGUMENTS))
    # A look at another's share costs its owner a cache miss, which a small job would feel.
    work(slot, ticket, position, _SHARES_LOOKED_AT if ticket.pieces > 1 else 1)
    return True


def _sleep(worker: int) -> None:
    lock(field(worker, Worker.MUTEX))
    atomic_put(worker, Worker.IS_ASLEEP, 1)
    while atomic_get(worker, Worker.IS_ASLEEP) != 0 and atomic_get(worker, Worker.WATCHED) != 0:
        wait(field(worker, Worker.CONDITION), field(worker, Worker.MUTEX))
    unlock(field(worker, Worker.MUTEX))
