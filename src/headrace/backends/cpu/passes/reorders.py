"""Replaces the reordering of loop state, as in beam search, by a table of row numbers.

    state = state[parents]; state[:, t] = new

The loop carries a table as well, which says for each row and each `t` in which row its elements
lie. Only the table is reordered, and whatever reads the state does so through the table. No
element that is still wanted gets overwritten, because the update replaces `t` in every row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace import dtypes
from headrace.backends.cpu.passes.slices import Cutter, spans_of
from headrace.ir import axes, sizes
from headrace.ir.core import Instruction, Program, Value
from headrace.ir.sizes import Size, Sym

_LOOKUP = frozenset({"reshape", "transpose", "gather", "broadcast"})
_MIN_RUN = 8  # elements in a row for each look into the table


class _Reorder(NamedTuple):
    chain: list[Value]
    """The views and the gather that reorder the state, from the state on."""
    axes: tuple[int, ...]
    """The state's axes that the table has too: the rows, and the one that is updated, if any."""
    update: Value | None


def reorder_by_table(program: Program) -> Program:
    found: dict[Value, _Reorder] = {}
    for loop in (x for x in program.body.walk() if x.op == "while"):
        test, step = loop.blocks
        for i, (now, then) in enumerate(zip(step.parameters, step.results)):
            if reorder := _reorder_of(now, then):
                found |= dict.fromkeys([now, test.parameters[i], loop.results[i]], reorder)
    return _Indirector(program, found).run(program) if found else program


def _reorder_of(now: Value, then: Value) -> _Reorder | None:
    update = then if then.op == "dynamic_update_slice" else None
    value, chain = then if update is None else then.operands[0], list[Value]()
    while value.op in ("reshape", "transpose", "gather"):
        chain.insert(0, value)
        value = value.operands[0]
    if value is not now or [x.op for x in chain].count("gather") != 1:
        return None
    if sizes.computed_in(tuple(x.shape for x in (now, *chain, *then.operands))):
        return None
    long = [axis for axis, size in enumerate(now.shape) if not sizes.same(size, 1)]
    moved = [axis for axis in long if not _runs_through(chain, axis)]
    part = now.shape if update is None else update.operands[1].shape
    updated = [axis for axis, size in enumerate(now.shape) if not sizes.same(size, part[axis])]
    found = (*moved, *updated)
    if len(moved) != 1 or len(updated) != (update is not None) or moved == updated:
        return None
    is_worth_it = sizes.hint(sizes.product(now.shape[max(found) + 1 :])) >= _MIN_RUN
    return _Reorder(chain, found, update) if is_worth_it else None


def _runs_through(chain: list[Value], axis: int) -> list[int] | None:
    """Where the axis lies in each value, if the chain leaves it as it is."""
    places = [axis]
    for value in reversed(chain):
        sources = axes.operand_axes(value, places[0])
        if sources is None or sources[0] is None:
            return None
        places.insert(0, sources[0])
    return places[1:] if places[0] == axis else None


class _Indirector(Cutter):
    def __init__(self, program: Program, reorders: dict[Value, _Reorder]) -> None:
        super().__init__(program.body)
        self._reorders = reorders
        self._held: dict[Value, tuple[Value, Value]] = {}
        """For the old state, the new one and its table."""

    def _reordered(self, old: Sequence[Value], kept: Sequence[int]) -> list[tuple[int, int]]:
        """Each such state's place among the kept values, and among all."""
        return [(place, i) for place, i in enumerate(kept) if old[i] in self._reorders]

    def _table_shape(self, state: Value) -> tuple[Size, ...]:
        return tuple(state.shape[axis] for axis in self._reorders[state].axes)

    def carried(self, old: Instruction, kept: Sequence[int]) -> tuple[list[Value], list[Sym]]:
        like, binds = super().carried(old, kept)
        for _, i in self._reordered(old.results, kept):
            like.append(self.b.placeholder(dtypes.INT32, self._table_shape(old.results[i])))
        return like, binds

    def passed(
        self, old: Instruction, kept: Sequence[int], values: Sequence[Value], given: Sequence[Size]
    ) -> tuple[list[Value], list[Size]]:
        new, all_given = super().passed(old, kept, values, given)
        for place, i in self._reordered(old.results, kept):
            if values is old.operands:
                table = self.b.positions(self._table_shape(old.results[i]), 0)
            else:
                new[place], table = self._advanced(old.blocks[1].parameters[i])
            new.append(table)
        return new, all_given

    def _advanced(self, now: Value) -> tuple[Value, Value]:
        b, (state, table), reorder = self.b, self._held[now], self._reorders[now]
        table = b.emit("gather", [table, self._parents(now)])
        if reorder.update is None:
            return state, table
        _, part, *starts = (self.new[x] for x in reorder.update.operands)
        own_rows = b.positions([part.shape[axis] for axis in reorder.axes], 0)
        corner = (starts[axis] for axis in reorder.axes)
        return (
            b.emit("dynamic_update_slice", [state, part, *starts]),
            b.emit("dynamic_update_slice", [table, own_rows, *corner]),
        )

    def _parents(self, now: Value) -> Value:
        """The chain, applied to the numbers of the rows."""
        chain, (rows, *_), _ = self._reorders[now]
        others = (i for i, size in enumerate(now.shape) if i != rows and not sizes.same(size, 1))
        places = [_runs_through(chain, axis) or [] for axis in others]
        shape = tuple(size if axis == rows else 1 for axis, size in enumerate(now.shape))
        numbers = self.b.emit("reshape", [self.b.iota(now.shape[rows])], shape=shape)
        for link, value in enumerate(chain):
            attrs = axes.resized(value, {each[link]: 1 for each in places})
            indices = (self.new[x] for x in value.operands[1:])
            numbers = self.b.emit(value.op, [numbers, *indices], **attrs)
        return self.b.emit("reshape", [numbers], shape=(now.shape[rows],))

    def receive(self, old: Sequence[Value], kept: Sequence[int], new: Sequence[Value]) -> None:
        super().receive(old, kept, new)
        for (place, i), table in zip(self._reordered(old, kept), new[len(kept) :]):
            state, front = new[place], self._reorders[old[i]].axes
            order = [*front, *(axis for axis in range(state.rank) if axis not in front)]
            indices = [table, *(self.b.positions(table.shape, 1) for _ in front[1:])]
            taken = self.b.emit("gather", [self.b.transpose(state, order), *indices])
            self._held[old[i]] = state, table
            self.new[old[i]] = self.b.transpose(taken, map(order.index, range(state.rank)))

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        # A gather with several users would be stored, so each part gets one of its own.
        if old.op == "slice" and old.operands[0] in self._held and (spans := spans_of(old)):
            return self.cut(operands[0], spans, lambda x: x.op in _LOOKUP)
        return super().pure(old, operands, attrs)
