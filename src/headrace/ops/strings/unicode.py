"""Strings as Unicode code points. Encodings other than UTF-8 are decoded on the host."""

from __future__ import annotations

import itertools

import numpy as np

from headrace.dtypes import INT64, Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, int32, routine, uint8
from headrace.ir.sizes import Size
from headrace.ir.strings import span_since, text_of
from headrace.ops import host_shapes
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import elements, require_rank, splits_of, vector
from headrace.ops.registry import host_kernel, lowering
from headrace.ops.strings import charsets
from headrace.ops.strings.charsets import MALFORMED
from headrace.ops.strings.operands import check_splits, integer, new_strings, parts

_LAST_CODE_POINT, _REPLACEMENT = 0x10FFFF, 0xFFFD
_FAIL, _DROP = -2, -1  # in place of a replacement
_UNIT_BYTES = {"UTF-8": 1, "UTF-16-BE": 2, "UTF-32-BE": 4}


def _check_replacement(*, replacement_char: int) -> None:
    if not 0 <= replacement_char <= _LAST_CODE_POINT:
        raise InvalidArgumentError(f"replacement_char {replacement_char} is no code point")


def _replacement(b: OpBuilder, errors: str, replacement_char: int) -> Value:
    return integer(b, {"strict": _FAIL, "ignore": _DROP}.get(errors, replacement_char))


def next_character(text: Span[uint8], at: int) -> tuple[int, int]:
    """Its code point and its end. What is malformed ends before the first byte that is wrong."""
    lead = text[at]
    if lead < 0xC2 or lead > 0xF4:
        return lead if lead < 0x80 else MALFORMED, at + 1
    count = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    code = lead & 0x7F >> count
    low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
    high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
    for i in range(at + 1, at + count):
        if i == len(text) or not low <= text[i] <= high:
            return MALFORMED, i
        code, low, high = code << 6 | text[i] & 63, 0x80, 0xBF
    return code, at + count


@routine
def _decode(
    spans: Span[int],
    data: Span[uint8],
    replacement: int,
    lowest: int,
    otherwise: int,
    splits: Vector[int],
    code_points: Vector[int32],
    offsets: Vector[int],
) -> None:
    """`replacement` is for what is malformed, and `otherwise` for characters below `lowest`."""
    splits.append(0)
    for row, span in enumerate(spans):
        text, at = text_of(span, data), 0
        while at < len(text):
            code, end = next_character(text, at)
            if code < lowest:
                code = replacement if code == MALFORMED else otherwise
            if code == _FAIL:
                raise InvalidArgumentError(f"string {row} is not valid UTF-8, at byte {at}")
            if code != _DROP:
                code_points.append(code)
                offsets.append(at)
            at = end
        splits.append(len(code_points))


@lowering("UnicodeDecode", "UnicodeDecodeWithOffsets", validate=_check_replacement)
def decode(
    b: OpBuilder,
    x: Value,
    *,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: DType = INT64,
) -> tuple[Value, Value, Value]:
    splits, code_points, offsets = b.routine(
        _decode,
        *parts(b, x),
        _replacement(b, errors, replacement_char),
        integer(b, 0x20 if replace_control_characters else 0),
        integer(b, _DROP if errors == "ignore" else replacement_char),
        shapes=[[x.size + 1], None, None],
    )
    return b.convert(splits, Tsplits), code_points, b.shaped(offsets, code_points.shape)


def _is_scalar_value(code: int) -> bool:
    return 0 <= code <= _LAST_CODE_POINT and code >> 11 != 0xD800 >> 11


def add_character(text: Vector[uint8], code: int, unit_bytes: int) -> None:
    count = unit_bytes
    if unit_bytes == 1 and code >= 0x80:
        count = 2 if code < 0x800 else 3 if code < 0x10000 else 4
        spread = code & 0x3F | code << 2 & 0x3F00 | code << 4 & 0x3F0000 | code << 6 & 0x7000000
        code = spread | (0xC080 if count == 2 else 0xE08080 if count == 3 else 0xF0808080)
    elif unit_bytes == 2 and code >= 0x10000:
        count, code = 4, 0xD800DC00 | code - 0x10000 >> 10 << 16 | code & 0x3FF
    for i in range(count - 1, -1, -1):
        text.append(code >> 8 * i)


@routine
def _encode(
    code_points: Span[int32],
    splits: Span[int],
    replacement: int,
    unit_bytes: int,
    out: Vector[int],
    text: Vector[uint8],
) -> None:
    check_splits(splits, len(code_points))
    for row in range(1, len(splits)):
        start = len(text)
        for given in code_points[splits[row - 1] : splits[row]]:
            code = given if _is_scalar_value(given) else replacement
            if code == _FAIL:
                raise InvalidArgumentError(f"{given} is no Unicode character")
            if code != _DROP:
                add_character(text, code if _is_scalar_value(code) else _REPLACEMENT, unit_bytes)
        out.append(span_since(start, text))


@lowering("UnicodeEncode", validate=_check_replacement)
def encode(
    b: OpBuilder,
    code_points: Value,
    splits: Value,
    *,
    errors: str,
    output_encoding: str,
    replacement_char: int,
) -> Value:
    require_rank(1, input_values=code_points, input_splits=splits)
    style = _replacement(b, errors, replacement_char), integer(b, _UNIT_BYTES[output_encoding])
    shape = [sizes.maximum(splits.size - 1, 0)]
    return new_strings(b, _encode, shape, code_points, b.convert(splits, INT64), *style)


@lowering("UnicodeTranscode", validate=_check_replacement)
def transcode(
    b: OpBuilder,
    x: Value,
    *,
    output_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
) -> Value:
    splits, code_points, _ = decode(
        b,
        x,
        errors=errors,
        replacement_char=replacement_char,
        replace_control_characters=replace_control_characters,
    )
    style = integer(b, _REPLACEMENT), integer(b, _UNIT_BYTES[output_encoding])
    return new_strings(b, _encode, x.shape, code_points, splits, *style)


def _needs_tables(*, input_encoding: str) -> bool:
    return charsets.normalized(input_encoding) != "utf8"


def _decoded_shapes(b: OpBuilder, x: Value) -> tuple[list[Size | None], ...]:
    return [x.size + 1], [None], [None]


@host_kernel(
    "UnicodeDecode", "UnicodeDecodeWithOffsets", when=_needs_tables, shapes=_decoded_shapes
)
def decode_on_host(
    x: Array,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: DType = INT64,
) -> tuple[Array, Array, Array]:
    splits, code_points, starts = charsets.named(input_encoding).decode(elements(x))
    if errors == "strict" and (code_points == MALFORMED).any():
        raise InvalidArgumentError(f"a string is not valid {input_encoding}")
    wanted = code_points >= (0x20 if replace_control_characters else 0)
    if errors == "ignore":
        return splits_of(wanted, Tsplits)[splits], code_points[wanted], starts[wanted]
    return splits.astype(Tsplits), np.where(wanted, code_points, replacement_char), starts


@host_kernel("UnicodeTranscode", when=_needs_tables, shapes=host_shapes.like_first)
def transcode_on_host(
    x: Array,
    *,
    input_encoding: str,
    output_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
) -> Array:
    splits, code_points, _ = decode_on_host(
        x,
        input_encoding=input_encoding,
        errors=errors,
        replacement_char=replacement_char,
        replace_control_characters=replace_control_characters,
    )
    text = code_points.astype("<i4").tobytes().decode("utf-32-le", "replace")
    bounds = itertools.pairwise(splits.tolist())
    return vector(text[start:end].encode(output_encoding) for start, end in bounds).reshape(x.shape)
