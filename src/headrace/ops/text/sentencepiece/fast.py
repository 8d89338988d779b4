"""The "fast" SentencePiece: always a unigram model over bytes, with simpler rules for spaces."""

from __future__ import annotations

from headrace.dtypes import INT32, UINT8, DType
from headrace.errors import InvalidArgumentError, OpInternalError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, float32_from_bits, int32, routine, uint8
from headrace.ir.strings import span_since, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import check_splits, new_strings, parts
from headrace.ops.text.double_array import NOTHING, ROOT, child, longest_key, up_to_null, value_at
from headrace.ops.text.flatbuffers import (
    BYTE,
    BYTES,
    INTEGER,
    INTEGERS,
    STRINGS,
    WRAPPED_INTEGERS,
    integer_at,
    root_fields,
    string_in,
)
from headrace.ops.text.sentencepiece.normalizing import SPACE_MARK
from headrace.ops.text.sentencepiece.segmenting import (
    Paths,
    new_paths,
    offer,
    reset_paths,
    reverse_from,
)

_ENCODER = BYTE, *[INTEGER] * 5, WRAPPED_INTEGERS, INTEGERS, *[BYTE] * 3, WRAPPED_INTEGERS, BYTES
_VERSION, _FIRST_ID, _LAST_ID, _UNKNOWN_ID, _UNKNOWN_SCORE, _ID_OFFSET, _PIECES, _SCORES = range(8)
_TRIMS_SPACES, _ADDS_SPACE, _ESCAPES_SPACES, _RULES, _RESULTS = range(8, 13)

_DECODER = BYTE, INTEGER, STRINGS, WRAPPED_INTEGERS, BYTES, BYTE
_DECODER_ID_OFFSET, _TEXTS, _DROPS_SPACE = 1, 2, 5


def _check_version(fields: Span[int]) -> None:
    if fields[_VERSION] != 0:
        raise OpInternalError(f"the tokeniser's model has the unknown version {fields[_VERSION]}")


def _is_space(byte: int) -> bool:
    return byte == ord(" ") or byte == ord("\t") or byte == ord("\n") or byte == ord("\r")


def _apply_rules(
    text: Span[uint8], rules: Span[uint8], results: Span[uint8], out: Vector[uint8]
) -> None:
    out.clear()
    at = 0
    while at < len(text):
        value, end = longest_key(rules, text, at)
        if 0 <= value < len(results):
            out.extend(up_to_null(results, value))
            at = end
        else:
            out.append(text[at])
            at += 1


def _tidy_spaces(text: Span[uint8], trims: bool, escapes: bool, out: Vector[uint8]) -> None:
    out.clear()
    at = 0
    while at < len(text):
        byte, at = text[at], at + 1
        while trims and _is_space(byte) and at < len(text) and _is_space(text[at]):
            byte, at = ord(" "), at + 1
        if _is_space(byte) and trims and at == len(text):
            break
        if _is_space(byte) and escapes:
            out.extend(SPACE_MARK)
        else:
            out.append(byte)


def _search(text: Span[uint8], model: Span[uint8], fields: Span[int], paths: Paths) -> None:
    trie, scores = text_of(fields[_PIECES], model), text_of(fields[_SCORES], model)
    unknown_id, unknown_score = fields[_UNKNOWN_ID], float32_from_bits(fields[_UNKNOWN_SCORE])
    reset_paths(paths, len(text))
    for start in range(len(text)):
        if start > 0 and paths.starts[start] == NOTHING:
            continue
        node, so_far = ROOT, paths.scores[start]
        if unknown_id >= 0:  # a run of unknown bytes is one piece
            run = paths.starts[start] if paths.ids[start] == unknown_id else start
            offer(paths, run, start + 1, unknown_id, float(so_far + unknown_score))
        for at in range(start, len(text)):
            node = child(trie, node, text[at])
            if node == NOTHING:
                break
            piece = value_at(trie, node)
            if 0 <= piece < len(scores) >> 2:
                score = so_far + float32_from_bits(integer_at(scores, 4 * piece))
                offer(paths, start, at + 1, piece, float(score))


@routine
def _encode(
    spans: Span[int],
    data: Span[uint8],
    model: Span[uint8],
    fields: Span[int],
    adds_first: bool,
    adds_last: bool,
    is_reversed: bool,
    ids: Vector[int32],
    splits: Vector[int],
) -> None:
    _check_version(fields)
    text: Vector[uint8] = Vector(UINT8)
    rewritten: Vector[uint8] = Vector(UINT8)
    paths = new_paths()
    splits.append(0)
    for span in spans:
        text.clear()
        text.resize(int(fields[_ADDS_SPACE] != 0 and span >> 32 > 0), ord(" "))
        text.extend(text_of(span, data))
        rules, results = text_of(fields[_RULES], model), text_of(fields[_RESULTS], model)
        _apply_rules(text, rules, results, rewritten)
        _tidy_spaces(rewritten, fields[_TRIMS_SPACES] != 0, fields[_ESCAPES_SPACES] != 0, text)
        _search(text, model, fields, paths)
        first, end = len(ids), len(text)
        if adds_last:
            ids.append(fields[_LAST_ID])
        while paths.starts[end] != NOTHING:
            piece, end = paths.ids[end], paths.starts[end]
            ids.append(piece if piece == fields[_UNKNOWN_ID] else piece + fields[_ID_OFFSET])
        if adds_first:
            ids.append(fields[_FIRST_ID])
        if not is_reversed:
            reverse_from(ids, first)
        splits.append(len(ids))


@lowering("TFText>FastSentencepieceTokenize")
def tokenize(
    b: OpBuilder,
    model: Value,
    x: Value,
    nbest_size: Value,
    alpha: Value,
    add_bos: Value,
    add_eos: Value,
    reverse: Value,
    *,
    out_type: DType,
    Tsplits: DType,
) -> tuple[Value, Value]:
    """It never samples."""
    require_rank(0, add_bos=add_bos, add_eos=add_eos, reverse=reverse)
    if out_type != INT32:
        raise InvalidArgumentError("this tokeniser gives only ids")
    fields = root_fields(b, model, _ENCODER, {_UNKNOWN_ID: NOTHING})
    operands = *parts(b, x), model, fields, add_bos, add_eos, reverse
    ids, splits = b.routine(_encode, *operands, shapes=[None, [x.size + 1]])
    return ids, b.convert(splits, Tsplits)


@routine
def _decode(
    ids: Span[int32],
    splits: Span[int],
    model: Span[uint8],
    fields: Span[int],
    out: Vector[int],
    result: Vector[uint8],
) -> None:
    _check_version(fields)
    check_splits(splits, len(ids))
    for row in range(1, len(splits)):
        first = len(result)
        for i, given in enumerate(ids[splits[row - 1] : splits[row]]):
            number = given - fields[_DECODER_ID_OFFSET]
            if not 0 <= number < len(text_of(fields[_TEXTS], model)) >> 2:
                raise OpInternalError(f"no piece has the id {given}")
            piece = text_of(string_in(model, fields[_TEXTS], number), model)
            drops = i == 0 and fields[_DROPS_SPACE] != 0 and len(piece) > 0 and piece[0] == ord(" ")
            result.extend(up_to_null(piece, int(drops)))
        out.append(span_since(first, result))


@lowering("TFText>FastSentencepieceDetokenize")
def detokenize(b: OpBuilder, model: Value, ids: Value, splits: Value) -> Value:
    shape = [sizes.maximum(splits.size - 1, 0)]
    return new_strings(b, _decode, shape, ids, splits, model, root_fields(b, model, _DECODER))
