"""`EncodeProto`: messages from a padded tensor for each field."""

from __future__ import annotations

from collections.abc import Sequence

from headrace.dtypes import INT64, STRING, UINT8
from headrace.errors import InvalidArgumentError
from headrace.formats.descriptors import (
    DELIMITED,
    FIXED32,
    GROUP,
    GROUP_END,
    VARINT,
    ZIGZAG32,
    ZIGZAG64,
    Field,
    fields_of,
)
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, int32, routine, uint8, uint64
from headrace.ir.sizes import Shape
from headrace.ir.strings import span_since, text_of
from headrace.ops.arrays.checks import require_min_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.parsing.protos.sources import message_type_of
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import new_strings, parts
from headrace.ops.words import to_words

_PLAN_WIDTH = 4


def _put_varint(word: int, text: Vector[uint8]) -> None:
    rest = uint64(word)
    while rest >= 0x80:
        text.append(int(rest & 0x7F) | 0x80)
        rest >>= 7
    text.append(int(rest))


def _put_number(word: int, wire_type: int, text: Vector[uint8]) -> None:
    if wire_type == VARINT:
        _put_varint(word, text)
        return
    for byte in range(4 if wire_type == FIXED32 else 8):
        text.append(word >> 8 * byte & 0xFF)


@routine
def _write(
    rows: int,
    counts: Span[int32],
    plan: Span[int],
    widths: Span[int],
    words: Span[int],
    texts: Span[int],
    data: Span[uint8],
    out: Vector[int],
    text: Vector[uint8],
) -> None:
    """For each field in order, `plan` has its column of `counts`, its number, its wire type and
    whether it is packed. Their matrices follow each other in `words` or in `texts`.
    """
    run: Vector[uint8] = Vector(UINT8)
    for row in range(rows):
        start, word_at, text_at = len(text), 0, 0
        for field, width in enumerate(widths):
            entry = plan[_PLAN_WIDTH * field :]
            count, key, wire_type = counts[row * len(widths) + entry[0]], entry[1] << 3, entry[2]
            if count > width:
                raise InvalidArgumentError(f"a size is {count}, but its field has {width} values")
            if wire_type == DELIMITED or wire_type == GROUP:  # noqa: SIM109
                for i in range(count):
                    content = text_of(texts[text_at + row * width + i], data)
                    _put_varint(key | wire_type, text)
                    if wire_type == DELIMITED:
                        _put_varint(len(content), text)
                    text.extend(content)
                    if wire_type == GROUP:
                        _put_varint(key | GROUP_END, text)
                text_at += rows * width
                continue
            run.clear()
            for i in range(count):
                if entry[3] == 0:
                    _put_varint(key | wire_type, run)
                _put_number(words[word_at + row * width + i], wire_type, run)
            if entry[3] != 0 and count != 0:
                _put_varint(key | DELIMITED, text)
                _put_varint(len(run), text)
            for i in range(len(run)):
                text.append(run[i])
            word_at += rows * width
        out.append(span_since(start, text))


def _coded(b: OpBuilder, x: Value, field: Field) -> Value:
    words = to_words(b, b.convert(x, field.dtype))
    return words << 1 ^ words >> 63 if field.coding in (ZIGZAG32, ZIGZAG64) else words


def _shapes(b: OpBuilder, counts: Value, values: list[Value]) -> Shape:
    return counts.shape[:-1]


@lowering("EncodeProto", shapes=_shapes)
def encode(
    b: OpBuilder,
    counts: Value,
    values: list[Value],
    *,
    message_type: str,
    field_names: Sequence[str],
    descriptor_source: bytes,
) -> Value:
    described = message_type_of(b, descriptor_source, message_type)
    fields = fields_of(described, field_names, [x.dtype for x in values])
    batch = require_min_rank(values[0], 2, "each field's tensor").shape[:-1]
    for x in values:
        require_shape(x.shape[:-1], batch, "each field's batch")
    require_shape(counts.shape, (*batch, len(fields)), "sizes")
    order = sorted(range(len(fields)), key=lambda i: fields[i].number)
    plan = [(i, fields[i].number, fields[i].wire_type, fields[i].is_packed) for i in order]
    flat = [(b.reshape(values[i], [values[i].size]), fields[i]) for i in order]
    words = [_coded(b, x, field) for x, field in flat if x.dtype != STRING]
    texts = [x for x, _ in flat if x.dtype == STRING]
    return new_strings(
        b,
        _write,
        batch,
        b.const(counts.size // len(fields), INT64),
        counts,
        b.const(plan, INT64),
        b.from_sizes([values[i].shape[-1] for i in order], INT64),
        b.concat(words or [b.zeros([0], INT64)]),
        *parts(b, b.concat(texts or [b.zeros([0], STRING)])),
    )
