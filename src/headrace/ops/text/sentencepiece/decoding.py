"""From pieces, or their ids, back to text."""

from __future__ import annotations

from typing import Any

from headrace.dtypes import STRING, UINT8
from headrace.errors import OutOfRangeError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, int32, routine, uint8
from headrace.ir.sizes import Shape
from headrace.ir.strings import packed, span_since, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import check_splits, literal_bytes, new_strings, parts
from headrace.ops.strings.unicode import next_character
from headrace.ops.text.double_array import NOTHING
from headrace.ops.text.sentencepiece import trie
from headrace.ops.text.sentencepiece.encoding import ids_of, like_second, marks
from headrace.ops.text.sentencepiece.model import BYTE, CONTROL, UNKNOWN, tables_of
from headrace.ops.text.sentencepiece.normalizing import REPLACEMENT, SPACE_MARK, normalized
from headrace.ops.text.sentencepiece.segmenting import starts_with_mark


@lowering("SentencepieceIdToStringOp", harmless=True, shapes=like_second)
def pieces_of(b: OpBuilder, handle: Any, ids: Value) -> Value:
    pieces = tables_of(handle).pieces
    is_valid = b.all((ids >= 0) & (ids < len(pieces)))
    b.check(is_valid, f"an id is not in [0, {len(pieces)})", error=OutOfRangeError)
    return b.gather(b.constant(pieces), ids)


def _flush(pending: Vector[uint8], result: Vector[uint8]) -> None:
    """Each byte that is no part of a character is replaced."""
    at = 0
    while at < len(pending):
        code, end = next_character(pending, at)
        if code < 0:
            result.extend(REPLACEMENT)
            end = at + 1
        else:
            for i in range(at, end):
                result.append(pending[i])
        at = end
    pending.clear()


def _add_unescaped(piece: Span[uint8], drops_space: bool, result: Vector[uint8]) -> None:
    at = 0
    while at < len(piece):
        if piece[at] == SPACE_MARK[0] and starts_with_mark(piece, at):
            if at > 0 or not drops_space:
                result.append(ord(" "))
            at += len(SPACE_MARK)
        else:
            result.append(piece[at])
            at += 1


def _digit(byte: int) -> int:
    return byte - ord("0") if byte <= ord("9") else byte - ord("A") + 10


@routine
def _decode(
    ids: Span[int32],
    spans: Span[int],
    data: Span[uint8],
    splits: Span[int],
    model_spans: Span[int],
    model_data: Span[uint8],
    kinds: Span[uint8],
    unknown_surface: Span[uint8],
    drops_first_space: bool,
    first_id: int,
    last_id: int,
    is_reversed: bool,
    out: Vector[int],
    result: Vector[uint8],
) -> None:
    check_splits(splits, len(ids))
    pending: Vector[uint8] = Vector(UINT8)
    for row in range(1, len(splits)):
        first, before, after = len(result), splits[row - 1] - 1, splits[row]
        for step in range(after - before + 1 if len(ids) else 0):
            i = after - step if is_reversed else before + step
            number = first_id if i == before else last_id if i == after else ids[i]
            if number == NOTHING:
                continue
            piece = text_of(model_spans[number], model_data)
            if kinds[number] == BYTE:  # as in <0x0A>
                pending.append(_digit(piece[3]) << 4 | _digit(piece[4]))
                continue
            _flush(pending, result)
            if kinds[number] == UNKNOWN:
                given = text_of(spans[i], data)
                result.extend(unknown_surface if given == piece else given)
            elif kinds[number] != CONTROL:
                _add_unescaped(piece, drops_first_space and len(result) == first, result)
        _flush(pending, result)
        out.append(span_since(first, result))


def _shape(b: OpBuilder, handle: Any, tokens: Value, splits: Value, *options: Value) -> Shape:
    return (sizes.maximum(splits.size - 1, 0),)


@lowering("SentencepieceDetokenizeOp", harmless=True, shapes=_shape)
def detokenize(b: OpBuilder, handle: Any, tokens: Value, splits: Value, *options: Value) -> Value:
    model, shape = tables_of(handle), _shape(b, handle, tokens, splits)
    if tokens.dtype == STRING:
        ids, pieces = ids_of(b, handle, tokens), tokens
    else:
        ids, pieces = tokens, pieces_of(b, handle, tokens)
    spec, surface = model.message.normalizer, model.trainer.unknown_surface.partition(b"\0")[0]
    tables = *parts(b, b.constant(model.pieces)), b.constant(model.kinds), literal_bytes(b, surface)
    style = b.const(spec.adds_space or spec.trims_spaces), *marks(b, model, *options)
    text = new_strings(b, _decode, shape, ids, *parts(b, pieces), splits, *tables, *style)
    if not model.message.denormalizer.rules:
        return text
    spans, data, _ = normalized(b, text, model.message.denormalizer, b.constant(trie.build({})))
    return packed(b, spans, data)
