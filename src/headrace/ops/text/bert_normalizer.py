"""The fast BERT normaliser, whose model is a trie from characters to their replacements."""

from __future__ import annotations

from headrace.dtypes import INT64
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.strings import packed, span_since, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import parts
from headrace.ops.strings.unicode import next_character
from headrace.ops.text.double_array import ROOT, descendant, value_at
from headrace.ops.text.flatbuffers import (
    BYTE,
    BYTES,
    INTEGER,
    INTEGERS,
    require_intact,
    root_fields,
)

_SCHEMA = BYTE, INTEGERS, INTEGER, BYTES
_TRIE, _VALUE_OF_NULL, _REPLACEMENTS = 1, 2, 3
_IS_REPLACED, _LENGTH_BITS = 1 << 30, 6  # between them is where the replacement starts


@routine
def _normalize(
    spans: Span[int],
    data: Span[uint8],
    model: Span[uint8],
    fields: Span[int],
    has_offsets: bool,
    out: Vector[int],
    result: Vector[uint8],
    offsets: Vector[int],
    splits: Vector[int],
) -> None:
    trie, replacements = text_of(fields[_TRIE], model), text_of(fields[_REPLACEMENTS], model)
    require_intact(len(trie) > 0)
    splits.append(0)
    for span in spans:
        text, first, at = text_of(span, data), len(result), 0
        while at < len(text):
            code, end = next_character(text, at)
            written, step = text[at:end], 1
            value = value_at(trie, descendant(trie, ROOT, written))
            value = fields[_VALUE_OF_NULL] if code == 0 else max(value, 0)
            if value & _IS_REPLACED:
                start = (value & _IS_REPLACED - 1) >> _LENGTH_BITS
                length = value & (1 << _LENGTH_BITS) - 1
                require_intact(start + length <= len(replacements))
                written, step = replacements[start : start + length], 0
            for i, byte in enumerate(written):
                result.append(byte)
                if has_offsets:
                    offsets.append(at + i * step)
            at = end
        if has_offsets:
            offsets.append(len(text))
        out.append(span_since(first, result))
        splits.append(len(offsets))


@lowering("FastBertNormalize")
def normalize(b: OpBuilder, x: Value, model: Value, *, get_offsets: bool) -> tuple[Value, ...]:
    require_rank(1, input_values=x)
    operands = *parts(b, x), model, root_fields(b, model, _SCHEMA), b.const(get_offsets)
    shapes = [x.shape, None, None, [x.size + 1]]
    spans, data, offsets, splits = b.routine(_normalize, *operands, shapes=shapes)
    return packed(b, spans, data), offsets if get_offsets else b.zeros([0], INT64), splits
