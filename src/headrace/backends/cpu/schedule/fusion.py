"""Fusion: decides which values are stored. The rest are computed inside their user's loop.

A value is fused if one loop nest needs each of its elements once. Views are free, so they are fused
everywhere, and so are a few cheap steps on broadcasts, which cost less to redo than to load.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from headrace.backends.cpu.schedule.indexing import STATIC_VIEWS, base_of
from headrace.ir import primitives, sizes
from headrace.ir.core import Block, Instruction, Value

Part = tuple[Value, int]
"""A loop nest: a stored value, and which of its operands the nest moves, if several do."""

_MAX_FUSED, _MAX_VIEWS = 100, 24  # expressions are walked by recursion, which this keeps shallow
_MAX_REDONE = 4
_CHEAP = primitives.COMPARISONS | {
    "add",
    "sub",
    "mul",
    "neg",
    "abs",
    "min",
    "max",
    "select",
    "convert",
}
_SOURCES = frozenset({"iota", "size"})
_FUSABLE = primitives.ELEMENTWISE | {"gather", "reduce", "dot"}


class Use(NamedTuple):
    part: Part
    block: Block
    path: tuple[Value, ...] = ()
    """The views, gathers and reductions between the nest's own index and the value's."""


class Fusion:
    def __init__(self, body: Block) -> None:
        self.stored: set[Value] = set()
        self.matmuls: dict[Part, tuple[Value, tuple[Value, ...]]] = {}
        """The matrix multiplication that a nest is the epilogue of, and the path to it."""
        self._uses: dict[Value, Use | None] = {}  # None where there are several
        self._reducing: set[Part] = set()
        self._fused: Counter[Part] = Counter()
        self._updated = {i.operands[0] for i in body.walk() if i.op in primitives.UPDATES}
        # A buffer that a branch may enlarge is as good as updated.
        cases = (i for i in body.walk() if i.op == "case" and i.binds)
        self._updated.update(x for i in cases for block in i.blocks for x in block.results)
        cuts = (i.results[0] for i in body.walk() if i.op == "slice")
        self._prefixes = {
            x for x in cuts if x.operands[0] in self._updated and sizes.computed(x.size)
        }
        """The filled parts of such buffers. They stay views, and stand for their buffers."""
        self._updated |= self._prefixes
        self._positions = {x: n for n, i in enumerate(body.walk()) for x in i.results}
        updates = [i.results[0] for i in body.walk() if i.op in primitives.UPDATES]
        self._first_update = {x.operands[0]: self._positions[x] for x in reversed(updates)}
        self._last_use: Counter[Value] = Counter()  # the position of the last nest that needs it
        self._view_depths: Counter[Value] = Counter()
        for view in (x for i in body.walk() if i.op in primitives.VIEWS for x in i.results):
            self._view_depths[view] = self._view_depths[view.operands[0]] + 1
        self._cheap = _cheap_values(body)
        self.stored.update(_paired_extremes(body))
        self._block(body)

    def _block(self, block: Block) -> None:
        self.stored.update(block.results)
        for instruction in reversed(block.instructions):
            if instruction.op in primitives.PURE:
                self._value(instruction.results[0], block)
            else:
                self._effect(instruction)

    def _effect(self, instruction: Instruction) -> None:
        self.stored.update(instruction.operands, instruction.results)
        for block in instruction.blocks:
            self._block(block)

    def _value(self, value: Value, block: Block) -> None:
        op, operands = value.op, value.operands
        use = self._uses.get(value)
        if value in self.stored or not self._can_fuse(value, use, block):
            self.stored.add(value)
            use = Use((value, 0), block)
        elif use:
            self._fused[use.part] += 1
        position = self._positions[value] if value in self.stored else self._last_use[value]
        for operand in operands:
            self._last_use[operand] = max(self._last_use[operand], position)
        if op == "dot":
            assert use
            self.matmuls[use.part] = value, use.path
            self.stored.update(map(base_of, operands))
        elif op in ("argsort", "nonzero") or (op == "reshape" and value in self.stored):
            self.stored.add(operands[0])
        elif op == "concat" and value not in self.stored:
            for operand in operands:
                self._add(operand, use)
        elif op == "concat":
            for position, operand in enumerate(operands):
                self._add(operand, Use((value, position), block))
        elif op in primitives.UPDATES or op == "pad":
            moved = 0 if op == "pad" else 1
            for position, operand in enumerate(operands):
                self._add(operand, use if position == moved else None)
            self.stored.update(operands[:moved])
            if op == "scatter":
                self._reducing.add((value, 0))  # its loops run in order, so no matmul fits
        elif op in primitives.ELEMENTWISE or op == "copy":
            for operand in operands:
                self._add(operand, use)
        elif operands:
            if use and op in ("reduce", "cumulative", "mix"):
                self._reducing.add(use.part)
            self._add(operands[0], use and use._replace(path=(*use.path, value)))
            for index in operands[1:]:
                self._add(index, None)

    def _add(self, value: Value, use: Use | None) -> None:
        self._uses[value] = use if self._uses.get(value, use) == use else None

    def _outlives_source(self, part: Value) -> bool:
        """Whether it would be read once the value that it is taken from has been updated."""
        source = part.operands[0]
        return source in self._updated and self._last_use[part] >= self._first_update.get(source, 0)

    def _can_fuse(self, value: Value, use: Use | None, block: Block) -> bool:
        op = value.op
        is_part = op in ("slice", "dynamic_slice", "gather") and value not in self._prefixes
        if is_part and self._outlives_source(value):
            return False  # read now, so that the update need not copy the whole
        if op in primitives.VIEWS and self._view_depths[value] % _MAX_VIEWS == 0:
            return False
        if op in primitives.VIEWS or op in _SOURCES or op == "constant" or value in self._cheap:
            return True
        if op == "concat" and use and use.block is block:
            mix = use.part[0]
            is_mixed = mix.op == "mix" and mix.operands[0] is value
            return is_mixed and value.attrs["axis"] in mix.attrs["axes"]
        if op not in _FUSABLE or use is None or use.block is not block:
            return False
        if (self._fused[use.part] >= _MAX_FUSED and op != "dot") or any(map(_repeats, use.path)):
            return False
        if op == "reduce":
            is_nested = any(x.op in ("reduce", "mix") for x in use.path)
            return use.part not in self.matmuls and not is_nested
        # A matmul stays with the `select` of its rows, so that its kernel can skip the others.
        if op == "dot" or (op == "select" and value.operands[1].op == "dot"):
            is_free = use.part not in self.matmuls and use.part not in self._reducing
            return is_free and all(map(_keeps_columns, use.path))
        return True


def _paired_extremes(body: Block) -> set[Value]:
    """A maximum and its position. As nests of their own they are merged, and share one loop."""
    found = {
        (x.operands[0], x.attrs["axes"], x.attrs["kind"]): x.results[0]
        for x in body.walk()
        if x.op == "reduce"
    }
    pairs = ((x, found.get((y, axes, f"arg{kind}"))) for (y, axes, kind), x in found.items())
    return {each for x, position in pairs if position is not None for each in (x, position)}


def _cheap_values(body: Block) -> set[Value]:
    """Such as `x[:, None] - y[None, :]`, which is far larger than what it is made from."""
    steps: dict[Value, int] = {}
    for value in (x for instruction in body.walk() for x in instruction.results):
        if value.op == "broadcast":
            steps[value] = 0
        elif value.op in _CHEAP and all(x in steps for x in value.operands):
            count = sum(steps[x] for x in set(value.operands)) + 1
            steps.update({value: count} if count <= _MAX_REDONE else {})
    return set(steps)


def _repeats(step: Value) -> bool:
    """Whether it may need an element of its operand more than once."""
    if step.op in ("gather", "windows"):
        return sizes.hint(step.size) > sizes.hint(step.operands[0].size)
    if step.op == "broadcast":
        return not sizes.same(step.size, step.operands[0].size)
    return step.op == "stretch"


def _keeps_columns(step: Value) -> bool:
    """Whether it only moves whole rows about."""
    if step.op not in STATIC_VIEWS or not step.shape or not step.operands[0].shape:
        return False
    if step.op == "transpose":
        return bool(step.attrs["order"][-1] == step.rank - 1)
    columns = step.operands[0].shape[-1]
    return step.op == "reshape" and sizes.same(sizes.mod(step.shape[-1], columns), 0)
