"""Splitting strings into a sparse matrix of tokens, which point into the strings' bytes."""

from __future__ import annotations

from headrace import dtypes
from headrace.ir.core import Value
from headrace.ir.routine import Routine, Span, Vector, routine, uint8
from headrace.ir.strings import span_of, start_of, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import add_row, integer, is_space, parts, pieces_of, scalar_bytes


def _split(b: OpBuilder, split: Routine, x: Value, *options: Value) -> tuple[Value, Value, Value]:
    require_rank(1, input=x)
    tokens, indices, longest = b.routine(split, *parts(b, x), *options, shapes=[None, None, ()])
    shape = b.stack([integer(b, x.size), longest])
    return b.shaped(indices, [tokens.size, 2]), pieces_of(b, x, tokens), shape


@routine
def _split_at_bytes(
    spans: Span[int],
    data: Span[uint8],
    delimiters: Span[uint8],
    skips_empty: bool,
    tokens: Vector[int],
    indices: Vector[int],
    longest: Vector[int],
) -> None:
    is_delimiter: Vector[bool] = Vector(dtypes.BOOL)
    is_delimiter.resize(256)
    for byte in delimiters:
        is_delimiter[byte] = True
    longest.append(0)
    for row, span in enumerate(spans):
        text, before, start = text_of(span, data), len(tokens), 0
        for at in range(len(text) + 1 if len(text) else 0):
            if len(delimiters) == 0:
                if at:
                    tokens.append(start_of(span) + span_of(at - 1, at))
            elif at == len(text) or is_delimiter[text[at]]:
                if at > start or not skips_empty:
                    tokens.append(start_of(span) + span_of(start, at))
                start = at + 1
        add_row(indices, longest, row, len(tokens) - before)


@lowering("StringSplit")
def string_split(
    b: OpBuilder, x: Value, delimiter: Value, *, skip_empty: bool
) -> tuple[Value, Value, Value]:
    """Each byte of the delimiter splits. With no delimiter, each byte is a token."""
    delimiters = scalar_bytes(b, delimiter, "delimiter")
    return _split(b, _split_at_bytes, x, delimiters, b.const(skip_empty))


def _skip(text: Span[uint8], at: int, spaces: bool) -> int:
    while at < len(text) and is_space(text[at]) == spaces:
        at += 1
    return at


def _add_words(text: Span[uint8], offset: int, most: int, tokens: Vector[int]) -> None:
    start = _skip(text, 0, True)
    while start < len(text):
        end = _skip(text, start, False)
        tokens.append(offset + span_of(start, end))
        start, most = _skip(text, end, True), most - 1
        if most == 0:  # the rest is a token, even if it is empty
            tokens.append(offset + span_of(start, len(text)))
            break


def _add_fields(
    text: Span[uint8], offset: int, separator: Span[uint8], most: int, tokens: Vector[int]
) -> None:
    start, at, width = 0, 0, len(separator)
    while most != 0 and at + width <= len(text):
        if text[at] == separator[0] and (width == 1 or text[at : at + width] == separator):
            tokens.append(offset + span_of(start, at))
            start, at, most = at + width, at + width, most - 1
        else:
            at += 1
    tokens.append(offset + span_of(start, len(text)))


@routine
def _split_at_separator(
    spans: Span[int],
    data: Span[uint8],
    separator: Span[uint8],
    most: int,
    tokens: Vector[int],
    indices: Vector[int],
    longest: Vector[int],
) -> None:
    longest.append(0)
    for row, span in enumerate(spans):
        text, before = text_of(span, data), len(tokens)
        if len(separator) > 0 or most == 0:
            _add_fields(text, start_of(span), separator, most, tokens)
        else:
            _add_words(text, start_of(span), most, tokens)
        add_row(indices, longest, row, len(tokens) - before)


@lowering("StringSplitV2")
def string_split_v2(
    b: OpBuilder, x: Value, sep: Value, *, maxsplit: int
) -> tuple[Value, Value, Value]:
    """With no separator, it splits at runs of space."""
    most = integer(b, max(maxsplit, -1))
    return _split(b, _split_at_separator, x, scalar_bytes(b, sep, "sep"), most)
