"""Strings as Unicode code points."""

from __future__ import annotations

import itertools

import numpy as np

from headrace.dtypes import INT64, Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ops.host_arrays import (
    elements,
    require_rank,
    row_lengths,
    splits_of,
    vector,
)
from headrace.ops.registry import host_kernel
from headrace.ops.strings import charsets

_LAST_CODE_POINT = 0x10FFFF


def _check_replacement(*, replacement_char: int) -> None:
    if not 0 <= replacement_char <= _LAST_CODE_POINT:
        raise InvalidArgumentError(f"replacement_char {replacement_char} is no code point")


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
    splits, code_points, starts = charsets.named(input_encoding).decode(elements(x))
    if errors == "strict" and (code_points == charsets.MALFORMED).any():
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
