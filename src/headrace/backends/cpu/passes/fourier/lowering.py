"""Replaces each `fourier` with transforms along one axis at a time."""

from __future__ import annotations

import math
from typing import Any

from headrace.backends.cpu.passes.fourier import transforms
from headrace.backends.cpu.passes.fourier.transforms import BACKWARD, FORWARD, Parts
from headrace.backends.cpu.passes.weights import fixed_values
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter


def lower_fourier(program: Program) -> Program:
    return _Lowering(program).run(program)


class _Lowering(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self._fixed = fixed_values(program)

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if old.op != "fourier" or old in self._fixed:
            return super().pure(old, operands, attrs)
        b, (x,), kind, (*others, last) = self.b, operands, attrs["kind"], attrs["axes"]
        if kind == "from_real":
            terms = transforms.from_real(b, b.move_axis(x, last, -1))
            terms = terms.each(lambda part: b.move_axis(part, -1, last))
            return b.complex(*self._along(terms, others, FORWARD))
        parts = Parts(b.real(x), b.imag(x))
        if kind == "forward":
            return b.complex(*self._along(parts, [*others, last], FORWARD))
        scale = 1 / math.prod(int(old.shape[axis]) for axis in attrs["axes"])
        if kind == "backward":
            parts = self._along(parts, [*others, last], BACKWARD)
            return b.complex(*parts.each(lambda part: part * scale))
        parts = self._along(parts, others, BACKWARD).each(lambda part: b.move_axis(part, last, -1))
        return b.move_axis(transforms.to_real(b, parts, attrs["length"]), -1, last) * scale

    def _along(self, x: Parts, axes: list[int], sign: int) -> Parts:
        for axis in reversed(axes):
            x = transforms.transform(self.b, x, axis, sign)
        return x
