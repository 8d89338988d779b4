"""Copy elision: source and target share memory wherever no result would change.

This is what makes updates of variables, loop state and lists happen in place.
"""

from __future__ import annotations

from collections import defaultdict

from headrace.backends.cpu.schedule.indexing import flatten, loops_over
from headrace.backends.cpu.schedule.loops import (
    Buffer,
    Call,
    Case,
    Check,
    Copy,
    Expr,
    Fork,
    Map,
    Nest,
    Step,
    While,
    accesses,
    blocks_of,
)
from headrace.ir import sizes
from headrace.ir.sizes import Shape


def remove_copies(steps: list[Step]) -> None:
    for step in steps:
        for block in blocks_of(step):
            remove_copies(block)
    if any(isinstance(step, Copy) for step in steps):
        _Merger(steps).run()


def as_nest(copy: Copy, shape: Shape) -> Nest:
    """The copy as loops over a shape of its size."""
    loops, index = loops_over(shape, "i")
    source, target = (
        Expr("load", x.dtype, buffer=x, offset=flatten(index, shape))
        for x in (copy.source, copy.target)
    )
    return Nest(loops, [target], [source], ())


class _Merger:
    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        self._used: dict[Buffer, set[int]] = defaultdict(set)
        self._written: dict[Buffer, set[int]] = defaultdict(set)
        for position, step in enumerate(steps):
            reads, writes = accesses(step)
            for buffer in reads + writes:
                self._used[buffer].add(position)
            for buffer in writes:
                self._written[buffer].add(position)
        fallible = Check | Call | While | Case | Map | Fork
        self._may_stop = [i for i, step in enumerate(steps) if isinstance(step, fallible)]

    def run(self) -> None:
        copies = {i: step for i, step in enumerate(self._steps) if isinstance(step, Copy)}
        removed: set[int] = set()
        while True:
            count = len(removed)
            for position, copy in reversed(copies.items()):
                if position not in removed and self._merge(position, copy):
                    removed.add(position)
                    self._used[copy.target.root].discard(position)
                    self._written[copy.target.root].discard(position)
            if len(removed) == count:
                break
        self._steps[:] = [step for i, step in enumerate(self._steps) if i not in removed]

    def _merge(self, position: int, copy: Copy) -> bool:
        source, target = copy.source.root, copy.target.root
        if source is target:
            return True
        if sizes.computed_in((source.size, target.size)) and not sizes.same(
            source.size, target.size
        ):
            return False  # `heap` may make it a move
        if self._can_compute_in_target(position, source, target):
            gone, kept = source, target
        elif self._can_read_source(position, source, target):
            gone, kept = target, source
        else:
            return False
        gone.merged_into = kept
        self._used[kept] |= self._used.pop(gone)
        self._written[kept] |= self._written.pop(gone, set())
        return True

    def _can_compute_in_target(self, position: int, source: Buffer, target: Buffer) -> bool:
        if source.home is not self._steps:
            return False
        first, last = min(self._used[source]), max(self._used[source])
        if any(first < i < position for i in self._used[target]):
            return False
        if first < position and first in self._written[target]:
            return False
        if (
            first < position
            and first in self._used[target]
            and not self._is_in_place(first, target, source)
        ):
            return False
        # A variable must not show its new value if the call fails before the write.
        if target.is_state and any(first <= i < position for i in self._may_stop):
            return False
        return not any(position < i <= last for i in self._written[source] | self._written[target])

    def _can_read_source(self, position: int, source: Buffer, target: Buffer) -> bool:
        if target.home is not self._steps or self._written[target] != {position}:
            return False
        last = max(self._used[target])
        writes = [i for i in self._written[source] if position < i <= last]
        return not writes or (writes == [last] and self._is_in_place(last, target, source))

    def _is_in_place(self, position: int, read: Buffer, written: Buffer) -> bool:
        """Whether the step reads only that element of `read` which it writes of `written`."""
        step = self._steps[position]
        if not isinstance(step, Nest):
            return isinstance(step, Copy)
        targets = [target for target in step.targets if target.memory is written]
        if step.is_ordered or len(targets) != 1:
            return False
        operands = (step.matmul.left, step.matmul.right) if step.matmul else ()
        return all(
            load not in operands and sizes.same(load.offset, targets[0].offset)
            for load in step.loads()
            if load.memory is read
        )
