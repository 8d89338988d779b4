"""Evaluates a small value while lowering, when an op needs it as a shape, an axis or a bound."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import ResourceExhaustedError
from headrace.ir import primitives, sizes
from headrace.ir.core import SMALL as SMALL
from headrace.ir.core import NeedsValue, NotCompilable, Value
from headrace.ir.evaluate import evaluate
from headrace.ir.facts import Undecided
from headrace.ir.sizes import Size, Sym

if TYPE_CHECKING:
    from headrace.ir.builder import Builder

_MAX_DEPTH = 100
_FEW = 8  # elements, of a vector that gets a symbol for each though only some may be needed

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "floordiv": lambda a, b: a // b if b != 0 else 0,
    "mod": lambda a, b: a % b if b != 0 else 0,
    "min": sizes.minimum,
    "max": sizes.maximum,
}
_TESTS = {"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le}
_MAY_WRAP = frozenset({"add", "sub", "mul", "neg", "abs", "floordiv", "convert", "reduce"})
_MOVES = frozenset({"broadcast", "reshape", "transpose", "slice", "concat", "pad"})

Specialize = Callable[[Value], Array]
"""Gives the elements of a program input, and makes them part of the program's key."""


def known(value: Value, specialize: Specialize | None, b: Builder | None = None) -> Array:
    """The elements of `value`: an array of its dtype, or an object array that holds symbols.

    Inputs are specialised only where they reach the value by integer arithmetic. Past a comparison
    or a reduction they are data, and a program for each of their values would be wasted. Given a
    builder, integers that are data become run-time sizes.
    """
    if value.constant is not None:
        return value.constant
    if value.op == "parameter" and value.depth == 0 and specialize:
        return specialize(value)
    with np.errstate(all="ignore"):
        return _Evaluation(specialize, b).of(value, True, b is not None, 0)


class _Evaluation:
    def __init__(self, specialize: Specialize | None, b: Builder | None) -> None:
        self._specialize, self._b = specialize, b
        self._done: dict[tuple[Value, bool], Array] = {}
        self._has_inputs = False

    def of(self, value: Value, direct: bool, may_bind: bool, depth: int) -> Array:
        if value.constant is not None:
            return value.constant
        if (key := (value, may_bind)) not in self._done:
            try:
                self._done[key] = self._compute(value, direct, may_bind, depth)
            except NotCompilable:
                is_short = sizes.is_static(value.shape) and value.size <= (_FEW if depth else SMALL)
                if not (may_bind and is_short and dtypes.is_integer(value.dtype)):
                    raise
                self._done[key] = self._bound(value, np.full(value.shape, None))
        return self._done[key]

    def _bound(self, value: Value, elements: Array) -> Array:
        """The elements, with a run-time size in place of each None."""
        assert self._b
        limits, flat = np.iinfo(value.dtype), self._b.reshape(value, [value.size])
        bounds = {"low": limits.min, "high": min(limits.max, 2**63 - 1)}
        self._has_inputs |= any(x is None for x in elements.flat)
        found = (
            self._b.as_size(flat[i] if value.shape else value, **bounds) if x is None else x
            for i, x in enumerate(elements.flat)
        )
        return np.fromiter(found, object).reshape(elements.shape)

    def _compute(self, value: Value, direct: bool, may_bind: bool, depth: int) -> Array:
        op = value.op
        if op == "parameter" and value.depth:
            raise NotCompilable("a size or an axis changes from one iteration to the next")
        unknown = NeedsValue("a size or an axis depends on computed data")
        if sizes.hint(value.size) > SMALL or depth > _MAX_DEPTH:
            raise unknown
        if op == "parameter" and direct and self._specialize and dtypes.is_integer(value.dtype):
            self._has_inputs = True
            return self._specialize(value)
        if op not in primitives.PURE:
            raise unknown
        if op == "size":
            return np.array(value.builder.facts.refined(value.attrs["size"]), object)
        is_arithmetic = op in _ARITHMETIC or op in _MOVES or op == "convert"
        if not self._specialize and not sizes.is_static(value.shape):
            raise unknown  # a mere look must not pin a size
        operands = [
            self.of(operand, direct and is_arithmetic, may_bind and is_arithmetic, depth + 1)
            for operand in value.operands
        ]
        attrs = {name: sizes.map_sizes(attr, int) for name, attr in value.attrs.items()}
        if op == "reshape" and operands[0].size != sizes.product(attrs["shape"]):
            raise unknown  # this call's input fails a check that comes before
        if not any(map(_is_symbolic, operands, value.operands)):
            return evaluate(op, operands, attrs)
        if (result := _on_symbols(value, operands, attrs)) is None:
            raise unknown
        # Symbols never wrap around, so a guard keeps them in range. Shapes alone seldom leave it.
        grows = op in ("add", "mul") and value.dtype != dtypes.INT64
        if op in _MAY_WRAP if self._has_inputs else grows:
            kept = (x if self._fits(x, value.dtype, may_bind) else None for x in result.flat)
            result = np.fromiter(kept, object).reshape(result.shape)
        if any(x is None for x in result.flat):
            if not (may_bind and dtypes.is_integer(value.dtype)):
                raise unknown
            result = self._bound(value, result)
        symbolic = any(isinstance(item, Sym) for item in result.flat)
        return result if symbolic else result.astype(value.dtype)

    def _fits(self, number: Size | None, dtype: DType, may_check: bool) -> bool:
        limits = np.iinfo(dtype)
        try:
            return number is not None and limits.min <= number <= limits.max
        except Undecided:
            assert number is not None
            if self._has_inputs or not (may_check and self._b) or sizes.high(abs(number)) > 2**33:
                return False
        # It is a sum of a few sizes of tensors, which would have to be vast to wrap.
        wide = self._b.const(number, dtypes.INT64)
        problem = f"the size {{}} is too large for {dtypes.name(dtype)}"
        fits = (wide >= limits.min) & (wide <= limits.max)
        self._b.check(fits, problem, wide, error=ResourceExhaustedError)
        return True


def _unless_undecided(function: Callable[..., Any]) -> Callable[..., Any]:
    def attempt(*operands: Size) -> Any:
        try:
            return function(*operands)
        except Undecided:
            return None

    return attempt


def _is_symbolic(array: Array, value: Value) -> bool:
    return bool(array.dtype != value.dtype)


def _on_symbols(value: Value, operands: list[Array], attrs: dict[str, Any]) -> Array | None:
    op, boxed = value.op, [operand.astype(object) for operand in operands]
    if function := _ARITHMETIC.get(op) or _TESTS.get(op):
        return np.asarray(np.frompyfunc(_unless_undecided(function), len(boxed), 1)(*boxed), object)
    if op in _MOVES:
        return evaluate(op, boxed, attrs)
    if op == "select":
        return evaluate(op, [operands[0], *boxed[1:]], attrs)
    if op == "convert" and value.dtype in (dtypes.INT32, dtypes.INT64):
        return boxed[0]
    if op in ("gather", "dynamic_slice"):
        indices = [index.astype(np.int64) for index in operands[1:]]
        return evaluate(op, [boxed[0], *indices], attrs)
    if op == "reduce" and attrs["kind"] in _ARITHMETIC and not value.shape:
        result: Size = functools.reduce(_ARITHMETIC[attrs["kind"]], boxed[0].flat)
        return np.array(result, object)
    return None
