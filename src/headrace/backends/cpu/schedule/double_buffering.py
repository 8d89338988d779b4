"""Double buffering: loop state that cannot be updated in place is swapped, not copied."""

from __future__ import annotations

from headrace.backends.cpu.schedule.loops import (
    Buffer,
    Copy,
    Step,
    Swap,
    While,
    blocks_of,
    buffers_of,
)
from headrace.ir import sizes

_MIN_BYTES = 4096


def swap_loop_state(steps: list[Step]) -> None:
    result: list[Step] = []
    for position, step in enumerate(steps):
        for block in blocks_of(step):
            swap_loop_state(block)
        result.append(step)
        if isinstance(step, While):
            result += _swap_in(step, steps, steps[position + 1 :])
    steps[:] = result


def _swap_in(loop: While, home: list[Step], later: list[Step]) -> list[Copy]:
    """Returns the copies that put the final state back in its own memory."""
    swapped: dict[Buffer, None] = {}
    for position, step in enumerate(loop.body):
        if isinstance(step, Copy) and _can_swap(step, loop.body, position):
            loop.body[position] = Swap(step.source.root, step.target.root)
            swapped |= dict.fromkeys([step.source.root, step.target.root])
    back = []
    for buffer in swapped:
        if buffer.home is loop.body:
            buffer.home = home  # its memory may now hold state from one iteration to the next
        elif buffer.home is not home or any(buffer in buffers_of(step) for step in later):
            spare = Buffer(buffer.dtype, buffer.size, home)
            loop.exit.append(Copy(buffer, spare))
            back.append(Copy(spare, buffer))
    return back


def _can_swap(copy: Copy, body: list[Step], position: int) -> bool:
    """Nothing may want the source's value again, and a variable must be right if the loop fails."""
    source, target = copy.source.root, copy.target.root
    if source.is_state or target.is_state or not sizes.same(source.bytes, target.bytes):
        return False
    if sizes.hint(source.bytes) < _MIN_BYTES or sizes.computed(source.bytes):
        return False
    following = next((step for step in body[position + 1 :] if source in buffers_of(step)), None)
    if following is None:
        return source.home is body
    return isinstance(following, Copy) and following.source.root is not source
