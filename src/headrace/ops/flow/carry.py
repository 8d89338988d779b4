"""Passes any mix of tensors, composites and resources through the IR's loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes, strings
from headrace.ir.builder import Builder
from headrace.ir.core import Block, NotCompilable, Value
from headrace.ir.sizes import Size, Sym
from headrace.ops.flow.cells import Cell, changed_since
from headrace.state.resources import CompositeValue

MAX_WIDENINGS = 24


def parts(items: Iterable[Any]) -> list[Value]:
    """The IR values in `items`. A resource has none: it is known while lowering."""
    found: list[Value] = []
    for item in items:
        found += (
            [item]
            if isinstance(item, Value)
            else item.parts()
            if isinstance(item, CompositeValue)
            else []
        )
    return found


def with_parts(items: Iterable[Any], values: Sequence[Value]) -> list[Any]:
    """`items`, with `values` in place of their parts."""
    remaining = iter(values)
    rebuilt = []
    for item in items:
        new = [next(remaining) for _ in parts([item])]
        is_bundle = isinstance(item, CompositeValue)
        rebuilt.append(item.with_parts(new) if is_bundle else new[0] if new else item)
    return rebuilt


def flattened(b: Builder, items: Iterable[Any]) -> list[Value]:
    """Their parts as a block passes them on, with numbers for strings."""
    return strings.flattened(b, parts(items))


def unflattened(items: Sequence[Any], flat: Sequence[Value]) -> list[Any]:
    return with_parts(items, strings.unflattened(parts(items), flat))


def form(item: Any) -> Hashable:
    """Items of one form differ only in the values and the sizes of their parts."""
    if isinstance(item, Value):
        return item.dtype, item.rank
    return item.form() if isinstance(item, CompositeValue) else item


def as_part(b: Builder, size: Size) -> Value:
    """An empty tensor by which a composite has a size carried. `size_in` gives it back."""
    if not b.defines(sizes.computed(size)):  # its block has ended, and only its type is of use
        return b.placeholder(dtypes.BOOL, (size, 0))
    return b.emit("broadcast", [b.const(False)], shape=(size, 0), axes=())


def size_in(part: Value) -> Size:
    return part.shape[0]


def blank(b: Builder, item: Any) -> Any:
    """Zeros in the form of an item, which may be from a block that has ended."""

    def size(n: Size) -> Size:
        return b.as_defined(n) if b.defines(sizes.computed(n)) else 0

    zeros = [b.zeros([*map(size, x.shape)], x.dtype) for x in parts([item])]
    return with_parts([item], zeros)[0]


def widened(item: Any, other: Any, differ: str) -> Any:
    """`item` in a form that can also hold `other`, sizes aside.

    `differ` says why there may be none.
    """
    if isinstance(item, CompositeValue) and isinstance(other, CompositeValue):
        return item.widened_to(other)
    if isinstance(item, Value) and isinstance(other, Value):
        if item.dtype != other.dtype or item.rank != other.rank:
            raise NotCompilable(f"{differ} in shape: {item} and {other}")
    elif type(item) is not type(other) or item != other:
        raise NotCompilable(f"{differ} in a resource or a list")
    return item


def are_alike(b: Builder, x: Size, y: Size) -> bool:
    """Whether they are equal. Sizes that the call gives may be so by a guard."""
    if sizes.computed_in((x, y)):
        return sizes.same(b.facts.refined(x), b.facts.refined(y))
    return (sizes.hint(x) == sizes.hint(y) or not b.computes_sizes) and x == y


def _symbol_for(b: Builder, seen: Sequence[Size], differ: str, **bounds: float) -> Sym:
    if not b.computes_sizes:
        raise NotCompilable(f"{differ} in size: {' and '.join(map(str, seen))}")
    return b.new_symbol(hint=max(16, *map(sizes.hint, seen)), **bounds)


class LoopSizes:
    """The types of a loop's state, in which each size that changes is a symbol.

    Sizes that start alike and change alike, such as those of a model's caches, share one.
    One that starts above 0 is assumed to stay so, until the body fails to prove it. Then the last
    row of a growing tensor, say, has a fixed size.
    """

    def __init__(self, b: Builder, initial: Sequence[Value]) -> None:
        self._b, self.types = b, list(initial)
        self.binds: list[Sym] = []
        self.starts: list[Size] = []
        self._may_empty = False

    def changes(self, ends: Sequence[Value]) -> dict[tuple[int, int], Size]:
        """By part and axis, the next value of each size that varies. To be asked in the body."""
        bound = {symbol.key for symbol in self.binds}
        return {
            (position, axis): then
            for position, (x, end) in enumerate(zip(self.types, ends))
            for axis, (now, then) in enumerate(zip(x.shape, end.shape))
            if str(now) in bound or not are_alike(self._b, now, then)
        }

    def next_sizes(self, changes: dict[tuple[int, int], Size], differ: str) -> list[Size] | None:
        """The next value of each symbol. None if the types had to be made more general."""
        groups: dict[Hashable, list[tuple[int, int]]] = {}
        for (position, axis), then in changes.items():
            now = self.types[position].shape[axis]
            groups.setdefault((str(now), str(then)), []).append((position, axis))
        if len(groups) == len(self.binds):
            following = [changes[places[0]] for places in groups.values()]
            pairs = zip(self.binds, following)
            if not any(sizes.low(now) > max(sizes.low(then), 0) for now, then in pairs):
                return following
            self._may_empty = True
        start_of = {symbol.key: start for symbol, start in zip(self.binds, self.starts)}
        shapes, self.binds, self.starts = [list(x.shape) for x in self.types], [], []
        for places in groups.values():
            now = shapes[places[0][0]][places[0][1]]
            start, then = start_of.get(str(now), now), changes[places[0]]
            is_filled = not self._may_empty and min(sizes.low(start), sizes.low(then)) > 0
            self.binds.append(_symbol_for(self._b, [now, then], differ, low=int(is_filled)))
            self.starts.append(start)
            for position, axis in places:
                shapes[position][axis] = self.binds[-1]
        self.types = [self._b.placeholder(x.dtype, tuple(s)) for x, s in zip(self.types, shapes)]
        return None


def choose(b: Builder, index: Value, branches: Sequence[Callable[[], list[Any]]]) -> list[Any]:
    """A `case` whose branches give any items, of any sizes."""
    differ = "the branches' results differ"
    common: list[Any] | None = None
    cells: list[Cell] = []
    # If one branch shows the shape of a list's elements, or changes a cell, the others go again.
    for _ in range(MAX_WIDENINGS):
        blocks: list[Block] = []
        for branch in branches:
            fact_count, known = b.facts.count, len(cells)
            with b.nested() as block:
                ends = branch()
                if len(cells := [*dict.fromkeys(cells + changed_since(b, fact_count))]) > known:
                    common = None
                before, ends = common, ends + [cell.get(b) for cell in cells]
                if before is not None and len(ends) != len(before):
                    raise InvalidArgumentError(f"{differ} in number")
                common = [widened(*each, differ) for each in zip(ends, before or ends)]
                block.results = flattened(b, common)
            if blocks and (before is None or [*map(form, before)] != [*map(form, common)]):
                break
            blocks.append(block)
        else:
            return stored(b, cells, unflattened(common or (), _joined(b, index, blocks, differ)))
    raise NotCompilable(f"{differ} in form")


def stored(b: Builder, cells: Sequence[Cell], items: list[Any]) -> list[Any]:
    """Puts the last of the items in the cells, and gives the others."""
    count = len(items) - len(cells)
    for cell, item in zip(cells, items[count:]):
        cell.set(b, item)
    return items[:count]


def _joined(b: Builder, index: Value, blocks: Sequence[Block], differ: str) -> list[Value]:
    """A size that differs between the branches becomes a symbol."""
    symbols: dict[tuple[str, ...], Sym] = {}

    def size_of(seen: tuple[Size, ...]) -> Size:
        if b.defines(sizes.computed_in(seen)) and all(are_alike(b, seen[0], n) for n in seen):
            common = b.as_defined(seen[0])
            if not sizes.computed(common) or sizes.low(common) >= 0:
                return common
        if (key := tuple(map(str, seen))) not in symbols:
            low, high = min(map(sizes.low, seen)), max(map(sizes.high, seen))
            symbols[key] = _symbol_for(b, seen, differ, low=max(low, 0), high=high)
            for block, size in zip(blocks, seen):
                block.sizes.append(size)
        return symbols[key]

    like = [
        b.placeholder(each[0].dtype, tuple(map(size_of, zip(*(x.shape for x in each)))))
        for each in zip(*(block.results for block in blocks))
    ]
    return b.case_of(index, blocks, like, list(symbols.values()))
