"""Keeps a long sum accurate: its registers are emptied, block by block, into float64 totals."""

from __future__ import annotations

from headrace.backends.cpu.codegen.assembler import Reg

BLOCK = 512
"""The terms in a block. Emptying a register costs about as much as six of them."""


class Totals:
    """For the sums of a register tile. One of no more than a block of terms never touches them."""

    def __init__(self, sums: list[Reg], terms: Reg) -> None:
        self._f = f = terms.f
        self._lanes, self._is_long = sums[0].lanes, terms > BLOCK
        totals = f.alloca("double", len(sums) * self._lanes)
        self._places = [f.at(totals, "double", i * self._lanes) for i in range(len(sums))]
        self._filled = f.alloca("i64", 1)
        f.store(f.const(0), self._filled)
        with f.when(self._is_long):
            for place in self._places:
                f.store(f.const(0, "double", self._lanes), place)

    def make_room(self, sums: list[Reg], terms: Reg) -> list[Reg]:
        """The sums to go on with, for up to a block of further terms."""
        f = self._f
        filled = f.load(self._filled, "i64") + terms
        is_full = filled > BLOCK
        f.store(f.select(is_full, terms, filled), self._filled)
        with f.loop(0, f.cast("zext", is_full, "i64"), 1, sums) as once:
            for place, x in zip(self._places, once.values):
                f.store(self._plus(place, x), place)
            once.values = [f.const(0, x.kind, x.lanes) for x in sums]
        return once.values

    def finish(self, sums: list[Reg]) -> list[Reg]:
        f = self._f
        with f.loop(0, f.cast("zext", self._is_long, "i64"), 1, sums) as once:
            pairs = zip(self._places, once.values)
            once.values = [f.cast("fptrunc", self._plus(at, x), x.kind) for at, x in pairs]
        return once.values

    def _plus(self, place: Reg, x: Reg) -> Reg:
        return self._f.load(place, "double", self._lanes) + self._f.cast("fpext", x, "double")
