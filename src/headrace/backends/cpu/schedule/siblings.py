"""Sibling fusion: merges loop nests that run over the same range and share data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from headrace.backends.cpu.schedule import vectorize
from headrace.backends.cpu.schedule.loops import (
    Buffer,
    Expr,
    Nest,
    Step,
    accesses,
    blocks_of,
    buffers_of,
    transform,
    walk,
)
from headrace.backends.cpu.target import Target
from headrace.ir import sizes

_LOOK_BACK = 12
_MAX_RESULTS = 8
_MAX_EXPRESSIONS = 160
_FEW_ELEMENTS = 4  # such nests are written out in line, where LLVM merges them


def merge_siblings(steps: list[Step], target: Target, *, has_computed_sizes: bool) -> None:
    """With run-time sizes, a nest may rely on any check or binding before it."""
    for step in steps:
        for block in blocks_of(step):
            merge_siblings(block, target, has_computed_sizes=has_computed_sizes)
    merger = _Merger(steps, target, has_computed_sizes)
    for step in steps:
        merger.add(step)
    steps[:] = merger.steps


class _Merger:
    def __init__(self, steps: list[Step], target: Target, has_computed_sizes: bool) -> None:
        self._home, self._target, self._has_computed_sizes = steps, target, has_computed_sizes
        self._users = Counter(buffer for step in steps for buffer in buffers_of(step))
        self._accesses: dict[Step, tuple[set[Buffer], set[Buffer]]] = {}
        self.steps: list[Step] = []

    def add(self, step: Step) -> None:
        if isinstance(step, Nest) and _is_plain(step):
            for position in reversed(range(len(self.steps))[-_LOOK_BACK:]):
                earlier, between = self.steps[position], self.steps[position + 1 :]
                if not (isinstance(earlier, Nest) and self._belong_together(earlier, step)):
                    continue
                moves_up = all(self._commute(step, other) for other in between)
                if moves_up or all(self._commute(earlier, other) for other in between):
                    del self.steps[position]
                    if not (merged := self._merged(earlier, step)).targets:
                        return None  # nothing reads what either computes
                    return self.steps.insert(position, merged) if moves_up else self.add(merged)
        return self.steps.append(step)

    def _touched(self, step: Step) -> tuple[set[Buffer], set[Buffer]]:
        """All the buffers that it uses, and those that it writes."""
        if step not in self._accesses:
            reads, writes = accesses(step)
            self._accesses[step] = {*reads, *writes}, set(writes)
        return self._accesses[step]

    def _commute(self, nest: Nest, other: Step) -> bool:
        (used, written), (other_used, other_written) = self._touched(nest), self._touched(other)
        may_fail = not isinstance(other, Nest)
        if may_fail and (self._has_computed_sizes or any(x.is_state for x in written)):
            return False
        return written.isdisjoint(other_used) and other_written.isdisjoint(used)

    def _belong_together(self, first: Nest, second: Nest) -> bool:
        extents = ([loop.extent for loop in nest.loops] for nest in (first, second))
        return (
            sizes.same_shape(*extents)
            and _is_plain(first)
            and not self._touched(first)[0].isdisjoint(self._touched(second)[0])
            and len(first.targets) + len(second.targets) <= _MAX_RESULTS
            and sum(1 for _ in walk(first.roots + second.roots)) <= _MAX_EXPRESSIONS
            and _meet_only_in_step(first, second)
            and self._vector_loop(first) == self._vector_loop(second)
        )

    def _vector_loop(self, nest: Nest) -> str | None:
        if all(expr.op != "reduce" for expr in nest.expressions()):
            return nest.loops[-1].name
        loop = vectorize.vectorization(nest, self._target).loop
        return loop.name if loop else None

    def _merged(self, first: Nest, second: Nest) -> Nest:
        stored = {target.memory: value for target, value in zip(first.targets, first.values)}
        later = transform(second.roots, lambda x: stored.get(x.memory, x) if x.buffer else x)
        pairs = [
            *zip(first.targets, first.values),
            *zip(second.targets, later[len(second.targets) :]),
        ]
        nest = Nest(
            first.loops, [], _shared([value for _, value in pairs]), first.nodes + second.nodes
        )
        self._users.subtract(self._touched(first)[0] & self._touched(second)[0])
        loaded = {load.memory for load in nest.loads()}
        kept = [
            (target, value)
            for (target, _), value in zip(pairs, nest.values)
            if target.memory.home is not self._home
            or self._users[target.memory] > 1
            or target.memory in loaded
        ]
        targets, values = [target for target, _ in kept], [value for _, value in kept]
        return replace(
            nest, targets=targets, values=values, part_of=second.part_of or first.part_of
        )


def _is_plain(nest: Nest) -> bool:
    count = sizes.product(loop.extent for loop in nest.loops)
    is_few = isinstance(count, int) and count <= _FEW_ELEMENTS
    return not (nest.matmul or nest.is_ordered or is_few or any(x.lookups for x in nest.targets))


def _meet_only_in_step(first: Nest, second: Nest) -> bool:
    """Whether an element that one writes is touched by the other only in the same iteration."""
    reduced = {x for r in second.expressions() if r.op == "reduce" for x in walk(r.operands)}
    for writer, other in (first, second), (second, first):
        others = [*other.loads(), *other.targets]
        for target in writer.targets:
            is_part = (
                writer.part_of is other.part_of
                and writer.part_of
                and writer.part_of.root is target.memory
            )
            for access in (x for x in others if x.memory is target.memory):
                if is_part and access in other.targets:
                    continue
                if (
                    access in reduced
                    or access.lookups
                    or not sizes.same(access.offset, target.offset)
                ):
                    return False
    return True


def _shared(roots: list[Expr]) -> list[Expr]:
    """The same expressions, with equal parts made one."""
    seen: dict[Hashable, Expr] = {}

    def share(x: Expr) -> Expr:
        attr = np.asarray(x.attr, x.dtype).tobytes() if x.op == "constant" else x.attr
        loops = tuple((loop.name, str(loop.extent)) for loop in x.loops)
        place = x.buffer and x.memory, str(x.offset)
        return seen.setdefault((x.op, x.dtype, x.operands, attr, place, loops), x)

    return transform(roots, share)
