"""Work stealing: how the threads of a parallel job claim its pieces.

The tasks are divided into a share for each thread, and each share into pieces. A thread starts on
its own share, so that it meets the same data from one job to the next, and then helps with others.
The caller waits only for pieces that are running: a worker that is asleep, slow, busy with another
job, refused by the system or lost in a fork holds nobody up.
"""

from __future__ import annotations

from typing import NamedTuple

from headrace.backends.cpu.system.pool_records import SHARE_FIELDS, Slot
from headrace.backends.cpu.system.raw import atomic_add, atomic_get, call, compare_exchange
from headrace.backends.cpu.system.teams import nested_team
from headrace.ir.routine import uint64

_COUNT_BITS = 10
_COUNT = (1 << _COUNT_BITS) - 1
_ONE_TAKEN = 1 << _COUNT_BITS
_ONE_JOB = 1 << 2 * _COUNT_BITS


class Ticket(NamedTuple):
    """It is kept in one word, so that a worker never sees parts of two jobs."""

    job: int
    """Its number, in the high bits."""
    threads: int
    pieces: int


def ticket_of(word: int) -> Ticket:
    return Ticket(word & -_ONE_JOB, (word >> _COUNT_BITS) & _COUNT, word & _COUNT)


def next_word(last: int, threads: int, pieces: int) -> int:
    return ticket_of(last).job + _ONE_JOB + (threads << _COUNT_BITS) + pieces


def is_done(slot: int, ticket: Ticket, owner: int) -> bool:
    return atomic_get(atomic_get(slot, Slot.SHARES), owner * SHARE_FIELDS) == _all_taken(ticket)


def _all_taken(ticket: Ticket) -> int:
    """A share's progress once its last piece is done. It is no less while that one runs."""
    return ticket.job + ticket.pieces * _ONE_TAKEN


def _quotient(a: int, b: int) -> int:
    return int(uint64(a) // uint64(b))  # quicker than a division that rounds negative numbers down


def work(slot: int, ticket: Ticket, position: int, patience: int) -> None:
    """Runs pieces, from its own share on, until `patience` shares in a row have none left."""
    shares, empty = atomic_get(slot, Slot.SHARES), 0
    for turn in range(position, position + ticket.threads):
        owner = turn if turn < ticket.threads else turn - ticket.threads
        empty += 1
        while True:
            seen = atomic_get(shares, owner * SHARE_FIELDS)
            progress = max(seen, ticket.job)
            if progress >= _all_taken(ticket):
                break
            if compare_exchange(shares, owner * SHARE_FIELDS, seen, progress + _ONE_TAKEN + 1):
                piece = owner * ticket.pieces + ((progress >> _COUNT_BITS) & _COUNT)
                _run(slot, piece, ticket.threads * ticket.pieces, position)
                atomic_add(shares, owner * SHARE_FIELDS, -1)
                empty = 1
        if empty >= patience:
            break


def _run(slot: int, piece: int, pieces: int, position: int) -> None:
    """The caller waits for this piece, so the slot's fields stay as they are."""
    tasks, stride = atomic_get(slot, Slot.TASKS), atomic_get(slot, Slot.STRIDE)
    first, end = _quotient(tasks * piece, pieces), _quotient(tasks * (piece + 1), pieces)
    team = nested_team(stride, atomic_get(slot, Slot.FIRST) + position * stride)
    kernel = atomic_get(slot, Slot.KERNEL)
    call(kernel, atomic_get(slot, Slot.ARGUMENTS), first, end, position, team)
