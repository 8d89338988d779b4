"""Makes `state = concat(state, x)` an append in place, along any axis.

The loop carries a buffer with room to spare, and the state is a view of its filled part. The buffer
doubles when it is full, so T appends cost O(T). Inner loops and branches pass the buffer on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from headrace import dtypes
from headrace.ir import sizes
from headrace.ir.core import Instruction, Program, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.sizes import Size, Sym


def append_in_place(program: Program) -> Program:
    axes = _growing_values(program)
    return _Appender(program, axes).run(program) if axes else program


def _growing_values(program: Program) -> dict[Value, int]:
    """Each value on a way from a loop's state back to that state, with the axis that grows."""
    axes: dict[Value, int] = {}
    for loop in (x for x in program.body.walk() if x.op == "while" and x.binds):
        bound, (test, step) = {symbol.key for symbol in loop.binds}, loop.blocks
        for i, (now, then) in enumerate(zip(step.parameters, step.results)):
            changing = [axis for axis, n in enumerate(now.shape) if sizes.computed(n) & bound]
            way = _way(then, now, changing[0]) if len(changing) == 1 else None
            if way and any(x.op == "concat" for x in way):
                axes |= dict.fromkeys([*way, test.parameters[i], loop.results[i]], changing[0])
    return axes


def _way(end: Value, start: Value, axis: int) -> list[Value] | None:
    """The values by which `end` follows from `start`, if each only changes its length."""
    way = []
    while end is not start:
        way.append(end)
        if (producer := end.producer) is None:
            return None
        position = producer.results.index(end)
        if end.op == "case":
            ways = [_way(block.results[position], start, axis) for block in producer.blocks]
            return [*way, *(x for each in ways if each for x in each)] if any(ways) else None
        if end.op == "while":
            test, step = producer.blocks
            if (inner := _way(step.results[position], step.parameters[position], axis)) is None:
                return None
            way += [*inner, test.parameters[position]]
        elif not (_is_prefix(end, axis) or (end.op == "concat" and end.attrs["axis"] == axis)):
            return None
        end = producer.operands[position]
    return [*way, start]


def _is_prefix(x: Value, axis: int) -> bool:
    """Whether it is the first part of its operand along the axis, or all of it."""
    if x.op not in ("slice", "reshape") or x.rank != x.operands[0].rank:
        return False
    others = (_resized(y.shape, axis, 0) for y in (x, x.operands[0]))
    if x.op == "reshape":  # as after a check that solved the size; it must not hide an empty axis
        return sizes.same_shape(*others) and all(
            sizes.low(n) > 0 for n in _resized(x.shape, axis, 1)
        )
    is_plain = all(sizes.same(n, 0) for n in x.attrs["starts"]) and set(x.attrs["steps"]) == {1}
    return is_plain and sizes.same_shape(*others)


def _resized(shape: Sequence[Size], axis: int, size: Size) -> tuple[Size, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


class _Appender(Rewriter):
    def __init__(self, program: Program, axes: dict[Value, int]) -> None:
        super().__init__(program.body)
        self._axes = axes
        self._buffers: dict[Value, Value] = {}
        """For each of the old values that grow, the new one of which it is the first part."""
        self._count = 0

    def _capacity(self, like: Size) -> Sym:
        self._count += 1
        hint = 2 * sizes.hint(like)
        return sizes.computed_symbol(f"c{self._count}", hint, self.b.facts, 0, 2.0**32)

    def _buffer_of(self, old: Value) -> Value:
        return self._buffers.get(old, self.new[old])

    def _filled(self, old: Value, buffer: Value) -> Value:
        self._buffers[old] = buffer
        steps = (1,) * old.rank
        return self.b.emit("slice", [buffer], starts=(0,) * old.rank, shape=old.shape, steps=steps)

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if (axis := self._axes.get(old)) is None:
            return super().pure(old, operands, attrs)
        buffer = self._buffer_of(old.operands[0])
        if old.op == "concat":
            buffer, end = self._with_room(buffer, axis, old.shape[axis]), operands[0].shape[axis]
            for part in operands[1:]:
                starts = (
                    self.b.const(n, dtypes.INT64) for n in _resized([0] * old.rank, axis, end)
                )
                buffer = self.b.emit("dynamic_update_slice", [buffer, part, *starts])
                end += part.shape[axis]
        return self._filled(old, buffer)

    def _with_room(self, buffer: Value, axis: int, needed: Size) -> Value:
        b, room, none = self.b, buffer.shape[axis], (0,) * buffer.rank
        with b.nested() as kept:
            kept.results, kept.sizes = [buffer], [room]
        with b.nested() as grown:
            extra = _resized(none, axis, sizes.maximum(2 * needed - room, 0))
            fill = b.const(0, buffer.dtype)
            grown.results = [b.emit("pad", [buffer, fill], low=none, high=extra, interior=none)]
            grown.sizes = [grown.results[0].shape[axis]]
        is_full = b.convert(b.const(needed - room, dtypes.INT64) > 0, dtypes.INT32)
        capacity = self._capacity(needed)
        like = b.placeholder(buffer.dtype, _resized(buffer.shape, axis, capacity))
        return b.case_of(is_full, [kept, grown], [like], [capacity])[0]

    def carried(self, old: Instruction, kept: Sequence[int]) -> tuple[list[Value], list[Sym]]:
        like, binds = super().carried(old, kept)
        for position, result in enumerate(old.results[i] for i in kept):
            if (axis := self._axes.get(result)) is not None:
                binds.append(self._capacity(result.shape[axis]))
                shape = _resized(result.shape, axis, binds[-1])
                like[position] = self.b.placeholder(result.dtype, shape)
        return like, binds

    def passed(
        self, old: Instruction, kept: Sequence[int], values: Sequence[Value], given: Sequence[Size]
    ) -> tuple[list[Value], list[Size]]:
        new, all_given = super().passed(old, kept, values, given)
        for position, i in enumerate(kept):
            if (axis := self._axes.get(old.results[i])) is not None:
                has_buffer = self._axes.get(values[i]) == axis
                new[position] = self._buffer_of(values[i]) if has_buffer else new[position]
                all_given.append(new[position].shape[axis])
        return new, all_given

    def received(self, old: Value, new: Value) -> Value:
        return self._filled(old, new) if old in self._axes else new
