"""Gives each buffer whose size is computed at run time a block of memory that can grow.

Such buffers share memory only where their sizes are the same expression. So most copies between
them are still there, and each one whose source is dead becomes an exchange of blocks.
"""

from __future__ import annotations

from typing import NamedTuple

from headrace.backends.cpu.schedule.loops import (
    Buffer,
    Call,
    Case,
    Copy,
    Fork,
    Move,
    Reserve,
    Step,
    While,
    accesses,
    blocks_of,
    buffers_of,
)
from headrace.ir import sizes


def use_heap(steps: list[Step]) -> None:
    """After the other passes, which expect kernels to follow each other directly."""
    _Moves().convert(steps, frozenset())
    _reserve(steps)


def _on_heap(buffers: list[Buffer]) -> frozenset[Buffer]:
    return frozenset(
        x for x in buffers if x.is_on_heap or (x.home is not None and sizes.computed(x.size))
    )


class _Effect(NamedTuple):
    needed: frozenset[Buffer]
    """The buffers whose earlier content may matter."""
    replaced: frozenset[Buffer]

    def live_before(self, after: frozenset[Buffer]) -> frozenset[Buffer]:
        return self.needed | (after - self.replaced)


class _Moves:
    """Liveness, worked out backwards."""

    def __init__(self) -> None:
        self._effects: dict[Step, _Effect] = {}

    def convert(self, steps: list[Step], live: frozenset[Buffer]) -> None:
        for position, step in reversed([*enumerate(steps)]):
            before = self._of_step(step).live_before(live)
            if isinstance(step, While):
                self.convert(step.exit, live)
                self.convert(step.body, before)
                self.convert(step.test, before | _on_heap(buffers_of(step)))
            elif isinstance(step, Case):
                for branch in step.branches:
                    self.convert(branch, live)
            elif isinstance(step, Fork):  # what its strands share, they must not take
                shared = frozenset(x for x in _on_heap(buffers_of(step)) if x.home is steps)
                for strand in step.strands:
                    self.convert(strand.steps, shared)
            elif isinstance(step, Copy):
                pair = [step.source.root, step.target.root]
                if len(_on_heap(pair)) == 2 and pair[0] not in live:
                    steps[position] = Move(*pair)
            live = before

    def _of_step(self, step: Step) -> _Effect:
        if step not in self._effects:
            inner = [self._of_block(block) for block in blocks_of(step)]
            needed = frozenset().union(*(effect.needed for effect in inner))
            if isinstance(step, Case):
                effect = _Effect(needed, frozenset.intersection(*(x.replaced for x in inner)))
            elif isinstance(step, While):
                effect = _Effect(needed, frozenset())
            elif isinstance(step, Copy):
                effect = _Effect(*map(_on_heap, accesses(step)))
            else:  # a kernel may write only a part
                effect = _Effect(_on_heap(buffers_of(step)), frozenset())
            self._effects[step] = effect
        return self._effects[step]

    def _of_block(self, steps: list[Step]) -> _Effect:
        needed = replaced = frozenset[Buffer]()
        for step in reversed(steps):
            effect = self._of_step(step)
            needed, replaced = effect.live_before(needed), replaced | effect.replaced
        return _Effect(frozenset(x for x in needed if x.home is not steps), replaced)


def _reserve(steps: list[Step]) -> None:
    result: list[Step] = []
    reserved: set[Buffer] = set()
    for step in steps:
        for buffer in _on_heap(buffers_of(step)):
            buffer.is_on_heap = True
        if blocks_of(step) or isinstance(step, Move):
            reserved.clear()
            for block in blocks_of(step):
                _reserve(block)
        elif isinstance(step, Copy) and step.target.root.is_on_heap:
            # Its own size may not be bound yet.
            result.append(Reserve(step.target.root, step.source.bytes))
            reserved.discard(step.target.root)
        elif not isinstance(step, Call):
            written = [x for x in accesses(step)[1] if x.is_on_heap and x not in reserved]
            result += (Reserve(buffer, buffer.bytes) for buffer in written)
            reserved.update(written)
        result.append(step)
    steps[:] = result
