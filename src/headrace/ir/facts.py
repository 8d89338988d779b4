"""Tracks what checks and branches have shown about run-time sizes, at each point of a program.

Such a size has no value while compiling, so nothing can guard on it. A comparison is answered from
the checks and branches that lead to this point, or else it raises `Undecided`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from headrace.errors import InternalError
from headrace.ir import sizes
from headrace.ir.core import NeedsValue
from headrace.ir.sizes import Size, Sym


class Question(NamedTuple):
    """Whether `size <relation> 0`, where the relation is "==" or ">="."""

    size: Sym
    relation: str


class Undecided(NeedsValue):
    """`lower/deciding.py` turns the question into a check or a branch."""

    def __init__(self, question: Question) -> None:
        super().__init__("it depends on a size that is computed at run time")
        self.question = question


class _Range(NamedTuple):
    low: float
    high: float
    excluded: frozenset[int] = frozenset()


class Facts:
    def __init__(self, *, is_frozen: bool = False) -> None:
        self._log: list[tuple[Hashable, Any]] = []
        self._known: dict[Hashable, Any] = {}
        self.is_frozen = is_frozen
        """Whether lowering is over. A pass gets only what bounds show, as with guards."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Facts, (), {"is_frozen": True}

    @property
    def count(self) -> int:
        return len(self._log)

    def forget(self, count: int) -> None:
        """Go back to the time when there were so many."""
        while len(self._log) > count:
            key, self._known[key] = self._log.pop()

    def get(self, key: Hashable) -> Any:
        return self._known.get(key)

    def put(self, key: Hashable, fact: Any) -> None:
        self._log.append((key, self._known.get(key)))
        self._known[key] = fact

    def put_since(self, count: int) -> list[Hashable]:
        return [key for key, _ in self._log[count:]]

    def refined(self, size: Size) -> Size:
        """An equal size, with solved symbols replaced and the others' bounds narrowed."""
        values = {name: self.get(("symbol", name)) for name in sizes.computed(size)}
        known = {
            name: value if sizes.names(value) == {name} else self.refined(value)
            for name, value in values.items()
            if value is not None
        }
        return sizes.substitute(size, known)

    def is_zero(self, size: Sym) -> bool:
        if self.is_frozen:
            return False
        if not isinstance(gap := self.refined(size), Sym) or not gap.computed:
            return gap == 0
        known = self._range(gap)
        if known.low == known.high or not known.low <= 0 <= known.high or 0 in known.excluded:
            return known.low == known.high == 0
        raise Undecided(Question(gap, "=="))

    def is_nonnegative(self, size: Sym) -> bool:
        if self.is_frozen:
            raise InternalError(f"a pass depends on the value of the run-time size {size}")
        if not isinstance(gap := self.refined(size), Sym) or not gap.computed:
            return gap >= 0
        known = self._range(gap)
        if known.low >= 0 or known.high < 0:
            return known.low >= 0
        raise Undecided(Question(gap, ">="))

    def pin(self, size: Sym) -> int:
        if sizes.computed(value := self.refined(size)):
            raise NeedsValue("it needs a fixed size, and gets one that depends on data")
        return int(value)

    def assume(self, question: Question, answer: bool) -> None:
        size = question.size
        low, high, excluded = self._range(size)
        if question.relation == ">=":
            low, high = (0, high) if answer else (low, -1)
        elif answer:
            low = high = 0
        else:
            low, high, excluded = low + (low == 0), high - (high == 0), excluded | {0}
        core, sign, offset = _normal_form(size)
        ends = sorted((end - offset) * sign for end in (low, high))
        self.put(
            core.key, _Range(ends[0], ends[1], frozenset((n - offset) * sign for n in excluded))
        )
        if low == high:
            self._solve(size - int(low))
        elif core.key in core.computed:
            hint = int(min(max(core.hint, ends[0]), ends[1]))
            self.put(("symbol", core.key), sizes.computed_symbol(core.key, hint, self, *ends))

    def _solve(self, zero: Size) -> None:
        # For the youngest symbol, since the others are defined wherever it is.
        solution = sizes.solve(zero, lambda x: (not x.computed, -symbol_number(x.key)))
        for name, value in solution.items():
            if name in sizes.computed(zero):
                self.put(("symbol", name), value)

    def _range(self, size: Sym) -> _Range:
        core, sign, offset = _normal_form(size)
        known: _Range = self.get(core.key) or _Range(-math.inf, math.inf)
        low, high = sorted(end * sign + offset for end in known[:2])
        excluded = frozenset(n * sign + offset for n in known.excluded)
        return _Range(max(low, sizes.low(size)), min(high, sizes.high(size)), excluded)


def symbol_number(name: str) -> int:
    """Symbols are a letter and a number, which rises as they are made."""
    return int(name[1:])


def _normal_form(size: Sym) -> tuple[Sym, int, int]:
    """`size == core * sign + offset`, with one core for all its shifts and their negations."""
    offset, sign = size.terms.get((), 0), 1 if next(iter(size.terms.values())) > 0 else -1
    core = (size - offset) * sign
    assert isinstance(core, Sym)
    return core, sign, offset
