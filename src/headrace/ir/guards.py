"""Guards: records the assumptions that lowering makes about symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from headrace.errors import InternalError
from headrace.ir import sizes
from headrace.ir.sizes import Size, Sym


@dataclass(frozen=True, eq=False)
class Guard:
    """`size <relation> 0`."""

    size: Sym
    relation: str
    node: str
    """The graph node whose lowering asked. Empty for the limit on a tensor's size."""
    is_pin: bool = False
    """Whether it needed the size as an int, which no branch at run time can stand in for."""

    def holds(self, values: Mapping[str, int]) -> bool:
        value = sizes.evaluate(self.size, values)
        return {"==": value == 0, "!=": value != 0, ">=": value >= 0}[self.relation]

    def __str__(self) -> str:
        offset = self.size.terms.get((), 0)
        return f"{self.size - offset} {self.relation} {-offset}"


class Guards:
    """The symbols of one program, and the comparisons that were answered from their hints."""

    def __init__(self) -> None:
        self.symbols: list[Sym] = []
        self.recorded: dict[str, Guard] = {}
        self.node = ""
        self._frozen = False
        self._nonnegative: set[str] = set()  # what lowering asked, so that a pass may ask it again

    def new_symbol(self, hint: int, *, signed: bool = False) -> Sym:
        symbol = sizes.symbol(f"s{len(self.symbols)}", hint, self, -math.inf if signed else 0)
        self.symbols.append(symbol)
        return symbol

    def is_zero(self, size: Sym) -> bool:
        if self._frozen:
            return False  # only equality that is certain counts from here on
        self._record(size, "==" if size.hint == 0 else "!=")
        return size.hint == 0

    def is_nonnegative(self, size: Sym) -> bool:
        true = size if size.hint >= 0 else -size - 1
        if str(true) not in self._nonnegative:
            self._record(true, ">=")
        return size.hint >= 0

    def pin(self, size: Sym) -> int:
        self._record(size - size.hint, "==", is_pin=True)
        return size.hint

    def _record(self, size: Size, relation: str, *, is_pin: bool = False) -> None:
        if self._frozen:
            raise InternalError(f"a pass depends on the value of the symbolic size {size}")
        assert isinstance(size, Sym)
        if (key := f"{size} {relation}") not in self.recorded or is_pin:
            self.recorded[key] = Guard(size, relation, self.node, is_pin)

    def freeze(self) -> dict[str, Size]:
        """End lowering. Returns the symbols that the equality guards determine."""
        self._frozen = True
        solved: dict[str, Size] = {}
        for guard in self.recorded.values():
            if guard.relation == "==":
                # A signed symbol goes first, since its bounds say least.
                solution = sizes.solve(sizes.substitute(guard.size, solved), lambda x: x.low)
                solved = {k: sizes.substitute(v, solution) for k, v in solved.items()} | solution
        bounded = [guard.size for guard in self.recorded.values() if guard.relation == ">="]
        self._nonnegative = {str(sizes.substitute(size, solved)) for size in bounded}
        return solved
