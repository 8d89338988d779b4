"""Strings as Unicode code points."""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Iterator

import numpy as np

from headrace.dtypes import INT32, INT64, Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ops.host_arrays import (
    elements,
    lengths_of,
    require_rank,
    row_lengths,
    splits_of,
    vector,
)
from headrace.ops.registry import host_kernel

_MALFORMED = -1
_LAST_CODE_POINT = 0x10FFFF
_NOT_CHARACTER_SETS = {"idna", "punycode", "raw-unicode-escape", "undefined", "unicode-escape"}
_BYTE_ORDER_MARKS = {"utf-16": codecs.BOM_UTF16_LE, "utf-32": codecs.BOM_UTF32_LE}


def _codec(encoding: str) -> str:
    try:
        b"\0\0\0\0".decode(encoding)  # refuses codecs that do not give text
        if (name := codecs.lookup(encoding).name) not in _NOT_CHARACTER_SETS:
            return "cp932" if name == "shift_jis" else name  # ICU's has the vendors' additions
    except (LookupError, ValueError):
        pass
    raise InvalidArgumentError(f"there is no encoding {encoding!r}")


def _check_replacement(*, replacement_char: int) -> None:
    if not 0 <= replacement_char <= _LAST_CODE_POINT:
        raise InvalidArgumentError(f"replacement_char {replacement_char} is no code point")


def _characters(text: bytes, codec: str) -> Iterator[tuple[int, int]]:
    """Each character's code point, and where it starts."""
    start = position = 0
    if mark := _BYTE_ORDER_MARKS.get(codec):
        codec += "-le" if text.startswith(mark) else "-be"
        position = len(mark) if text.startswith((mark, mark[::-1])) else 0
    decoder = codecs.getincrementaldecoder(codec)()
    while position < len(text):
        position += 1
        try:
            decoded = decoder.decode(text[position - 1 : position], position == len(text))
        except UnicodeDecodeError as error:
            position -= len(error.object) - error.end
            decoder.reset()
            yield _MALFORMED, start
        else:
            if not decoded:
                continue
            yield from ((ord(character), start) for character in decoded)
        start = position


def _decode_utf8(texts: list[bytes]) -> tuple[Array, Array, Array]:
    """Raises UnicodeDecodeError unless all is well-formed."""
    decoded = list(map(bytes.decode, texts))
    lengths, first_bytes = lengths_of(decoded), splits_of(lengths_of(texts))[:-1]
    code_points = np.frombuffer("".join(decoded).encode("utf-32-le"), "<i4").astype(INT32)
    starts = np.flatnonzero(np.frombuffer(b"".join(texts), np.uint8) & 0xC0 != 0x80)
    return splits_of(lengths), code_points, starts - first_bytes.repeat(lengths)


def _decode(texts: list[bytes], codec: str) -> tuple[Array, Array, Array]:
    if codec == "utf-8":
        try:
            return _decode_utf8(texts)
        except UnicodeDecodeError:
            pass
    rows = [list(_characters(text, codec)) for text in texts]
    pairs = np.array(list(itertools.chain.from_iterable(rows)), INT64).reshape(-1, 2)
    return splits_of(lengths_of(rows)), pairs[:, 0].astype(INT32), pairs[:, 1]


@host_kernel("UnicodeDecodeWithOffsets", validate=_check_replacement)
def decode_with_offsets(
    x: Array,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: DType = INT64,
) -> tuple[Array, Array, Array]:
    splits, code_points, starts = _decode(elements(x), _codec(input_encoding))
    if errors == "strict" and (code_points == _MALFORMED).any():
        raise InvalidArgumentError(f"a string is not valid {input_encoding}")
    wanted = code_points >= (0x20 if replace_control_characters else 0)
    if errors == "ignore":
        return splits_of(wanted, Tsplits)[splits], code_points[wanted], starts[wanted]
    return splits.astype(Tsplits), np.where(wanted, code_points, replacement_char), starts


@host_kernel("UnicodeDecode", validate=_check_replacement)
def decode(
    x: Array,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: DType = INT64,
) -> tuple[Array, Array]:
    return decode_with_offsets(
        x,
        input_encoding=input_encoding,
        errors=errors,
        replacement_char=replacement_char,
        replace_control_characters=replace_control_characters,
        Tsplits=Tsplits,
    )[:2]


@host_kernel("UnicodeEncode", validate=_check_replacement)
def encode(
    code_points: Array, splits: Array, *, errors: str, output_encoding: str, replacement_char: int
) -> Array:
    require_rank(1, input_values=code_points)
    row_lengths(splits, code_points.size)
    is_surrogate = code_points >> 11 == 0xD800 >> 11
    valid = (code_points >= 0) & (code_points <= _LAST_CODE_POINT) & ~is_surrogate
    if errors == "strict" and not valid.all():
        raise InvalidArgumentError(f"{code_points[~valid][0]} is no Unicode character")
    if errors == "ignore":
        code_points, splits = code_points[valid], splits_of(valid)[splits]
    else:
        code_points = np.where(valid, code_points, replacement_char)
    text = code_points.astype("<i4").tobytes().decode("utf-32-le", "replace")
    bounds = itertools.pairwise(splits.tolist())
    return vector(text[start:end].encode(output_encoding) for start, end in bounds)


@host_kernel("UnicodeTranscode", validate=_check_replacement)
def transcode(
    x: Array,
    *,
    input_encoding: str,
    output_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
) -> Array:
    splits, code_points = decode(
        x,
        input_encoding=input_encoding,
        errors=errors,
        replacement_char=replacement_char,
        replace_control_characters=replace_control_characters,
    )
    encoded = encode(
        code_points,
        splits,
        errors="replace",
        output_encoding=output_encoding,
        replacement_char=0xFFFD,
    )
    return encoded.reshape(x.shape)
