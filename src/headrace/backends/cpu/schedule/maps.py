"""Gives each thread its own temporaries, for a loop whose iterations run in parallel."""

from __future__ import annotations

from headrace import dtypes
from headrace.backends.cpu.codegen.convention import MAX_THREADS
from headrace.backends.cpu.schedule.arena import Arena
from headrace.backends.cpu.schedule.loops import Buffer, Loop, Map, Slabs, Step, blocks_of
from headrace.ir import sizes


def lay_out_maps(steps: list[Step]) -> None:
    for position, step in enumerate(steps):
        for block in blocks_of(step):
            lay_out_maps(block)
        if isinstance(step, Map):
            steps[position] = as_slabs(step.loop, step.steps, steps, is_map=True)


def as_slabs(loop: Loop, steps: list[Step], home: list[Step], *, is_map: bool = False) -> Slabs:
    arena = Arena(steps)
    *starts, stride = arena.starts()
    private = {**arena.on_stack, **{buffer: starts[slot] for buffer, slot in arena.slot_of.items()}}
    # Memory that no thread touches is never committed.
    scratch = Buffer(dtypes.UINT8, sizes.minimum(loop.extent, MAX_THREADS) * stride, home)
    return Slabs(loop, steps, scratch, stride, private, is_map)
