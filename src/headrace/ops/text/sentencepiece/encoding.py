"""From text to pieces, and from single pieces to their ids."""

from __future__ import annotations

from typing import Any, NamedTuple

from headrace.dtypes import INT32, INT64, STRING, DType
from headrace.errors import InvalidArgumentError, OpInternalError
from headrace.ir.core import NeedsLibrary, Value
from headrace.ir.routine import Span, Vector, int32, routine, uint8
from headrace.ir.sizes import Shape, Size
from headrace.ir.strings import packed, span_of, start_of, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import integer, parts
from headrace.ops.text.double_array import NOTHING
from headrace.ops.text.sentencepiece.model import CONTROL, Tables, tables_of
from headrace.ops.text.sentencepiece.normalizing import normalized
from headrace.ops.text.sentencepiece.segmenting import id_of, lookup_tables, reverse_from, segmented


class _Tokens(NamedTuple):
    ids: Vector[int32]
    starts: Vector[int32]
    ends: Vector[int32]
    """In the normalised string."""


def _add(tokens: _Tokens, piece: int, start: int, end: int) -> None:
    tokens.ids.append(piece)
    tokens.starts.append(start)
    tokens.ends.append(end)


@routine
def _assemble(
    spans: Span[int],
    data: Span[uint8],
    origins: Span[int32],
    pieces: Span[int32],
    piece_ends: Span[int32],
    piece_splits: Span[int],
    sources: Span[int],
    kinds: Span[uint8],
    byte_ids: Span[int32],
    unknown_id: int,
    first_id: int,
    last_id: int,
    is_reversed: bool,
    ids: Vector[int32],
    surfaces: Vector[int],
    starts: Vector[int32],
    ends: Vector[int32],
    splits: Vector[int],
) -> None:
    """Joins unknown pieces or spells them in bytes, adds the marks, and maps the offsets back."""
    tokens = _Tokens(ids, starts, ends)
    splits.append(0)
    for row, source in enumerate(sources):
        text, first, start = text_of(spans[source], data), len(ids), 0
        if first_id != NOTHING:
            _add(tokens, first_id, NOTHING, NOTHING)
        for i in range(piece_splits[row], piece_splits[row + 1]):
            piece, end = pieces[i], piece_ends[i]
            if kinds[piece] == CONTROL or end > len(text):
                raise OpInternalError(f"string {source} cannot be spelt with the model's pieces")
            if piece != unknown_id:
                _add(tokens, piece, start, end)
            elif len(byte_ids) > 0:
                for at in range(start, end):
                    _add(tokens, byte_ids[text[at]], start, end if at == end - 1 else start)
            elif start > 0 and pieces[i - 1] == unknown_id:
                ends[len(ends) - 1] = end
            else:
                _add(tokens, piece, start, end)
            start = end
        if last_id != NOTHING:
            _add(tokens, last_id, NOTHING, NOTHING)
        if is_reversed:
            reverse_from(ids, first)
            reverse_from(starts, first)
            reverse_from(ends, first)
        offset = start_of(spans[source])
        for i in range(first, len(ids)):
            if starts[i] == NOTHING:
                surfaces.append(0)
                starts[i], ends[i] = 0, 0
            else:
                surfaces.append(offset + span_of(starts[i], ends[i]))
                starts[i] = origins[offset + source + starts[i]]
                ends[i] = origins[offset + source + ends[i]]
        splits.append(len(ids))


def marks(
    b: OpBuilder, model: Tables, add_bos: Value, add_eos: Value, reverse: Value
) -> list[Value]:
    """The ids to put first and last, or NOTHING, and whether to reverse."""
    require_rank(0, add_bos=add_bos, add_eos=add_eos, reverse=reverse)
    found, pieces = [], (model.trainer.start_piece or b"<s>", model.trainer.end_piece or b"</s>")
    for is_wanted, piece, where in zip((add_bos, add_eos), pieces, ("start", "end")):
        if model.id_of(piece) == model.unknown_id:
            b.check(~is_wanted, f"the model has no piece for the {where}", error=OpInternalError)
        found.append(b.select(is_wanted, integer(b, model.id_of(piece)), NOTHING))
    return [*found, reverse]


def _shapes(
    b: OpBuilder, handle: Any, x: Value, *options: Value, return_nbest: bool
) -> tuple[list[Size | None], ...]:
    return [None], [None if return_nbest else x.size + 1], [None], [None]


@lowering(
    "SentencepieceTokenizeOp", "SentencepieceTokenizeWithOffsetsOp", harmless=True, shapes=_shapes
)
def tokenize(
    b: OpBuilder,
    handle: Any,
    x: Value,
    nbest_size: Value,
    alpha: Value,
    *options: Value,
    out_type: DType,
    Tsplits: DType,
    return_nbest: bool,
) -> tuple[Value, ...]:
    model, count = tables_of(handle), b.peek(nbest_size)
    is_plain = not return_nbest and count is not None and all(n in (0, 1) for n in count.flat)
    if not (is_plain or b.eager):
        raise NeedsLibrary("it may sample, or rank alternatives")
    if return_nbest and (count is None or count.ndim or count < 1):
        raise InvalidArgumentError("with return_nbest, nbest_size must be a scalar of at least 1")
    style = marks(b, model, *options)
    spec, is_suffix = model.message.normalizer, model.trainer.space_is_suffix
    spans, data, origins = normalized(
        b, x, spec, b.constant(model.user_trie), space_is_suffix=is_suffix
    )
    if is_plain:
        pieces = [*segmented(b, model, spans, data), b.iota(x.size, INT64)]
    else:
        from headrace.ops.text.sentencepiece import alternatives

        given = map(b.unwrap, (packed(b, spans, data), nbest_size, None if return_nbest else alpha))
        pieces = [*map(b.constant, alternatives.segmented(model, *given))]
    tables = b.constant(model.kinds), b.constant(model.byte_ids), integer(b, model.unknown_id)
    tokens, surfaces, *offsets, splits = b.routine(
        _assemble, spans, data, origins, *pieces, *tables, *style
    )
    if out_type == STRING:
        unknown = packed(b, b.shaped(surfaces, tokens.shape), data, is_compact=False)
        known = b.gather(b.constant(model.pieces), tokens)
        tokens = b.select(b.equal(tokens, model.unknown_id), unknown, known)
    splits = b.convert(b.shaped(splits, [pieces[-1].size + 1]), Tsplits)
    return tokens, splits, *(b.convert(b.shaped(each, tokens.shape), INT64) for each in offsets)


@routine
def _look_up(
    spans: Span[int],
    data: Span[uint8],
    reserved: Span[int],
    ordinary: Span[int],
    unknown_id: int,
    ids: Vector[int32],
) -> None:
    for span in spans:
        ids.append(id_of(text_of(span, data), reserved, ordinary, unknown_id))


def like_second(b: OpBuilder, handle: Any, x: Value) -> Shape:
    return x.shape


@lowering("SentencepieceStringToIdOp", harmless=True, shapes=like_second)
def ids_of(b: OpBuilder, handle: Any, pieces: Value) -> Value:
    tables = lookup_tables(b, tables_of(handle))
    return b.routine(_look_up, *parts(b, pieces), *tables, shapes=[pieces.shape])[0]


@lowering("SentencepieceVocabSizeOp", harmless=True, shapes=lambda b, handle: ())
def vocabulary_size(b: OpBuilder, handle: Any) -> Value:
    return b.const(len(tables_of(handle).pieces), INT32)
