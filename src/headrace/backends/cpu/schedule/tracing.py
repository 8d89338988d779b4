"""Turns one element of a value into an expression over stored values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from headrace import dtypes
from headrace.backends.cpu.schedule import indexing
from headrace.backends.cpu.schedule.loops import Buffer, Expr
from headrace.dtypes import DType
from headrace.ir import primitives, sizes
from headrace.ir.core import Value
from headrace.ir.evaluate import identity
from headrace.ir.sizes import Shape, Size


def apply(op: str, *operands: Expr) -> Expr:
    return Expr(op, dtypes.BOOL if op in primitives.COMPARISONS else operands[-1].dtype, operands)


def as_int64(x: Expr) -> Expr:
    return x if x.dtype == dtypes.INT64 else Expr("convert", dtypes.INT64, (x,))


def weighted_sum(factors: Sequence[float], terms: Sequence[Expr]) -> Expr:
    dtype, total = terms[0].dtype, None
    for factor, term in sorted(zip(factors, terms), key=lambda pair: pair[0] != 1):
        scale = Expr("constant", dtype, attr=factor)
        if factor and total is None:
            total = term if factor == 1 else apply("mul", scale, term)
        elif factor and total:
            is_unit = abs(factor) == 1
            total = (
                apply("add" if factor > 0 else "sub", total, term)
                if is_unit
                else apply("fma", scale, term, total)
            )
    return total or Expr("constant", dtype, attr=0)


class Tracer:
    """Serves one nest, and shares equal elements within it."""

    def __init__(self, buffers: Mapping[Value, Buffer]) -> None:
        self._buffers = buffers
        self.given: dict[Value, Expr] = {}
        """Values whose element the nest provides itself: its matrix multiplication."""
        self.nodes: list[str] = []
        self._elements: dict[tuple[Value, str], Expr] = {}
        self._lookups: dict[str, Expr] = {}
        self._reductions = 0

    def _addressed(self, op: str, dtype: DType, offset: Size, buffer: Buffer | None) -> Expr:
        names = tuple(sorted(sizes.names(offset) & self._lookups.keys()))
        operands = tuple(self._lookups[name] for name in names)
        return Expr(op, dtype, operands, buffer=buffer, offset=offset, lookups=names)

    def load(self, buffer: Buffer, offset: Size) -> Expr:
        return self._addressed("load", buffer.dtype, offset, buffer)

    def index(self, size: Size, dtype: DType = dtypes.INT64) -> Expr:
        return self._addressed("index", dtype, size, None)

    def clamped(self, position: Expr, extent: Size) -> Size:
        """An index from data, as a symbol that is certain to lie below `extent`."""
        if sizes.same(extent, 1):
            return 0
        if position.op == "index" and sizes.lies_below(position.offset, extent):
            return position.offset
        name = f"g{len(self._lookups)}"
        below = apply("min", as_int64(position), self.index(extent - 1))
        self._lookups[name] = apply("max", below, self.index(0))
        return sizes.index_symbol(name, extent)

    def element(self, value: Value, index: Shape) -> Expr:
        if value in self.given:
            return self.given[value]
        key = value, str(index)
        if key not in self._elements:
            is_reshape = value.op == "reshape" and value not in self._buffers
            buffer = self._buffers.get(value.operands[0] if is_reshape else value)
            if buffer and not (value.op == "constant" and not value.shape):
                self._elements[key] = self.load(buffer, indexing.flatten(index, value.shape))
            else:
                self._elements[key] = self.compute(value, index)
        return self._elements[key]

    def compute(self, value: Value, index: Shape) -> Expr:
        op, operands = value.op, value.operands
        if value.producer and op not in ("constant", "broadcast"):
            self.nodes.append(value.producer.node)
        if op in primitives.ELEMENTWISE:
            return Expr(op, value.dtype, tuple(self.element(x, index) for x in operands))
        if op in indexing.STATIC_VIEWS:
            return self.element(operands[0], indexing.operand_index(value, index))
        if op == "constant":
            return Expr(op, value.dtype, attr=value.constant)
        if op in ("size", "iota"):
            return self.index(index[0] if index else value.attrs["size"], value.dtype)
        if op == "dynamic_slice":
            starts = self.starts(operands[1:], operands[0].shape, value.shape)
            return self.element(operands[0], tuple(a + i for a, i in zip(starts, index)))
        if op == "gather":
            source, count = operands[0], operands[1].rank
            found = [self.element(x, index[:count]) for x in operands[1:]]
            if any(sizes.computed(n) and sizes.low(n) < 1 for n in source.shape[: len(found)]):
                found[0] = self._kept_inside(found[0], index[:count])
            return self.element(source, (*map(self.clamped, found, source.shape), *index[count:]))
        if op == "concat":  # under a `mix`, which asks for fixed positions along its axis
            axis = value.attrs["axis"]
            position = int(index[axis])
            for part in operands:
                if position < (length := int(part.shape[axis])):
                    return self.element(part, (*index[:axis], position, *index[axis + 1 :]))
                position -= length
        if op == "reduce":
            return self._reduction(value, index)
        assert op == "copy", op
        return self.element(operands[0], index)

    def _kept_inside(self, position: Expr, index: Shape) -> Expr:
        """An empty source has no indices either, so its load must not move out of their loops."""
        if sizes.names(everywhere := sizes.total(index)) <= position.names:
            return position
        nothing = apply("mul", self.index(everywhere), self.index(0))
        return apply("add", as_int64(position), nothing)

    def starts(self, starts: tuple[Value, ...], whole: Shape, part: Shape) -> list[Size]:
        found = (self.element(start, ()) for start in starts)
        return [self.clamped(x, n - size + 1) for x, n, size in zip(found, whole, part)]

    def _reduction(self, value: Value, index: Shape) -> Expr:
        source, kind, axes = value.operands[0], value.attrs["kind"], value.attrs["axes"]
        self._reductions += 1
        extents = tuple(source.shape[axis] for axis in axes)
        if any(sizes.same(extent, 0) for extent in extents):
            empty = 0 if kind in primitives.ARG_REDUCTIONS else identity(kind, value.dtype)
            return Expr("constant", value.dtype, attr=value.dtype.type(empty))
        loops, inner = indexing.loops_over(extents, f"r{self._reductions}_")
        sides = iter(index), iter(inner)
        whole = tuple(next(sides[axis in axes]) for axis in range(source.rank))
        return Expr("reduce", value.dtype, (self.element(source, whole),), kind, loops=tuple(loops))
