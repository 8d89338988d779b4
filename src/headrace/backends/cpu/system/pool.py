"""The thread pool, of Python and of a C library alike. Its workers never enter Python.

A caller puts its job in a free slot, and has the workers of its team watch that slot. Callers that
overlap divide the workers among them. A cache line can take over 100 ns to change cores, so a small
job like the last one moves only three: the slot's, the arguments, and the worker's progress.
"""

from __future__ import annotations

from headrace.backends.cpu.codegen.convention import Context, Watch
from headrace.backends.cpu.system.jobs import Ticket, is_done, next_word, ticket_of, work
from headrace.backends.cpu.system.libc import memset
from headrace.backends.cpu.system.pool_records import (
    HEADER_BYTES,
    POOL_BYTES,
    SHARES_BYTES,
    SLOTS,
    Pool,
    Slot,
    Worker,
    shares_at,
    slot_at,
    worker_at,
)
from headrace.backends.cpu.system.portable import (
    join_thread,
    now,
    prepare_to_wait,
    start_thread,
    yield_core,
)
from headrace.backends.cpu.system.raw import (
    Address,
    address_of,
    atomic_add,
    atomic_get,
    atomic_put,
    call,
    exchange,
    field,
    get,
    pause,
    put,
)
from headrace.backends.cpu.system.teams import Split, nested_team, split, team_of
from headrace.backends.cpu.system.workers import EAGER_SPINS, start_worker, wake

_WORTH_WAKING = 50  # grains. The system takes a dozen to wake a thread


def size() -> int:
    return POOL_BYTES


def reset(pool: Address) -> None:
    """Makes a pool with no workers, in `size()` bytes of memory."""
    memset(pool, 0, HEADER_BYTES)
    put(pool, Pool.THREADS, 1)


def grow(pool: Address, threads: int) -> None:
    """Up to `MAX_THREADS`, the caller included. One thread at a time may call it."""
    for number in range(get(pool, Pool.THREADS), threads):
        worker = memset(worker_at(pool, number), 0, 8 * Worker.FIELDS)
        put(worker, Worker.WATCHED, slot_at(pool, 0))
        put(worker, Worker.NUMBER, number)
        prepare_to_wait(field(worker, Worker.MUTEX), field(worker, Worker.CONDITION))
        put(worker, Worker.THREAD, start_thread(address_of(start_worker), worker))
        put(pool, Pool.THREADS, number + 1)


def stop(pool: int) -> None:
    """Ends the workers of an idle pool."""
    for number in range(1, get(pool, Pool.THREADS)):
        worker = worker_at(pool, number)
        exchange(worker, Worker.WATCHED, 0)
        wake(worker)
        if get(worker, Worker.THREAD):
            join_thread(get(worker, Worker.THREAD))


def parallel(
    pool: Address,
    kernel: Address,
    arguments: Address,
    tasks: int,
    team_word: int,
    grains: int,
    is_nesting: int,
    waiter: Address,
) -> None:
    """`is_nesting` says that a task can use a team of its own.

    `waiter` is the caller's context if a worker's task may never end, and otherwise null.
    """
    team = team_of(team_word)
    if team.threads < 2 or tasks < 2 or grains < 2:
        call(kernel, arguments, 0, tasks, 0, team_word)
        return
    threads, first, callers = team.threads, team.first, 1
    if not team.is_nested:
        callers = atomic_add(pool, Pool.CALLERS, 1) + 1
        threads = threads if callers == 1 else threads // callers
    parts = split(tasks, threads, grains, is_nesting != 0)
    number = -1
    if parts.threads > 1:
        number = _take_slot(pool, 1 + first // threads if team.is_nested else 0)
    if callers > 1:
        first = max(number, 0) % callers * threads
    if number < 0:
        call(kernel, arguments, 0, tasks, 0, nested_team(parts.stride, first))
    else:
        slot = slot_at(pool, number)
        atomic_put(slot, Slot.KERNEL, kernel)
        atomic_put(slot, Slot.ARGUMENTS, arguments)
        atomic_put(slot, Slot.TASKS, tasks)
        ticket = _publish(slot, parts, first)
        _invite(pool, slot, parts, first, grains)
        work(slot, ticket, 0, ticket.threads)
        for owner in range(ticket.threads):
            _wait_for_share(slot, ticket, owner, waiter)
        atomic_put(slot, Slot.IS_TAKEN, 0)
    if not team.is_nested:
        atomic_add(pool, Pool.CALLERS, -1)


def _take_slot(pool: int, preferred: int) -> int:
    """Its number, or -1 if none is free."""
    for number in range(preferred, SLOTS):
        slot = slot_at(pool, number)
        if atomic_get(slot, Slot.IS_TAKEN) == 0 and exchange(slot, Slot.IS_TAKEN, 1) == 0:
            if not atomic_get(slot, Slot.SHARES):
                atomic_put(slot, Slot.SHARES, memset(shares_at(pool, number), 0, SHARES_BYTES))
            return number
    return -1


def _publish(slot: int, parts: Split, first: int) -> Ticket:
    word = next_word(atomic_get(slot, Slot.TICKET), parts.threads, parts.pieces)
    atomic_put(slot, Slot.FIRST, first)
    atomic_put(slot, Slot.STRIDE, parts.stride)
    exchange(slot, Slot.TICKET, word)
    return ticket_of(word)


def _invite(pool: int, slot: int, parts: Split, first: int, grains: int) -> None:
    """Sleepers are woken for a large job, or once many small ones have gone without them."""
    owed, time = min(get(slot, Slot.OWED) + grains, _WORTH_WAKING), 0
    for position in range(1, parts.threads):
        worker = worker_at(pool, first + position * parts.stride)
        if atomic_get(worker, Worker.WATCHED) != slot:
            atomic_put(worker, Worker.WATCHED, slot)
        if owed == _WORTH_WAKING and atomic_get(worker, Worker.IS_ASLEEP) != 0:
            time = time if time else now()
            if time >= atomic_get(worker, Worker.RESTS_UNTIL):
                wake(worker)
    put(slot, Slot.OWED, owed % _WORTH_WAKING)


def _wait_for_share(slot: int, ticket: Ticket, owner: int, waiter: int) -> None:
    spins = 0
    while not is_done(slot, ticket, owner):
        pause()
        spins += 1
        if spins > EAGER_SPINS:
            yield_core()
            if waiter != 0 and get(waiter, Context.WATCH) != 0:
                call(get(get(waiter, Context.WATCH), Watch.FUNCTION), waiter)
