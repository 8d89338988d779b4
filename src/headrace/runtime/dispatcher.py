"""Picks the program for a call, and decides what the next one is compiled for.

The first is for the exact sizes of the first call. A size that changes is a symbol in the second,
which guards on what its lowering asked. A call that fails such a guard gets the generic program,
which treats the open sizes as if it had computed them, and so serves all their values.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from threading import RLock
from typing import Any, Protocol

from numpy import ndarray

from headrace.artifact.executable import Executable, Part
from headrace.artifact.input_guards import InputDim, Miss, ShapeProfile, identity_of, is_tensor
from headrace.backends.interface import Deadline
from headrace.graph.model import Port
from headrace.ir.core import SMALL
from headrace.runtime.specialization import Run, Specialization, variable_miss
from headrace.state.resources import Variable

MAX_PROGRAMS = 16
"""The one that was least lately chosen goes first."""

MAX_BLAME = 3
"""How many compiles one node or variable may cause, before it is moved to the host."""

_MAX_REMEMBERED_CALLS = 2048
_MAX_EXACT_IN_CACHE = 3  # a tool that meets one new size in each process must not compile for ever


class Compiler(Protocol):
    @property
    def lock(self) -> RLock: ...

    def compile(
        self,
        part: Part,
        arguments: Mapping[Port, Any],
        profile: ShapeProfile,
        barred: Mapping[str, str],
        reason: str,
    ) -> Specialization: ...

    def link(self, executable: Executable) -> Specialization: ...


@dataclass(frozen=True, slots=True)
class Choice:
    """A specialisation, bound to the sizes of one kind of call."""

    run: Run
    is_self_contained: bool
    needs_no_checks: bool
    """It is self-contained, and looks at the elements of every string tensor itself."""
    specialization: Specialization


class Dispatcher:
    def __init__(
        self,
        compiler: Compiler,
        part: Part,
        stored: Iterable[Executable],
        declared_open: Iterable[InputDim],
    ) -> None:
        self._compiler, self._part = compiler, part
        self._stored = sorted(stored, key=_generality)
        self._specializations: dict[Specialization, int] = {}
        """With when each was last chosen. It is replaced whole, as calls read it with no lock."""
        self._clock = itertools.count()
        self._choices: dict[Hashable, Choice] = {}
        self._by_element: tuple[int, ...] = ()
        """The arguments whose values some program depends on."""
        self.profile = ShapeProfile(declared_open, has_host=True, computes_sizes=True)
        self._blame: Counter[str | Variable] = Counter()
        self._barred: dict[str, str] = {}

    def find(self, arguments: Sequence[Any]) -> Choice | None:
        """What was chosen for arguments like these."""
        if len(arguments) == 1 and type(x := arguments[0]) is ndarray and not self._by_element:
            return self._choices.get((x.dtype, x.shape))
        return self._choices.get(self._key(arguments))

    def _key(self, arguments: Sequence[Any]) -> Hashable:
        key: list[Hashable] = []
        for x in arguments:
            key += (x.dtype, x.shape) if type(x) is ndarray else (identity_of(x),)
        for position in self._by_element:
            x = arguments[position]
            key.append(x.tobytes() if isinstance(x, ndarray) and x.size <= SMALL else None)
        return tuple(key)

    def forget_choices(self) -> None:
        self._choices = {}

    def choose(self, arguments: Sequence[Any], deadline: Deadline) -> Choice:
        """It takes no lock unless it has to compile."""
        choices, values = self._choices, dict(zip(self._part.arguments, arguments))
        while isinstance(found := self._match(values), list):
            with deadline.paused(), self._compiler.lock:
                if isinstance(misses := self._match(values), list):  # or another thread was first
                    self._add(values, misses)
                choices = self._choices
        specialization, run = found
        self._specializations[specialization] = next(self._clock)
        if len(choices) >= _MAX_REMEMBERED_CALLS:
            choices.clear()
        strings = {i for i, x in enumerate(arguments) if is_tensor(x) and x.dtype.hasobject}
        is_whole = specialization.is_self_contained
        needs_no_checks = is_whole and strings <= specialization.checked_strings
        choice = Choice(run, is_whole, needs_no_checks, specialization)
        choices[self._key(arguments)] = choice
        return choice

    def compile_ahead(
        self, arguments: Sequence[Any], open_sizes: Iterable[InputDim], deadline: Deadline
    ) -> list[Executable]:
        """Afterwards no value of those sizes needs another program."""
        values = dict(zip(self._part.arguments, arguments))
        with deadline.paused(), self._compiler.lock:
            self.profile.open.update(open_sizes)
            ready = [self._at_least(values, "first call", is_generic=False)]
            if ready[0].executable.guards.is_partial:
                ready.append(self._at_least(values, "all other sizes", is_generic=True))
        for specialization in ready:
            specialization.prepare(deadline)
        return [specialization.executable for specialization in ready]

    def _at_least(
        self, values: dict[Port, Any], reason: str, *, is_generic: bool
    ) -> Specialization:
        for each in self._specializations:
            if self._serves(each.executable, values, is_generic):
                return each
        return self._build(values, reason, is_generic=is_generic)

    def _match(self, values: dict[Port, Any]) -> tuple[Specialization, Run] | list[Miss]:
        misses = []
        for specialization in list(self._specializations):
            if not isinstance(found := specialization.bind(values), Miss):
                return specialization, found
            misses.append(
                found._replace(is_guard=False) if specialization.executable.is_generic else found
            )
        return misses

    def _add(self, values: dict[Port, Any], misses: list[Miss]) -> None:
        # One that names a node is the nearest: the arguments passed that program's other tests.
        miss = next((x for x in reversed(misses) if x.node), misses[-1] if misses else None)
        if miss and miss.node and not miss.is_guard:
            self._blame[miss.node] += 1
            if self._blame[miss.node] >= MAX_BLAME:
                self._barred[miss.node] = "a value that it needs as a constant keeps changing"
        if variable := next((x.variable for x in misses if x.variable), None):
            self._blame[variable] += 1
            if self._blame[variable] >= MAX_BLAME:
                self.profile.reshaped.add(variable)
        known = len(self.profile.open)
        self.profile.observe(values, [self._part.arguments[i] for i in self._by_element])
        is_generic = bool(miss and miss.is_guard) and len(self.profile.open) == known
        self._build(values, miss.reason if miss else "first call", is_generic=is_generic)

    def _build(self, values: dict[Port, Any], reason: str, *, is_generic: bool) -> Specialization:
        if stored := next((x for x in self._stored if self._serves(x, values, is_generic)), None):
            self._stored.remove(stored)
            new = self._compiler.link(stored)
        else:
            for other in self._stored if len(self._stored) >= _MAX_EXACT_IN_CACHE else ():
                self.profile.open_where_unlike(other.guards, values)
            self.profile.is_generic = is_generic
            new = self._compiler.compile(self._part, values, self.profile, self._barred, reason)
        ports = self._part.arguments
        self._by_element = tuple(
            {*self._by_element, *map(ports.index, new.executable.guards.elements)}
        )
        self.profile.observe(values, [ports[i] for i in self._by_element])
        current = (x for x in self._specializations.items() if not variable_miss(x[0].executable))
        kept = sorted(current, key=lambda pair: -pair[1])[: MAX_PROGRAMS - 1]
        pairs = [*kept, (new, next(self._clock))]
        self._specializations = dict(sorted(pairs, key=lambda x: _generality(x[0].executable)))
        self.forget_choices()
        return new

    def _serves(self, executable: Executable, values: dict[Port, Any], is_generic: bool) -> bool:
        """Whether it is at least as general as what lowering would give now."""
        return (
            self.profile.open <= executable.open
            and executable.is_generic >= is_generic
            and not variable_miss(executable)
            and executable.guards.accepts(values)
        )


def _generality(executable: Executable) -> tuple[bool, int]:
    """The least general program has the quickest code."""
    return executable.is_generic, len(executable.open)
