"""Memory planning: temporaries whose lifetimes do not overlap share a slot of one arena."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict

from headrace.backends.cpu.schedule.loops import Buffer, Fork, Step, blocks_of, buffers_of
from headrace.ir import sizes
from headrace.ir.sizes import Size

ALIGNMENT = 64

_REGISTER_BYTES = 64  # a buffer this small is a stack slot, which LLVM can keep in registers

# Buffers whose addresses are equal modulo a page stall each other's loads and stores.
_STAGGER = 5 * ALIGNMENT


def is_on_stack(buffer: Buffer) -> bool:
    return isinstance(buffer.bytes, int) and buffer.bytes <= _REGISTER_BYTES


class Arena:
    def __init__(self, steps: list[Step]) -> None:
        self.on_stack: dict[Buffer, None] = {}
        self.slot_of: dict[Buffer, int] = {}
        self.slots: list[dict[str, Size]] = []
        """For each slot, the sizes in bytes that it must be able to hold."""
        self.block_of: dict[Buffer, int] = {}
        """The buffers on the heap share blocks in the same way."""
        self.block_count = 0
        self._free: list[int] = []
        self._free_blocks: list[int] = []
        self._place(steps)
        forks = [step for step in steps if isinstance(step, Fork)]
        self.block_of |= {fork.first_block: self.block_count for fork in forks}
        self.block_count += max((fork.threads * fork.blocks for fork in forks), default=0)

    @property
    def is_static(self) -> bool:
        return all(sizes.is_static(slot.values()) for slot in self.slots)

    def rooms(self) -> list[Size]:
        """How many bytes each slot takes."""
        largest = (functools.reduce(sizes.maximum, slot.values()) for slot in self.slots)
        return [sizes.ceildiv(size, ALIGNMENT) * ALIGNMENT + _STAGGER for size in largest]

    def starts(self) -> list[Size]:
        """Where each slot starts, and then where the arena ends."""
        return [*itertools.accumulate([0, *self.rooms()])]

    def indent(self, buffer: Buffer) -> int:
        """How far into its slot a buffer starts, where sizes are fixed.

        Buffers share their middle. So the half that a thread works on is memory that its own cache
        holds from the buffer before, and not the other thread's.
        """
        room = max(map(int, self.slots[self.slot_of[buffer]].values()))
        return (room - int(buffer.bytes)) // (2 * ALIGNMENT) * ALIGNMENT

    def _place(self, steps: list[Step]) -> None:
        own = [[b for b in buffers_of(step) if b.home is steps] for step in steps]
        self.on_stack |= dict.fromkeys(b for buffers in own for b in buffers if is_on_stack(b))
        used = [[b for b in buffers if not is_on_stack(b)] for buffers in own]
        ending: dict[int, list[Buffer]] = defaultdict(list)
        for buffer, last in {b: i for i, buffers in enumerate(used) for b in buffers}.items():
            ending[last].append(buffer)
        for position, step in enumerate(steps):
            for buffer in used[position]:
                if buffer.is_on_heap and buffer not in self.block_of:
                    self.block_of[buffer] = self._take_block()
                elif not buffer.is_on_heap and buffer not in self.slot_of:
                    self.slot_of[buffer] = self._take(buffer.bytes)
            for block in () if isinstance(step, Fork) else blocks_of(step):
                self._place(block)
            self._free += (self.slot_of[x] for x in ending[position] if not x.is_on_heap)
            self._free_blocks += (self.block_of[x] for x in ending[position] if x.is_on_heap)

    def _take_block(self) -> int:
        if self._free_blocks:
            return self._free_blocks.pop()
        self.block_count += 1
        return self.block_count - 1

    def _take(self, size: Size) -> int:
        """The slot freed last is likeliest to be in cache, unless it is far too large."""
        wanted = sizes.hint(size)
        capacity = {i: max(map(sizes.hint, self.slots[i].values())) for i in reversed(self._free)}
        near = (i for i, room in capacity.items() if wanted <= room <= 8 * wanted)
        smaller = [i for i, room in capacity.items() if room < wanted]
        slot = next(near, max(smaller, key=capacity.__getitem__, default=len(self.slots)))
        if slot == len(self.slots):
            self.slots.append({})
        else:
            self._free.remove(slot)
        self.slots[slot][str(size)] = size
        return slot
