"""WordPiece in linear time (Song and others, "Fast WordPiece Tokenization").

The model is a trie of the vocabulary. Where the text cannot go on from a node, the node says which
pieces are settled, and from which other node to try. A model may also split text into words.
"""

from __future__ import annotations

from typing import NamedTuple

from headrace.errors import FailedPreconditionError, OutOfRangeError
from headrace.ir import sizes, strings
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, int32, routine, uint8
from headrace.ir.strings import span_since, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import check_splits, new_strings, parts
from headrace.ops.strings.unicode import next_character
from headrace.ops.text import characters
from headrace.ops.text.characters import ORDINARY, PUNCTUATION, SPACE, entry_of
from headrace.ops.text.double_array import NOTHING, ROOT, descendant, value_at
from headrace.ops.text.flatbuffers import (
    BYTE,
    BYTES,
    INTEGER,
    INTEGERS,
    PAIRS,
    STRINGS,
    integer_at,
    require_intact,
    root_fields,
    string_in,
)
from headrace.ops.text.wordpiece import IS_SUFFIX, IS_UNKNOWN, Pieces, add_piece, keep_pieces, spell

_SCHEMA = (
    *(INTEGERS, PAIRS, INTEGERS, INTEGER, INTEGER, BYTES, BYTES, INTEGER, INTEGERS, INTEGER),
    *(BYTE, BYTE, STRINGS, BYTES),
)
_TRIE, _FAILURES, _SETTLED, _SUFFIX_ROOT, _MOST_BYTES, _INDICATOR, _UNKNOWN = range(7)
_UNKNOWN_ID, _INDICATOR_PIECES, _PUNCTUATION_LINK, _SPLITS_WORDS = range(7, 11)
_CAN_DETOKENIZE, _VOCABULARY, _ARE_SUFFIXES = range(11, 14)
_ID_BITS = 22  # a piece is its length less one in a byte, its id, and a bit for a suffix


class _Tokenizer(NamedTuple):
    trie: Span[uint8]
    failures: Span[uint8]
    """For each node the one to go on from, and where the pieces that it settles are."""
    settled: Span[uint8]
    indicator_pieces: Span[uint8]
    fields: Span[int]
    kinds: Span[int32]
    ids: Vector[int]
    pieces: Pieces


def _id_of(piece: int) -> int:
    return piece >> 8 & (1 << _ID_BITS) - 1


def _add(t: _Tokenizer, piece: int, word: int, start: int, read: int) -> int:
    """Of the word that starts at `word`, and is read up to `read`. Says where the piece ends."""
    end = start + (piece & 0xFF) + 1
    if start == word and piece >> 8 + _ID_BITS != 0:  # the word itself starts like a suffix
        end += t.fields[_INDICATOR] >> 32
    require_intact(end <= read)  # which also ends a cycle of failures
    is_unknown = _id_of(piece) == t.fields[_UNKNOWN_ID]
    flags = (IS_SUFFIX if start > word else 0) | (IS_UNKNOWN if is_unknown else 0)
    t.ids.append(_id_of(piece))
    add_piece(t.pieces, start, end, flags)
    return end


def _fail(t: _Tokenizer, node: int, word: int, done: int, read: int) -> tuple[int, int]:
    """Adds the pieces that the node settles. Gives the next node, and where they end."""
    link, piece = integer_at(t.failures, 8 * node), value_at(t.trie, node)
    if piece != NOTHING:
        return link, _add(t, piece, word, done, read)
    if link != NOTHING:
        run = integer_at(t.failures, 8 * node + 4) & 0xFFFFFFFF
        for i in range(run >> 8, (run >> 8) + (run & 0xFF) + 1):
            done = _add(t, integer_at(t.settled, 4 * i), word, done, read)
    return link, done


def _finish(t: _Tokenizer, node: int, word: int, done: int, end: int) -> bool:
    """Adds the word's last pieces, or says that it is unknown."""
    if node == ROOT:
        return True
    if node == t.fields[_SUFFIX_ROOT] and done == word:  # the word is the suffix indicator
        for at in range(0, len(t.indicator_pieces), 4):
            piece = integer_at(t.indicator_pieces, at)
            if len(t.indicator_pieces) == 4 and _id_of(piece) == t.fields[_UNKNOWN_ID]:
                return False
            done = _add(t, piece, word, done, end)
    while node != t.fields[_SUFFIX_ROOT] and node != t.fields[_PUNCTUATION_LINK]:
        node, done = _fail(t, node, word, done, end)
        if node == NOTHING:
            return False
    return True


def _rest_of_word(t: _Tokenizer, text: Span[uint8], at: int) -> tuple[int, int]:
    """Where it ends, and where the next one may start."""
    while at < len(text):
        code, end = next_character(text, at)
        kind = entry_of(t.kinds, code)
        if kind != ORDINARY:
            return at, end if kind == SPACE else at
        at = end
    return at, at


def _add_text(t: _Tokenizer, text: Span[uint8]) -> None:
    splits_words, at, code, previous = t.fields[_SPLITS_WORDS] != 0, 0, 0, 0
    while at < len(text):
        word = done = end = at
        node, first = ROOT, len(t.ids)
        while at < len(text):
            previous, end, following = code, at + 1, NOTHING
            if splits_words:
                code, end = next_character(text, at)
            while end - word <= t.fields[_MOST_BYTES]:
                following = descendant(t.trie, node, text[at:end])
                if following != NOTHING:
                    break
                link, done = _fail(t, node, word, done, at)
                if link == NOTHING:
                    break
                node = link
            if following == NOTHING:
                break
            node, at = following, end
        kind, word_end, is_known = entry_of(t.kinds, code), at, False
        if at == len(text):
            is_known = _finish(t, node, word, done, at)
        elif not splits_words:
            word_end = at = len(text)
        elif kind == ORDINARY and (at == 0 or entry_of(t.kinds, previous) != PUNCTUATION):
            word_end, at = _rest_of_word(t, text, end)
        elif at > word:
            is_known = _finish(t, node, word, done, at)
            at = end if kind == SPACE else at
        else:
            is_known = kind == SPACE
            word_end = at = end
        if not is_known:
            t.ids.resize(first)
            t.ids.append(t.fields[_UNKNOWN_ID])
            keep_pieces(t.pieces, first)
            add_piece(t.pieces, word, word_end, IS_UNKNOWN)


@routine
def _cut(
    spans: Span[int],
    data: Span[uint8],
    model: Span[uint8],
    fields: Span[int],
    kinds: Span[int32],
    splits: Vector[int],
    ids: Vector[int],
    starts: Vector[int],
    ends: Vector[int],
    flags: Vector[uint8],
) -> None:
    t = _Tokenizer(
        text_of(fields[_TRIE], model),
        text_of(fields[_FAILURES], model),
        text_of(fields[_SETTLED], model),
        text_of(fields[_INDICATOR_PIECES], model),
        fields,
        kinds,
        ids,
        Pieces(starts, ends, flags),
    )
    splits.append(0)
    for span in spans:
        _add_text(t, text_of(span, data))
        splits.append(len(ids))


@lowering("FastWordpieceTokenizeWithOffsets")
def tokenize(b: OpBuilder, x: Value, model: Value) -> tuple[Value, ...]:
    require_rank(1, input_values=x)
    fields, kinds = root_fields(b, model, _SCHEMA), b.constant(characters.load("kinds"))
    splits, ids, starts, ends, flags = b.routine(
        _cut, *parts(b, x), model, fields, kinds, shapes=[[x.size + 1]]
    )
    marks = (b.routine(strings.copy_texts, fields[i], model)[1] for i in (_INDICATOR, _UNKNOWN))
    pieces = new_strings(b, spell, ids.shape, *parts(b, x), splits, starts, ends, flags, *marks)
    return pieces, ids, splits, b.shaped(starts, ids.shape), b.shaped(ends, ids.shape)


@routine
def _join(
    ids: Span[int32],
    splits: Span[int],
    model: Span[uint8],
    fields: Span[int],
    out: Vector[int],
    result: Vector[uint8],
) -> None:
    check_splits(splits, len(ids))
    if len(splits) > 1 and not fields[_CAN_DETOKENIZE]:
        raise FailedPreconditionError("the tokeniser was built without support_detokenization")
    are_suffixes = text_of(fields[_ARE_SUFFIXES], model)
    count = min(len(text_of(fields[_VOCABULARY], model)) // 4, len(are_suffixes))
    for row in range(1, len(splits)):
        first = len(result)
        for i, number in enumerate(ids[splits[row - 1] : splits[row]]):
            if not 0 <= number < count:
                raise OutOfRangeError(f"the id {number} is not in [0, {count})")
            if i == 0 and are_suffixes[number] != 0:
                result.extend(text_of(fields[_INDICATOR], model))
            elif i > 0 and are_suffixes[number] == 0:
                result.append(ord(" "))
            result.extend(text_of(string_in(model, fields[_VOCABULARY], number), model))
        out.append(span_since(first, result))


@lowering("TFText>FastWordpieceDetokenize")
def detokenize(b: OpBuilder, ids: Value, splits: Value, model: Value) -> Value:
    require_rank(1, input_values=ids, input_row_splits=splits)
    shape = [sizes.maximum(splits.size - 1, 0)]
    return new_strings(b, _join, shape, ids, splits, model, root_fields(b, model, _SCHEMA))
