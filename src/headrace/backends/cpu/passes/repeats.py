"""Finds the turns of a loop that a graph has spelled out, as an unrolled recurrent cell's.

The products that share one matrix mark the turns. An instruction belongs to the turn of the last
mark that it depends on, or else to the only turn that uses it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from headrace.ir import primitives
from headrace.ir.core import Block, Instruction, Value
from headrace.ir.liveness import Liveness

LEAST_TURNS = 24
_OUTSIDE = -1


class Turn(NamedTuple):
    members: list[Instruction]
    outer: list[Value]
    """What it takes, apart from values of its own and of the turn before."""
    form: Hashable | None
    """Equal for turns that differ only in `outer` and in where their slices start."""


@dataclass
class Repeat:
    before: Turn
    """It has the same form, and stays as it is."""
    turns: list[Turn]
    kept: set[int]
    """The members whose values are needed outside from other turns than the last."""


def repeats_in(body: Block) -> Iterator[Repeat]:
    marks = defaultdict[Value, list[Instruction]](list)
    for x in body.instructions:
        if x.op in ("dot", "conv"):
            marks[x.operands[1]].append(x)
    for each in (each for each in marks.values() if len(each) > LEAST_TURNS):
        if repeat := _Search(body, each).longest():
            yield repeat


def reads_of(x: Instruction) -> list[Value]:
    inner = (v for block in x.blocks for y in block.instructions for v in reads_of(y))
    return [*x.operands, *inner, *(v for block in x.blocks for v in block.results)]


class _Search:
    def __init__(self, body: Block, marks: list[Instruction]) -> None:
        live = Liveness(body).instructions
        self._instructions = [x for x in body.instructions if x in live]
        self._results, self._users = body.results, defaultdict[Value, list[Instruction]](list)
        self._turn_of = turn_of = {x: i for i, x in enumerate(marks)}
        for x in self._instructions:
            reads = reads_of(x)
            turn_of[x] = max([turn_of.get(x, _OUTSIDE), *map(self._turn, reads)])
            for value in reads:
                self._users[value].append(x)
        returned = set(body.results)
        for x in reversed(self._instructions):
            is_free = turn_of[x] == _OUTSIDE and x.op in primitives.PURE and x.op != "constant"
            if is_free and x.results[0] not in returned:
                turns = {turn_of[user] for user in self._users[x.results[0]]}
                turn_of[x] = turns.pop() if len(turns) == 1 else _OUTSIDE
        self._members: list[list[Instruction]] = [[] for _ in marks]
        self._place: dict[Instruction | None, int] = {}
        for x in (x for x in self._instructions if turn_of[x] != _OUTSIDE):
            self._place[x] = len(members := self._members[turn_of[x]])
            members.append(x)

    def _turn(self, value: Value) -> int:
        return self._turn_of.get(value.producer, _OUTSIDE) if value.producer else _OUTSIDE

    def _described(self, number: int) -> Turn:
        outer, form = dict[Value, int](), list[Hashable]()
        for x in (members := self._members[number]):
            if x.op not in primitives.PURE:
                return Turn(members, [], None)
            sources = [
                (number - turn, self._place[value.producer])
                if (turn := self._turn(value)) >= max(number - 1, 0)
                else (outer.setdefault(value, len(outer)), repr(value))
                for value in x.operands
            ]
            attrs = {**x.attrs, "starts": None} if may_move(x) else x.attrs
            form.append((x.op, repr(attrs), *sources))
        return Turn(members, list(outer), tuple(form))

    def longest(self) -> Repeat | None:
        turns = [self._described(number) for number in range(len(self._members))]
        runs = itertools.groupby(range(len(turns)), lambda i: turns[i].form or i)
        first, *numbers = max(([*run] for _, run in runs), key=len)
        if len(numbers) < LEAST_TURNS:
            return None
        if any(self._turn(x) > first for i in numbers for x in turns[i].outer):
            return None
        position, kept = {x: i for i, x in enumerate(self._instructions)}, set[int]()
        taken = (v for i in numbers for x in turns[i].members for v in x.operands)
        sources = (x.producer for x in taken if self._turn(x) <= first and x.op != "constant")
        ready = max((position[x] for x in sources if x), default=0)
        for i in numbers:
            for place, x in enumerate(turns[i].members):
                users = [y for y in self._users[x.results[0]] if self._turn_of[y] > numbers[-1]]
                if any(position[user] < ready for user in users):
                    return None
                if (users or x.results[0] in self._results) and i != numbers[-1]:
                    kept.add(place)
        return Repeat(turns[first], [turns[i] for i in numbers], kept)


def may_move(x: Instruction) -> bool:
    """Whether it is a slice that can start anywhere."""
    is_plain = x.op == "slice" and all(step == 1 for step in x.attrs["steps"])
    return is_plain and all(type(start) is int for start in x.attrs["starts"])
