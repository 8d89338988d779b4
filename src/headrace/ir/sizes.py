"""Integer expressions: tensor sizes that vary between calls, and loop indices.

A `Sym` is a polynomial over atoms, in a normal form, so equal text means an equal value. It
behaves like an `int`. Arithmetic is exact and free. A comparison that bounds cannot settle goes to
the symbols' oracle: `ir/guards.py` for sizes that a call gives, and `ir/facts.py` for sizes that
the program computes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np

T = TypeVar("T")

Size: TypeAlias = "int | Sym"
Shape: TypeAlias = "tuple[Size, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"


class SizeOracle(Protocol):
    """Answers, and remembers, the comparisons that depend on a symbol's value."""

    def is_zero(self, size: Sym) -> bool: ...

    def is_nonnegative(self, size: Sym) -> bool: ...

    def pin(self, size: Sym) -> int: ...


class _once(Generic[T]):
    """`functools.cached_property` without its lock, which on Python 3.11 doubles the cost."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value


class Atom:
    """A named symbol, or one of `FUNCTIONS` applied to two sizes."""

    __slots__ = (
        "arguments",
        "below",
        "computed",
        "function",
        "high",
        "hint",
        "key",
        "low",
        "names",
        "oracle"
    )  # fmt: skip

    def __init__(
        self,
        key: str,
        hint: int,
        low: float,
        high: float,
        oracle: SizeOracle | None = None,
        below: Size | None = None,
        function: str = "",
        arguments: tuple[Size, ...] = (),
        computed: frozenset[str] = frozenset(),
    ) -> None:
        self.key, self.hint, self.low, self.high, self.oracle = key, hint, low, high, oracle
        self.below = below  # an exclusive upper bound, which may itself be symbolic
        self.function, self.arguments = function, arguments
        self.computed = computed  # those of its names that get their values at run time
        self.names: frozenset[str] = (
            frozenset().union(*map(names, arguments)) if function else frozenset((key,))
        )

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key


class Sym:
    """`terms` is in order, highest degree first. The rest is worked out when first asked for."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    @_once
    def names(self) -> frozenset[str]:
        return frozenset().union(*[atom.names for monomial in self.terms for atom in monomial])

    @_once
    def oracle(self) -> SizeOracle | None:
        atoms = (atom for monomial in self.terms for atom in monomial)
        return next(
            (x.oracle for x in atoms if x.oracle and (x.computed or not self.computed)), None
        )

    @_once
    def computed(self) -> frozenset[str]:
        return frozenset().union(*[atom.computed for monomial in self.terms for atom in monomial])

    @_once
    def hint(self) -> int:
        return sum(f * math.prod([atom.hint for atom in m]) for m, f in self.terms.items())

    @_once
    def bounds(self) -> tuple[float, float]:
        least = most = 0.0
        for monomial, factor in self.terms.items():
            low = high = float(factor)
            for atom in monomial:
                ends = [a * b if a and b else 0 for a in (low, high) for b in (atom.low, atom.high)]
                low, high = min(ends), max(ends)
            least, most = least + low, most + high
        return least, most

    @_once
    def key(self) -> str:
        texts = []
        for monomial, factor in self.terms.items():
            parts = [atom.key for atom in monomial]
            texts.append("*".join(parts if factor == 1 and parts else [str(factor), *parts]))
        return " + ".join(texts).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Size) -> Size:
        if not is_size(other):
            return NotImplemented
        terms = dict(self.terms)
        if type(other) is int:
            if constant := terms.pop((), 0) + other:
                terms[()] = constant
            return Sym(terms) if other else self
        for monomial, factor in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return from_terms(terms)

    def __mul__(self, other: Size) -> Size:
        if not is_size(other):
            return NotImplemented
        if type(other) is int and other:
            return self if other == 1 else Sym({m: f * other for m, f in self.terms.items()})
        terms: Terms = {}
        for left, a in self.terms.items():
            for right, b in terms_of(other).items():
                monomial = tuple(sorted(left + right, key=_KEY)) if right else left
                terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return maximum(self, -self)

    def __sub__(self, other: Size) -> Size:
        return self + -other if is_size(other) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(-self, -other) if other < 0 else floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(-other, -self) if self < 0 else floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return -mod(-self, -other) if other < 0 else mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return -mod(-other, -self) if self < 0 else mod(other, self)

    def __eq__(self, other: Any) -> bool:
        if not is_size(other):
            return NotImplemented
        gap = self - other
        if not isinstance(gap, Sym):
            return bool(gap == 0)
        return low(gap) <= 0 <= high(gap) and _oracle(gap).is_zero(gap)

    def __ge__(self, other: Size) -> bool:
        return _is_nonnegative(self - other) if is_size(other) else NotImplemented

    def __gt__(self, other: Size) -> bool:
        return _is_nonnegative(self - other - 1) if is_size(other) else NotImplemented

    def __le__(self, other: Size) -> bool:
        return _is_nonnegative(other - self) if is_size(other) else NotImplemented

    def __lt__(self, other: Size) -> bool:
        return _is_nonnegative(other - self - 1) if is_size(other) else NotImplemented

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return _oracle(self).pin(self)


_SIZE_TYPES = int, Sym, np.integer
_KEY = operator.attrgetter("key")


def _order(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), [atom.key for atom in monomial]


def _oracle(size: Sym) -> SizeOracle:
    if size.oracle is None:
        raise TypeError(f"the value of {size} is not known until run time")
    return size.oracle


def _is_nonnegative(size: Size) -> bool:
    if not isinstance(size, Sym):
        return size >= 0
    return low(size) >= 0 or (high(size) >= 0 and _oracle(size).is_nonnegative(size))


def is_size(value: object) -> bool:
    return isinstance(value, _SIZE_TYPES)


def symbol(name: str, hint: int, oracle: SizeOracle | None = None, low: float = 0) -> Sym:
    return Sym({(Atom(name, hint, low, math.inf, oracle),): 1})


def computed_symbol(
    name: str, hint: int, oracle: SizeOracle | None, low: float, high: float
) -> Sym:
    """One that an instruction binds. Its hint is a guess, and need not ever be its value."""
    return Sym({(Atom(name, hint, low, high, oracle, computed=frozenset([name])),): 1})


def index_symbol(name: str, extent: Size) -> Sym:
    """A symbol that runs from 0 up to `extent`, exclusive."""
    return Sym({(Atom(name, 0, 0, max(high(extent) - 1, 0), below=extent),): 1})


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Sym) else {(): int(size)}


def from_terms(terms: Terms) -> Size:
    ordered = sorted(terms, key=_order, reverse=True) if len(terms) > 1 else terms
    kept = {monomial: terms[monomial] for monomial in ordered if terms[monomial]}
    return Sym(kept) if any(kept) else kept.get((), 0)


def hint(size: Size) -> int:
    """The value in the call being compiled. Fit for a choice of speed, never for one of meaning."""
    return size.hint if isinstance(size, Sym) else size


def low(size: Size) -> float:
    return size.bounds[0] if isinstance(size, Sym) else size


def high(size: Size) -> float:
    return size.bounds[1] if isinstance(size, Sym) else size


def names(size: Size) -> frozenset[str]:
    return size.names if isinstance(size, Sym) else frozenset()


def computed(size: Size) -> frozenset[str]:
    """The names in it whose values the program computes."""
    return size.computed if isinstance(size, Sym) else frozenset()


def computed_in(attr: Any) -> frozenset[str]:
    """`computed`, of a nest of tuples."""
    if type(attr) is tuple:
        return frozenset().union(*[computed_in(x) for x in attr if type(x) is not int])
    return computed(attr)


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal for every value of their symbols. It records no guard."""
    if isinstance(a, Sym):
        return isinstance(b, Sym) and a.key == b.key
    return not isinstance(b, Sym) and a == b


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_static(shape: Iterable[Size]) -> bool:
    return not any(isinstance(size, Sym) for size in shape)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    terms: Terms = {}
    for size in sizes:
        for monomial, factor in terms_of(size).items():
            terms[monomial] = terms.get(monomial, 0) + factor
    return from_terms(terms)


def _apply(
    function: str, a: Size, b: Size, least: float, most: float, below: Size | None = None
) -> Sym:
    sides = (b, a) if computed(b) else (a, b)
    oracle = next((s.oracle for s in sides if isinstance(s, Sym) and s.oracle), None)
    value = hint(FUNCTIONS[function](hint(a), hint(b)))
    key, names = f"{function}({a}, {b})", computed(a) | computed(b)
    return Sym({(Atom(key, value, least, most, oracle, below, function, (a, b), names),): 1})


def maximum(a: Size, b: Size) -> Size:
    gap = a - b
    if low(gap) >= 0 or high(gap) <= 0:
        return a if low(gap) >= 0 else b
    return _apply("max", a, b, max(low(a), low(b)), max(high(a), high(b)))


def minimum(a: Size, b: Size) -> Size:
    gap = a - b
    if low(gap) >= 0 or high(gap) <= 0:
        return b if low(gap) >= 0 else a
    return _apply("min", a, b, min(low(a), low(b)), min(high(a), high(b)))


def floordiv(a: Size, divisor: Size) -> Size:
    """Division by a size that is not negative. The result of dividing by zero is unspecified."""
    if not isinstance(divisor, Sym) and (divisor <= 1 or not isinstance(a, Sym)):
        return a // int(divisor) if divisor > 1 else a
    quotient, rest = _long_division(a, divisor)
    if lies_below(rest, divisor):
        return quotient
    if isinstance(divisor, Sym):
        return _apply("floordiv", a, divisor, min(low(a), 0), max(high(a), 0))
    common = math.gcd(divisor, *(f for monomial, f in terms_of(rest).items() if monomial))
    if common > 1:
        reduced = from_terms({m: factor // common for m, factor in terms_of(rest).items()})
        return quotient + floordiv(reduced, divisor // common)
    least, most = (e if math.isinf(e) else e // divisor for e in (low(rest), high(rest)))
    return quotient + _apply("floordiv", rest, divisor, least, most)


def mod(a: Size, divisor: Size) -> Size:
    if not isinstance(divisor, Sym) and (divisor <= 1 or not isinstance(a, Sym)):
        return a % int(divisor) if divisor > 1 else 0
    _, rest = _long_division(a, divisor)
    if lies_below(rest, divisor):
        return rest
    dividend = a if isinstance(divisor, Sym) else rest
    return _apply("mod", dividend, divisor, 0, max(high(divisor) - 1, 0), below=divisor)


def ceildiv(a: Size, divisor: Size) -> Size:
    return floordiv(a + divisor - 1, divisor)


FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "max": maximum,
    "min": minimum,
    "floordiv": floordiv,
    "mod": mod,
}


def _long_division(a: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and a remainder with `a == quotient * divisor + remainder`."""
    lead, lead_factor = next(iter(terms_of(divisor).items()))
    quotient: Size = 0
    while True:
        for monomial, factor in terms_of(a).items():
            if factor == 0 or factor % lead_factor:
                continue
            if (others := _without(monomial, lead)) is not None:
                step = from_terms({others: factor // lead_factor})
                quotient, a = quotient + step, a - step * divisor
                break
        else:
            break
    if not isinstance(divisor, Sym):
        carry = terms_of(a).get((), 0) // divisor
        quotient, a = quotient + carry, a - carry * divisor
    return quotient, a


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def lies_below(size: Size, limit: Size) -> bool:
    """Whether `0 <= size < limit` is certain wherever the limit is positive."""
    if low(size) < 0:
        return False
    if high(size) < max(low(limit), 1):
        return True
    terms = terms_of(size)
    if any(atom.low < 0 for monomial in terms for atom in monomial):
        return False
    most = total(
        factor * product(_largest(atom) if factor > 0 else _alone(atom) for atom in monomial)
        for monomial, factor in terms.items()
    )
    return low(limit - 1 - most) >= 0


def _largest(atom: Atom) -> Size:
    return _alone(atom) if atom.below is None else atom.below - 1


def _alone(atom: Atom) -> Sym:
    return Sym({(atom,): 1})


def map_atoms(size: Size, replace: Callable[[Atom], Size | None]) -> Size:
    """Rebuild a size, with each atom for which `replace` gives a value replaced."""
    if not isinstance(size, Sym):
        return size
    parts: list[Size] = []
    for monomial, factor in size.terms.items():
        new = [(atom, replace(atom)) for atom in monomial]
        kept = from_terms({tuple(atom for atom, value in new if value is None): factor})
        parts.append(product([kept, *(value for _, value in new if value is not None)]))
    return total(parts)


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    if not isinstance(size, Sym) or size.names.isdisjoint(values):
        return size

    def replace(atom: Atom) -> Size | None:
        if atom.names.isdisjoint(values):
            return None
        if not atom.function:
            return values[atom.key]
        a, b = (substitute(argument, values) for argument in atom.arguments)
        return FUNCTIONS[atom.function](a, b)

    return map_atoms(size, replace)


def renamed(size: Size, new: Mapping[str, str]) -> Size:
    """With other names for run-time sizes. Each use keeps the bounds that checks had shown."""

    def replace(atom: Atom) -> Size | None:
        if atom.names.isdisjoint(new):
            return None
        if atom.function:
            return FUNCTIONS[atom.function](*(renamed(x, new) for x in atom.arguments))
        return computed_symbol(new[atom.key], atom.hint, atom.oracle, atom.low, atom.high)

    return map_atoms(size, replace)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    if not isinstance(size, Sym):
        return size
    result = 0
    for monomial, factor in size.terms.items():
        for atom in monomial:
            if atom.function:
                a, b = (evaluate(argument, values) for argument in atom.arguments)
                factor *= hint(FUNCTIONS[atom.function](a, b))
            else:
                factor *= values[atom.key]
        result += factor
    return result


def solve(zero: Size, preference: Callable[[Atom], Any]) -> dict[str, Size]:
    """Solve `zero == 0` for one symbol: of those that will do, the least by `preference`."""
    terms = terms_of(zero)
    for atom in sorted((m[0] for m in terms if len(m) == 1 and not m[0].function), key=preference):
        factor = terms[atom,]
        rest = {m: f for m, f in terms.items() if m != (atom,)}
        if all(f % factor == 0 for f in rest.values()):
            value = from_terms({m: -f // factor for m, f in rest.items()})
            if atom.key not in names(value):
                return {atom.key: value}
    return {}


def map_sizes(attr: Any, change: Callable[[Sym], Size]) -> Any:
    """Apply `change` to the symbolic sizes in a nest of tuples."""
    if isinstance(attr, Sym):
        return change(attr)
    if type(attr) is tuple:
        return tuple(map_sizes(item, change) for item in attr)
    return attr
