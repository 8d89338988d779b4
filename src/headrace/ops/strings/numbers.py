"""Reading numbers from text."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ops.host_arrays import elements
from headrace.ops.registry import host_kernel

_HEXADECIMAL = re.compile(rb"\s*([-+]?)0x([0-9a-f]*+)\.?([0-9a-f]*+)(?:p([-+]?\d+))?\s*", re.I)
_NAN_WITH_PAYLOAD = re.compile(rb"\s*([-+]?nan)\(\w*\)\s*", re.I)
_LEADING_ZEROS = re.compile(rb"(?<![^-+\s])0+(?=[0-9])")
_BELOW_A_TIE = (1 << 28) - 1  # the bits of a float64 that are clear halfway between two float32s


def parse_numbers(texts: Sequence[bytes], dtype: DType) -> Array:
    """A vector. Space around a number is ignored, and a float that is too large is infinite."""
    try:
        numbers = _parse(texts, dtype)
    except (ValueError, OverflowError):
        numbers = np.concatenate([_parse_one(text, dtype) for text in texts])
    return _rounded_once(numbers, texts) if dtype == dtypes.FLOAT32 else numbers.astype(dtype)


def _parse(texts: Sequence[bytes], dtype: DType) -> Array:
    """Floats come as float64."""
    joined = b"".join(texts)
    if b"_" in joined or (dtype.kind == "u" and b"-" in joined):
        raise ValueError("Python reads 1_000, and -0 as unsigned, but TensorFlow does not")
    if dtypes.is_integer(dtype):
        return np.array(list(map(int, texts)), dtype)
    return np.fromiter(map(float, texts), dtypes.FLOAT64, len(texts))


def _parse_one(text: bytes, dtype: DType) -> Array:
    """Also the forms that C reads and Python does not."""
    try:
        if dtypes.is_integer(dtype):  # Python limits the digits, even if they are zeros
            return _parse([_LEADING_ZEROS.sub(b"", text)], dtype)
        if _HEXADECIMAL.fullmatch(text):
            return np.array([_from_hexadecimal(text)])
        nan = _NAN_WITH_PAYLOAD.fullmatch(text)
        return _parse([nan[1] if nan else text], dtype)
    except (ValueError, OverflowError):
        raise InvalidArgumentError(f"{text[:100]!r} is not a valid {dtype.name}") from None


def _from_hexadecimal(text: bytes) -> float:
    try:
        return float.fromhex(text.decode())
    except OverflowError:
        return -math.inf if text.lstrip().startswith(b"-") else math.inf


def _exactly(text: bytes) -> Decimal | Fraction:
    if not (found := _HEXADECIMAL.fullmatch(text)):
        return Decimal(text.decode())
    sign, whole, part, exponent = found.groups(b"")
    return int(sign + whole + part, 16) * Fraction(2) ** (int(exponent or 0) - 4 * len(part))


def _rounded_once(wide: Array, texts: Sequence[bytes]) -> Array:
    """As float32. Where the float64 is a tie between two, the text says which is nearer."""
    narrow = wide.astype(dtypes.FLOAT32)
    may_tie = (wide.view(np.uint64) & _BELOW_A_TIE == 0) & (narrow != wide) & ~np.isnan(wide)
    for index in may_tie.nonzero()[0]:
        exact, tie = _exactly(texts[index]), Fraction(wide[index])
        if exact != tie:
            narrow[index] = math.nextafter(wide[index], math.inf if exact > tie else -math.inf)
    return narrow


@host_kernel("StringToNumber")
def string_to_number(texts: Array, *, out_type: DType) -> Array:
    return parse_numbers(elements(texts), out_type).reshape(texts.shape)
