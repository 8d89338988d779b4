"""Merges matrix multiplications of few rows that share an input, such as a cell's gates.

Each alone is too short to repay a barrier. Matmuls with more rows stay apart, since
they gain nothing and would lose their fused epilogues.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from headrace.backends.cpu.passes.weights import fixed_values
from headrace.ir import sizes
from headrace.ir.core import Program, Value
from headrace.ir.liveness import Liveness
from headrace.ir.rewrite import Rewriter

_MAX_MULTIPLICATIONS = 1 << 19


def merge_matmuls(program: Program) -> Program:
    fixed, live = fixed_values(program), Liveness(program.body).values
    groups: dict[Hashable, list[Value]] = defaultdict(list)
    for block in [program.body, *(x for i in program.body.walk() for x in i.blocks)]:
        for dot in (i.results[0] for i in block.instructions if i.op == "dot"):
            left, right = dot.operands
            work = sizes.hint(dot.size * right.shape[0]) if right.rank == 2 else None
            is_thin = work is not None and work <= _MAX_MULTIPLICATIONS
            is_plain = (dot.attrs["batch"], dot.attrs["contract"]) == (0, 1)
            if is_thin and is_plain and dot in live and right in fixed and left not in fixed:
                groups[left, right.dtype, id(block)].append(dot)
    group_of = {dot: group for group in groups.values() if len(group) > 1 for dot in group}
    return _Merger(program, group_of).run(program) if group_of else program


class _Merger(Rewriter):
    def __init__(self, program: Program, group_of: dict[Value, list[Value]]) -> None:
        super().__init__(program.body)
        self._group_of, self._merged = group_of, dict[Value, Value]()

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if old in self._merged:
            return self._merged[old]
        # Weights that are made further on are not at hand yet.
        group = [x for x in self._group_of.get(old, ()) if x.operands[1] in self.new]
        group = [x for x in group if x not in self.new and x not in self._merged]
        if len(group) < 2:
            return super().pure(old, operands, attrs)
        weights = self.b.concat([self.new[x.operands[1]] for x in group], 1)
        whole, start = self.b.emit("dot", [operands[0], weights], **attrs), 0
        for dot in group:
            count = int(dot.shape[-1])
            starts, steps = (*[0] * (dot.rank - 1), start), (1,) * dot.rank
            part = self.b.emit("slice", [whole], starts=starts, shape=dot.shape, steps=steps)
            self._merged[dot], start = part, start + count
        return self._merged[old]
