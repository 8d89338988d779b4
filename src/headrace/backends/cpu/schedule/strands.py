"""Finds independent runs of routines and checks, such as a model's features, to run in parallel.

Each such run is a *strand*, and consecutive strands are a *fork*. Effects keep their order, so the
first strand that fails has the error that the program would have had. Only pure work moves.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from headrace.backends.cpu.schedule.indexing import base_of
from headrace.ir import primitives, sizes
from headrace.ir.core import Block, HostFunction, Instruction, Program, Role, Value
from headrace.ir.sizes import Size

BEFORE, APART = -1, 0

_LEAST_STRANDS = 3
_MOST_EFFECTS = 64  # in a strand. A longer one has the work that all features start from
_MOST_JOINED = 3  # strands with routines that one effect may join, as a cross of features does
_CYCLES_PER_ELEMENT = 4
_HEAVY = frozenset({"dot", "conv", "argsort"})  # these need all the threads for themselves

_Name: TypeAlias = Value | str
"""A value, or a run-time size."""


class Place(NamedTuple):
    """Steps run in the order of their places."""

    position: int
    """Of an instruction, which for a fork is its first effect."""
    strand: int
    """From 1, or `BEFORE` the fork, or `APART` from any."""


class Strands:
    """Of a program's outermost block."""

    def __init__(self, program: Program) -> None:
        self._instructions = instructions = program.body.instructions
        self._weights = {
            x for x, role in zip(program.body.parameters, program.roles) if role is Role.WEIGHT
        }
        self.places = {x: Place(position, APART) for position, x in enumerate(instructions)}
        self.cycles: dict[int, Size] = {}
        """For each fork's position, a rough cost in the sizes that are known when it starts."""
        self._effects = [x for x in instructions if x.op not in primitives.PURE]
        if sum(map(_has_routine, self._effects)) < _LEAST_STRANDS:
            return
        self._reads = {x: _reads_of(x) for x in instructions}
        self._definer = {name: x for x in instructions for name in _defined_by(x)}
        self._needs: dict[Instruction, int] = {}
        """A bit for each effect that has to come first."""
        self._last_heavy: dict[Instruction, int] = {}
        """The position of the last heavy instruction that it depends on, or is."""
        self._trace(self._checks_of_subjects(program.body))
        self._follow_effects(self._find_forks())
        self._follow_users(program.body)
        self._estimate()

    def _checks_of_subjects(self, body: Block) -> dict[_Name, int]:
        """Nothing uses a check's result, but what comes later may rely on what it has shown."""
        used: set[_Name] = set(body.results)
        for x in reversed(self._instructions):
            if x.op != "check" and (x.op not in primitives.PURE or x.results[0] in used):
                used.update(self._reads[x])
        checks: dict[_Name, int] = defaultdict(int)
        for number, effect in enumerate(self._effects):
            for subject in self._subjects(effect, used) if effect.op == "check" else ():
                checks[subject] |= 1 << number
        return checks

    def _subjects(self, check: Instruction, used: set[_Name]) -> Iterator[_Name]:
        """The tensors that it looks at, and the last of its sizes, for which facts are solved."""
        pending, seen, symbols = [check.operands[0]], set(), set[str]()
        while pending:
            if (x := pending.pop()) in seen or x in self._weights:
                continue
            seen.add(x)
            if x.op == "size":
                symbols |= sizes.computed(x.attrs["size"])
            elif x.op in primitives.PURE and (x not in used or not x.rank or x.op == "broadcast"):
                pending += x.operands
            else:
                yield x
        last = max((self.places[self._definer[name]] for name in symbols), default=None)
        yield from (name for name in symbols if self.places[self._definer[name]] == last)

    def _trace(self, checks: dict[_Name, int]) -> None:
        upstream, count = defaultdict(int, checks), 0
        for position, x in enumerate(self._instructions):
            found, heavy = 0, position if x.op in _HEAVY else -1
            for name in self._reads[x]:
                found |= upstream[name]
                if name in self._definer:
                    heavy = max(heavy, self._last_heavy[self._definer[name]])
            self._needs[x], self._last_heavy[x] = found & (1 << count) - 1, heavy
            if x.op not in primitives.PURE:
                found, count = found | 1 << count, count + 1
            for name in _defined_by(x):
                upstream[name] |= found

    def _find_forks(self) -> list[list[int]]:
        """For each, the numbers of its strands' first effects, and of the effect after the last."""
        forks, first = [], 0
        while first < len(self._effects):
            bounds = self._longest_fork(first)
            if self._count_with_routines(bounds) >= _LEAST_STRANDS:
                forks.append(bounds)
                first = bounds[-1]
            else:
                first += 1
        return forks

    def _longest_fork(self, first: int) -> list[int]:
        """An effect starts a strand, or joins all those from the earliest that it needs."""
        position, starts = self.places[self._effects[first]].position, list[int]()
        for number in range(first, len(self._effects)):
            effect = self._effects[number]
            if not _can_be_in_strand(effect) or self._last_heavy[effect] > position:
                return [*starts, number]
            if not (needed := self._needs[effect] >> first):
                if len(starts) == 1 and not self._count_with_routines([first, number]):
                    return [first, number]  # later strands may all need it
                starts.append(number)
                continue
            kept = bisect.bisect(starts, first + (needed & -needed).bit_length() - 1)
            is_long = number - starts[kept - 1] >= _MOST_EFFECTS
            if is_long or self._count_with_routines([*starts[kept - 1 :], number]) > _MOST_JOINED:
                return [*starts, number]
            del starts[kept:]
        return [*starts, len(self._effects)]

    def _count_with_routines(self, bounds: list[int]) -> int:
        strands = (self._effects[start:stop] for start, stop in itertools.pairwise(bounds))
        return sum(any(map(_has_routine, effects)) for effects in strands)

    def _follow_effects(self, forks: list[list[int]]) -> None:
        """Pure work that needs one strand of a fork, and nothing later, goes to that strand."""
        others: dict[int, int] = {}  # for an effect's number, the bits of the earlier strands
        for bounds in forks:
            position = self.places[self._effects[bounds[0]]].position
            for strand, (start, stop) in enumerate(itertools.pairwise(bounds), 1):
                others |= dict.fromkeys(range(start, stop), (1 << start) - (1 << bounds[0]))
                self.places |= dict.fromkeys(self._effects[start:stop], Place(position, strand))
            self.cycles[position] = 0
        for x in self._instructions:
            last = self._needs[x].bit_length() - 1
            if x.op in primitives.PURE and last in others and not self._needs[x] & others[last]:
                place = self.places[self._effects[last]]
                if self._last_heavy[x] < place.position:
                    self.places[x] = place

    def _follow_users(self, body: Block) -> None:
        """Other pure work goes to a strand that alone uses it, or else before its first user."""
        users: dict[_Name, set[Place]] = defaultdict(set)
        for result in body.results:
            users[result].add(Place(len(self._instructions), APART))
        for x in reversed(self._instructions):
            places = users[x.results[0]] if x.op in primitives.PURE else None
            if places and self.places[x].strand == APART:
                first = min(places)
                # A constant stays outside, so that strands which differ in it are still equal.
                if len(places) == 1 and first.strand > APART and x.operands and x.op not in _HEAVY:
                    self.places[x] = first
                elif first < self.places[x]:
                    self.places[x] = Place(first.position, BEFORE)
            for name in self._reads[x]:
                users[name].add(self.places[x])

    def _estimate(self) -> None:
        for x, place in self.places.items():
            if place.strand > APART and x.op in primitives.PURE and x.op != "broadcast":
                size, start = x.results[0].size, Place(place.position, APART)
                is_known = all(self.places[self._definer[n]] < start for n in sizes.computed(size))
                if is_known and x.results[0].rank and base_of(x.results[0]) not in self._weights:
                    self.cycles[place.position] += _CYCLES_PER_ELEMENT * size


def _with_inner(instruction: Instruction) -> Iterator[Instruction]:
    return Block(instructions=[instruction]).walk()


def _has_routine(effect: Instruction) -> bool:
    return any(x.op == "call" for x in _with_inner(effect))


def _can_be_in_strand(effect: Instruction) -> bool:
    """It has to be quick to end, and harmless to run twice."""
    return not any(
        x.op in ("while", "read", "write", *_HEAVY)
        or isinstance(x.attrs.get("callee"), HostFunction)
        for x in _with_inner(effect)
    )


def _defined_by(instruction: Instruction) -> list[_Name]:
    return [*instruction.results, *(symbol.key for symbol in instruction.binds)]


def _reads_of(instruction: Instruction) -> set[_Name]:
    reads, own = set[_Name](), set[_Name]()
    for x in _with_inner(instruction):
        values = [*x.operands, *(value for block in x.blocks for value in block.results)]
        reads.update(values, x.needed_sizes(), sizes.computed_in(tuple(v.shape for v in values)))
        own.update(_defined_by(x))
    return reads - own
