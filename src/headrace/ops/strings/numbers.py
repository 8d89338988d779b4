"""Reading numbers from text."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ops.host_arrays import elements
from headrace.ops.registry import host_kernel

_HEXADECIMAL = re.compile(rb"\s*[-+]?0[xX][0-9a-fA-F.]")


def parse_numbers(texts: Sequence[bytes], dtype: DType) -> Array:
    """A vector. Space around a number is ignored, and a float that is too large is infinite."""
    try:
        return _parse(texts, dtype)
    except (ValueError, OverflowError):
        return np.concatenate([_parse_one(text, dtype) for text in texts])


def _parse(texts: Sequence[bytes], dtype: DType) -> Array:
    joined = b"".join(texts)
    if b"_" in joined or (dtype.kind == "u" and b"-" in joined):
        raise ValueError("Python reads 1_000, and -0 as unsigned, but TensorFlow does not")
    if dtypes.is_integer(dtype):
        return np.array(list(map(int, texts)), dtype)
    return np.fromiter(map(float, texts), dtypes.FLOAT64, len(texts)).astype(dtype)


def _parse_one(text: bytes, dtype: DType) -> Array:
    try:
        if dtypes.is_float(dtype) and _HEXADECIMAL.match(text):
            return np.array([_from_hexadecimal(text)]).astype(dtype)
        return _parse([text], dtype)
    except (ValueError, OverflowError):
        raise InvalidArgumentError(f"{text[:100]!r} is not a valid {dtype.name}") from None


def _from_hexadecimal(text: bytes) -> float:
    try:
        return float.fromhex(text.decode())
    except OverflowError:
        return -math.inf if text.lstrip().startswith(b"-") else math.inf


@host_kernel("StringToNumber")
def string_to_number(texts: Array, *, out_type: DType) -> Array:
    return parse_numbers(elements(texts), out_type).reshape(texts.shape)
