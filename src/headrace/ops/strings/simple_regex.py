"""The regular expressions that `automata` can take, inside the program."""

from __future__ import annotations

import re

from headrace import dtypes
from headrace.ir.core import NeedsLibrary, Value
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
    NO_CHARACTER,
    automaton,
)
from headrace.ops.strings.character_sets import ODD_FORM
from headrace.ops.strings.operands import count_up_to, new_strings, parts

_THE_MATCH = -1
_ONE_GROUP = re.compile(rb"\((?!\?)[^()]*\)")


def _symbol(text: Span[uint8], at: int, starts: Span[int], symbols: Span[int]) -> tuple[int, int]:
    """And where its character ends."""
    lead = text[at]
    if lead < 0x80:
        return lead, at + 1
    count = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    if not 0xC2 <= lead <= 0xF4 or at + count > len(text):
        return NO_CHARACTER, at + 1
    code = lead & 0x7F >> count
    for byte in text[at + 1 : at + count]:
        if byte & 0xC0 != 0x80:
            return NO_CHARACTER, at + 1
        code = code << 6 | byte & 63
    is_too_long = count > 2 and code < (0x800 if count == 3 else 0x10000)
    return symbols[count_up_to(starts, ODD_FORM if is_too_long else code) - 1], at + count


def tables_of(b: OpBuilder, pattern: bytes, *, is_whole: bool) -> list[Value]:
    found = automaton(pattern, is_whole=is_whole)
    assert found
    return [*map(b.constant, found)]


def is_match(text: Span[uint8], table: Span[uint8], starts: Span[int], symbols: Span[int]) -> bool:
    """Of all the text."""
    state, at = AT_START, 0
    while at < len(text) and state != DEAD:
        symbol, at = _symbol(text, at, starts, symbols)
        state = table[state * COLUMNS + symbol]
    return table[state * COLUMNS + END] != DEAD


@routine
def _full_match(
    spans: Span[int],
    data: Span[uint8],
    table: Span[uint8],
    starts: Span[int],
    symbols: Span[int],
    out: Vector[bool],
) -> None:
    for span in spans:
        out.append(is_match(text_of(span, data), table, starts, symbols))


def _can_match(*, pattern: bytes) -> bool:
    return automaton(pattern, is_whole=True) is not None


@lowering("StaticRegexFullMatch", when=_can_match)
def static_full_match(b: OpBuilder, x: Value, *, pattern: bytes) -> Value:
    tables = tables_of(b, pattern, is_whole=True)
    return b.routine(_full_match, *parts(b, x), *tables, shapes=[x.shape])[0]


def match_end(
    text: Span[uint8],
    start: int,
    state: int,
    table: Span[uint8],
    starts: Span[int],
    symbols: Span[int],
    visited: Vector[int],
) -> int:
    """`start` if nothing matches there.

    `visited` has a bit for each state at each place. An earlier try that came by the same way found
    nothing further on, so this one stops, and the time stays linear.
    """
    at, end = start, start
    while at < len(text):
        symbol, at = _symbol(text, at, starts, symbols)
        state = table[state * COLUMNS + symbol]
        if state == DEAD or visited[at - 1] >> state & 1 != 0:
            return end
        visited[at - 1] |= 1 << state
        if table[state * COLUMNS + ACCEPTS]:
            end = at
    return end if table[state * COLUMNS + END] == DEAD else len(text)


@routine
def _replace(
    spans: Span[int],
    data: Span[uint8],
    table: Span[uint8],
    starts: Span[int],
    symbols: Span[int],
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
            state = AT_START if at == 0 else INSIDE
            end = match_end(text, at, state, table, starts, symbols, visited)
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
            while at < len(text) and text[at] < 0x80 and may_start[text[at]] == DEAD:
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
    tables = tables_of(b, pattern, is_whole=False)
    options = b.const(_items(pattern, rewrite), dtypes.INT64), b.const(replace_global)
    return new_strings(b, _replace, x.shape, *parts(b, x), *tables, *options)


def _constant(x: Value) -> bytes:
    if x.constant is None or x.rank:
        raise NeedsLibrary("its pattern or its rewrite is not one constant")
    return bytes(x.constant.item())


@lowering("RegexFullMatch")
def full_match(b: OpBuilder, x: Value, pattern: Value) -> Value:
    if not _can_match(pattern=_constant(pattern)):
        raise NeedsLibrary("its pattern needs RE2")
    return static_full_match(b, x, pattern=_constant(pattern))


@lowering("RegexReplace")
def replace(
    b: OpBuilder, x: Value, pattern: Value, rewrite: Value, *, replace_global: bool
) -> Value:
    given = {"pattern": _constant(pattern), "rewrite": _constant(rewrite)}
    if not _can_replace(**given):
        raise NeedsLibrary("its pattern or its rewrite needs RE2")
    return static_replace(b, x, **given, replace_global=replace_global)
