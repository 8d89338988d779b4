"""Transposes a matrix once, where many of its columns are taken one by one.

Such a slice, as of a detector's scores for one class, touches a cache line for every element.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from headrace.ir import sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter

_MIN_COLUMNS, _MIN_ROWS = 8, 256
_MOST_UNUSED = 4  # columns that the transpose moves, for each one that is taken


def transpose_for_columns(program: Program) -> Program:
    values = (x for instruction in program.body.walk() for x in instruction.results)
    counts = Counter(x.operands[0] for x in values if _is_column(x))
    chosen = {
        matrix
        for matrix, count in counts.items()
        if count >= _MIN_COLUMNS and count * _MOST_UNUSED >= sizes.hint(matrix.shape[-1])
    }
    return _Transposer(program, chosen).run(program) if chosen else program


def _is_column(x: Value) -> bool:
    if x.op != "slice" or x.rank < 2 or not sizes.same(x.shape[-1], 1):
        return False
    return sizes.hint(x.size) >= _MIN_ROWS


class _Transposer(Rewriter):
    def __init__(self, program: Program, chosen: set[Value]) -> None:
        super().__init__(program.body)
        self._chosen = chosen

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if not (_is_column(old) and old.operands[0] in self._chosen):
            return super().pure(old, operands, attrs)
        turned = self.b.emit("copy", [self.b.move_axis(operands[0], -1, 0)])
        rolled = {name: (attr[-1], *attr[:-1]) for name, attr in attrs.items()}
        return self.b.emit("reshape", [self.b.emit("slice", [turned], **rolled)], shape=old.shape)
