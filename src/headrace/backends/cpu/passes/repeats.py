"""Finds the iterations of an unrolled loop, such as a recurrent cell's, for `reroll`.

The matmuls that share one matrix mark the iterations. An instruction belongs to the iteration of
the last mark that it depends on, or else to the only iteration that uses it.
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


class Iteration(NamedTuple):
    members: list[Instruction]
    outer: list[Value]
    """What it takes, apart from values of its own and of the iteration before."""
    form: Hashable | None
    """Equal for iterations that differ only in `outer` and in where their slices start."""


@dataclass
class Repeat:
    before: Iteration
    """It has the same form, and stays as it is."""
    iterations: list[Iteration]
    kept: set[int]
    """The members whose values are needed outside from other iterations than the last."""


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
        self._iteration_of = iteration_of = {x: i for i, x in enumerate(marks)}
        for x in self._instructions:
            reads = reads_of(x)
            iteration_of[x] = max([iteration_of.get(x, _OUTSIDE), *map(self._iteration, reads)])
            for value in reads:
                self._users[value].append(x)
        returned = set(body.results)
        for x in reversed(self._instructions):
            is_free = iteration_of[x] == _OUTSIDE and x.op in primitives.PURE and x.op != "constant"
            if is_free and x.results[0] not in returned:
                iterations = {iteration_of[user] for user in self._users[x.results[0]]}
                iteration_of[x] = iterations.pop() if len(iterations) == 1 else _OUTSIDE
        self._members: list[list[Instruction]] = [[] for _ in marks]
        self._place: dict[Instruction | None, int] = {}
        for x in (x for x in self._instructions if iteration_of[x] != _OUTSIDE):
            self._place[x] = len(members := self._members[iteration_of[x]])
            members.append(x)

    def _iteration(self, value: Value) -> int:
        return self._iteration_of.get(value.producer, _OUTSIDE) if value.producer else _OUTSIDE

    def _described(self, number: int) -> Iteration:
        outer, form = dict[Value, int](), list[Hashable]()
        for x in (members := self._members[number]):
            if x.op not in primitives.PURE:
                return Iteration(members, [], None)
            sources = [
                (number - iteration, self._place[value.producer])
                if (iteration := self._iteration(value)) >= max(number - 1, 0)
                else (outer.setdefault(value, len(outer)), repr(value))
                for value in x.operands
            ]
            attrs = {**x.attrs, "starts": None} if may_move(x) else x.attrs
            form.append((x.op, repr(attrs), *sources))
        return Iteration(members, list(outer), tuple(form))

    def longest(self) -> Repeat | None:
        iterations = [self._described(number) for number in range(len(self._members))]
        runs = itertools.groupby(range(len(iterations)), lambda i: iterations[i].form or i)
        first, *numbers = max(([*run] for _, run in runs), key=len)
        if len(numbers) < LEAST_TURNS:
            return None
        if any(self._iteration(x) > first for i in numbers for x in iterations[i].outer):
            return None
        position, kept = {x: i for i, x in enumerate(self._instructions)}, set[int]()
        taken = (v for i in numbers for x in iterations[i].members for v in x.operands)
        sources = (x.producer for x in taken if self._iteration(x) <= first and x.op != "constant")
        ready = max((position[x] for x in sources if x), default=0)
        for i in numbers:
            for place, x in enumerate(iterations[i].members):
                users = [
                    y for y in self._users[x.results[0]] if self._iteration_of[y] > numbers[-1]
                ]
                if any(position[user] < ready for user in users):
                    return None
                if (users or x.results[0] in self._results) and i != numbers[-1]:
                    kept.add(place)
        return Repeat(iterations[first], [iterations[i] for i in numbers], kept)


def may_move(x: Instruction) -> bool:
    """Whether it is a slice that can start anywhere."""
    is_plain = x.op == "slice" and all(step == 1 for step in x.attrs["steps"])
    return is_plain and all(type(start) is int for start in x.attrs["starts"])
