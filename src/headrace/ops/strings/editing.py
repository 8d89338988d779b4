"""Ops on the bytes of each string: case, stripping, length, substrings, splitting and base64."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ops.host_arrays import (
    elements,
    flatten_rows,
    lengths_of,
    map_elements,
    require_rank,
    rows_as_sparse,
    scalar,
    splits_of,
    vector,
)
from headrace.ops.registry import host_kernel
from headrace.ops.routines import Routines

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_WEB_SAFE_BASE64 = re.compile(rb"(?:[\w-]{4})*+(?:[\w-]{2}(?:==)?|[\w-]{3}=?)?")


def _check_case_encoding(*, encoding: str) -> None:
    if encoding not in ("", "utf-8"):
        raise InvalidArgumentError(f"encoding must be '' or 'utf-8', not {encoding!r}")


def _on_characters(change: Callable[[str], str]) -> Callable[[bytes], bytes]:
    # TensorFlow hands ICU a C string, which ends at the first zero.
    return lambda text: change(text.partition(b"\0")[0].decode(errors="replace")).encode()


@host_kernel("StringLower", validate=_check_case_encoding)
def string_lower(x: Array, *, encoding: str) -> Array:
    return map_elements(_on_characters(str.lower) if encoding else bytes.lower, x)


@host_kernel("StringUpper", validate=_check_case_encoding)
def string_upper(x: Array, *, encoding: str) -> Array:
    return map_elements(_on_characters(str.upper) if encoding else bytes.upper, x)


@host_kernel("StringStrip")
def string_strip(x: Array) -> Array:
    return map_elements(bytes.strip, x)


@host_kernel("StringLength")
def string_length(x: Array, *, unit: str) -> Array:
    if unit == "BYTE":
        return map_elements(len, x, dtypes.INT32)
    return map_elements(lambda s: len(s.translate(None, _CONTINUATION_BYTES)), x, dtypes.INT32)


@host_kernel("Substr")
def substr(x: Array, pos: Array, length: Array, *, unit: str) -> Array:
    if pos.shape != length.shape:
        shapes = f"{list(pos.shape)} and {list(length.shape)}"
        raise InvalidArgumentError(f"pos and len must have one shape, but have {shapes}")
    x, pos, length = np.broadcast_arrays(x, pos, length)
    texts = elements(x)
    joined, bounds = b"".join(texts), splits_of(lengths_of(texts))
    offsets = None
    if unit != "BYTE":
        starts_character = np.frombuffer(joined + b"\0", np.uint8) & 0xC0 != 0x80
        starts_character[bounds] = True
        offsets = np.flatnonzero(starts_character)
        bounds = offsets.searchsorted(bounds)
    sizes, pos, length = np.diff(bounds), pos.ravel(), length.ravel()
    if (outside := np.flatnonzero((pos < -sizes) | (pos > sizes))).size:
        text = texts[outside[0]][:100]
        raise InvalidArgumentError(f"pos {pos[outside[0]]} is out of range for {text!r}")
    starts = np.where(pos < 0, bounds[1:], bounds[:-1]) + pos
    rest = bounds[1:] - starts
    # A negative count of bytes means all the rest, but one of characters means none.
    ends = starts + np.where(length < 0, rest if offsets is None else 0, np.minimum(length, rest))
    if offsets is not None:
        starts, ends = offsets[starts], offsets[ends]
    pieces = map(joined.__getitem__, map(slice, starts.tolist(), ends.tolist()))
    return vector(pieces).reshape(x.shape)


def _split_each(
    split: Callable[[bytes], list[bytes]], x: Array, routines: Routines | None
) -> tuple[Array, Array, Array]:
    require_rank(1, input=x)
    return rows_as_sparse(*flatten_rows(list(map(split, x.tolist())), dtypes.STRING), routines)


@host_kernel("StringSplit")
def string_split(
    x: Array, delimiter: Array, *, skip_empty: bool, routines: Routines | None
) -> tuple[Array, Array, Array]:
    """Each byte of the delimiter splits. With no delimiter, each byte is a token."""
    delimiters = scalar(delimiter, "delimiter")
    if not delimiters:
        return _split_each(re.compile(b".", re.DOTALL).findall, x, routines)
    first = delimiters[:1]
    as_first = bytes.maketrans(delimiters, first * len(delimiters))

    def split(text: bytes) -> list[bytes]:
        tokens = text.translate(as_first).split(first) if text else []
        return [*filter(None, tokens)] if skip_empty and not all(tokens) else tokens

    return _split_each(split, x, routines)


@host_kernel("StringSplitV2")
def string_split_v2(
    x: Array, sep: Array, *, maxsplit: int, routines: Routines | None
) -> tuple[Array, Array, Array]:
    """Like Python's `split`, except where words are counted."""
    separator = scalar(sep, "sep") or None
    if separator or maxsplit < 0:
        return _split_each(lambda text: text.split(separator, maxsplit), x, routines)

    def split_words(text: bytes) -> list[bytes]:
        tokens = text.split(None, maxsplit) if maxsplit else [text]
        return [*tokens, b""] if len(tokens) == maxsplit else tokens

    return _split_each(split_words, x, routines)


@host_kernel("EncodeBase64")
def encode_base64(x: Array, *, pad: bool) -> Array:
    padding = b"" if pad else b"="
    return map_elements(lambda data: base64.urlsafe_b64encode(data).rstrip(padding), x)


@host_kernel("DecodeBase64")
def decode_base64(x: Array) -> Array:
    def decode(text: bytes) -> bytes:
        if not _WEB_SAFE_BASE64.fullmatch(text):
            raise InvalidArgumentError(f"{text[:100]!r} is not web-safe base64")
        return base64.urlsafe_b64decode(text + b"==")

    return map_elements(decode, x)
