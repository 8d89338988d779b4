"""Represents state behind a handle, such as a TF1 stack, as values that loops can carry."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from headrace.ir.builder import Builder
from headrace.ir.core import NotCompilable, Value
from headrace.ops.builder import OpBuilder
from headrace.state.resources import CompositeValue


@dataclass(frozen=True, eq=False)
class Cell:
    """What it holds is one of the builder's facts, so a block that ends forgets its changes.

    Loops and branches then carry the cells that their blocks have changed. A lowering that asks a
    question is run again, so it sets a cell last.
    """

    depth: int
    """Of the block that it belongs to."""
    initial: Callable[[], Any]

    @staticmethod
    def holding(b: Builder, item: Any) -> Cell:
        return Cell(b.depth, lambda: item)

    def get(self, b: Builder) -> Any:
        held = b.facts.get(self)
        return self.initial() if held is None else held

    def set(self, b: Builder, item: Any) -> None:
        if item is not self.get(b):
            b.facts.put(self, item)


def changed_since(b: Builder, fact_count: int) -> list[Cell]:
    """Those that belong to a block around the current one."""
    keys = b.facts.put_since(fact_count)
    return [x for x in dict.fromkeys(keys) if isinstance(x, Cell) and x.depth < b.depth]


class Handle(CompositeValue):
    """Stands for some cells. Loops, branches and calls may use it, but cannot hand it on."""

    _is_closed = False

    def form(self) -> Hashable:
        raise NotCompilable("it passes the handle of an array or a stack out of a function")

    def parts(self) -> list[Value]:
        return []

    def with_parts(self, parts: Sequence[Value]) -> Self:
        self.form()
        return self

    def widened_to(self, other: CompositeValue) -> Self:
        return self.with_parts([])

    def require_open(self) -> None:
        if self._is_closed:
            raise NotCompilable("its handle has been closed")

    def close(self, b: OpBuilder) -> None:
        if b.depth:
            raise NotCompilable("it closes a handle in a loop or a branch")
        self._is_closed = True
