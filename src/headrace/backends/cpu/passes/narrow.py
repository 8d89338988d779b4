"""Keeps 8-bit and 16-bit operands narrow, up to the matrix multiplication that takes them.

    dot(x, float32(w))               ==  dot(x, w), summed in float32
    dot(x, float32(w) * scales)      ==  dot(x, w) * scales
    dot(int32(x), int32(w))          ==  dot(x, w), summed in int32
    float32(table)[ids]              ==  float32(table[ids])

Otherwise the widening would be folded into the weights, at two or four times the memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from headrace import dtypes
from headrace.backends.cpu.microkernels import instructions
from headrace.backends.cpu.microkernels.instructions import MultiplyAdd
from headrace.backends.cpu.passes.weights import fixed_values
from headrace.backends.cpu.target import Target
from headrace.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from headrace.ir import sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.simplify import splat

_BYTES = INT8, UINT8
_LEAST_WEIGHTS = 1 << 12  # fewer stay in the first cache, and are best widened ahead
MAX_INTEGER_TERMS = (1 << 31) // (255 * 255)
_VIEWS = frozenset({"broadcast", "reshape", "transpose", "slice", "pad", "concat"})
_MAX_VIEWS = 16

Matmul = Callable[[Value, Value, DType], Value]


def keep_narrow(program: Program, target: Target) -> Program:
    widened = (x.operands[0].dtype for x in program.body.walk() if x.op == "convert")
    return _Narrowing(program, target).run(program) if any(map(_is_narrow, widened)) else program


def _is_narrow(dtype: DType) -> bool:
    return dtype in _BYTES or dtypes.is_half(dtype)


def stored_dtype(x: Value, depth: int = 0) -> DType | None:
    """The narrow type that all its elements were widened from."""
    if x.op == "convert":
        source = x.operands[0].dtype
        is_exact = x.dtype == FLOAT32 or (source in _BYTES and x.dtype.itemsize >= 4)
        return source if _is_narrow(source) and is_exact else None
    if x.op not in _VIEWS or depth > _MAX_VIEWS or (x.op == "pad" and splat(x.operands[1]) != 0):
        return None
    parts = x.operands if x.op == "concat" else x.operands[:1]
    first, *others = (stored_dtype(part, depth + 1) for part in parts)
    return first if all(other == first for other in others) else None


def _scale_of(x: Value) -> tuple[Value, Value, tuple[int, ...]] | None:
    """For `w * scales` or `w / scales`: that step, the scales, and the axes of `x` they lie on."""
    if x.op == "transpose" and (found := _scale_of(x.operands[0])):
        return found[0], found[1], tuple(map(x.attrs["order"].index, found[2]))
    if x.op not in ("mul", "div") or x.dtype != FLOAT32:
        return None
    weights, scales = x.operands
    if scales.op != "broadcast" or stored_dtype(weights) != INT8:
        return None
    return x, scales.operands[0], scales.attrs["axes"]


class _Narrowing(Rewriter):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program.body)
        self._fixed, self._target = fixed_values(program), target

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        found = None
        if old.op == "gather" and old not in self._fixed and old.operands[0] in self._fixed:
            found = self._looked_up(*operands)
        elif old.op in ("dot", "conv") and old not in self._fixed and attrs.get("groups", 1) == 1:
            found = self._matmul(old, operands[0], operands[1], attrs)
        return super().pure(old, operands, attrs) if found is None else found

    def _stored(self, x: Value) -> Value:
        """For a value that has a `stored_dtype`, itself in that type."""
        if x.op == "convert":
            return x.operands[0]
        parts = [*map(self._stored, x.operands if x.op == "concat" else x.operands[:1])]
        fill = [self.b.const(0, parts[0].dtype)] if x.op == "pad" else []
        return self.b.emit(x.op, [*parts, *fill], **x.attrs)

    def _looked_up(self, table: Value, *indices: Value) -> Value | None:
        b = self.b
        if sizes.hint(table.size) < _LEAST_WEIGHTS:
            return None
        if stored_dtype(table) is not None:
            return b.convert(b.emit("gather", [self._stored(table), *indices]), table.dtype)
        if (found := _scale_of(table)) is None or found[0] is not table:
            return None
        rows, scales = table.operands
        taken = self._looked_up(rows, *indices), b.emit("gather", [scales, *indices])
        assert taken[0] is not None
        return b.emit(table.op, [taken[0], taken[1]])

    def _matmul(self, old: Value, left: Value, right: Value, attrs: dict[str, Any]) -> Value | None:
        b = self.b
        first = attrs["batch"] if old.op == "dot" else 0
        summed = range(first, first + attrs["contract"] if old.op == "dot" else right.rank - 1)
        terms = sizes.product(right.shape[axis] for axis in summed)
        if not summed or not isinstance(terms, int) or not terms:
            return None

        def matmul(x: Value, w: Value, sums: DType) -> Value:
            return b.emit(old.op, [x, w], **attrs, dtype=sums)

        types = stored_dtype(left), stored_dtype(right)
        is_exact = old.dtype == INT32 or terms <= MAX_INTEGER_TERMS
        if all(x in _BYTES for x in types) and is_exact:
            sums = self._of_bytes(self._stored(left), self._stored(right), summed, matmul)
            return b.convert(sums, old.dtype)
        if old.operands[1] not in self._fixed or old.dtype != FLOAT32:
            return None
        if sizes.hint(right.size) < _LEAST_WEIGHTS:
            return None
        if types[1] is None:
            return self._with_scales(left, right, summed, terms, matmul)
        if all(map(dtypes.is_bfloat16, types)) and (
            pairs := instructions.for_bfloat16(self._target)
        ):
            x, w = self._in_groups(self._stored(left), self._stored(right), summed, pairs)
            return matmul(x, w, FLOAT32)
        if types[1] == dtypes.FLOAT16 and not self._target.has_float16:
            return None
        return matmul(left, self._stored(right), FLOAT32)

    def _with_scales(
        self, left: Value, right: Value, summed: range, terms: int, matmul: Matmul
    ) -> Value | None:
        b = self.b
        if (found := _scale_of(right)) is None:
            return None
        step, scales, axes = found
        if any(axis < summed.stop for axis in axes) or list(axes) != sorted(axes):
            return None

        def unscaled(x: Value) -> Value:
            if x is step:
                return self._stored(x.operands[0])
            return b.emit("transpose", [unscaled(x.operands[0])], **x.attrs)

        # With this room, the sums before their scales cannot overflow.
        room = 2.0 ** math.ceil(math.log2(128 * terms))
        sums = matmul(left * (1 / room), unscaled(right), FLOAT32)
        at = tuple(axis + sums.rank - right.rank for axis in axes)
        spread = b.emit("broadcast", [scales], shape=sums.shape, axes=at)
        return b.emit(step.op, [sums, spread]) * room

    def _of_bytes(self, x: Value, w: Value, summed: range, matmul: Matmul) -> Value:
        """An operand whose sign does not suit the instruction is moved by 128, and moved back."""
        b, wanted = self.b, instructions.for_bytes(self._target)
        if w.dtype == UINT8:
            ones = b.emit(
                "broadcast",
                [b.const(1, INT8)],
                shape=(*w.shape[: summed.stop], *[1] * (w.rank - summed.stop)),
                axes=(),
            )
            moved, rows = (self._of_bytes(x, y, summed, matmul) for y in (self._moved(w), ones))
            return moved + rows * 128
        if wanted.left not in _BYTES or wanted.left == x.dtype:
            return matmul(*self._in_groups(x, w, summed, wanted), INT32)
        sums = matmul(*self._in_groups(self._moved(x), w, summed, wanted), INT32)
        excess = b.sum(b.convert(w, INT32), summed) * (128 if x.dtype == INT8 else -128)
        axes = (*range(summed.start), *range(sums.rank - (w.rank - summed.stop), sums.rank))
        return sums - b.emit("broadcast", [excess], shape=sums.shape, axes=axes)

    def _moved(self, x: Value) -> Value:
        """int8 plus 128, as uint8; or uint8 less 128, as int8."""
        b = self.b
        flipped = b.elementwise("xor", b.bitcast(x, UINT8), 128)
        return b.bitcast(flipped, UINT8 if x.dtype == INT8 else INT8)

    def _in_groups(
        self, x: Value, w: Value, summed: range, wanted: MultiplyAdd
    ) -> tuple[Value, Value]:
        """With zeros after the last axis that is summed, up to a whole group."""
        b, extra = self.b, -int(w.shape[summed[-1]]) % wanted.group

        def padded(y: Value, axis: int) -> Value:
            none = (0,) * y.rank
            high = (*none[:axis], extra, *none[axis + 1 :])
            return b.emit("pad", [y, b.const(0, y.dtype)], low=none, high=high, interior=none)

        return padded(b.convert(x, wanted.left), x.rank - 1), padded(w, summed[-1])
