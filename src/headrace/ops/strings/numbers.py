"""Reading numbers from text. Space around one is ignored, and too large a float is infinite."""

from __future__ import annotations

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT64, DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, bits, float32, routine, uint8, uint64
from headrace.ir.strings import text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.strings.big_integers import bit_length, multiply_add, scale
from headrace.ops.strings.operands import parts, stripped
from headrace.ops.words import from_words

_POWERS_OF_TEN: Span[float] = Span(np.array([float(10**n) for n in range(23)]))
_INFINITY, _NAN = (Span[int](np.frombuffer(word, np.uint8)) for word in (b"infinity", b"nan("))
_MOST_DIGITS = 800  # no tie between two floats has more


def _unsigned_part(text: Span[uint8]) -> tuple[Span[uint8], bool]:
    """And whether the number is negative."""
    start, end = stripped(text)
    sign = text[start] if start < end else 0
    return text[start + int(sign == ord("-") or sign == ord("+")) : end], sign == ord("-")


def parse_integer(text: Span[uint8], highest: uint64, signed: bool) -> tuple[int, bool]:
    """For routines, as is `parse_float`. Each also gives whether the text is valid."""
    digits, is_negative = _unsigned_part(text)
    number, limit = uint64(0), highest + uint64(is_negative)
    for letter in digits:
        digit = uint64(letter - ord("0"))
        if digit > 9 or number > limit // 10 or number * 10 > limit - digit:
            return 0, False
        number = number * 10 + digit
    is_valid = len(digits) > 0 and (signed or not is_negative)
    return -int(number) if is_negative else int(number), is_valid


def _digit(letter: int) -> int:
    """Its value in base 36, or else more."""
    if ord("0") <= letter <= ord("9"):
        return letter - ord("0")
    return (letter | 32) - ord("a") + 10 if ord("a") <= letter | 32 <= ord("z") else 99


def _spells(text: Span[uint8], word: Span[uint8]) -> bool:
    if len(text) != len(word):
        return False
    differ = 0
    for i, letter in enumerate(text):
        differ |= (letter | 32 if letter >= ord("A") else letter) ^ word[i]
    return differ == 0


def _is_nan(text: Span[uint8]) -> bool:
    """It may have a word in brackets after it."""
    if len(text) < 5 or text[len(text) - 1] != ord(")"):
        return _spells(text, _NAN[:3])
    is_word = True
    for letter in text[4 : len(text) - 1]:
        is_word &= _digit(letter) < 36 or letter == ord("_")
    return is_word and _spells(text[:4], _NAN)


def _exponent(text: Span[uint8], mark: int) -> tuple[int, bool]:
    if len(text) == 0:
        return 0, True
    sign = text[1] if len(text) > 1 else 0
    digits, number = text[1 + int(sign == ord("-") or sign == ord("+")) :], 0
    for letter in digits:
        if _digit(letter) > 9:
            return 0, False
        number = min(number * 10 + _digit(letter), 1 << 40)
    return -number if sign == ord("-") else number, text[0] | 32 == mark and len(digits) > 0


def _exactly(digits: Span[uint8], base: int, exponent: int, is_double: bool) -> int:
    """The bits of the nearest float. The digits may hold a point, which `exponent` allows for."""
    number: Vector[int] = Vector(INT64)
    count, is_inexact, step = 0, False, 4 if base == 16 else 1
    for letter in digits:
        if letter != ord(".") and count < _MOST_DIGITS:
            multiply_add(number, base, _digit(letter))
            count += int(len(number) > 0)
        elif letter != ord("."):
            exponent, is_inexact = exponent + step, is_inexact or letter != ord("0")
    precision, least, limit = (53, -1074, 0x7FF) if is_double else (24, -149, 0xFF)
    twos, tens = (exponent, 0) if base == 16 else (0, exponent)
    size = bit_length(number) + twos + tens * 3322 // 1000  # of the value, to two bits
    if len(number) == 0 or abs(size) > 1100:
        return limit << precision - 1 if len(number) > 0 and size > 0 else 0
    is_inexact |= scale(number, twos + 60 - size, tens)
    unit = max(bit_length(number) + size - 60 - precision, least)  # the last place's power of two
    is_inexact |= scale(number, size - 60 - unit + 1, 0)  # with one bit to spare
    number.resize(2)
    kept = number[0] | number[1] << 32
    kept = (kept >> 1) + (kept & 1 if is_inexact or kept & 2 != 0 else 0)
    if unit - least >= limit - 1:
        return limit << precision - 1
    return (unit - least << precision - 1) + kept  # a carry goes into the exponent


def _magnitude(text: Span[uint8], is_double: bool) -> tuple[int, bool]:
    base = 16 if len(text) > 1 and text[0] == ord("0") and text[1] | 32 == ord("x") else 10
    text = text[2:] if base == 16 else text
    end, point, short = 0, -1, 0
    for letter in text:
        if letter == ord(".") and point < 0:
            point = end
        elif _digit(letter) < base:
            short = min(short * base + _digit(letter), 1 << 53)
        else:
            break
        end += 1
    exponent, is_valid = _exponent(text[end:], ord("p") if base == 16 else ord("e"))
    if not is_valid or end == int(point >= 0):
        return 0, False
    exponent -= 0 if point < 0 else (end - point - 1) * (4 if base == 16 else 1)
    if base == 10 and short < 1 << 53 and abs(exponent) < len(_POWERS_OF_TEN):
        power = _POWERS_OF_TEN[abs(exponent)]  # both are exact, so it rounds once
        near = float(short) * power if exponent > 0 else float(short) / power
        if is_double:
            return bits(near), True
        if bits(near) & 0x1FFFFFFF != 0x10000000:  # no tie between two float32s
            return bits(float32(near)), True
    return _exactly(text[:end], base, exponent, is_double), True


def parse_float(text: Span[uint8], is_double: bool) -> tuple[int, bool]:
    """Gives the bits of a float64 or a float32."""
    rest, is_negative = _unsigned_part(text)
    word, is_valid = _magnitude(rest, is_double)
    if not is_valid:
        word, is_valid = 0x7FF << 52 if is_double else 0xFF << 23, True
        if _is_nan(rest):
            word |= word >> 1
        else:
            is_valid = _spells(rest, _INFINITY[:3] if len(rest) == 3 else _INFINITY)
    return word | int(is_negative) << (63 if is_double else 31), is_valid


@routine
def _integers(
    spans: Span[int], data: Span[uint8], highest: uint64, signed: bool, out: Vector[int]
) -> None:
    for span in spans:
        number, is_valid = parse_integer(text_of(span, data), highest, signed)
        if not is_valid:
            raise InvalidArgumentError(f"'{text_of(span, data)}' is no integer, or is out of range")
        out.append(number)


@routine
def _floats(spans: Span[int], data: Span[uint8], is_double: bool, out: Vector[int]) -> None:
    for span in spans:
        word, is_valid = parse_float(text_of(span, data), is_double)
        if not is_valid:
            raise InvalidArgumentError(f"'{text_of(span, data)}' is not a number")
        out.append(word)


@lowering("StringToNumber")
def string_to_number(b: OpBuilder, x: Value, *, out_type: DType) -> Value:
    if dtypes.is_integer(out_type):
        limits = b.const(np.iinfo(out_type).max, dtypes.UINT64), b.const(out_type.kind == "i")
        (words,) = b.routine(_integers, *parts(b, x), *limits, shapes=[x.shape])
    else:
        (words,) = b.routine(
            _floats, *parts(b, x), b.const(out_type.itemsize == 8), shapes=[x.shape]
        )
    return from_words(b, words, out_type)
