"""Reads the FlatBuffers in which the "fast" tokenisers keep their models.

A model is a tensor like any other, so it is read in the program. Nothing in it is trusted.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from headrace.dtypes import INT64
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.strings import span_of, start_of
from headrace.ops.builder import OpBuilder
from headrace.ops.words import half_word_at

# The kinds of field. That of a vector is the width of its elements.
BYTE, INTEGER = -1, -4
BYTES, INTEGERS, PAIRS = 1, 4, 8
STRINGS = INTEGERS
WRAPPED_INTEGERS = 0  # a table with one field


def require_intact(condition: bool) -> None:
    """For routines, as are the next four."""
    if not condition:
        raise InvalidArgumentError("the tokeniser's model is cut short or damaged")


def integer_at(data: Span[uint8], at: int) -> int:
    require_intact(0 <= at <= len(data) - 4)
    return half_word_at(data, at) << 32 >> 32


def _target(model: Span[uint8], at: int) -> int:
    return at + integer_at(model, at)


def _vector(model: Span[uint8], at: int, width: int) -> int:
    """The span of its bytes."""
    end = at + 4 + width * integer_at(model, at)
    require_intact(at + 4 <= end <= len(model))
    return span_of(at + 4, end)


def string_in(model: Span[uint8], strings: int, index: int) -> int:
    """The span of an element of the vector with that span. The caller has checked the index."""
    return _vector(model, _target(model, start_of(strings) + 4 * index), BYTES)


def _short_at(model: Span[uint8], at: int) -> int:
    require_intact(0 <= at <= len(model) - 2)
    return model[at] | model[at + 1] << 8


def _field(model: Span[uint8], table: int, number: int) -> int:
    """Where it is, or 0 if it is left out."""
    layout, entry = table - integer_at(model, table), 4 + 2 * number
    offset = _short_at(model, layout + entry) if entry < _short_at(model, layout) else 0
    require_intact(table + offset < len(model))
    return table + offset if offset else 0


@routine
def _read(model: Span[uint8], kinds: Span[int], defaults: Span[int], fields: Vector[int]) -> None:
    root = _target(model, 0)
    for number, kind in enumerate(kinds):
        at = _field(model, root, number)
        if at != 0 and kind == WRAPPED_INTEGERS:
            at, kind = _field(model, _target(model, at), 0), INTEGERS
        if at == 0:
            fields.append(defaults[number])
        elif kind < 0:
            fields.append(model[at] if kind == BYTE else integer_at(model, at))
        else:
            fields.append(_vector(model, _target(model, at), kind))


def root_fields(
    b: OpBuilder, model: Value, kinds: Sequence[int], defaults: Mapping[int, int] | None = None
) -> Value:
    """A word for each field of the root table: a scalar's value, or the span of a vector."""
    missing = [(defaults or {}).get(number, 0) for number in range(len(kinds))]
    schema = b.const(list(kinds), INT64), b.const(missing, INT64)
    return b.routine(_read, model, *schema, shapes=[[len(kinds)]])[0]
