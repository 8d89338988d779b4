"""Loop rerolling: makes a loop of the iterations that `repeats` finds, to compile them once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.backends.cpu.passes.repeats import Repeat, may_move, reads_of, repeats_in
from headrace.backends.cpu.passes.weights import fixed_values
from headrace.dtypes import INT32, INT64
from headrace.ir.core import Block, Instruction, Program, Value
from headrace.ir.rewrite import Rewriter

_MOST_LOOPS = 16


def reroll(program: Program) -> Program:
    for _ in range(_MOST_LOOPS):
        if not (repeat := next((x for x in repeats_in(program.body) if _pays(x, program)), None)):
            break
        program = _Rolling(program, repeat).run(program)
    return program


def _pays(repeat: Repeat, program: Program) -> bool:
    """Weights that differ from iteration to iteration could not be packed ahead."""
    columns = zip(*(iteration.outer for iteration in repeat.iterations))
    varying = [x for x, *others in columns if x.rank > 1 and others.count(x) < len(others)]
    return not varying or fixed_values(program).isdisjoint(varying)


class _Rolling(Rewriter):
    def __init__(self, program: Program, repeat: Repeat) -> None:
        super().__init__(program.body)
        self._repeat, self._iterations = repeat, repeat.iterations
        self._places = {
            x.results[0]: (number, place)
            for number, iteration in enumerate(repeat.iterations)
            for place, x in enumerate(iteration.members)
        }
        self._has_loop = False
        self._stacks: dict[int, Value] = {}

    def _instruction(self, old: Instruction) -> None:
        if old.results and old.results[0] in self._places:
            return
        self._add_loop_for(reads_of(old))
        if old.op == "concat":
            self.new[old.results[0]] = self._concat(old)
        else:
            self._unstack(*old.operands)
            super()._instruction(old)

    def copy(self, block: Block, kept: Sequence[int] | None = None) -> list[Value]:
        super().copy(block, ())
        self._add_loop_for(block.results)
        self._unstack(*block.results)
        positions = range(len(block.results)) if kept is None else kept
        return [self.new[block.results[i]] for i in positions]

    def _add_loop_for(self, values: Sequence[Value]) -> None:
        """The iterations are pure, so the loop can wait for its first use."""
        if not self._has_loop and any(x in self._places for x in values):
            self._has_loop, node = True, self.b.node
            self._add_loop()
            self.b.node = node

    def _outer(self, x: Value) -> Value:
        return self.b.constant(x.attrs["value"]) if x.op == "constant" else self.new[x]

    def _unstack(self, *values: Value) -> None:
        for x in values:
            number, place = self._places.get(x, (0, -1))
            if place in self._stacks:
                self.new[x] = self._stacks[place][number]

    def _concat(self, old: Instruction) -> Value:
        """What consecutive iterations give is already together."""
        b, axis, parts = self.b, old.attrs["axis"], []

        def series(item: tuple[int, Value]) -> Any:
            number, place = self._places.get(item[1], (0, -1))
            return (place, number - item[0]) if place in self._stacks else item[0]

        for key, group in itertools.groupby(enumerate(old.operands), series):
            first, *others = (x for _, x in group)
            if isinstance(key, int):
                parts.append(self.new[first])
                continue
            count, shape = 1 + len(others), list(first.shape)
            rows = b.slice_axis(self._stacks[key[0]], 0, self._places[first][0], count)
            shape[axis] *= count
            parts.append(b.emit("reshape", [b.move_axis(rows, 0, axis)], shape=tuple(shape)))
        return b.emit("concat", parts, axis=axis) if parts[1:] else parts[0]

    def _add_loop(self) -> None:
        b, iterations, before = self.b, self._iterations, self._repeat.before.members
        members, last = iterations[0].members, iterations[-1].members
        earlier = {x.results[0]: place for place, x in enumerate(before)}
        carried = {earlier[v] for x in members for v in x.operands if v in earlier}
        places = sorted(carried | self._needed_after(last) - self._repeat.kept)
        kept, columns = (
            sorted(self._repeat.kept),
            list(zip(*(iteration.outer for iteration in iterations))),
        )
        tables = [self._table(column) for column in columns]

        def step(number: Value, *state: Value) -> list[Value]:
            values = {before[place].results[0]: x for place, x in zip(places, state)}
            for (first, *_), table in zip(columns, tables):
                values[first] = self._outer(first) if table is None else self._row(table, number)
            for place, x in enumerate(members):
                b.node, operands = x.node, [values[operand] for operand in x.operands]
                values[x.results[0]] = self._member(place, operands, number)
            given = (values[members[place].results[0]] for place in (*places, *kept))
            following, zero = [*itertools.islice(given, len(places))], b.const(0, INT32)
            for stack, row in zip(state[len(places) :], given):
                starts = [number, *[zero] * row.rank]
                following.append(b.emit("dynamic_update_slice", [stack, row[None], *starts]))
            return [number + 1, *following]

        firsts = ((before[place].results[0], place in carried) for place in places)
        start = [self.new[x] if is_read else b.zeros(x.shape, x.dtype) for x, is_read in firsts]
        rows = (members[place].results[0] for place in kept)
        start += (b.zeros((len(iterations), *x.shape), x.dtype) for x in rows)
        _, *ends = b.while_loop(
            lambda i, *_: i < len(iterations), step, [b.const(0, INT32), *start]
        )
        self.new.update((last[place].results[0], x) for place, x in zip(places, ends))
        self._stacks = dict(zip(kept, ends[len(places) :]))

    def _needed_after(self, last: list[Instruction]) -> set[int]:
        inside = {x for iteration in self._iterations for x in iteration.members}
        used = {v for x in self.body.instructions if x not in inside for v in reads_of(x)}
        used.update(self.body.results)
        return {place for place, x in enumerate(last) if x.results[0] in used}

    def _table(self, column: tuple[Value, ...]) -> Value | None:
        """None if each iteration takes the same."""
        if column.count(column[0]) == len(column):
            return None
        if all(x.op == "constant" for x in column):
            return self.b.constant(np.stack([x.attrs["value"] for x in column]))
        return self.b.emit("concat", [self._outer(x)[None] for x in column], axis=0)

    def _row(self, table: Value, number: Value) -> Value:
        starts, shape = [number, *[self.b.const(0, INT32)] * (table.rank - 1)], table.shape[1:]
        row = self.b.emit("dynamic_slice", [table, *starts], shape=(1, *shape))
        return self.b.emit("reshape", [row], shape=shape)

    def _member(self, place: int, operands: list[Value], number: Value) -> Value:
        b, x = self.b, self._iterations[0].members[place]
        if may_move(x):
            starts = np.array(
                [iteration.members[place].attrs["starts"] for iteration in self._iterations], INT64
            )
            if (starts != starts[0]).any():
                moved = [self._start(column, number) for column in starts.T]
                return b.emit("dynamic_slice", [*operands, *moved], shape=x.results[0].shape)
        return b.emit(x.op, operands, **x.attrs)

    def _start(self, starts: Any, number: Value) -> Value:
        first, stride = int(starts[0]), int(starts[1] - starts[0])
        if (np.diff(starts) != stride).any():
            return self._row(self.b.constant(starts.astype(INT32)), number)
        return number * stride + first if stride else self.b.const(first, INT32)
