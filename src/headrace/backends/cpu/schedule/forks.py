"""Groups the steps that `strands` found into parallel `Fork`s, and shares code between them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from headrace import dtypes
from headrace.backends.cpu.schedule.arena import Arena, is_on_stack
from headrace.backends.cpu.schedule.loops import (
    Bind,
    Buffer,
    Call,
    Expr,
    Fork,
    Nest,
    Rows,
    Step,
    Strand,
    all_steps,
    buffers_of,
    transform,
    walk,
)
from headrace.backends.cpu.schedule.strands import APART, Place
from headrace.ir import primitives, sizes
from headrace.ir.core import SIZE_LIMIT
from headrace.ir.sizes import Size

_TAKES_ANY_NUMBER = primitives.COMPARISONS | {"add", "sub", "min", "max", "select"}


def gather_forks(
    steps: list[Step], places: Mapping[Step, Place], cycles: Mapping[int, Size]
) -> None:
    """Steps with no place come last. A temporary that one strand alone uses becomes its own."""
    placed = sorted((x for x in steps if x in places), key=places.__getitem__)
    last, forks = [x for x in steps if x not in places], dict[int, Fork]()
    steps.clear()
    for (position, number), run in itertools.groupby(placed, places.__getitem__):
        if number <= APART:
            steps += run
            continue
        if position not in forks:
            steps.append(forks.setdefault(position, Fork([], cycles[position])))
        forks[position].strands.append(Strand([*run]))
    steps += last
    strands = [strand for fork in forks.values() for strand in fork.strands]
    used = [{x for step in strand.steps for x in buffers_of(step)} for strand in strands]
    users = Counter(x for step in steps if not isinstance(step, Fork) for x in buffers_of(step))
    users.update(x for buffers in used for x in buffers)
    for strand, buffers in zip(strands, used):
        for buffer in buffers:
            if buffer.home is steps and users[buffer] == 1:
                buffer.home = strand.steps


def lay_out_forks(steps: list[Step]) -> None:
    """After the passes that compare offsets. A strand's temporaries go to its thread's blocks."""
    for fork in (step for step in steps if isinstance(step, Fork)):
        for strand in fork.strands:
            used = {x for step in strand.steps for x in buffers_of(step)}
            shared = {x for x in used if x.home is None or x.home is steps}
            for buffer in used - shared:
                buffer.is_on_heap = not is_on_stack(buffer)
            _Generalizer(strand, shared).run()
        fork.blocks = max(Arena(strand.steps).block_count for strand in fork.strands)


class _Generalizer:
    """Makes parameters of what tells features apart: their places, and their tables' sizes."""

    def __init__(self, strand: Strand, shared: set[Buffer]) -> None:
        self._strand, self._shared = strand, shared
        self._inner: set[str] = set()
        """The names that have no value when the strand starts."""

    def run(self) -> None:
        for step in all_steps(self._strand.steps):
            if isinstance(step, Bind):
                self._inner.update(symbol.key for symbol in step.symbols)
            elif isinstance(step, Call):
                self._inner.update(symbol.key for symbol in step.lengths)
                step.operands = [
                    (x, (self._length(*shape),) if x.root in self._shared else shape)
                    for x, shape in step.operands
                ]
            elif isinstance(step, Rows):
                self._inner.update(loop.name for loop in step.loops)
                for nest in step.nests:
                    self._nest(nest)
            elif isinstance(step, Nest):
                self._nest(step)

    def _given(self, size: Size) -> Size:
        name = f"given{len(self._strand.given):03}"
        self._strand.given[name] = size
        return sizes.computed_symbol(name, sizes.hint(size), None, -(2**63), 2**63 - 1)

    def _length(self, size: Size) -> Size:
        return self._given(size) if isinstance(size, int) and size > 1 else size

    def _nest(self, nest: Nest) -> None:
        self._inner.update(loop.name for loop in nest.loops)
        for x in walk(nest.roots):
            self._inner.update(x.lookups, (loop.name for loop in x.loops))

        def change(x: Expr) -> Expr:
            if x.op in _TAKES_ANY_NUMBER:
                return replace(x, operands=tuple(map(self._number, x.operands)))
            return self._shifted(x) if x.buffer and x.memory in self._shared else x

        roots = transform(nest.roots, change)
        nest.targets, nest.values = roots[: len(nest.targets)], roots[len(nest.targets) :]

    def _number(self, x: Expr) -> Expr:
        if x.op not in ("constant", "index") or not dtypes.is_integer(x.dtype):
            return x
        number = int(x.attr) if x.op == "constant" else x.offset
        if isinstance(number, int) and 1 < number < SIZE_LIMIT:
            return Expr("index", x.dtype, offset=self._given(number))
        return x

    def _shifted(self, load: Expr) -> Expr:
        terms = sizes.terms_of(load.offset).items()
        start = sizes.from_terms(
            {atoms: n for atoms, n in terms if all(self._inner.isdisjoint(x.names) for x in atoms)}
        )
        return replace(load, offset=load.offset - start + self._given(start))
