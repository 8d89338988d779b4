"""The regular expressions that `automata` can take, inside the program."""

from __future__ import annotations

import re

import numpy as np

from headrace import dtypes
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.strings import span_since, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.strings.automata import (
    ACCEPTS,
    AT_START,
    COLUMNS,
    DEAD,
    END,
    INSIDE,
    automaton,
)
from headrace.ops.strings.operands import new_strings, parts

_THE_MATCH = -1
_ONE_GROUP = re.compile(rb"\((?!\?)[^()]*\)")


@routine
def _full_match(spans: Span[int], data: Span[uint8], table: Span[uint8], out: Vector[bool]) -> None:
    for span in spans:
        state = AT_START
        for byte in text_of(span, data):
            state = table[state * COLUMNS + byte]
            if state == DEAD:
                break
        out.append(table[state * COLUMNS + END] != DEAD)


def _can_match(*, pattern: bytes) -> bool:
    return automaton(pattern, is_whole=True) is not None


@lowering("StaticRegexFullMatch", when=_can_match)
def static_full_match(b: OpBuilder, x: Value, *, pattern: bytes) -> Value:
    table = b.const(automaton(pattern, is_whole=True))
    return b.routine(_full_match, *parts(b, x), table, shapes=[x.shape])[0]


def _match_end(text: Span[uint8], start: int, table: Span[uint8], visited: Vector[int]) -> int:
    """`start` if nothing matches there.

    `visited` has a bit for each state at each place. An earlier try that came by the same way found
    nothing further on, so this one stops, and the time stays linear.
    """
    state, end = AT_START if start == 0 else INSIDE, start
    for at in range(start, len(text)):
        state = table[state * COLUMNS + text[at]]
        if state == DEAD or visited[at] >> state & 1 != 0:
            return end
        visited[at] |= 1 << state
        if table[state * COLUMNS + ACCEPTS]:
            end = at + 1
    return end if table[state * COLUMNS + END] == DEAD else len(text)


@routine
def _replace(
    spans: Span[int],
    data: Span[uint8],
    table: Span[uint8],
    rewrite: Span[int],
    everywhere: bool,
    out: Vector[int],
    result: Vector[uint8],
) -> None:
    visited: Vector[int] = Vector(dtypes.INT64)
    may_start = table[INSIDE * COLUMNS : INSIDE * COLUMNS + END]
    for span in spans:
        text, first, copied, at = text_of(span, data), len(result), 0, 0
        visited.clear()
        visited.resize(len(text))
        while at < len(text):
            end = _match_end(text, at, table, visited)
            if end > at:
                result.extend(text[copied:at])
                for item in rewrite:
                    if item == _THE_MATCH:
                        result.extend(text[at:end])
                    else:
                        result.append(item)
                copied = end
                if not everywhere:
                    break
            at = max(end, at + 1)
            while at < len(text) and may_start[text[at]] == DEAD:
                at += 1
        result.extend(text[copied:])
        out.append(span_since(first, result))


def _items(pattern: bytes, rewrite: bytes) -> list[int] | None:
    """The bytes of a rewrite that names no group but the whole match."""
    escapes = {b"\\\\": ord("\\"), b"\\0": _THE_MATCH}
    escapes |= {b"\\1": _THE_MATCH} if _ONE_GROUP.fullmatch(pattern) else {}
    pieces = re.findall(rb"\\?.", rewrite, re.DOTALL)
    if any(piece.startswith(b"\\") and piece not in escapes for piece in pieces):
        return None
    return [escapes.get(piece, piece[0]) for piece in pieces]


def _can_replace(*, pattern: bytes, rewrite: bytes) -> bool:
    return automaton(pattern, is_whole=False) is not None and _items(pattern, rewrite) is not None


@lowering("StaticRegexReplace", when=_can_replace)
def static_replace(
    b: OpBuilder, x: Value, *, pattern: bytes, rewrite: bytes, replace_global: bool
) -> Value:
    table, items = automaton(pattern, is_whole=False), np.array(_items(pattern, rewrite), np.int64)
    return new_strings(
        b, _replace, x.shape, *parts(b, x), *map(b.const, (table, items, replace_global))
    )
