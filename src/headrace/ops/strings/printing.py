"""Numbers as text, as C's `printf` writes them."""

from __future__ import annotations

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT64, DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import SIZE_LIMIT, Value
from headrace.ir.routine import Span, Vector, routine, uint8, uint64
from headrace.ir.strings import span_since, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.strings.big_integers import divide, multiply_add, scale
from headrace.ops.strings.joining import string_join
from headrace.ops.strings.operands import integer, new_strings, parts

_INFINITY = 0x7FF << 52
_WORDS: Span[uint8] = Span(np.frombuffer(b"infnan", np.uint8))
# Outside these, TensorFlow puts no zeros before a number with an exponent.
_LEAST_PADDED, _BEYOND_PADDED = 1023 - 76 << 52, 1023 + 128 << 52
_MOST_PLACES = 1100  # after them, any float has only zeros


def _add_sign(text: Vector[uint8], is_negative: bool, flag: int) -> None:
    if is_negative:
        text.append(ord("-"))
    elif flag == ord("+") or flag == ord(" "):
        text.append(flag)


def _add_digits(text: Vector[uint8], number: uint64, least: int) -> None:
    count, rest = 1, number // 10
    while rest:
        count, rest = count + 1, rest // 10
    start = len(text)
    text.resize(start + max(count, least))
    for at in range(len(text) - 1, start - 1, -1):
        text[at] = ord("0") + int(number % 10)
        number //= 10


def _widen(text: Vector[uint8], start: int, body: int, width: int, flag: int) -> None:
    """Pads the text from `start` on. Zeros go at `body`, after the sign. With -1, none do."""
    missing, end = start + width - len(text), len(text)
    if missing > 0:
        text.resize(end + missing, ord(" "))
        if flag != ord("-"):
            gap, fill = (body, flag) if flag == ord("0") and body >= 0 else (start, ord(" "))
            for at in range(len(text) - 1, gap - 1, -1):
                text[at] = text[at - missing] if at >= gap + missing else fill


@routine
def _print_integers(
    numbers: Span[int], signed: bool, width: int, flag: int, out: Vector[int], text: Vector[uint8]
) -> None:
    for number in numbers:
        start = len(text)
        if signed:
            _add_sign(text, number < 0, flag)
        body = len(text)
        _add_digits(text, uint64(abs(number) if signed else number), 1)
        _widen(text, start, body, width, flag)
        out.append(span_since(start, text))


def decimal(b: OpBuilder, x: Value, width: int = 0, flag: int = 0) -> Value:
    """Integers as strings."""
    style = b.const(x.dtype.kind != "u"), integer(b, width), integer(b, flag)
    return new_strings(b, _print_integers, x.shape, b.convert(x, INT64), *style)


def _round_to(digits: Vector[uint8], number: Vector[int], magnitude: int, places: int) -> int:
    """Writes the digits of a float64's bits times 10**places, the lowest first, ties to even.

    Gives how many there were before rounding up.
    """
    exponent, fraction = magnitude >> 52, magnitude & (1 << 52) - 1
    number.clear()
    digits.clear()
    multiply_add(number, 1, (fraction | min(exponent, 1) << 52) >> 26)
    multiply_add(number, 1 << 26, fraction & (1 << 26) - 1)
    is_inexact = scale(number, exponent - 1074, places)  # with one bit to spare
    carry = divide(number, 2)
    if not is_inexact and (len(number) == 0 or number[0] & 1 == 0):
        carry = 0
    while len(number):
        digit = divide(number, 10) + carry
        carry = int(digit == 10)
        digits.append(digit - 10 * carry)
    count = len(digits)
    if carry:
        digits.append(1)
    return count


def _add_float(
    text: Vector[uint8], magnitude: int, conversion: int, precision: int, keeps_point: bool
) -> bool:
    """Gives whether it wrote no exponent."""
    digits: Vector[uint8] = Vector(dtypes.UINT8)
    number: Vector[int] = Vector(INT64)
    if conversion == ord("g"):
        precision = max(precision - 1, 0)
    kept, is_fixed = min(precision, _MOST_PLACES), conversion == ord("f")
    # The power of ten of the first digit: guessed from that of two, and put right by trying.
    power = 0 if is_fixed or magnitude == 0 else ((magnitude >> 52) - 1023) * 30103 // 100000
    while True:
        count = _round_to(digits, number, magnitude, kept - power)
        if is_fixed or magnitude == 0 or count == kept + 1:
            break
        power += count - kept - 1
    point = kept
    if not is_fixed and len(digits) > kept + 1:  # it was rounded up to a power of ten
        digits.pop()
        digits[kept], power = 1, power + 1
    if conversion == ord("g") and -4 <= power <= precision:
        is_fixed, point = True, kept - power
    digits.resize(max(len(digits), point + 1))
    last, strips = 0, conversion == ord("g") and not keeps_point
    while strips and last < point and digits[last] == 0:
        last += 1
    for at in range(len(digits) - 1, last - 1, -1):
        text.append(ord("0") + digits[at])
        if at == point and (at > last or keeps_point):
            text.append(ord("."))
    if not strips:
        text.resize(len(text) + precision - kept, ord("0"))
    if not is_fixed:
        text.append(ord("e"))
        _add_sign(text, power < 0, ord("+"))
        _add_digits(text, uint64(abs(power)), 2)
    return is_fixed


@routine
def _print_floats(
    words: Span[int],
    conversion: int,
    precision: int,
    width: int,
    flag: int,
    out: Vector[int],
    text: Vector[uint8],
) -> None:
    """Takes the bits of float64s."""
    for word in words:
        start, magnitude = len(text), word & (1 << 63) - 1
        magnitude = magnitude if magnitude >> 52 else 0  # TensorFlow flushes subnormals
        _add_sign(text, word < 0, flag)
        body = len(text) if magnitude < _INFINITY else -1
        padded = width
        if magnitude < _INFINITY:
            is_fixed = _add_float(text, magnitude, conversion, precision, flag == ord("#"))
            if not (is_fixed or magnitude == 0 or _LEAST_PADDED <= magnitude < _BEYOND_PADDED):
                padded = 0 if flag == ord("0") else width
        else:
            text.extend(_WORDS[:3] if magnitude == _INFINITY else _WORDS[3:])
        _widen(text, start, body, padded, flag)
        out.append(span_since(start, text))


@routine
def _print_strings(
    spans: Span[int],
    data: Span[uint8],
    width: int,
    flag: int,
    out: Vector[int],
    text: Vector[uint8],
) -> None:
    for span in spans:
        start = len(text)
        text.extend(text_of(span, data))
        _widen(text, start, -1, width, flag)
        out.append(span_since(start, text))


def _check_format(
    *, T: DType, precision: int, scientific: bool, shortest: bool, width: int, fill: str
) -> None:
    if (scientific or shortest or precision >= 0) and not dtypes.is_float(dtypes.real_part(T)):
        raise InvalidArgumentError(f"{dtypes.name(T)} has no precision and no scientific form")
    if scientific and shortest:
        raise InvalidArgumentError("scientific and shortest exclude each other")
    if fill not in ("", " ", "+", "-", "0", "#"):
        raise InvalidArgumentError(f"fill must be one of ' +-0#', not {fill!r}")
    if max(width, precision) >= SIZE_LIMIT:
        raise InvalidArgumentError("width and precision must be int32s")


@lowering("AsString", types={"T": lambda T: T != dtypes.VARIANT}, validate=_check_format)
def as_string(
    b: OpBuilder,
    x: Value,
    *,
    precision: int,
    scientific: bool,
    shortest: bool,
    width: int,
    fill: str,
) -> Value:
    width, flag = max(width, 0), ord(fill or "\0")
    if x.dtype == dtypes.BOOL:
        return b.select(x, b.const(b"true", dtypes.STRING), b"false")
    if dtypes.is_integer(x.dtype):
        return decimal(b, x, width, flag)
    padding = integer(b, width), integer(b, flag)
    if x.dtype == dtypes.STRING:
        return new_strings(b, _print_strings, x.shape, *parts(b, x), *padding)
    conversion = integer(b, ord("g" if shortest else "e" if scientific else "f"))
    style = conversion, integer(b, 6 if precision < 0 else precision), *padding

    def written(real: Value) -> Value:
        words = b.bitcast(b.convert(real, dtypes.FLOAT64), INT64)
        return new_strings(b, _print_floats, x.shape, words, *style)

    if not dtypes.is_complex(x.dtype):
        return written(x)
    left, comma, right = (b.const(mark, dtypes.STRING) for mark in (b"(", b",", b")"))
    return string_join(
        b, [left, written(b.real(x)), comma, written(b.imag(x)), right], separator=b""
    )
