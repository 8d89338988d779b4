"""Quantises large matrix multiplications to bfloat16 or int8, where `precision` asks.

It writes what a quantised model would hold, and `narrow.py` picks the kernels. Whether a matmul is
rounded depends on its weights' shape alone, so a row's answer does not depend on its batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from headrace.backends.cpu.microkernels import instructions
from headrace.backends.cpu.passes.narrow import MAX_INTEGER_TERMS, stored_dtype
from headrace.backends.cpu.passes.weights import fixed_values
from headrace.backends.cpu.target import Target
from headrace.dtypes import FLOAT32, INT8, INT32, bfloat16, is_bfloat16
from headrace.ir import sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter

# Below these, rounding the activations costs as much as the matmul saves.
_LEAST_TERMS, _LEAST_COLUMNS, _LEAST_WEIGHTS = 64, 64, 1 << 14
_TINY = 2.0**-119  # a scale from this is still a normal number


def reduce_precision(program: Program, precision: str, target: Target) -> Program:
    return _Rounding(program, precision, target).run(program)


class _Rounding(Rewriter):
    def __init__(self, program: Program, precision: str, target: Target) -> None:
        super().__init__(program.body)
        self._fixed, self._precision, self._target = fixed_values(program), precision, target

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if old.op not in ("dot", "conv") or not (summed := self._summed_axes(old)):
            return super().pure(old, operands, attrs)
        b, (x, w) = self.b, operands
        is_per_pixel = old.op == "dot" or math.prod(map(int, w.shape[:-2])) == 1
        if self._precision == "int8":
            return self._in_int8(old, x, w, summed, is_per_pixel, attrs)
        has_pairs = instructions.for_bfloat16(self._target) is not None
        # Without them only memory gains, and convolutions seldom wait for that.
        if old.op == "dot" or (has_pairs and is_per_pixel):
            x = b.widen(b.convert(x, bfloat16())) if has_pairs else x
            w = w if is_bfloat16(stored_dtype(w)) else b.widen(b.convert(w, bfloat16()))
        return b.emit(old.op, [x, w], **attrs)

    def _summed_axes(self, old: Value) -> range:
        """Those of the weights, or none if the matmul stays as it is."""
        w = old.operands[1]
        is_plain = old.attrs.get("groups", 1) == 1 and not old.attrs.get("batch")
        if old in self._fixed or w not in self._fixed or old.dtype != FLOAT32 or not is_plain:
            return range(0)
        count = old.attrs.get("contract", w.rank - 1)
        terms, columns = (int(sizes.product(x)) for x in (w.shape[:count], w.shape[count:]))
        gains = (
            _LEAST_TERMS <= terms <= MAX_INTEGER_TERMS
            and columns >= _LEAST_COLUMNS
            and terms * columns >= _LEAST_WEIGHTS
            and stored_dtype(w) != INT8
        )
        return range(count if gains else 0)

    def _in_int8(
        self, old: Value, x: Value, w: Value, summed: range, per_pixel: bool, attrs: dict[str, Any]
    ) -> Value:
        """Windows overlap, so the pixels of an image share a scale if a window has several."""
        b = self.b
        row = x.rank - len(summed) if old.op == "dot" else x.rank - 1 if per_pixel else 1
        if old.op == "conv" and per_pixel and any(stride != 1 for stride in attrs["strides"]):
            shape = (*self.sized(old.shape[:-1]), x.shape[-1])
            steps = (1, *attrs["strides"], 1)
            x = b.emit("slice", [x], starts=(0,) * x.rank, shape=shape, steps=steps)
            attrs = attrs | {"strides": (1,) * len(attrs["strides"])}
        (x, by_row), (w, by_column) = self._bytes(x, range(row, x.rank)), self._bytes(w, summed)
        sums = b.convert(b.emit(old.op, [x, w], **attrs), FLOAT32)
        columns = range(sums.rank - by_column.rank, sums.rank)
        sums *= self._spread(by_column, sums, columns)
        return sums * self._spread(by_row, sums, range(row))

    def _bytes(self, x: Value, axes: range) -> tuple[Value, Value]:
        """Integers from -127 to 127, and their scales. A NaN or an infinity gives a NaN scale."""
        b = self.b
        largest = b.maximum(b.reduce("max", b.abs(x), axes), _TINY)
        kept = [axis for axis in range(x.rank) if axis not in axes]
        rounded = b.round(x * self._spread(127 / largest, x, kept))
        scales = b.select(largest < math.inf, largest * (1 / 127), math.nan)
        return b.convert(b.convert(rounded, INT8), INT32), scales

    def _spread(self, x: Value, like: Value, axes: Sequence[int]) -> Value:
        return self.b.emit("broadcast", [x], shape=like.shape, axes=tuple(axes))
