"""Emits the expressions of a loop nest, as vectors where they vary along the vector loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from headrace.backends.cpu.codegen import conversions, elementwise
from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.codegen.frame import Frame
from headrace.backends.cpu.schedule.loops import Buffer, Expr, Nest, walk
from headrace.backends.cpu.schedule.vectorize import MAX_SHUFFLED_STRIDE
from headrace.ir import primitives, sizes

_SIDE_BY_SIDE = 4

Shift = tuple[tuple[str, int], ...]
"""Constant amounts to add to loop indices, for one copy of an unrolled body."""


class Vector(NamedTuple):
    loop: str
    lanes: int
    mask: Reg | None = None
    """Which lanes are inside the loop's range, unless all are. The first always is."""


class Expressions(ABC):
    def __init__(self, frame: Frame, changing: Buffer | None = None) -> None:
        """Loads from the buffer `changing` are never moved out of a loop."""
        self.frame, self.f, self._changing = frame, frame.f, changing
        self.vector: Vector | None = None
        self.copies: tuple[str, int] | None = None
        """The loop whose iterations are interleaved now, and how many of them."""

    @abstractmethod
    def reduce(self, expr: Expr, shifts: Sequence[Shift]) -> list[Reg]:
        """A reduction, once for each shift."""

    @contextmanager
    def along(self, vector: Vector, first: Reg) -> Iterator[None]:
        outer, self.vector = self.vector, vector if vector.lanes > 1 else None
        with self.frame.binding({vector.loop: first}):
            yield
        self.vector = outer

    def mask(self, lanes: int, count: Reg) -> Reg:
        if count.number is not None:
            return self.f.vector([int(lane < count.number) for lane in range(lanes)], "i1")
        return self.f.vector(range(lanes), "i32") < self.f.cast("trunc", count, "i32")

    def hoist(self, roots: Sequence[Expr], shifts: Sequence[Shift], inner: set[str]) -> None:
        """Emit here what none of the `inner` loops changes."""
        pending, seen = list(roots), set()
        while pending:
            if (expr := pending.pop()) in seen or expr.op == "constant":
                continue
            seen.add(expr)
            if expr.names.isdisjoint(inner) and not self._may_change(expr):
                self.values(expr, shifts)
            else:
                inner = inner | {loop.name for loop in expr.loops}
                pending += expr.operands

    def _may_change(self, expr: Expr) -> bool:
        return bool(self._changing) and any(
            x.buffer and x.buffer.root is self._changing for x in walk([expr])
        )

    def _key(self, expr: Expr, shift: Shift) -> tuple[Expr, Shift]:
        return expr, tuple(item for item in shift if item[0] in expr.names) if shift else ()

    def values(self, expr: Expr, shifts: Sequence[Shift]) -> list[Reg]:
        """The copies of a reduction run as one loop, and those of a long function side by side."""
        if len(shifts) > 1:
            for inner in walk([expr], into_reductions=False):
                if inner.op == "reduce" and self._key(inner, shifts[0]) not in self.f.known:
                    results = self.reduce(inner, shifts)
                    self.f.known.update(zip((self._key(inner, s) for s in shifts), results))
            inside = walk([expr], into_reductions=False)
            for inner in reversed([x for x in inside if x.op in primitives.TRANSCENDENTAL]):
                self._side_by_side(inner, shifts)
        return [self.value(expr, shift) for shift in shifts]

    def _side_by_side(self, expr: Expr, shifts: Sequence[Shift]) -> None:
        """As one wide vector, whose parts hide each other's latency."""
        f, lanes = self.f, self.vector.lanes if self.vector and self._is_vector(expr) else 1
        keys = [k for k in dict.fromkeys(self._key(expr, s) for s in shifts) if k not in f.known]
        if lanes != f.target.lanes(expr.dtype) or len(keys) < 2:
            return
        for start in range(0, len(keys), _SIDE_BY_SIDE):
            group = keys[start : start + _SIDE_BY_SIDE]
            wide = [
                f.concat([f.splat(self.value(x, shift), lanes) for _, shift in group])
                for x in expr.operands
            ]
            result = elementwise.apply(expr.op, wide, expr.dtype, expr.dtype)
            for i, key in enumerate(group):
                f.known[key] = f.shuffle(result, range(i * lanes, (i + 1) * lanes))

    def value(self, expr: Expr, shift: Shift = ()) -> Reg:
        key = self._key(expr, shift)
        found: Reg | None = self.f.known.get(key)
        if found is None:
            found = self._emit(expr, key[1])
            self.f.known[key] = found
        return found

    def _emit(self, expr: Expr, shift: Shift) -> Reg:
        if expr.op == "constant":
            return conversions.constant(self.f, expr.attr, expr.dtype)
        if expr.op == "load":
            return conversions.from_memory(self._load(expr, shift), expr.dtype)
        if expr.op == "index":
            return self._index(expr, shift)
        if expr.op == "reduce":
            return self.reduce(expr, [shift])[0]
        operands = [self.value(operand, shift) for operand in expr.operands]
        return elementwise.apply(expr.op, operands, expr.operands[-1].dtype, expr.dtype)

    def _is_vector(self, expr: Expr) -> bool:
        return self.vector is not None and self.vector.loop in expr.names

    def _offset(self, expr: Expr, shift: Shift, *, each_lane: bool = False) -> tuple[Reg, int]:
        """The offset in two parts, the second constant, so that copies share the first."""
        f, indices = self.f, self.frame.indices
        given = {name: self.value(x, shift) for name, x in zip(expr.lookups, expr.operands)}
        distance = sizes.terms_of(expr.offset).get((), 0)
        varying = expr.offset - distance if distance else expr.offset
        for name, amount in shift:
            if name in expr.names and isinstance(stride := expr.stride(name), int):
                distance += amount * stride
            elif name in expr.names:
                given[name] = indices[name] + amount
        if each_lane and self.vector:
            loop, lanes, mask = self.vector
            steps = f.vector(range(lanes))
            given[loop] = indices[loop] + (f.select(mask, steps, 0) if mask else steps)
        return self.frame.size(varying, given), distance

    def _index(self, expr: Expr, shift: Shift) -> Reg:
        f, kind = self.f, conversions.register_kind(expr.dtype)
        stride = expr.stride(self.vector.loop) if self.vector else 0
        base, distance = self._offset(expr, shift, each_lane=not isinstance(stride, int))
        index = conversions.resize(base + distance, kind, signed=True)
        if self.vector and isinstance(stride, int) and stride:
            return index + f.vector([lane * stride for lane in range(self.vector.lanes)], kind)
        return index

    def _base(self, expr: Expr, shift: Shift) -> tuple[Reg, int]:
        """The first lane's address, as a pointer and a constant distance from it."""
        base, distance = self._offset(expr, shift)
        kind = conversions.memory_kind(expr.dtype)
        return self.f.at(self.frame.pointer(expr.memory), kind, base), distance

    def _address(self, expr: Expr, shift: Shift) -> Reg:
        base, distance = self._base(expr, shift)
        return self.f.at(base, conversions.memory_kind(expr.dtype), distance)

    def _addresses(self, expr: Expr, shift: Shift) -> list[Reg]:
        """Of every lane. Those outside the mask repeat the first."""
        assert expr.buffer and self.vector
        f, kind, (loop, lanes, mask) = self.f, conversions.memory_kind(expr.dtype), self.vector
        if not mask and (stride := expr.stride(loop)) is not None:
            first, step = self._address(expr, shift), self.frame.size(stride)
            return [f.at(first, kind, step * lane) for lane in range(lanes)]
        offsets, distance = self._offset(expr, shift, each_lane=True)
        start = f.at(self.frame.pointer(expr.buffer), kind, distance)
        return [f.at(start, kind, f.lane(offsets, lane)) for lane in range(lanes)]

    def _load(self, expr: Expr, shift: Shift) -> Reg:
        f, kind = self.f, conversions.memory_kind(expr.dtype)
        if not (self.vector and self._is_vector(expr)):
            return self._shared_load(self._address(expr, shift), kind, 1)
        loop, lanes, mask = self.vector
        stride = expr.stride(loop)
        if mask and isinstance(stride, int) and stride == 1 and kind != "i128":
            nothing = f.const(0, kind, lanes)
            arguments = self._address(expr, shift), "i32 1", mask, nothing
            return f.call(f"llvm.masked.load.{nothing.mangled}.p0", kind, arguments, lanes)
        if not mask and isinstance(stride, int) and -1 <= stride <= MAX_SHUFFLED_STRIDE:
            positions = [lane * stride - min(stride, 0) * (lanes - 1) for lane in range(lanes)]
            start = f.at(self._address(expr, shift), kind, min(stride, 0) * (lanes - 1))
            span = self._shared_load(start, kind, max(positions) + 1)
            return span if stride in (0, 1) else f.shuffle(span, positions)
        if not mask and stride is not None and (block := self._block(expr, shift)):
            return block[shift[0][1]]
        return f.from_lanes([f.load(address, kind) for address in self._addresses(expr, shift)])

    def _block(self, expr: Expr, shift: Shift) -> list[Reg] | None:
        """Every copy's vector at once, where copies are neighbours in memory and lanes are not."""
        assert self.vector
        f, lanes, kind = self.f, self.vector.lanes, conversions.memory_kind(expr.dtype)
        if len(shift) != 1 or (shift[0][0], lanes) != self.copies or lanes & (lanes - 1):
            return None
        if self._changing or not sizes.same(expr.stride(shift[0][0]) or 0, 1):
            return None
        rows = [self._shared_load(x, kind, lanes) for x in self._addresses(expr, ())]
        half = lanes // 2
        low = [lane + side for lane in range(half) for side in (0, lanes)]
        for _ in range(half.bit_length()):
            pairs = (f.join(a, b) for a, b in zip(rows, rows[half:]))
            rows = [f.shuffle(x, [i + start for i in low]) for x in pairs for start in (0, half)]
        return rows

    def _shared_load(self, address: Reg, kind: str, lanes: int) -> Reg:
        key = self, address.name, kind, lanes
        if self._changing or key not in self.f.known:
            self.f.known[key] = self.f.load(address, kind, lanes)
        found: Reg = self.f.known[key]
        return found

    def assign(self, nest: Nest, shifts: Sequence[Shift]) -> None:
        """One iteration of a nest for each shift."""
        stores = (
            (target, conversions.to_memory(x), shift)
            for target, value in zip(nest.targets, nest.values)
            for x, shift in zip(self.values(value, shifts), shifts)
        )
        written = {target.memory for target in nest.targets}
        must_wait = any(load.memory in written for load in nest.loads())
        strided: dict[tuple[Reg, int], dict[int, tuple[Expr, Reg, Shift]]] = {}
        for target, x, shift in list(stores) if must_wait else stores:
            stride = target.stride(self.vector.loop) if self.vector and not self.vector.mask else 0
            if isinstance(stride, int) and 1 < stride <= MAX_SHUFFLED_STRIDE:
                base, distance = self._base(target, shift)
                strided.setdefault((base, stride), {})[distance] = target, x, shift
            else:
                self._store(target, x, shift)
        for (_, stride), group in strided.items():
            first = min(group)
            if sorted(group) == list(range(first, first + stride)):
                self._store_interleaved(*group[first], [group[i][1] for i in sorted(group)[1:]])
            else:
                for store in group.values():
                    self._store(*store)

    def _store_interleaved(self, target: Expr, x: Reg, shift: Shift, others: list[Reg]) -> None:
        assert self.vector
        f, lanes, count = self.f, self.vector.lanes, 1 + len(others)
        whole = f.concat([f.splat(part, lanes) for part in (x, *others)])
        order = [part * lanes + lane for lane in range(lanes) for part in range(count)]
        f.store(f.shuffle(whole, order), self._address(target, shift))

    def _store(self, target: Expr, x: Reg, shift: Shift) -> None:
        f = self.f
        if not self.vector:
            return f.store(x, self._address(target, shift))
        loop, lanes, mask = self.vector
        x, stride = f.splat(x, lanes), target.stride(loop)
        if not (isinstance(stride, int) and stride == 1) or (mask and x.kind == "i128"):
            x = f.select(mask, x, f.lane(x, 0)) if mask else x
            for lane, address in enumerate(self._addresses(target, shift)):
                f.store(f.lane(x, lane), address)
        elif mask:
            arguments = x, self._address(target, shift), "i32 1", mask
            f.call(f"llvm.masked.store.{x.mangled}.p0", "void", arguments)
        else:
            f.store(x, self._address(target, shift))
        return None
