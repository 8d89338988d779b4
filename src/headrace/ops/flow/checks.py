"""Ops that fail the call when a value is not as the model expects."""

from __future__ import annotations

from typing import Any

import numpy as np

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes, strings
from headrace.ir.core import NotCompilable, Value
from headrace.ir.failure import TEXT_SLOT, literal, text_word
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.strings import text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering

_MOST_COMPILED_DETAILS = 8  # for one tensor; each is an operand of the check
_MOST_TEXT_WORDS = 32


@lowering("Assert", forwards=True)
def assert_(b: OpBuilder, condition: Any, data: list[Any], *, summarize: int) -> None:
    condition, *data = (b.dereference(x) for x in (condition, *data))
    if not b.eager and not all(isinstance(x, Value) for x in (condition, *data)):
        raise NotCompilable("it takes a value that lives on the host")
    if condition.shape or condition.dtype != dtypes.BOOL:
        raise InvalidArgumentError(f"the condition must be a bool scalar, but is {condition}")
    if condition.constant is not None and condition.constant:
        return
    shown = [_shown(b, condition, x, summarize) for x in data]
    message = "assertion failed: " + " ".join(template for template, _ in shown)
    b.check(condition, message, *(detail for _, details in shown for detail in details))


def summarized(x: Any, count: int) -> str:
    """The first `count` elements of a host value, or all if that is negative."""
    if not isinstance(x, np.ndarray):
        return "[?]"
    first = x.ravel()[: count if count >= 0 else None]
    words = (e.decode(errors="backslashreplace") if isinstance(e, bytes) else str(e) for e in first)
    return f"[{' '.join(words)}{'...' if first.size < x.size else ''}]"


@routine
def _excerpts(
    holds: bool, spans: Span[int], data: Span[uint8], words: int, out: Vector[int]
) -> None:
    out.resize(len(spans) * words)
    for at in range(0 if holds else len(out)):
        out[at] = text_word(text_of(spans[at // words], data), at % words, words)


def _shown(b: OpBuilder, condition: Value, x: Any, count: int) -> tuple[str, list[Value]]:
    """A piece of the message, and the scalars that fill it."""
    if not isinstance(x, Value) or x.constant is not None:
        return literal(summarized(b.unwrap(x), count)), []
    count = count if 0 <= count < _MOST_COMPILED_DETAILS else _MOST_COMPILED_DETAILS
    flat = b.reshape(b.widen(x), [x.size])
    if sizes.is_static(x.shape):
        count = min(count, int(x.size))
        ending, size = "...]" if count < x.size else "]", []
    else:
        # A message is no reason to compile for each size: it says how many of its numbers count.
        flat = b.pad(flat, [0], [count], b.zeros((), flat.dtype))
        ending, size = "][:{}]", [b.const(x.size, dtypes.INT64)]
    if x.dtype == dtypes.STRING:
        first, words = strings.unpacked(b, flat[:count]), _MOST_TEXT_WORDS // max(count, 1)
        operands = condition, first.spans, first.data, b.const(words, dtypes.INT64)
        (found,) = b.routine(_excerpts, *operands, shapes=[[count * words]])
        slots = " ".join([TEXT_SLOT * words] * count)
        return f"[{slots}{ending}", [found[i] for i in range(count * words)] + size
    is_complex = dtypes.is_complex(x.dtype)
    parts = (b.real(flat), b.imag(flat)) if is_complex else (flat,)
    slots = " ".join(["({},{})" if is_complex else "{}"] * count)
    return f"[{slots}{ending}", [part[i] for i in range(count) for part in parts] + size


@lowering("CheckNumerics", "CheckNumericsV2")
def check_numerics(b: OpBuilder, x: Value, *, message: str) -> Value:
    largest = b.reduce("max", b.abs(b.widen(x)))  # NaN, if there is one
    b.check(~b.is_nan(largest), f"{literal(message)} : Tensor had NaN values")
    b.check(largest < np.inf, f"{literal(message)} : Tensor had Inf values")
    return x
