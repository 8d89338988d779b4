"""WordPiece: each word is cut into the longest pieces that a table holds, from the left."""

from __future__ import annotations

from typing import Any, NamedTuple

from headrace.dtypes import INT64, STRING
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.sizes import Size
from headrace.ir.strings import span_since, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import integer, literal_bytes, new_strings, parts
from headrace.ops.strings.unicode import next_character
from headrace.ops.tables.layout import Prefixes, set_prefixes, value_of_prefix
from headrace.ops.tables.lookup import table_of
from headrace.ops.tables.storage import NativeTable

IS_SUFFIX, IS_UNKNOWN = 1, 2
_ABSENT = -1  # also where the table holds it


class Pieces(NamedTuple):
    starts: Vector[int]
    ends: Vector[int]
    flags: Vector[uint8]


def add_piece(pieces: Pieces, start: int, end: int, flags: int) -> None:
    pieces.starts.append(start)
    pieces.ends.append(end)
    pieces.flags.append(flags)


def keep_pieces(pieces: Pieces, count: int) -> None:
    pieces.starts.resize(count)
    pieces.ends.resize(count)
    pieces.flags.resize(count)


@routine
def spell(
    spans: Span[int],
    data: Span[uint8],
    splits: Span[int],
    starts: Span[int],
    ends: Span[int],
    flags: Span[uint8],
    indicator: Span[uint8],
    unknown: Span[uint8],
    out: Vector[int],
    result: Vector[uint8],
) -> None:
    for row, span in enumerate(spans):
        text = text_of(span, data)
        for i in range(splits[row], splits[row + 1]):
            first = len(result)
            if flags[i] & IS_SUFFIX:
                result.extend(indicator)
            result.extend(unknown if flags[i] & IS_UNKNOWN else text[starts[i] : ends[i]])
            out.append(span_since(first, result))


@routine
def _cut(
    spans: Span[int],
    data: Span[uint8],
    table: Span[int],
    indicator: Span[uint8],
    unknown: Span[uint8],
    unknown_flags: int,
    most_bytes: int,
    most_characters: int,
    splits_unknown: bool,
    splits: Vector[int],
    starts: Vector[int],
    ends: Vector[int],
    flags: Vector[uint8],
) -> None:
    pieces, prefixes = Pieces(starts, ends, flags), Prefixes(Vector(INT64), Vector(INT64))
    bounds: Vector[int] = Vector(INT64)
    splits.append(0)
    for span in spans:
        word, first, at = text_of(span, data), len(starts), 0
        if len(word) > most_bytes:
            # TensorFlow Text gives the length of the unknown token as the end.
            add_piece(pieces, 0, len(unknown) if unknown_flags else len(word), unknown_flags)
            at = len(word)
        while at < len(word):
            bounds.clear()
            end = at
            while end < len(word) and (most_characters <= 0 or len(bounds) < most_characters):
                end = next_character(word, end)[1]
                bounds.append(end)
            head, is_found = indicator[: len(indicator) if at else 0], False
            set_prefixes(prefixes, table, head, word[at:end])
            while len(bounds) > 0 and not is_found:
                end = bounds.pop()
                length = len(head) + end - at
                is_found = value_of_prefix(prefixes, table, length, _ABSENT) != _ABSENT
            if not (is_found or splits_unknown):
                keep_pieces(pieces, first)
                at, end = 0, len(word)
            add_piece(
                pieces, at, end, (IS_SUFFIX if at else 0) | (0 if is_found else unknown_flags)
            )
            at = end
        splits.append(len(starts))


def _shapes(
    b: OpBuilder, words: Value, table: Any, *, output_row_partition_type: str
) -> tuple[list[Size | None], ...]:
    return [None], [words.size + (output_row_partition_type == "row_splits")], [None], [None]


@lowering("WordpieceTokenizeWithOffsets", harmless=True, shapes=_shapes)
def tokenize(
    b: OpBuilder,
    words: Value,
    table: Any,
    *,
    suffix_indicator: bytes,
    max_bytes_per_word: int,
    max_chars_per_token: int,
    use_unknown_token: bool,
    unknown_token: bytes,
    split_unknown_characters: bool,
    output_row_partition_type: str,
) -> tuple[Value, ...]:
    if not isinstance(table_of(table), NativeTable):
        raise UnimplementedError("its vocabulary is in a table that only TensorFlow can read")
    table.require_dtypes(STRING, INT64)
    if table.key_shape or table.value_shape:
        raise InvalidArgumentError("the vocabulary must map single strings to single ids")
    marks = literal_bytes(b, suffix_indicator), literal_bytes(b, unknown_token)
    numbers = IS_UNKNOWN * use_unknown_token, max_bytes_per_word, max_chars_per_token
    options = *(integer(b, n) for n in numbers), b.const(split_unknown_characters)
    with table.reading(b) as vocabulary:
        splits, starts, ends, flags = b.routine(
            _cut, *parts(b, words), vocabulary, *marks, *options, shapes=[[words.size + 1]]
        )
    cuts = splits, starts, ends, flags
    pieces = new_strings(b, spell, starts.shape, *parts(b, words), *cuts, *marks)
    rows = splits if output_row_partition_type == "row_splits" else splits[1:] - splits[:-1]
    return pieces, rows, starts, b.shaped(ends, starts.shape)
