"""The thread pool, of Python and of a C library alike. Its workers never enter Python.

A job's tasks are divided into a share for each thread, and each share into pieces. A thread starts
on its own share, so that it meets the same data from one job to the next, and then helps with the
others. The caller waits only for pieces that are running: a worker that is asleep, slow, refused by
the system or lost in a fork holds nobody up.

A cache line can take over 100 ns to change cores, so a small job moves only three: the job, its
arguments, and the worker's progress.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from headrace.backends.cpu.codegen.convention import Context
from headrace.backends.cpu.codegen.polling import Watch
from headrace.backends.cpu.system.posix import (
    memset,
    pthread_cond_broadcast,
    pthread_cond_init,
    pthread_cond_wait,
    pthread_create,
    pthread_join,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_unlock,
    sched_yield,
)
from headrace.backends.cpu.system.raw import (
    Address,
    atomic_add,
    atomic_get,
    atomic_put,
    call,
    call_flushing_subnormals,
    compare_exchange,
    exchange,
    field,
    get,
    pause,
    prefetch,
    put,
)
from headrace.ir.routine import uint64


class _Pool(IntEnum):
    """What different threads write lies in different cache lines."""

    IS_TAKEN = 0
    THREADS = 1  # the workers and the caller
    TICKET = 16  # see `_Ticket`; negative once the workers are to end
    KERNEL = 17
    ARGUMENTS = 18
    TASKS = 19
    SLEEPERS = 48
    MUTEX = 64
    CONDITION = 80
    SHARES = 96


class _Share(IntEnum):
    """One thread's record."""

    PROGRESS = 0  # the last job's number, how many of its pieces were taken, and how many run now
    POOL = 2
    NUMBER = 3
    THREAD = 4  # 0 if the system refused it
    FIELDS = 16


MAX_THREADS = 256
POOL_BYTES, POOL_ALIGNMENT = 8 * (_Pool.SHARES + MAX_THREADS * _Share.FIELDS), 8 * _Share.FIELDS

_SPINS = 20_000  # about half a millisecond, which bridges the gap between two calls
_CYCLES_PER_PIECE, _MAX_PIECES = 4000, 32
_COUNT_BITS = 10
_COUNT = (1 << _COUNT_BITS) - 1
_ONE_TAKEN = 1 << _COUNT_BITS
_ONE_JOB = 1 << 2 * _COUNT_BITS


class _Ticket(NamedTuple):
    """It is kept in one word, so that a worker never sees parts of two jobs."""

    job: int
    """Its number, in the high bits."""
    threads: int
    pieces: int


def reset(pool: Address) -> None:
    """Makes a pool with no workers, in `POOL_BYTES` of memory."""
    memset(pool, 0, POOL_BYTES)
    pthread_mutex_init(field(pool, _Pool.MUTEX), 0)
    pthread_cond_init(field(pool, _Pool.CONDITION), 0)
    put(pool, _Pool.THREADS, 1)


def grow(pool: Address, threads: int) -> None:
    """Up to `MAX_THREADS`, the caller included. One thread at a time may call it."""
    for number in range(get(pool, _Pool.THREADS), threads):
        share = _share(pool, number)
        put(share, _Share.POOL, pool)
        put(share, _Share.NUMBER, number)
        if pthread_create(field(share, _Share.THREAD), 0, _start_worker, share):
            put(share, _Share.THREAD, 0)
        put(pool, _Pool.THREADS, number + 1)


def stop(pool: int) -> None:
    """Ends the workers of an idle pool."""
    exchange(pool, _Pool.TICKET, -2)
    _wake_sleepers(pool)
    for number in range(1, get(pool, _Pool.THREADS)):
        thread = get(_share(pool, number), _Share.THREAD)
        if thread:
            pthread_join(thread, 0)


def parallel(
    pool: Address,
    kernel: Address,
    arguments: Address,
    tasks: int,
    wanted: int,
    cycles: int,
    waiter: Address,
) -> None:
    """`waiter` is the caller's context if a worker's task may never end, and otherwise null."""
    threads = min(wanted, tasks)
    if threads < 2 or exchange(pool, _Pool.IS_TAKEN, 1) != 0:
        call(kernel, arguments, 0, tasks, 0)
        return
    worthwhile = _quotient(cycles, threads * _CYCLES_PER_PIECE) + 1
    pieces = min(worthwhile, _quotient(tasks + threads - 1, threads), _MAX_PIECES)
    job = _ticket(atomic_get(pool, _Pool.TICKET)).job + _ONE_JOB
    atomic_put(pool, _Pool.KERNEL, kernel)
    atomic_put(pool, _Pool.ARGUMENTS, arguments)
    atomic_put(pool, _Pool.TASKS, tasks)
    exchange(pool, _Pool.TICKET, job + (threads << _COUNT_BITS) + pieces)
    _wake_sleepers(pool)
    ticket = _Ticket(job, threads, pieces)
    _work(pool, ticket, 0, threads)
    for number in range(threads):
        _wait_for_share(_share(pool, number), ticket, waiter)
    atomic_put(pool, _Pool.IS_TAKEN, 0)


def _share(pool: int, number: int) -> int:
    return field(pool, _Pool.SHARES + number * _Share.FIELDS)


def _ticket(word: int) -> _Ticket:
    return _Ticket(word & -_ONE_JOB, (word >> _COUNT_BITS) & _COUNT, word & _COUNT)


def _all_taken(ticket: _Ticket) -> int:
    """A share's progress once its last piece is done. It is no less while that one runs."""
    return ticket.job + ticket.pieces * _ONE_TAKEN


def _quotient(a: int, b: int) -> int:
    return int(uint64(a) // uint64(b))  # quicker than a division that rounds negative numbers down


def _work(pool: int, ticket: _Ticket, number: int, count: int) -> None:
    """Runs pieces of `count` shares, from this thread's own on."""
    for position in range(number, number + count):
        owner = position if position < ticket.threads else position - ticket.threads
        share = _share(pool, owner)
        while True:
            seen = atomic_get(share, _Share.PROGRESS)
            progress = max(seen, ticket.job)
            if progress >= _all_taken(ticket):
                break
            if compare_exchange(share, _Share.PROGRESS, seen, progress + _ONE_TAKEN + 1):
                # The caller now waits for this piece, so the job's fields stay as they are.
                piece = owner * ticket.pieces + ((progress >> _COUNT_BITS) & _COUNT)
                tasks, pieces = atomic_get(pool, _Pool.TASKS), ticket.threads * ticket.pieces
                first, end = (
                    _quotient(tasks * piece, pieces),
                    _quotient(tasks * (piece + 1), pieces),
                )
                kernel = atomic_get(pool, _Pool.KERNEL)
                call(kernel, atomic_get(pool, _Pool.ARGUMENTS), first, end, number)
                atomic_add(share, _Share.PROGRESS, -1)


def _wait_for_share(share: int, ticket: _Ticket, waiter: int) -> None:
    spins = 0
    while atomic_get(share, _Share.PROGRESS) != _all_taken(ticket):
        pause()
        spins += 1
        if spins > _SPINS // 4:
            sched_yield()
            if waiter != 0 and get(waiter, Context.WATCH) != 0:
                call(get(get(waiter, Context.WATCH), Watch.FUNCTION), waiter)


def _wake_sleepers(pool: int) -> None:
    if atomic_get(pool, _Pool.SLEEPERS) > 0:
        pthread_mutex_lock(field(pool, _Pool.MUTEX))
        pthread_cond_broadcast(field(pool, _Pool.CONDITION))
        pthread_mutex_unlock(field(pool, _Pool.MUTEX))


def _start_worker(share: Address) -> Address:
    call_flushing_subnormals(_serve, get(share, _Share.POOL), get(share, _Share.NUMBER))
    return 0


def _serve(pool: int, number: int) -> None:
    word = _next_ticket(pool, 0)
    while word >= 0:
        ticket = _ticket(word)
        if number < ticket.threads:
            prefetch(atomic_get(pool, _Pool.ARGUMENTS))
            # A look at another's share costs its owner a cache miss, which a small job would feel.
            _work(pool, ticket, number, ticket.threads if ticket.pieces > 1 else 1)
        word = _next_ticket(pool, word)


def _next_ticket(pool: int, seen: int) -> int:
    spins = 0
    while atomic_get(pool, _Pool.TICKET) == seen:
        pause()
        spins += 1
        if spins > _SPINS:
            pthread_mutex_lock(field(pool, _Pool.MUTEX))
            atomic_add(pool, _Pool.SLEEPERS, 1)
            if atomic_get(pool, _Pool.TICKET) == seen:
                pthread_cond_wait(field(pool, _Pool.CONDITION), field(pool, _Pool.MUTEX))
            atomic_add(pool, _Pool.SLEEPERS, -1)
            pthread_mutex_unlock(field(pool, _Pool.MUTEX))
    return atomic_get(pool, _Pool.TICKET)
