"""Cuts normalised text into pieces, by each of the four algorithms.

Each routine gives the id of each piece, where it ends, and the splits of those into rows.
"""

from __future__ import annotations

from typing import NamedTuple

from headrace.dtypes import FLOAT32, INT32, INT64
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, float32, int32, routine, uint8
from headrace.ir.strings import text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.strings.operands import integer
from headrace.ops.text.characters import claimed_length
from headrace.ops.text.double_array import NOTHING, ROOT
from headrace.ops.text.sentencepiece.model import PAIRS, UNIGRAM, UNUSED, WORDS, Tables
from headrace.ops.text.sentencepiece.normalizing import SPACE_MARK
from headrace.ops.text.sentencepiece.trie import child, descendant, longest_key_end, value_at

_LOW_HALF = 0xFFFFFFFF
_FROZEN = -2  # in place of the node of a user's piece, which is never merged


def _character_end(text: Span[uint8], at: int) -> int:
    return min(at + claimed_length(text[at]), len(text))


class Paths(NamedTuple):
    """For each offset in a text, the best path that ends there: its score and its last piece."""

    scores: Vector[float32]
    starts: Vector[int32]
    ids: Vector[int32]


def new_paths() -> Paths:
    return Paths(Vector(FLOAT32), Vector(INT32), Vector(INT32))


def reset_paths(paths: Paths, length: int) -> None:
    paths.scores.resize(length + 1)
    paths.ids.resize(length + 1, NOTHING)
    paths.starts.clear()
    paths.starts.resize(length + 1, NOTHING)


def offer(paths: Paths, start: int, end: int, piece: int, score: float) -> None:
    if paths.starts[end] == NOTHING or score > float(paths.scores[end]):
        paths.scores[end], paths.starts[end], paths.ids[end] = float32(score), start, piece


def reverse_from(items: Vector[int32], first: int) -> None:
    for i in range((len(items) - first) // 2):
        j = len(items) - 1 - i
        items[first + i], items[j] = items[j], items[first + i]


@routine
def _likeliest(
    spans: Span[int],
    data: Span[uint8],
    trie: Span[int],
    kinds: Span[uint8],
    scores: Span[float],
    unknown_id: int,
    ids: Vector[int32],
    ends: Vector[int32],
    splits: Vector[int],
) -> None:
    """Viterbi's algorithm. Its sums are rounded where the library's are, since that breaks ties."""
    paths = new_paths()
    splits.append(0)
    for span in spans:
        text, start, first = text_of(span, data), 0, len(ids)
        reset_paths(paths, len(text))
        while start < len(text):
            node, following, is_known = ROOT, _character_end(text, start), False
            so_far = paths.scores[start]
            for at in range(start, len(text)):
                node = child(trie, node, text[at])
                if node == NOTHING:
                    break
                piece = value_at(trie, node)
                if piece != NOTHING and kinds[piece] != UNUSED:
                    offer(paths, start, at + 1, piece, scores[piece] + float(so_far))
                    is_known = is_known or at + 1 == following
            if not is_known:
                score = float(float32(scores[unknown_id]) + so_far)
                offer(paths, start, following, unknown_id, score)
            start = following
        while start > 0:
            ids.append(paths.ids[start])
            ends.append(start)
            start = paths.starts[start]
        reverse_from(ids, first)
        reverse_from(ends, first)
        splits.append(len(ids))


def id_of(piece: Span[uint8], reserved: Span[int], ordinary: Span[int], unknown_id: int) -> int:
    found = value_at(reserved, descendant(reserved, ROOT, piece))
    if found == NOTHING:
        found = value_at(ordinary, descendant(ordinary, ROOT, piece))
    return unknown_id if found == NOTHING else found


def _push(heap: Vector[int], word: int) -> None:
    at = len(heap)
    heap.append(word)
    while at > 0 and heap[at - 1 >> 1] > word:
        heap[at] = heap[at - 1 >> 1]
        at = at - 1 >> 1
    heap[at] = word


def _pop_least(heap: Vector[int]) -> int:
    least, word, at = heap[0], heap[len(heap) - 1], 0
    while 2 * at + 2 < len(heap):
        below = 2 * at + 1 + int(heap[2 * at + 2] < heap[2 * at + 1])
        if heap[below] >= word:
            break
        heap[at], at = heap[below], below
    heap[at] = word
    heap.pop()
    return least


class _Merger(NamedTuple):
    """A text is a chain of symbols, each known by its start."""

    trie: Span[int]
    kinds: Span[uint8]
    ranks: Span[int32]
    ends: Vector[int32]
    previous: Vector[int32]
    nodes: Vector[int32]
    """Of each symbol in the trie."""
    merged: Vector[int32]
    """The node of each symbol and the next, if they make a piece."""
    queue: Vector[int]
    """Ranks and starts, of which some are out of date."""
    cuts: Vector[int32]
    """For each unused piece, the length of the left one that it was last made of."""


def _consider(m: _Merger, text: Span[uint8], start: int) -> None:
    """Queues the merge of a symbol with the next, if they make a piece."""
    middle = m.ends[start]
    m.merged[start] = NOTHING
    if middle == len(text) or m.nodes[start] == _FROZEN or m.nodes[middle] == _FROZEN:
        return
    node = descendant(m.trie, m.nodes[start], text[middle : m.ends[middle]])
    piece = value_at(m.trie, node)
    if piece != NOTHING:
        m.merged[start] = node
        _push(m.queue, m.ranks[piece] << 32 | start)
        if m.kinds[piece] == UNUSED:
            m.cuts.resize(len(m.kinds))
            m.cuts[piece] = middle - start


def _merge(m: _Merger, text: Span[uint8], user_trie: Span[int]) -> None:
    m.ends.resize(len(text))
    m.previous.resize(len(text) + 1)
    m.nodes.resize(len(text))
    m.merged.resize(len(text))
    start = 0
    while start < len(text):
        end, node = longest_key_end(user_trie, text, start), _FROZEN
        if end == start:
            end = _character_end(text, start)
            node = descendant(m.trie, ROOT, text[start:end])
        m.ends[start], m.nodes[start], m.previous[end] = end, node, start
        m.merged[start] = NOTHING
        if start > 0:
            _consider(m, text, m.previous[start])
        start = end
    while len(m.queue) > 0:
        word = _pop_least(m.queue)
        start = word & _LOW_HALF
        node, middle = m.merged[start], m.ends[start]
        if node != NOTHING and m.ranks[value_at(m.trie, node)] == word >> 32:
            m.ends[start], m.nodes[start], m.merged[middle] = m.ends[middle], node, NOTHING
            m.previous[m.ends[start]] = start
            if start > 0:
                _consider(m, text, m.previous[start])
            _consider(m, text, start)


@routine
def _merge_pairs(
    spans: Span[int],
    data: Span[uint8],
    user_trie: Span[int],
    reserved: Span[int],
    ordinary: Span[int],
    unknown_id: int,
    kinds: Span[uint8],
    ranks: Span[int32],
    ids: Vector[int32],
    ends: Vector[int32],
    splits: Vector[int],
) -> None:
    m = _Merger(
        ordinary,
        kinds,
        ranks,
        Vector(INT32),
        Vector(INT32),
        Vector(INT32),
        Vector(INT32),
        Vector(INT64),
        Vector(INT32),
    )
    splits.append(0)
    for span in spans:
        text, start = text_of(span, data), 0
        _merge(m, text, user_trie)
        while start < len(text):
            end = m.ends[start]
            piece = id_of(text[start:end], reserved, ordinary, unknown_id)
            if len(m.cuts) > 0 and m.cuts[piece] > 0:  # it is unused, so take it apart again
                middle = start + m.cuts[piece]
                m.ends[start], m.ends[middle] = middle, end
            else:
                ids.append(piece)
                ends.append(end)
                start = end
        splits.append(len(ids))


def starts_with_mark(text: Span[uint8], at: int) -> bool:
    return text[at : min(at + len(SPACE_MARK), len(text))] == SPACE_MARK


@routine
def _words_or_characters(
    spans: Span[int],
    data: Span[uint8],
    user_trie: Span[int],
    reserved: Span[int],
    ordinary: Span[int],
    unknown_id: int,
    wants_words: bool,
    ids: Vector[int32],
    ends: Vector[int32],
    splits: Vector[int],
) -> None:
    splits.append(0)
    for span in spans:
        text, start = text_of(span, data), 0
        while start < len(text):
            end = start if wants_words else longest_key_end(user_trie, text, start)
            if end == start:
                end = _character_end(text, start)
            while wants_words and end < len(text) and not starts_with_mark(text, end):
                end = _character_end(text, end)
            ids.append(id_of(text[start:end], reserved, ordinary, unknown_id))
            ends.append(end)
            start = end
        splits.append(len(ids))


def lookup_tables(b: OpBuilder, model: Tables) -> tuple[Value, Value, Value]:
    """As `id_of` takes them."""
    tries = b.constant(model.reserved_trie), b.constant(model.ordinary_trie)
    return *tries, integer(b, model.unknown_id)


def segmented(b: OpBuilder, model: Tables, spans: Value, data: Value) -> list[Value]:
    if model.algorithm == UNIGRAM:
        tables = map(b.constant, (model.ordinary_trie, model.kinds, model.path_scores))
        return b.routine(_likeliest, spans, data, *tables, integer(b, model.unknown_id))
    operands = spans, data, b.constant(model.user_trie), *lookup_tables(b, model)
    if model.algorithm == PAIRS:
        return b.routine(_merge_pairs, *operands, b.constant(model.kinds), b.constant(model.ranks))
    return b.routine(_words_or_characters, *operands, b.const(model.algorithm == WORDS))
