"""Runs a loop over a batch of independent sequences or particles in parallel parts.

Each part then runs all the iterations on one thread: its state stays in that core's cache, and the
threads meet once and not at every kernel. Counters, and all else that is common, are kept by each.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from headrace.backends.cpu.schedule.copies import as_nest
from headrace.backends.cpu.schedule.cutting import cut, nests_of, ranges_of, touched_by
from headrace.backends.cpu.schedule.loops import (
    Buffer,
    Check,
    Copy,
    Expr,
    Loop,
    Map,
    Nest,
    Rows,
    Step,
    While,
    accesses,
    blocks_of,
    buffers_of,
    iterations,
    stride_of,
)
from headrace.ir import sizes

_MIN_WORK = 4000  # operations on elements in one iteration
_MAX_COMMON = 0.125  # of that work, since every part repeats it
_PART_BYTES = 96 * 1024
_CACHED_WEIGHTS = 384 * 1024
_ROWS_PER_WEIGHT = 12  # enough to hide the fetching of weights that no cache holds
_MAX_MATMUL = 1 << 22  # multiplications; a larger one repays a barrier
_LINE = 64
_NO_LOOP = Loop("", 1)


def split_batch_loops(steps: list[Step]) -> None:
    result: list[Step] = []
    for step in steps:
        if isinstance(step, While) and (batch := _find(step)):
            result += batch.split(steps)
            continue
        for block in () if isinstance(step, Map) else blocks_of(step):
            split_batch_loops(block)
        result.append(step)
    steps[:] = result


def _work(step: Step) -> int:
    if isinstance(step, Rows):
        return sizes.hint(iterations(step.loops)) * sum(map(_work, step.nests))
    if not isinstance(step, Nest):
        return 0
    each = sizes.total(iterations(x.loops) for x in step.expressions())
    depth = iterations(step.matmul.contracted) if step.matmul else 0
    return sizes.hint(iterations(step.loops) * (each + depth))


def _find(loop: While) -> _BatchLoop | None:
    steps = loop.test + loop.body
    if not all(isinstance(step, Nest | Rows | Copy | Check) for step in steps):
        return None
    written = set(accesses(loop)[1])
    if sum(map(_work, steps)) < _MIN_WORK or any(buffer.is_state for buffer in written):
        return None
    largest = max(steps, key=_work)
    if not isinstance(largest, Nest | Rows) or not largest.loops:
        return None
    members = largest.loops[0].extent
    if not isinstance(members, int):
        return None
    batch = _BatchLoop(loop, members, written)
    return batch if batch.spreads_from(largest) and batch.pays() else None


@dataclass
class _BatchLoop:
    loop: While
    members: int
    written: set[Buffer]
    strides: dict[Buffer, int] = field(default_factory=dict)
    """The buffers that hold the members' data, and how far apart two members are in each."""
    parted: dict[Step, tuple[Nest | Rows, Loop]] = field(default_factory=dict)
    """The steps that touch those buffers, as kernels with a loop over the members."""

    def spreads_from(self, first: Step) -> bool:
        """Whether every step that touches the members' data keeps them apart."""
        pending = [first]
        while pending:
            if not self._take(pending[0]):
                return False
            rest = (x for x in self.loop.test + self.loop.body if x not in self.parted)
            pending = [x for x in rest if not self.strides.keys().isdisjoint(buffers_of(x))]
        return self.loop.condition.root not in self.strides

    def _take(self, step: Step) -> bool:
        kernel = self._as_nest(step) if isinstance(step, Copy) else step
        if not isinstance(kernel, Nest | Rows):
            return False
        is_matmul = isinstance(kernel, Nest) and kernel.matmul
        targets = {x.memory for nest in nests_of(kernel) for x in nest.targets}
        for loop in kernel.loops[:-1] if is_matmul else kernel.loops:
            if loop.is_ordered or not sizes.same(loop.extent, self.members):
                continue
            strides = dict(self.strides)
            own = (
                x
                for x in touched_by(kernel)
                if x.memory in self.written
                and (
                    loop.name in sizes.names(x.offset)
                    or x.memory in targets
                    or x.memory in self.strides
                )
            )
            if all(self._is_apart(x, loop, strides) for x in own):
                self.strides, self.parted[step] = strides, (kernel, loop)
                return self._agrees()
        return False

    def _agrees(self) -> bool:
        """A buffer that a kernel has read as common must not turn out to be the members'."""
        return all(
            self._is_apart(x, loop, self.strides)
            for kernel, loop in self.parted.values()
            for x in touched_by(kernel)
            if x.memory in self.strides
        )

    def _is_apart(self, access: Expr, loop: Loop, strides: dict[Buffer, int]) -> bool:
        """Whether `offset // stride % members` is the loop's index."""
        stride = stride_of(access.offset, loop.name)
        if not isinstance(stride, int) or stride < 1:
            return False
        terms = sizes.terms_of(access.offset - loop.index * stride)
        rest = sizes.from_terms({m: n for m, n in terms.items() if n % (stride * self.members)})
        is_within = sizes.low(rest) >= 0 and sizes.high(rest) < stride
        return is_within and strides.setdefault(access.memory, stride) == stride

    def _as_nest(self, copy: Copy) -> Nest | None:
        stride = self.strides.get(copy.source.root) or self.strides[copy.target.root]
        if not sizes.same(copy.source.size, stride * self.members):
            return None
        return as_nest(copy, (self.members, stride))

    def _matmuls(self) -> list[Nest]:
        return [x for x, _ in self.parted.values() if isinstance(x, Nest) and x.matmul]

    def _thickness(self) -> int:
        each = sum(stride * buffer.dtype.itemsize for buffer, stride in self.strides.items())
        # Members that are single elements go in whole cache lines.
        unit = _LINE if min(self.strides.values()) == 1 and self.members > 2 * _LINE else 1
        wanted = max(_PART_BYTES // each, _ROWS_PER_WEIGHT if self._matmuls() else 1)
        parts = 2 * -(-self.members // (2 * wanted))
        return -(-self.members // (parts * unit)) * unit

    def pays(self) -> bool:
        steps = self.loop.test + self.loop.body
        common = sum(_work(step) for step in steps if step not in self.parted)
        if common > _MAX_COMMON * sum(map(_work, steps)):
            return False
        if not (matmuls := self._matmuls()):
            return True
        weights = {x.matmul.right.memory for x in matmuls if x.matmul} - self.strides.keys()
        is_cached = sum(sizes.hint(x.bytes) for x in weights) <= _CACHED_WEIGHTS
        return is_cached or (
            2 * self._thickness() > _ROWS_PER_WEIGHT and max(map(_work, matmuls)) <= _MAX_MATMUL
        )

    def split(self, home: list[Step]) -> list[Step]:
        thickness = self._thickness()
        part, start, extent = ranges_of("part", self.members, thickness)
        steps, old = list[Step](), self.loop
        new = While(old.condition, [], [])
        new_homes = {id(old.test): new.test, id(old.body): new.body}
        own: dict[Buffer, Buffer] = {}  # what stands for a buffer in one part
        after: list[Step] = []
        leaving: list[Step] = []
        for buffer in accesses(old)[1]:
            inside = new_homes.get(id(buffer.home))
            if buffer in self.strides:
                stride = self.strides[buffer]
                if inside is not None and sizes.same(buffer.size, stride * self.members):
                    own[buffer] = Buffer(buffer.dtype, stride * thickness, inside)
                elif inside is not None:
                    buffer.home = inside
                continue
            own[buffer] = Buffer(buffer.dtype, buffer.size, steps if inside is None else inside)
            if inside is None and buffer is not old.condition.root:
                final = Buffer(buffer.dtype, buffer.size, home)  # every part writes the same to it
                steps.append(Copy(buffer, own[buffer]))
                leaving.append(Copy(own[buffer], final))
                after.append(Copy(final, buffer))

        def mine(buffer: Buffer) -> Buffer:
            return own.get(buffer.root, buffer)

        def in_part(step: Step) -> Step:
            if step in self.parted:
                return cut(*self.parted[step], start, extent, own)
            if isinstance(step, Copy):
                return Copy(mine(step.source), mine(step.target))
            if isinstance(step, Check):
                return replace(
                    step, condition=mine(step.condition), details=[*map(mine, step.details)]
                )
            assert isinstance(step, Nest | Rows)
            return cut(step, _NO_LOOP, 0, 1, own)

        new.condition = mine(old.condition)
        new.test += map(in_part, old.test)
        new.body += map(in_part, old.body)
        steps += [new, *leaving]
        return [Map(part, steps), *after]
