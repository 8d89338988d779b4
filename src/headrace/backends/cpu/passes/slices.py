"""Pushes a slice above the work whose results it would mostly discard.

    dot(x, w)[:, -1:]                        ==  dot(x[:, -1:], w)
    stack(concat(k, a), concat(v, b))[:-1]   ==  stack(k, v)

The first spares a language model the logits of its prompt. The second shows that a loop updates
its own state, which can then happen in place.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from headrace import dtypes
from headrace.ir import axes, primitives, sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.sizes import Size

MOVES = frozenset({"reshape", "transpose", "slice", "concat", "gather"})

_MAX_DEPTH = 32
_LARGE_TABLE = 1 << 18


class Span(NamedTuple):
    start: Size | Value
    """A Value is an int64 scalar, which is clamped."""
    length: Size


Spans = Mapping[int, Span]


def narrow_slices(program: Program) -> Program:
    narrower = _Narrower(program)
    return narrower.run(program) if narrower.passable else program


def spans_of(part: Value) -> Spans | None:
    """The axes that a `slice` or a `dynamic_slice` cuts, unless it has steps or run-time sizes."""
    if part.producer and part.producer.needed_sizes():
        return None
    if part.op == "slice" and any(step != 1 for step in part.attrs["steps"]):
        return None
    starts = part.attrs["starts"] if part.op == "slice" else part.operands[1:]
    return {
        axis: Span(start, length)
        for axis, (start, length) in enumerate(zip(starts, part.shape))
        if not sizes.same(length, part.operands[0].shape[axis])
    }


class Cutter(Rewriter):
    def cut(self, whole: Value, spans: Spans, may_pass: Callable[[Value], bool]) -> Value:
        """A part of a value, computed from parts of its operands for as far as `may_pass` lets."""
        done: dict[tuple[Value, str], Value] = {}

        def part(value: Value, spans: Spans, depth: int) -> Value:
            key = value, str([(axis, id(x.start), x.length) for axis, x in spans.items()])
            if key not in done:
                is_open = spans and depth < _MAX_DEPTH and may_pass(value)
                if is_open and (sources := _operand_spans(value, spans)):
                    operands = [part(x, each, depth + 1) for x, each in sources]
                    attrs = axes.resized(value, {axis: x.length for axis, x in spans.items()})
                    done[key] = self.b.emit(value.op, operands, **attrs)
                elif is_open and _unflattens_rows(value, spans) and may_pass(value.operands[0]):
                    done[key] = self._rows_of(value, spans)
                else:
                    done[key] = self._sliced(self.new[value], spans)
            return done[key]

        return part(whole, spans, 0)

    def _rows_of(self, reshaped: Value, spans: Spans) -> Value:
        dot = reshaped.operands[0]
        left, right = (self.new[x] for x in dot.operands)
        rows = self.b.emit("reshape", [left], shape=(*reshaped.shape[:-1], left.shape[-1]))
        return self.b.emit("dot", [self._sliced(rows, spans), right], **dot.attrs)

    def _sliced(self, x: Value, spans: Spans) -> Value:
        every = [spans.get(axis, Span(0, size)) for axis, size in enumerate(x.shape)]
        shape, starts = tuple(span.length for span in every), tuple(span.start for span in every)
        if not any(isinstance(start, Value) for start in starts):
            return self.b.emit("slice", [x], starts=starts, shape=shape, steps=(1,) * x.rank)
        scalars = (self.new[self.b.operand(start, dtypes.INT64)] for start in starts)
        return self.b.emit("dynamic_slice", [x, *scalars], shape=shape)


def _operand_spans(value: Value, spans: Spans) -> list[tuple[Value, Spans]] | None:
    found: list[tuple[Value, dict[int, Span]]] = [(x, {}) for x in value.operands]
    for axis, span in spans.items():
        if (sources := axes.operand_axes(value, axis)) is None:
            return None
        if value.op == "dot" and sources[0] is None:
            return None  # a part of the weights would be packed a second time
        for (_, each), source in zip(found, sources):
            each.update({} if source is None else {source: span})
    return [*found]


def _unflattens_rows(value: Value, spans: Spans) -> bool:
    """As a dense layer does to its matmul, if its input has more than two axes."""
    if value.op != "reshape" or value.rank - 1 in spans or (dot := value.operands[0]).op != "dot":
        return False
    if sizes.computed_in((value.shape, *(x.shape for x in dot.operands))):
        return False
    is_plain = (dot.attrs["batch"], dot.attrs["contract"], dot.operands[1].rank) == (0, 1, 2)
    return is_plain and sizes.same(dot.shape[-1], value.shape[-1]) and sizes.low(dot.shape[-1]) > 0


class _Narrower(Cutter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self._uses = self.use_counts()
        self._generated = _generated_values(program)
        self.passable: dict[Value, Callable[[Value], bool]] = {}
        """The slices to move, and what each may pass."""
        for value in (x for each in program.body.walk() for x in each.results):
            if value.op == "slice" and self._wastes_a_matmul(value):
                self.passable[value] = self._has_one_use
            elif value.op in ("slice", "dynamic_slice") and self._reads_a_large_table(value):
                self.passable[value] = self._generated.__contains__
            elif value.op == "dynamic_update_slice" and value.depth:
                parts = (x for x in value.operands[:2] if _is_slice_of_moves(x))
                self.passable |= dict.fromkeys(parts, lambda x: x.op in MOVES)

    def _has_one_use(self, value: Value) -> bool:
        return value.op == "broadcast" or self._uses[value] == 1

    def _wastes_a_matmul(self, part: Value) -> bool:
        """Other work is fused with the slice, and so is only done for its elements anyway."""
        pending = [part.operands[0]]
        while pending:
            if self._uses[value := pending.pop()] == 1:
                if value.op == "dot":
                    return True
                if value.op in primitives.ELEMENTWISE or value.op in ("reshape", "transpose"):
                    pending += value.operands
        return False

    def _reads_a_large_table(self, part: Value) -> bool:
        """Such as a bias for each pair of positions, of which an iteration needs one row."""
        table = part.operands[0]
        if not (part.depth and table in self._generated and sizes.high(table.size) > _LARGE_TABLE):
            return False
        return any(sizes.same(span.length, 1) for span in (spans_of(part) or {}).values())

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if old in self.passable and (spans := spans_of(old)):
            return self.cut(old.operands[0], spans, self.passable[old])
        return super().pure(old, operands, attrs)


def _is_slice_of_moves(x: Value) -> bool:
    return x.op == "slice" and x.operands[0].op in MOVES


def _generated_values(program: Program) -> set[Value]:
    """Those that follow element by element from broadcasts, and so from far less memory."""
    found: set[Value] = set()
    for value in (x for instruction in program.body.walk() for x in instruction.results):
        sources = value.operands[1:] if value.op == "gather" else value.operands
        is_local = value.op in primitives.ELEMENTWISE | {"reshape", "transpose", "gather"}
        if value.op == "broadcast" or (is_local and found.issuperset(sources)):
            found.add(value)
    return found
