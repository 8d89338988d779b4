"""How many threads a job takes, and in how many pieces. Python can run this as it stands.

A *team* is the threads that a kernel may use, in one word. A program's is just their number, and
the pool picks the workers. A task that runs kernels of its own is given some workers by number.
Work is counted in *grains*, the least that repays being handed to another core.
"""

from __future__ import annotations

from typing import NamedTuple

_MAX_PIECES = 32
_FIELD_BITS = 16
_IS_NESTED = 1 << 2 * _FIELD_BITS


class Team(NamedTuple):
    threads: int
    first: int
    """The worker whose place the calling thread takes."""
    is_nested: bool


class Split(NamedTuple):
    threads: int
    stride: int
    """The size of each thread's own team."""
    pieces: int
    """Of each thread's share of the tasks."""


def team_of(word: int) -> Team:
    mask = (1 << _FIELD_BITS) - 1
    return Team(word & mask, (word >> _FIELD_BITS) & mask, word >= _IS_NESTED)


def nested_team(threads: int, first: int) -> int:
    return _IS_NESTED + (first << _FIELD_BITS) + threads


def split(tasks: int, threads: int, grains: int, is_nesting: bool) -> Split:
    threads = max(min(threads, grains), 1)
    stride = _best_stride(tasks, threads) if is_nesting else 1
    outer = min(threads // stride, tasks)
    worthwhile = grains // outer + 1
    return Split(outer, stride, min(worthwhile, (tasks + outer - 1) // outer, _MAX_PIECES))


def _best_stride(tasks: int, threads: int) -> int:
    """Whole tasks keep their data in one cache, so a thread that joins a task counts for less."""
    best, best_rounds, best_speed = 1, (tasks + threads - 1) // threads, 4
    for stride in range(2, threads + 1):
        outer, speed = threads // stride, 4 + 3 * (stride - 1)
        rounds = (tasks + outer - 1) // outer
        if rounds * best_speed < best_rounds * speed:
            best, best_rounds, best_speed = stride, rounds, speed
    return best
