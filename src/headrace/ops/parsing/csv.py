"""Comma-separated records."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from headrace.dtypes import BOOL, INT64, STRING
from headrace.errors import InvalidArgumentError
from headrace.ir import strings
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.strings import span_of, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.strings.numbers import string_to_number
from headrace.ops.strings.operands import integer, literal_bytes, parts

_QUOTE = ord('"')
_MISSING = 1 << 32  # the span of a "0" that comes first, so that it reads as a number of any dtype


class _Dialect(NamedTuple):
    delimiter: int
    has_quotes: bool
    na_value: Span[uint8]


def _is_line_break(byte: int) -> bool:
    return byte == ord("\n") or byte == ord("\r")


def _copy_quoted(line: Span[uint8], at: int, delimiter: int, row: int, text: Vector[uint8]) -> int:
    """From after the opening quote. Says where the field ends."""
    while at < len(line):
        if line[at] == _QUOTE:
            at += 1
            if at == len(line) or line[at] == delimiter:
                return at
            if line[at] != _QUOTE:
                raise InvalidArgumentError(f"text follows a closing quote in record {row}")
        text.append(line[at])
        at += 1
    raise InvalidArgumentError(f"a quote is not closed in record {row}")


def _copy_field(
    line: Span[uint8], at: int, dialect: _Dialect, row: int, text: Vector[uint8]
) -> int:
    if dialect.has_quotes and at < len(line) and line[at] == _QUOTE:
        return _copy_quoted(line, at + 1, dialect.delimiter, row, text)
    while at < len(line) and line[at] != dialect.delimiter:
        if _is_line_break(line[at]) or (dialect.has_quotes and line[at] == _QUOTE):
            raise InvalidArgumentError(f"a stray quote or line break is in record {row}")
        text.append(line[at])
        at += 1
    return at


def _is_missing(text: Vector[uint8], start: int, na_value: Span[uint8]) -> bool:
    if len(text) - start != len(na_value):
        return len(text) == start
    for i, byte in enumerate(na_value):  # noqa: SIM110
        if text[start + i] != byte:
            return False
    return True


@routine
def _split(
    records: Span[int],
    data: Span[uint8],
    delimiter: int,
    has_quotes: bool,
    na_value: Span[uint8],
    selected: Span[int],
    places: Span[int],
    has_default: Span[bool],
    fields: Vector[int],
    text: Vector[uint8],
) -> None:
    """`fields` gets a row for each output, in the order that `places` gives.

    What follows the last selected column need not be well-formed.
    """
    dialect = _Dialect(delimiter, has_quotes, na_value)
    text.append(ord("0"))
    fields.resize(len(places) * len(records), _MISSING)
    for row, record in enumerate(records):
        line, at, column, count = text_of(record, data), 0, 0, 0
        is_last_empty = len(line) > 0 and line[len(line) - 1] == delimiter
        while len(selected) == 0 or count < len(selected):
            while at < len(line) and _is_line_break(line[at]):
                at += 1
            if at >= len(line):
                if not is_last_empty:
                    break
                is_last_empty = False
            start = len(text)
            at = _copy_field(line, at, dialect, row, text) + 1
            if len(selected) > 0 and selected[count] != column:
                text.resize(start)
            else:
                if count < len(places) and not _is_missing(text, start, na_value):
                    fields[places[count] * len(records) + row] = span_of(start, len(text))
                elif count < len(places) and not has_default[count]:
                    raise InvalidArgumentError(
                        f"field {count} is required, but record {row} lacks it"
                    )
                count += 1
            column += 1
        if count != len(places):
            raise InvalidArgumentError(
                f"expected {len(places)} fields, but record {row} has {count}"
            )


def check_dialect(
    *, field_delim: bytes, select_cols: Sequence[int], OUT_TYPE: Sequence[object]
) -> None:
    if len(field_delim) != 1:
        raise InvalidArgumentError(f"field_delim must be one byte, not {field_delim!r}")
    if select_cols and len(select_cols) != len(OUT_TYPE):
        raise InvalidArgumentError("select_cols must name one column for each output")
    if any(left >= right for left, right in itertools.pairwise([-1, *select_cols])):
        raise InvalidArgumentError("select_cols must increase, and none may be negative")


def _as_one(b: OpBuilder, default: Value, index: int) -> Value:
    """A vector of its value, or of a stand-in if it has none."""
    if default.rank > 1 or default.size > 1:
        raise InvalidArgumentError(f"field {index} has more than one default value")
    return b.concat([b.reshape(default, [default.size]), b.zeros([1], default.dtype)])[:1]


@lowering("DecodeCSV", validate=check_dialect)
def decode_csv(
    b: OpBuilder,
    records: Value,
    defaults: list[Value],
    *,
    field_delim: bytes,
    use_quote_delim: bool,
    na_value: bytes,
    select_cols: Sequence[int],
) -> list[Value]:
    """The columns of one dtype lie together, so that they are converted at once."""
    order = sorted(range(len(defaults)), key=lambda i: str(defaults[i].dtype))
    places = b.const(sorted(range(len(order)), key=order.__getitem__), INT64)
    has_default = b.convert(b.from_sizes([x.size for x in defaults], INT64), BOOL)
    dialect = integer(b, ord(field_delim)), b.const(use_quote_delim), literal_bytes(b, na_value)
    given = *parts(b, records), *dialect, b.const(select_cols, INT64), places, has_default
    fields, text = b.routine(_split, *given, shapes=[(len(order), records.size), None])
    columns: dict[int, Value] = {}
    for dtype, group in itertools.groupby(order, lambda i: defaults[i].dtype):
        members = list(group)
        spans = b.slice_axis(fields, 0, len(columns), len(members))
        values = strings.packed(b, spans, text, is_compact=False)
        values = values if dtype == STRING else string_to_number(b, values, out_type=dtype)
        fillers = b.stack([_as_one(b, defaults[i], i) for i in members])
        values = b.select(b.equal(spans, _MISSING), fillers, values)
        for row, i in enumerate(members):
            columns[i] = b.emit("reshape", [values[row]], shape=records.shape)
    return [columns[i] for i in range(len(defaults))]
