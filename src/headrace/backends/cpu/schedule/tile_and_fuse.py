"""Tiles a chain of kernels along one axis, in *slabs*, so that its temporaries stay in cache.

Attention becomes a loop over heads that never stores all the scores, a depthwise convolution hands
a few rows at a time to the matmul after it, and a batch goes through its layers image by image.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import takewhile

from headrace.backends.cpu.schedule.cutting import cut, nests_of, ranges_of, touched_by
from headrace.backends.cpu.schedule.loops import (
    Buffer,
    Expr,
    Loop,
    Nest,
    Rows,
    Slabs,
    Step,
    accesses,
    blocks_of,
    buffers_of,
)
from headrace.backends.cpu.schedule.maps import as_slabs
from headrace.ir import sizes
from headrace.ir.sizes import Size

SLAB = "slab"

_CACHE_BYTES = 160 * 1024  # for one kernel's share of a slab
_MAX_SHARED_BYTES = 3 << 20  # weights, which every slab reads again
_SMALL_WEIGHTS = 96 * 1024
_ROWS_PER_WEIGHT = 36
_MIN_SLABS = 2
_ENOUGH_SLABS = 8
_HUGE_BYTES = 2 << 20
_MAX_STEPS = 64
_MAX_PASSED = 2


def tile_and_fuse(steps: list[Step]) -> None:
    for step in steps:
        for block in blocks_of(step):
            tile_and_fuse(block)
    users = Counter(buffer for step in steps for buffer in buffers_of(step))
    result: list[Step] = []
    position = 0
    while position < len(steps):
        chain = _longest_chain(steps[position : position + _MAX_STEPS], users, steps)
        result += [*chain.passed, chain.slabs(steps)] if chain else [steps[position]]
        position += len(chain.members) + len(chain.passed) if chain else 1
    steps[:] = result


def _longest_chain(steps: list[Step], users: Counter[Buffer], home: list[Step]) -> _Chain | None:
    """One that starts by making a large temporary, and ends with the last use of one."""
    if not isinstance(first := steps[0], Nest | Rows) or not (loops := _loops_of(first)):
        return None
    if isinstance(first, Nest) and len(first.loops) == 1:
        return None
    if not any(_is_large(buffer) for buffer in buffers_of(first)):
        return None
    chain, best = _Chain(loops[0].extent), None
    for step in steps:
        if not isinstance(step, Nest | Rows):
            break
        if longer := chain.with_step(step):
            chain = longer
            ended = [
                b for b in buffers_of(step) if b.home is home and chain.users[b] == users[b] > 1
            ]
            chain.private += [buffer for buffer in ended if buffer not in chain.scattered]
            if (
                any(_is_large(buffer) for buffer in ended if buffer in chain.private)
                and chain.pays()
            ):
                best = chain
        elif chain.members and len(chain.passed) < _MAX_PASSED and chain.can_pass(step):
            chain = replace(chain, passed=[*chain.passed, step])
        else:
            break
    is_needed = best and any(buffer in best.private for buffer in buffers_of(first))
    return best if is_needed else None


def _is_large(buffer: Buffer) -> bool:
    return sizes.hint(buffer.bytes) > 2 * _CACHE_BYTES


def _loops_of(step: Nest | Rows) -> list[Loop]:
    """The last loop is left whole for the vectors, unless it is the only one."""
    if isinstance(step, Rows) or (len(step.loops) == 1 and not (step.matmul or step.is_ordered)):
        return step.loops
    return list(takewhile(lambda loop: not loop.is_ordered, step.loops[:-1]))


@dataclass
class _Chain:
    extent: Size
    members: list[tuple[Nest | Rows, Loop]] = field(default_factory=list)
    users: Counter[Buffer] = field(default_factory=Counter)
    written: set[Buffer] = field(default_factory=set)
    scattered: set[Buffer] = field(default_factory=set)
    """Buffers of which some member's slab touches more than the matching slab."""
    private: list[Buffer] = field(default_factory=list)
    thinnest: int = 1
    widest_row: int = 1
    passed: list[Step] = field(default_factory=list)
    """Steps from among the members that do not depend on them, and so run before them."""

    def can_pass(self, step: Step) -> bool:
        reads, writes = accesses(step)
        return self.written.isdisjoint(reads) and self.users.keys().isdisjoint(writes)

    def pays(self) -> bool:
        """A few slabs share out badly among threads, which only very large temporaries outweigh."""
        count = sizes.hint(self.extent) // self._thickness()
        return count >= _ENOUGH_SLABS or any(
            sizes.hint(b.bytes) > _HUGE_BYTES for b in self.private
        )

    def with_step(self, step: Nest | Rows) -> _Chain | None:
        loops = [loop for loop in _loops_of(step) if sizes.same(loop.extent, self.extent)]
        return next(filter(None, (self._with_loop(step, loop) for loop in loops)), None)

    def _with_loop(self, step: Nest | Rows, loop: Loop) -> _Chain | None:
        buffers = buffers_of(step)
        touched = touched_by(step)
        scattered = {x.memory for x in touched if not self._stays_in_slab(x, loop)} & {*buffers}
        written = {x.memory for nest in nests_of(step) for x in nest.targets}
        dense = sum(sizes.hint(b.bytes) for b in buffers if b not in scattered)
        chain = _Chain(
            self.extent,
            [*self.members, (step, loop)],
            self.users + Counter(buffers),
            self.written | written,
            self.scattered | scattered,
            list(self.private),
            max(self.thinnest, _thinnest_slab(step, loop)),
            max(self.widest_row, dense // max(sizes.hint(self.extent), 1)),
            self.passed,
        )
        moving = {x.memory for x in touched if loop.name in x.names}
        shared = (b for b in chain.scattered if b not in moving and b not in chain.written)
        is_sound = all(chain.users[buffer] == 1 for buffer in chain.scattered & chain.written)
        is_wise = chain.thinnest * _MIN_SLABS <= sizes.hint(self.extent) and (
            sum(sizes.hint(buffer.bytes) for buffer in shared) <= _MAX_SHARED_BYTES
        )
        return chain if is_sound and is_wise else None

    def _stays_in_slab(self, access: Expr, loop: Loop) -> bool:
        """The first and last index stay in the buffer, so at this stride each keeps to its own."""
        stride = access.stride(loop.name)
        return stride is not None and sizes.same(stride * self.extent, access.memory.size)

    def _thickness(self) -> int:
        extent = sizes.hint(self.extent)
        wanted = max(
            min(_CACHE_BYTES // self.widest_row, extent // _ENOUGH_SLABS), self.thinnest, 1
        )
        if not isinstance(self.extent, int):
            return wanted
        near = [n for n in range(self.thinnest, 2 * wanted) if extent % n == 0 and 2 * n > wanted]
        even = [n for n in near if (extent // n) % 2 == 0 or extent // n >= _ENOUGH_SLABS]
        return min(even, key=lambda n: abs(n - wanted), default=wanted)

    def slabs(self, home: list[Step]) -> Slabs:
        thickness, steps = self._thickness(), list[Step]()
        slab, start, extent = ranges_of(SLAB, self.extent, thickness)
        shrunk = {
            buffer: Buffer(
                buffer.dtype, sizes.floordiv(buffer.size, self.extent) * thickness, steps
            )
            for buffer in self.private
        }
        steps += (cut(step, loop, start, extent, shrunk) for step, loop in self.members)
        return as_slabs(slab, steps, home)


def _thinnest_slab(step: Nest | Rows, loop: Loop) -> int:
    """A matmul needs enough rows to be worth fetching its right operand for."""
    if isinstance(step, Rows) or not step.matmul or loop.name in step.matmul.right.names:
        return 1
    rows = sizes.product(x.extent for x in step.loops[step.matmul.batch : -1] if x is not loop)
    is_small = sizes.hint(step.matmul.right.memory.bytes) <= _SMALL_WEIGHTS
    return 1 if is_small else -(-_ROWS_PER_WEIGHT // max(sizes.hint(rows), 1))
