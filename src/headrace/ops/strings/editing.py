"""Ops on the bytes of each string: case, stripping, length and substrings."""

from __future__ import annotations

from collections.abc import Callable

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ir import strings
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, int32, routine, uint8
from headrace.ir.strings import span_of, start_of, text_of
from headrace.ops import host_shapes
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import map_elements
from headrace.ops.registry import host_kernel, lowering
from headrace.ops.strings.operands import parts, pieces_of, stripped


def _check_case_encoding(*, encoding: str) -> None:
    if encoding not in ("", "utf-8"):
        raise InvalidArgumentError(f"encoding must be '' or 'utf-8', not {encoding!r}")


def _other_case(b: OpBuilder, x: Value, first_letter: str) -> Value:
    given = strings.compacted(b, x)
    is_letter = given.data - ord(first_letter) < 26  # bytes wrap
    return strings.packed(b, given.spans, b.select(is_letter, given.data ^ 32, given.data))


@lowering("StringLower", validate=_check_case_encoding)
def string_lower(b: OpBuilder, x: Value) -> Value:
    return _other_case(b, x, "A")


@lowering("StringUpper", validate=_check_case_encoding)
def string_upper(b: OpBuilder, x: Value) -> Value:
    return _other_case(b, x, "a")


def _is_unicode(*, encoding: str) -> bool:
    return encoding == "utf-8"


def _on_characters(change: Callable[[str], str]) -> Callable[[bytes], bytes]:
    # TensorFlow hands ICU a C string, which ends at the first zero.
    return lambda text: change(text.partition(b"\0")[0].decode(errors="replace")).encode()


@host_kernel("StringLower", when=_is_unicode, shapes=host_shapes.like_first)
def unicode_lower(x: Array) -> Array:
    return map_elements(_on_characters(str.lower), x)


@host_kernel("StringUpper", when=_is_unicode, shapes=host_shapes.like_first)
def unicode_upper(x: Array) -> Array:
    return map_elements(_on_characters(str.upper), x)


@routine
def _strip(spans: Span[int], data: Span[uint8], out: Vector[int]) -> None:
    for span in spans:
        start, end = stripped(text_of(span, data))
        out.append(start_of(span) + span_of(start, end))


@lowering("StringStrip")
def string_strip(b: OpBuilder, x: Value) -> Value:
    return pieces_of(b, x, *b.routine(_strip, *parts(b, x), shapes=[x.shape]))


def _continues(byte: int) -> bool:
    return byte & 0xC0 == 0x80


@routine
def _count_characters(spans: Span[int], data: Span[uint8], out: Vector[int32]) -> None:
    for span in spans:
        count = 0
        for byte in text_of(span, data):
            count += int(not _continues(byte))
        out.append(count)


@lowering("StringLength")
def string_length(b: OpBuilder, x: Value, *, unit: str) -> Value:
    if unit == "BYTE":
        return b.convert(strings.unpacked(b, x).lengths, dtypes.INT32)
    return b.routine(_count_characters, *parts(b, x), shapes=[x.shape])[0]


def _moved(text: Span[uint8], at: int, count: int) -> tuple[int, bool]:
    """The place that is `count` characters on or back, and whether there are as many."""
    step, stop = (1, len(text)) if count > 0 else (-1, 0)
    while count != 0 and at != stop:
        at, count = at + step, count - step
        while at != stop and _continues(text[at]):
            at += step
    return at, count == 0


@routine
def _substrings(
    spans: Span[int],
    data: Span[uint8],
    positions: Span[int],
    lengths: Span[int],
    in_bytes: bool,
    out: Vector[int],
) -> None:
    """One position and one length may serve for all."""
    for i, span in enumerate(spans):
        text, which = text_of(span, data), min(i, len(positions) - 1)
        position, length = positions[which], lengths[which]
        if in_bytes:
            start = position if position >= 0 else len(text) + position
            fits = 0 <= start <= len(text)
            end = start + length if 0 <= length <= len(text) - start else len(text)
        else:
            start, fits = _moved(text, 0 if position >= 0 else len(text), position)
            end, _ = _moved(text, start, max(length, 0))
            fits = fits and (position >= 0 or length >= 0)
        if not fits:
            raise InvalidArgumentError(f"pos {position} is out of range for string {i}")
        out.append(start_of(span) + span_of(start, end))


@lowering("Substr")
def substr(b: OpBuilder, x: Value, pos: Value, length: Value, *, unit: str) -> Value:
    if pos.shape != length.shape:
        shapes = f"{list(pos.shape)} and {list(length.shape)}"
        raise InvalidArgumentError(f"pos and len must have one shape, but have {shapes}")
    if pos.rank:
        x, pos, length = b.broadcast(x, pos, length)
    spans, data = parts(b, x)
    bounds = (b.convert(each, dtypes.INT64) for each in (pos, length))
    (found,) = b.routine(
        _substrings, spans, data, *bounds, b.const(unit == "BYTE"), shapes=[x.shape]
    )
    return strings.packed(b, found, data, is_compact=False)
