"""One node's output shapes, from its op's lowering on symbolic sizes.

The compiler answers a lowering's questions about a size from the call at hand. Here there is no
call, so each question is answered both ways, and only what all the successful ways agree on counts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import MODEL_ERRORS, InvalidArgumentError
from headrace.ir import primitives, sizes
from headrace.ir.core import NeedsValue, NotCompilable, Value
from headrace.ir.guards import Guards
from headrace.ir.known import SMALL
from headrace.ir.simplify import splat
from headrace.ir.sizes import Size, Sym
from headrace.ops.builder import OpBuilder
from headrace.ops.kernel import Kernel
from headrace.optimize.behaviour import Behaviour

_MAX_PATHS = 48
_MAX_FORMULA = 300
"""Characters. A size with a longer formula counts as unknown, which keeps deep graphs linear."""
_HINT = 24
_NO_VERDICT: tuple[type[Exception], ...] = (NotCompilable, *MODEL_ERRORS)
_SLIGHT = 1 << 16
_SPREADS = frozenset({"Fill", "BroadcastTo", "Tile"})


def is_splat(array: Array) -> bool:
    return array.size > 1 and not any(array.strides)


@dataclass(frozen=True, eq=False)
class Fact:
    """What holds of a tensor whenever it is computed."""

    shape: tuple[Any, ...] | None = None
    """Sizes; or None for one that nothing is known of, which `Shapes` then gives a symbol."""
    value: Array | None = None
    formulas: Array | None = None
    """The elements of a small integer tensor, where some are symbolic."""

    @staticmethod
    def of(value: Array) -> Fact:
        return Fact(value.shape, value)

    @property
    def elements(self) -> Array | None:
        return self.formulas if self.value is None else self.value

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(n, int) for n in self.shape)

    @functools.cached_property
    def shape_key(self) -> str:
        return str(self.shape)


UNKNOWN = Fact()


@dataclass(frozen=True)
class Outcome:
    outputs: Sequence[Fact] = ()
    """Empty if nothing is known."""
    can_fail: bool = True
    has_shape_error: bool = False
    """The shapes are such that it always fails."""


class _Explorer(Guards):
    """Follows a script of answers, and then the hints."""

    def __init__(self) -> None:
        super().__init__()
        self.start([])

    def start(self, script: list[bool]) -> None:
        self.script, self.answers = script, list[bool]()
        self.recorded = {}
        self.solved: dict[str, Size] = {}

    def is_zero(self, size: Sym) -> bool:
        rest = _normalised(sizes.substitute(size, self.solved))
        if not isinstance(rest, Sym) or not sizes.low(rest) <= 0 <= sizes.high(rest):
            return sizes.same(rest, 0)
        if f"{rest} ==" in self.recorded or f"{rest} !=" in self.recorded:
            return f"{rest} ==" in self.recorded
        answer = self._choose(rest.hint == 0)
        self._record(rest, "==" if answer else "!=")
        if answer:
            self.solved, self._frozen = self.freeze(), False
        return answer

    def is_nonnegative(self, size: Sym) -> bool:
        rest = sizes.substitute(size, self.solved)
        low, high = sizes.low(rest), sizes.high(rest)
        if not isinstance(rest, Sym) or low >= 0 or high < 0:
            return low >= 0
        if _is_int32_limit(rest):
            return rest.terms[()] > 0
        if low == -1:
            return bool(rest + 1 != 0)
        if high == 0:
            return bool(rest == 0)
        if f"{rest} >=" in self.recorded or f"{-rest - 1} >=" in self.recorded:
            return f"{rest} >=" in self.recorded
        answer = self._choose(rest.hint >= 0)
        self._record(rest if answer else -rest - 1, ">=")
        return answer

    def pin(self, size: Sym) -> int:
        raise NotCompilable("it needs the value of a size")

    def _choose(self, hinted: bool) -> bool:
        position = len(self.answers)
        self.answers.append(self.script[position] if position < len(self.script) else hinted)
        return self.answers[-1]


def _is_int32_limit(gap: Sym) -> bool:
    """Arithmetic on sizes is taken not to overflow the int32 that the model does it in."""
    is_slight = all(abs(factor) <= _SLIGHT for term, factor in gap.terms.items() if term)
    return is_slight and abs(abs(gap.terms.get((), 0)) - (1 << 31)) <= _SLIGHT


def _normalised(size: Size) -> Size:
    """One form for all the multiples of a size, since they are zero together."""
    if not isinstance(size, Sym):
        return size
    factors = list(size.terms.values())
    common = math.gcd(*factors) * (1 if factors[0] > 0 else -1)
    return sizes.from_terms({term: factor // common for term, factor in size.terms.items()})


class _ShapeBuilder(OpBuilder):
    """Also takes strings, which no program does."""

    def emit(self, op: str, operands: Sequence[Value], **attrs: Any) -> Value:
        if any(operand.dtype == dtypes.STRING for operand in operands):
            return self.parameter(*primitives.result_type(op, operands, attrs))
        return super().emit(op, operands, **attrs)


@dataclass
class _Path:
    outputs: list[Fact]
    has_checks: bool
    solved: dict[str, Size]

    def agrees(self, mine: Size, other: Size) -> bool:
        return sizes.same(mine, other) or sizes.same(sizes.substitute(mine - other, self.solved), 0)


class Inference:
    def __init__(self) -> None:
        self._explorer = _Explorer()
        self._outcomes: dict[Hashable, Outcome | None] = {}

    def symbol(self, number: int) -> Sym:
        return sizes.symbol(f"s{number}", _HINT, self._explorer)

    def outcome(self, behaviour: Behaviour, inputs: Sequence[Fact]) -> Outcome:
        kernel = behaviour.kernel
        if kernel is None or not kernel.has_lowering or any(x.shape is None for x in inputs):
            return Outcome()
        # Floats seldom decide a shape, and without them many more nodes are alike.
        values = [x.value for x in inputs if x.value is not None]
        spreads = kernel.node.op in _SPREADS or any(map(is_splat, values))
        for with_floats in (True,) if spreads else (False, True):
            shown = [_shown(x, with_floats) for x in inputs]
            key = behaviour, *(x.shape_key for x in inputs), *map(_content, shown)
            if key not in self._outcomes:
                self._outcomes[key] = self._explore(kernel, behaviour, inputs, shown)
            if outcome := self._outcomes[key]:
                return outcome
        return Outcome()

    def _explore(
        self, kernel: Kernel, behaviour: Behaviour, inputs: Sequence[Fact], shown: list[Any]
    ) -> Outcome | None:
        """None if it needs the value of an input."""
        explorer, paths, failures = self._explorer, list[_Path](), 0
        scripts: list[list[bool]] = [[]]
        while scripts:
            if len(paths) + failures == _MAX_PATHS:
                return Outcome()
            explorer.start(script := scripts.pop())
            b = _ShapeBuilder(kernel.context, eager=False)
            try:
                with np.errstate(all="ignore"):
                    operands = map(functools.partial(_operand, b), behaviour.inputs, inputs, shown)
                    outputs = [_fact(b, x) for x in kernel.lower(b, list(operands))]
                has_checks = any(each.op == "check" for each in b.finish([]).body.walk())
                paths.append(_Path(outputs, has_checks, explorer.solved))
            except NeedsValue:
                return None
            except InvalidArgumentError:
                failures += 1
            except _NO_VERDICT:
                return Outcome()
            answers = explorer.answers
            scripts += ([*answers[:i], not answers[i]] for i in range(len(script), len(answers)))
        if not paths:
            return Outcome(has_shape_error=True)
        outputs = [_agreed(paths, position) for position in range(len(behaviour.outputs))]
        return Outcome(outputs, failures > 0 or any(path.has_checks for path in paths))


def _shown(fact: Fact, with_floats: bool) -> Array | None:
    """The elements that the lowering gets to see."""
    value = fact.value
    if value is None:
        return fact.formulas
    if value.dtype == dtypes.STRING or not (value.size <= SMALL or is_splat(value)):
        return None
    return value if with_floats or value.dtype.kind in "biu" else None


def _content(elements: Array | None) -> Hashable:
    if elements is None:
        return None
    if elements.dtype == object:
        return str(elements.tolist())
    return (elements.flat[:1] if elements.size > SMALL else elements).tobytes()


def _operand(b: OpBuilder, dtype: dtypes.DType, fact: Fact, elements: Array | None) -> Value:
    assert fact.shape is not None
    if elements is None:
        return b.parameter(dtype, fact.shape)
    if elements is fact.value:
        return b.constant(elements)
    return b.emit("reshape", [b.from_sizes(elements.ravel().tolist(), dtype)], shape=fact.shape)


def _fact(b: OpBuilder, output: Any) -> Fact:
    if not isinstance(output, Value):
        raise NotCompilable("it gives no tensor")
    shape = output.shape
    if not sizes.is_static(shape) or output.dtype == dtypes.STRING:
        return Fact(shape)
    count = int(output.size)
    if count > SMALL:
        if splat(output) is None:
            return Fact(shape)
        element = output.operands[0].constant
        return Fact.of(np.broadcast_to(element, tuple(map(int, shape))))  # type: ignore[arg-type]
    elements = b.peek(output) if output.dtype.kind in "biu" else None
    if elements is None:
        return Fact(shape)
    if elements.dtype != object or sizes.is_static(elements.flat):
        return Fact(shape, elements.astype(output.dtype, copy=False))
    is_short = all(len(str(size)) <= _MAX_FORMULA for size in elements.flat)
    return Fact(shape, formulas=elements if is_short else None)


def _agreed(paths: list[_Path], position: int) -> Fact:
    facts = [path.outputs[position] for path in paths]
    shapes = [fact.shape or () for fact in facts]
    if len(set(map(len, shapes))) > 1:
        return UNKNOWN
    shape = tuple(_agreed_size(paths, column) for column in zip(*shapes))
    first = facts[0]
    if any(size is None for size in shape) or first.elements is None:
        return Fact(shape)
    if all(_content(fact.elements) == _content(first.elements) for fact in facts[1:]):
        return first
    return Fact(shape)


def _agreed_size(paths: list[_Path], column: Sequence[Size]) -> Size | None:
    for candidate in sorted(column, key=lambda size: isinstance(size, Sym)):
        if all(path.agrees(size, candidate) for path, size in zip(paths, column)):
            return candidate if len(str(candidate)) <= _MAX_FORMULA else None
    return None
