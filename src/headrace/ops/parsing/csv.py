"""Comma-separated records."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.host_arrays import elements, vector
from headrace.ops.registry import host_kernel
from headrace.ops.strings.numbers import string_to_number

_QUOTED = re.compile(rb'"((?:[^"]|"")*+)"')


def _check_attrs(
    *, field_delim: bytes, select_cols: Sequence[int], OUT_TYPE: Sequence[int]
) -> None:
    if len(field_delim) != 1:
        raise InvalidArgumentError(f"field_delim must be one byte, not {field_delim!r}")
    if select_cols and len(select_cols) != len(OUT_TYPE):
        raise InvalidArgumentError("select_cols must name one column for each output")
    if any(left >= right for left, right in itertools.pairwise([-1, *select_cols])):
        raise InvalidArgumentError("select_cols must increase, and none may be negative")


def _fields(record: bytes, delimiter: bytes, quoting: bool) -> Iterator[bytes]:
    """Lazily, since what follows the last selected column need not be well-formed."""
    position = 0
    while position < len(record):
        if record[position] in b"\r\n":
            position += 1
            continue
        if quoting and (quoted := _QUOTED.match(record, position)):
            field, end = quoted[1].replace(b'""', b'"'), quoted.end()
            if record[end : end + 1] not in (b"", delimiter):
                raise InvalidArgumentError(f"text follows a closing quote in {record[:100]!r}")
        else:
            end = record.find(delimiter, position)
            end = len(record) if end < 0 else end
            field = record[position:end]
            if _needs_care(field, quoting):
                raise InvalidArgumentError(f"a stray quote or line break is in {record[:100]!r}")
        yield field
        position = end + 1
    if record.endswith(delimiter):
        yield b""


def _needs_care(text: bytes, quoting: bool) -> bool:
    return b"\n" in text or b"\r" in text or (quoting and b'"' in text)


def _column(
    b: OpBuilder, fields: Sequence[bytes], default: Array, na_value: bytes, index: int
) -> Array:
    if default.ndim > 1 or default.size > 1:
        raise InvalidArgumentError(f"field {index} has more than one default value")
    if all(fields) and na_value not in fields:
        if default.dtype == dtypes.STRING:
            return vector(fields)
        numbers: Array = b.unwrap(
            string_to_number(b, b.wrap(vector(fields)), out_type=default.dtype)
        )
        return numbers
    if not default.size:
        raise InvalidArgumentError(f"field {index} is required, but a record lacks it")
    present = [field not in (b"", na_value) for field in fields]
    column = default.repeat(len(fields))
    column[present] = _column(b, [*itertools.compress(fields, present)], default, na_value, index)
    return column


@host_kernel("DecodeCSV", validate=_check_attrs)
def decode_csv(
    context: Context,
    records: Array,
    defaults: list[Array],
    *,
    field_delim: bytes,
    use_quote_delim: bool,
    na_value: bytes,
    select_cols: Sequence[int],
) -> list[Array]:
    texts, limit = elements(records), select_cols[-1] + 1 if select_cols else None
    all_plain = not _needs_care(b"".join(texts), use_quote_delim)
    rows = [
        text.split(field_delim)[:limit]
        if text and (all_plain or not _needs_care(text, use_quote_delim))
        else list(itertools.islice(_fields(text, field_delim, use_quote_delim), limit))
        for text in texts
    ]
    width = limit or len(defaults)
    if wrong := set(map(len, rows)) - {width}:
        raise InvalidArgumentError(f"expected {width} fields, but a record has {wrong.pop()}")
    b, columns = OpBuilder(context), list(zip(*rows))
    return [
        _column(b, columns[index] if rows else (), default, na_value, index).reshape(records.shape)
        for index, default in zip(select_cols or range(width), defaults)
    ]
