"""Works out a small value while lowering, when an op needs it as a shape, an axis or a bound."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.ir import primitives, sizes
from headrace.ir.core import SMALL as SMALL
from headrace.ir.core import NeedsValue, NotCompilable, Value
from headrace.ir.evaluate import evaluate
from headrace.ir.sizes import Size, Sym

_MAX_DEPTH = 100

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


def known(value: Value, specialize: Specialize | None) -> Array:
    """The elements of `value`: an array of its dtype, or an object array that holds symbols.

    Inputs are specialised only where they reach the value by integer arithmetic. Past a comparison
    or a reduction they are data, and a program for each of their values would be wasted.
    """
    if value.constant is not None:
        return value.constant
    if value.op == "parameter" and value.depth == 0 and specialize:
        return specialize(value)
    with np.errstate(all="ignore"):
        return _Evaluation(specialize).of(value, True, 0)


class _Evaluation:
    def __init__(self, specialize: Specialize | None) -> None:
        self._specialize = specialize
        self._done: dict[Value, Array] = {}
        self._has_inputs = False

    def of(self, value: Value, direct: bool, depth: int) -> Array:
        if value.constant is not None:
            return value.constant
        if value not in self._done:
            self._done[value] = self._compute(value, direct, depth)
        return self._done[value]

    def _compute(self, value: Value, direct: bool, depth: int) -> Array:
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
            return np.array(value.attrs["size"], object)
        direct &= op in _ARITHMETIC or op in _MOVES or op == "convert"
        if not self._specialize and not sizes.is_static(value.shape):
            raise unknown  # a mere look must not pin a size
        operands = [self.of(operand, direct, depth + 1) for operand in value.operands]
        attrs = {name: sizes.map_sizes(attr, int) for name, attr in value.attrs.items()}
        if not any(map(_is_symbolic, operands, value.operands)):
            return evaluate(op, operands, attrs)
        if (result := _on_symbols(value, operands, attrs)) is None:
            raise unknown
        # Symbols never wrap around, so a guard keeps them in range. Shapes alone seldom leave it.
        grows = op in ("add", "mul") and value.dtype != dtypes.INT64
        if (op in _MAY_WRAP if self._has_inputs else grows) and not _fits(result, value.dtype):
            raise unknown
        symbolic = any(isinstance(item, Sym) for item in result.flat)
        return result if symbolic else result.astype(value.dtype)


def _fits(numbers: Array, dtype: DType) -> bool:
    limits = np.iinfo(dtype)
    return all(limits.min <= number <= limits.max for number in numbers.flat)


def _is_symbolic(array: Array, value: Value) -> bool:
    return bool(array.dtype != value.dtype)


def _on_symbols(value: Value, operands: list[Array], attrs: dict[str, Any]) -> Array | None:
    op, boxed = value.op, [operand.astype(object) for operand in operands]
    if function := _ARITHMETIC.get(op) or _TESTS.get(op):
        return np.asarray(np.frompyfunc(function, len(boxed), 1)(*boxed), object)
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
