"""Moves all that depends only on weights out of the program, to be computed once."""

from __future__ import annotations

from typing import Any

from headrace.backends.cpu.schedule.indexing import STATIC_VIEWS, base_of
from headrace.ir import primitives, sizes
from headrace.ir.core import Program, Role, Value
from headrace.ir.liveness import Liveness
from headrace.ir.rewrite import Rewriter, clean

_MAX_GROWTH = 4
_ALWAYS_SMALL = 1 << 18


def fixed_values(program: Program) -> set[Value]:
    """Constants, weights, and what follows from them without taking much more memory."""
    fixed = {x for x, role in zip(program.body.parameters, program.roles) if role is Role.WEIGHT}
    for instruction in program.body.walk():
        if instruction.op in primitives.PURE and fixed.issuperset(instruction.operands):
            value = instruction.results[0]
            attrs = (a if type(a) is tuple else (a,) for a in instruction.attrs.values())
            if all(map(sizes.is_static, [value.shape, *attrs])) and _is_worth_storing(value):
                fixed.add(value)
    return fixed


def _is_worth_storing(value: Value) -> bool:
    if value.op in ("constant", "copy") or value.op in STATIC_VIEWS:
        return True
    inputs = sum(sizes.hint(base_of(operand).size) for operand in value.operands)
    return sizes.hint(value.size) <= max(_MAX_GROWTH * inputs, _ALWAYS_SMALL)


def split_weights(program: Program) -> tuple[Program, list[Value]]:
    """A program whose weight parameters, which come last, are the given values of the old one."""
    splitter = _Splitter(program)
    draft = splitter.run(program)
    live = Liveness(draft.body).values
    kept = [(x, r) for x, r in zip(draft.body.parameters, draft.roles) if r is not Role.WEIGHT]
    weights = [x for x in splitter.sources if x in live]
    draft.body.parameters = [*(x for x, _ in kept), *weights]
    draft.roles = [*(role for _, role in kept), *[Role.WEIGHT] * len(weights)]
    return clean(draft), [splitter.sources[x] for x in weights]


class _Splitter(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self._fixed = fixed_values(program)
        self.sources: dict[Value, Value] = {}

    def parameter(self, value: Value, role: Role) -> Value:
        new = super().parameter(value, role)
        if role is Role.WEIGHT:
            self.sources[new] = value
        return new

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        is_free = (
            old.op in STATIC_VIEWS or old.op == "iota" or (old.op == "constant" and not old.shape)
        )
        if old in self._fixed and not is_free:
            return self.parameter(old, Role.WEIGHT)
        return super().pure(old, operands, attrs)
