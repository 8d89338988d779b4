"""Splitting at a regular expression, whose first group is the delimiter.

TensorFlow Text reads a string only up to its first null byte, and starts afresh after each match.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from headrace.dtypes import INT64, Array
from headrace.errors import InvalidArgumentError
from headrace.ir.core import NeedsLibrary, Value
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.sizes import Size
from headrace.ir.strings import span_of, start_of, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import elements, flatten_rows, require_rank, splits_of, vector
from headrace.ops.registry import lowering
from headrace.ops.strings.automata import AT_START, COLUMNS, DEAD, END, INSIDE, automaton
from headrace.ops.strings.character_sets import compile_pattern
from headrace.ops.strings.operands import parts, pieces_of
from headrace.ops.strings.simple_regex import is_match, match_end, tables_of
from headrace.ops.text.double_array import up_to_null


def _add(
    span: int, start: int, end: int, tokens: Vector[int], starts: Vector[int], ends: Vector[int]
) -> None:
    if start < end:
        tokens.append(start_of(span) + span_of(start, end))
        starts.append(start)
        ends.append(end)


@routine
def _split(
    spans: Span[int],
    data: Span[uint8],
    table: Span[uint8],
    ranges: Span[int],
    symbols: Span[int],
    kept_table: Span[uint8],
    kept_ranges: Span[int],
    kept_symbols: Span[int],
    tokens: Vector[int],
    starts: Vector[int],
    ends: Vector[int],
    splits: Vector[int],
) -> None:
    visited: Vector[int] = Vector(INT64)
    may_start = table[INSIDE * COLUMNS : INSIDE * COLUMNS + END]
    splits.append(0)
    for span in spans:
        text, rest, at = up_to_null(text_of(span, data), 0), 0, 0
        visited.clear()
        visited.resize(len(text))
        while at < len(text):
            state = AT_START if at == rest else INSIDE
            end = match_end(text, at, state, table, ranges, symbols, visited)
            if end > at:
                _add(span, rest, at, tokens, starts, ends)
                if is_match(text[at:end], kept_table, kept_ranges, kept_symbols):
                    _add(span, at, end, tokens, starts, ends)
                rest = at = end
                continue
            at += 1
            while at < len(text) and text[at] < 0x80 and may_start[text[at]] == DEAD:
                at += 1
        _add(span, rest, len(text), tokens, starts, ends)
        splits.append(len(tokens))


def _inside_group(pattern: bytes) -> bytes | None:
    """If it is all one group, as TensorFlow Text's own wrapper makes it."""
    compile_pattern(pattern)
    if not (pattern.startswith(b"(") and pattern.endswith(b")")):
        return None
    try:
        compile_pattern(pattern[1:-1])
    except InvalidArgumentError:
        return None
    return pattern[1:-1]


def _bounds_by_re2(text: bytes, delimiter: bytes, kept: bytes) -> Iterator[int]:
    """The start and the end of each token, in turn."""
    regex, view, rest = compile_pattern(delimiter), memoryview(text.partition(b"\0")[0]), 0
    while regex.groups and (match := regex.search(view[rest:])):
        start, end = match.span(1)
        if match.end() == 0 or start < 0:  # TensorFlow Text would hang, or crash
            raise InvalidArgumentError(f"the delimiter {delimiter!r} matched nothing")
        if start > 0:
            yield from (rest, rest + start)
        if kept and compile_pattern(kept).fullmatch(view[rest + start : rest + end]):
            yield from (rest + start, rest + end)
        rest += match.end()
    if rest < len(view):
        yield from (rest, len(view))


def _split_by_re2(x: Array, delimiter: bytes, kept: bytes) -> tuple[Array, ...]:
    texts = elements(x)
    rows = [[*_bounds_by_re2(text, delimiter, kept)] for text in texts]
    tokens = vector(
        text[i:j] for text, row in zip(texts, rows) for i, j in zip(row[::2], row[1::2])
    )
    bounds, lengths = flatten_rows(rows, INT64)
    return tokens, *map(np.ascontiguousarray, bounds.reshape(-1, 2).T), splits_of(lengths // 2)


def _shapes(b: OpBuilder, x: Value, *patterns: Value) -> tuple[list[Size | None], ...]:
    return [None], [None], [None], [x.size + 1]


@lowering("RegexSplitWithOffsets", shapes=_shapes)
def split(b: OpBuilder, x: Value, delimiter: Value, kept: Value) -> tuple[Value, ...]:
    require_rank(0, delim_regex_pattern=delimiter, keep_delim_regex_pattern=kept)
    if delimiter.constant is None or kept.constant is None:
        raise NeedsLibrary("its patterns are not constant")
    patterns = delimiter.constant.item(), kept.constant.item()
    found, wanted = map(_inside_group, patterns)
    wanted = patterns[1] if wanted is None else wanted
    if not (found and automaton(found, is_whole=False) and automaton(wanted, is_whole=True)):
        if not b.eager:
            raise NeedsLibrary("its patterns need RE2")
        return tuple(map(b.constant, _split_by_re2(b.unwrap(x), *patterns)))
    tables = *tables_of(b, found, is_whole=False), *tables_of(b, wanted, is_whole=True)
    tokens, starts, ends, splits = b.routine(
        _split, *parts(b, x), *tables, shapes=[None, None, None, [x.size + 1]]
    )
    offsets = b.shaped(starts, tokens.shape), b.shaped(ends, tokens.shape)
    return pieces_of(b, x, tokens), *offsets, splits
