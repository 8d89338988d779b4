"""`DecodeProtoV2`: chosen fields of messages, each padded to its longest list."""

# ruff: noqa: SIM109 - routines have no `in`

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from headrace.dtypes import INT32, INT64, STRING, DType
from headrace.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError
from headrace.formats.descriptors import (
    DELIMITED,
    FIXED32,
    FIXED64,
    GROUP,
    GROUP_END,
    SIGNED32,
    TRUTH,
    VARINT,
    ZIGZAG32,
    ZIGZAG64,
    Field,
    as_binary,
    fields_of,
)
from headrace.ir import strings
from headrace.ir.core import SIZE_LIMIT, NeedsLibrary, Value
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.sizes import Size
from headrace.ir.strings import span_of, start_of
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import map_elements
from headrace.ops.parsing.protos.sources import message_type_of
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import count_up_to, parts
from headrace.ops.words import from_words, half_word_at

_LOW_HALF = 0xFFFFFFFF
_DEEPEST = 100
_PLAN_WIDTH = 4


def _require(is_sound: bool) -> None:
    if not is_sound:
        raise DataLossError("a message is cut short or damaged")


def _varint(data: Span[uint8], at: int, end: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = shift = 0
    while True:
        _require(at < end and shift < 64)
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def _value(data: Span[uint8], at: int, end: int, wire_type: int) -> tuple[int, int]:
    """The bits of a number or the span of some bytes, and where it ends."""
    if wire_type == FIXED32 or wire_type == FIXED64:
        stop = at + (4 if wire_type == FIXED32 else 8)
        _require(stop <= end)
        high = half_word_at(data, at + 4) if wire_type == FIXED64 else 0
        return half_word_at(data, at) | high << 32, stop
    _require(wire_type == VARINT or wire_type == DELIMITED)
    word, at = _varint(data, at, end)
    if wire_type == VARINT:
        return word, at
    stop = at + (word & _LOW_HALF)
    _require(stop <= end)
    return span_of(at, stop), stop


def _field(data: Span[uint8], at: int, end: int, open_groups: Vector[int]) -> tuple[int, int, int]:
    """Its tag, its value and its end. A group's value is its span, with both tags."""
    start = at
    while True:
        tag, at = _varint(data, at, end)
        tag &= _LOW_HALF
        _require(tag >> 3 != 0)
        if tag & 7 == GROUP:
            open_groups.append(tag)
            _require(len(open_groups) <= _DEEPEST)
        elif tag & 7 == GROUP_END:
            _require(len(open_groups) > 0 and open_groups.pop() == tag - 1)
            if len(open_groups) == 0:
                return tag - 1, span_of(start, at), at
        else:
            word, at = _value(data, at, end, tag & 7)
            if len(open_groups) == 0:
                return tag, word, at


def _decoded(word: int, coding: int, is_packed: bool) -> int:
    if coding == SIGNED32:  # in a packed list, TensorFlow widens it to int64 without its sign
        return word & _LOW_HALF if is_packed else word << 32 >> 32
    if coding == ZIGZAG32:
        return (word & _LOW_HALF) >> 1 ^ -(word & 1)
    if coding == ZIGZAG64:
        return word >> 1 & 0x7FFFFFFFFFFFFFFF ^ -(word & 1)
    return int(word != 0) if coding == TRUTH else word


@routine
def _read(
    messages: Span[int],
    data: Span[uint8],
    numbers: Span[int],
    plan: Span[int],
    counts: Vector[int],
    widths: Vector[int],
    words: Vector[int],
) -> None:
    """For each of the ordered `numbers`, `plan` has the position among the outputs, the wire
    type, the coding, and whether it repeats. `words` has a padded matrix for each output.
    """
    fields = len(numbers)
    open_groups: Vector[int] = Vector(INT64)
    found: Vector[int] = Vector(INT64)  # each value, after its cell of `counts`
    counts.resize(len(messages) * fields, 0)
    widths.resize(fields, 1)
    for row, span in enumerate(messages):
        at, end = start_of(span), start_of(span) + (span >> 32)
        while at < end:
            tag, word, at = _field(data, at, end, open_groups)
            index = count_up_to(numbers, (tag >> 3) - 1)
            if index == fields or numbers[index] != tag >> 3:
                continue
            entry = plan[_PLAN_WIDTH * index :]
            output, wire_type, is_repeated = entry[0], entry[1], entry[3] != 0
            is_packed = tag & 7 == DELIMITED and wire_type != DELIMITED
            if not is_packed and tag & 7 != wire_type:
                continue
            _require(not is_packed or wire_type != GROUP)
            cell, inner, is_pending = row * fields + output, start_of(word), not is_packed
            while is_pending or (is_packed and inner < at):
                if is_packed:
                    word, inner = _value(data, inner, at, wire_type)
                found.append(cell)
                found.append(_decoded(word, entry[2], is_packed))
                counts[cell], is_pending = counts[cell] + 1 if is_repeated else 1, False
            widths[output] = max(widths[output], counts[cell])
    _lay_out(len(messages), found, widths, words)


def _lay_out(rows: int, found: Vector[int], widths: Vector[int], words: Vector[int]) -> None:
    places: Vector[int] = Vector(INT64)
    places.resize(rows * len(widths), 0)
    total = 0
    for output in range(len(widths)):
        for row in range(rows):
            places[row * len(widths) + output] = total
            total += widths[output]
    if total >= SIZE_LIMIT:
        raise ResourceExhaustedError(f"out of memory: the padded fields have {total} elements")
    words.resize(total, 0)
    for i in range(len(found) // 2):
        cell = found[2 * i]
        words[places[cell]] = found[2 * i + 1]
        places[cell] += int(widths[cell % len(widths)] > 1)  # else the last value counts


def _check_format(*, message_format: str) -> None:
    if message_format not in ("binary", "text"):
        raise InvalidArgumentError(f"message_format must be binary or text, not {message_format!r}")


def _shapes(b: OpBuilder, x: Value, *, output_types: Sequence[DType]) -> tuple[Any, ...]:
    return (*x.shape, len(output_types)), [(*x.shape, None)] * len(output_types)


def _tensor(b: OpBuilder, words: Value, data: Value, count: Value, field: Field) -> Value:
    if field.dtype == STRING:
        x = strings.packed(b, words, data, is_compact=False)
    else:
        x = from_words(b, words, field.dtype)
    if field.default == b"" or (field.dtype != STRING and not any(field.default.tobytes())):
        return x
    is_given = b.positions(x.shape, -1) < count[..., None]
    return b.select(is_given, x, b.const(field.default, field.dtype))


@lowering("DecodeProtoV2", validate=_check_format, shapes=_shapes)
def decode(
    b: OpBuilder,
    x: Value,
    *,
    message_type: str,
    field_names: Sequence[str],
    output_types: Sequence[DType],
    descriptor_source: bytes,
    message_format: str,
    sanitize: bool,
) -> tuple[Value, list[Value]]:
    described = message_type_of(b, descriptor_source, message_type)
    fields = fields_of(described, field_names, output_types)
    b.check(b.const(x.size, INT64) > 0, "there must be at least one message")
    if sanitize or message_format == "text":
        if not b.eager:
            raise NeedsLibrary("protobuf parses its messages first")
        is_text = message_format == "text"
        x = b.constant(map_elements(lambda m: as_binary(described, is_text, m), b.array(x)))
    order = sorted(enumerate(fields), key=lambda pair: pair[1].number)
    numbers = b.const([field.number for _, field in order], INT64)
    plan = b.const([(i, f.wire_type, f.coding, f.is_repeated) for i, f in order], INT64)
    spans, data = parts(b, x)
    shapes = [(*x.shape, len(fields)), [len(fields)], None]
    counts, widths, words = b.routine(_read, spans, data, numbers, plan, shapes=shapes)
    counts, start, values = b.convert(counts, INT32), b.const(0, INT64), []
    for i, (field, dtype) in enumerate(zip(fields, output_types)):
        width: Size = b.as_size(widths[i], low=1) if field.is_repeated else 1
        at = start + b.reshape(b.iota(x.size * width, INT64), (*x.shape, width))
        own = b.gather(words, at, in_range=True)
        field = field._replace(dtype=dtype) if field.coding == SIGNED32 else field
        values.append(b.convert(_tensor(b, own, data, counts[..., i], field), dtype))
        start += at.size
    return counts, values
