"""Whole tensors as text, as `tf.print` shows them."""

from __future__ import annotations

from typing import Any

from headrace import dtypes
from headrace.dtypes import INT64, STRING
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.strings import span_since, text_of
from headrace.ops import host_shapes
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.strings.joining import joined_rows, string_join
from headrace.ops.strings.numbers import string_to_number
from headrace.ops.strings.operands import integer, literal_bytes, new_strings, parts
from headrace.ops.strings.printing import as_string, decimal

_ELEMENT = 0  # its place in an outline


@routine
def _quote(spans: Span[int], data: Span[uint8], out: Vector[int], text: Vector[uint8]) -> None:
    for span in spans:
        start = len(text)
        text.append(ord('"'))
        for byte in text_of(span, data):
            is_control = byte < 32 or byte == 127
            if is_control or byte == ord('"') or byte == ord("'") or byte == ord("\\"):
                text.append(ord("\\"))
            if byte == ord("\n") or byte == ord("\r") or byte == ord("\t"):
                text.append(ord("n") if byte == 10 else ord("r") if byte == 13 else ord("t"))
            elif is_control:
                for shift in range(6, -1, -3):
                    text.append(ord("0") + (byte >> shift & 7))
            else:
                text.append(byte)
        text.append(ord('"'))
        out.append(span_since(start, text))


def _element_texts(b: OpBuilder, x: Value) -> Value:
    if x.dtype == STRING:
        return new_strings(b, _quote, x.shape, *parts(b, x))
    if not dtypes.is_float(x.dtype):
        return decimal(b, b.convert(x, INT64) if x.dtype == dtypes.BOOL else x)
    # Few digits if they give the same number back, and otherwise enough.
    x = b.widen(x)
    few, enough = (
        as_string(b, x, precision=digits, scientific=False, shortest=True, width=0, fill="")
        for digits in ((15, 17) if x.dtype.itemsize == 8 else (6, 9))
    )
    return b.select(b.equal(string_to_number(b, few, out_type=x.dtype), x), few, enough)


def _add_gap(outline: Vector[uint8], rank: int, axis: int) -> None:
    outline.resize(len(outline) + rank - 1 - axis, ord("\n"))
    outline.resize(len(outline) + (1 if axis == rank - 1 else axis + 1), ord(" "))


@routine
def _outline(shape: Span[int], at_each_end: int, picks: Vector[int], text: Vector[uint8]) -> None:
    """The brackets and gaps around the elements that are shown, and their flat positions."""
    places: Vector[int] = Vector(INT64)  # the next index on each open axis
    places.append(0)
    text.append(ord("["))
    while len(places):
        axis = len(places) - 1
        if places[axis] == at_each_end and shape[axis] - at_each_end > at_each_end:
            _add_gap(text, len(shape), axis)
            text.resize(len(text) + 3, ord("."))
            places[axis] = shape[axis] - at_each_end
        if places[axis] == shape[axis]:
            places.pop()
            text.append(ord("]"))
            continue
        if places[axis]:
            _add_gap(text, len(shape), axis)
        places[axis] += 1
        if axis < len(shape) - 1:
            places.append(0)
            text.append(ord("["))
        else:
            position = 0
            for outer, place in enumerate(places):
                position = position * shape[outer] + place - 1
            picks.append(position)
            text.append(_ELEMENT)


@routine
def _fill_in(
    outline: Span[uint8], spans: Span[int], data: Span[uint8], out: Vector[int], text: Vector[uint8]
) -> None:
    count = 0
    for byte in outline:
        if byte == _ELEMENT:
            text.extend(text_of(spans[count], data))
            count += 1
        else:
            text.append(byte)
    out.append(span_since(0, text))


def _placeholders(b: OpBuilder, x: Value, summarize: int) -> Value:
    """For a dtype that TensorFlow cannot print."""
    count = x.size if summarize < 0 else sizes.minimum(x.size, summarize)
    marks = joined_rows(b, b.full([count], b"?", STRING), literal_bytes(b, b" "))
    ending = b.select(integer(b, count) < x.size, b.const(b"...]", STRING), b"]")
    return b.const(b"[", STRING) + marks + ending if x.rank else marks


def _tensor_text(b: OpBuilder, x: Any, summarize: int) -> Value:
    """It shows `summarize` elements at each end of an axis, or all if that is negative."""
    if not isinstance(x, Value):
        return b.const(b"?", STRING)
    if summarize == 0 and (x.dtype == dtypes.BOOL or not x.rank):
        return b.const(b"" if x.dtype == dtypes.BOOL else b"...", STRING)
    if dtypes.is_complex(x.dtype):
        return _placeholders(b, x, summarize)
    if not x.rank:
        return _element_texts(b, x)
    size = integer(b, x.size)
    at_each_end = size if summarize < 0 else b.minimum(size, summarize)
    picks, outline = b.routine(_outline, b.from_sizes(x.shape, INT64), at_each_end)
    shown = _element_texts(b, b.gather(b.reshape(x, [x.size]), picks, in_range=True))
    text = new_strings(b, _fill_in, (), outline, *parts(b, shown))
    return b.select(size > 0, text, b"") if x.dtype == dtypes.BOOL else text


@lowering("StringFormat", shapes=host_shapes.scalar)
def string_format(
    b: OpBuilder, inputs: list[Any], *, template: bytes, placeholder: bytes, summarize: int
) -> Value:
    if not placeholder:
        raise InvalidArgumentError("the placeholder must not be empty")
    first, *rest = (b.const(piece, STRING) for piece in template.split(placeholder))
    if len(rest) != len(inputs):
        raise InvalidArgumentError(f"the template has {len(rest)} places for {len(inputs)} inputs")
    pairs = ((_tensor_text(b, x, summarize), piece) for x, piece in zip(inputs, rest))
    return string_join(b, [first, *(text for pair in pairs for text in pair)], separator=b"")
