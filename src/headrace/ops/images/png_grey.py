"""libpng's conversion of colour to grey, bit for bit. It mixes in linear light, through tables."""

from __future__ import annotations

import functools
import math

import numpy as np

from headrace.dtypes import Array

ONE, SRGB = 100_000, 45_455
"""Gammas, as a PNG stores them."""
_WEIGHTS = np.array([9797, 19234, 3737], np.uint32)  # 0.299, 0.587 and the rest, of 2**15
_HALF = 1 << 14
_BITS_BEFORE_NARROWING = 11


def is_linear(gamma: float) -> bool:
    return 0.95 * ONE <= round(gamma) <= 1.05 * ONE


def _inverse(gamma: int) -> int:
    return math.floor(ONE * ONE / gamma + 0.5)


@functools.lru_cache(maxsize=8)
def _powers(gamma: int, bits: int, dtype: np.dtype[np.uint8 | np.uint16]) -> Array:
    """For each sample, its first `bits` raised to a power."""
    white = np.iinfo(dtype).max
    levels = (np.arange(white + 1) >> (8 * dtype.itemsize - bits)) / (2**bits - 1)
    table: Array = np.floor(white * levels ** (1 if is_linear(gamma) else gamma / ONE) + 0.5)
    return table.astype(dtype)


def _narrowed(samples: Array, bits: int) -> Array:
    """The nearest of 256 levels to the first `bits` of 16."""
    halfway = np.arange(255) * 257 + 128
    bounds = (halfway * (2**bits - 1) + (1 << 15)) // 0xFFFF
    levels: Array = bounds.searchsorted(samples >> (16 - bits))
    return (levels * 257).astype(np.uint16)


def from_colour(colour: Array, gamma: int, bits: int, is_deep: bool) -> Array:
    """`bits` are the significant ones of 16. Unless `is_deep`, the caller will keep only 8."""
    dtype, is_wide = colour.dtype, colour.itemsize == 2
    if is_linear(gamma) and is_linear(_inverse(gamma)):
        grey: Array = (colour @ _WEIGHTS + (_HALF if is_wide else 0)) >> 15
        return grey.astype(dtype)
    bits = max(min(bits, 16 if is_deep else _BITS_BEFORE_NARROWING), 8) if is_wide else 8
    light = (_powers(_inverse(gamma), bits, dtype)[colour] @ _WEIGHTS + _HALF) >> 15
    grey = _powers(_inverse(_inverse(gamma)), bits, dtype)[light]
    # A pixel that is grey already is spared the round trip.
    red, green, blue = np.moveaxis(colour, 2, 0)
    kept = _narrowed(red, bits) if is_wide and not is_deep else _powers(ONE, bits, dtype)[red]
    return np.where((red == green) & (red == blue), kept, grey)
