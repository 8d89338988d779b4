"""Transposes a running sum, so that it is vectorised across its rows."""

from __future__ import annotations

from typing import Any

from headrace.ir import sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter

_ROWS = 32  # four vectors hide the wait for each one's last sum
_MIN_ROWS, _MIN_LENGTH = 8, 16


def turn_scans(program: Program) -> Program:
    return _Turner(program.body).run(program)


class _Turner(Rewriter):
    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if old.op != "cumulative" or attrs["axis"] != old.rank - 1:
            return super().pure(old, operands, attrs)
        b, rows, length = self.b, sizes.product(old.shape[:-1]), old.shape[-1]
        if sizes.hint(rows) < _MIN_ROWS or sizes.hint(length) < _MIN_LENGTH:
            return super().pure(old, operands, attrs)
        width = min(rows, _ROWS) if isinstance(rows, int) else _ROWS
        groups, none = sizes.ceildiv(rows, width), (0, 0)
        flat, extra = b.emit("reshape", operands, shape=(rows, length)), (groups * width - rows, 0)
        padded = b.emit("pad", [flat, b.const(0, old.dtype)], low=none, high=extra, interior=none)
        grouped = b.emit("reshape", [padded], shape=(groups, width, length))
        turned = b.emit("copy", [b.move_axis(grouped, 1, 2)])
        totals = b.emit("cumulative", [turned], kind=attrs["kind"], axis=1)
        upright = b.emit("copy", [b.move_axis(totals, 2, 1)])
        whole = b.emit("reshape", [upright], shape=padded.shape)
        kept = b.emit("slice", [whole], starts=none, shape=flat.shape, steps=(1, 1))
        return b.emit("reshape", [kept], shape=old.shape)
