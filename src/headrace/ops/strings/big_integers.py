"""For routines: exact scaling by powers of 2 and 10, to read and to print floats.

A number is a vector of 32-bit limbs, the lowest first, with no zero at the top.
"""

from __future__ import annotations

from headrace.ir.routine import Vector

_LIMB = 0xFFFFFFFF


def multiply_add(number: Vector[int], factor: int, carry: int) -> None:
    """Both are under 2**31."""
    for i, limb in enumerate(number):
        carry += limb * factor
        number[i] = carry & _LIMB
        carry >>= 32
    if carry:
        number.append(carry)


def divide(number: Vector[int], divisor: int) -> int:
    """By less than 2**31. Gives the remainder."""
    rest = 0
    for i in range(len(number) - 1, -1, -1):
        rest = rest << 32 | number[i]
        number[i] = rest // divisor
        rest %= divisor
    if len(number) > 0 and number[len(number) - 1] == 0:
        number.pop()
    return rest


def _next_factor(twos: int, fives: int) -> tuple[int, int, int]:
    """As much of a product of powers as fits a limb, and the exponents that are left."""
    factor = 1
    while factor < 1 << 28 and (twos > 0 or fives > 0):
        if twos > 0:
            factor, twos = factor * 2, twos - 1
        else:
            factor, fives = factor * 5, fives - 1
    return factor, twos, fives


def scale(number: Vector[int], twos: int, tens: int) -> bool:
    """Multiplies by 2**twos * 10**tens, and rounds down. Gives whether anything was lost."""
    twos, fives, is_inexact = twos + tens, tens, False
    while twos > 0 or fives > 0:
        factor, twos, fives = _next_factor(twos, fives)
        multiply_add(number, factor, 0)
    twos, fives = -twos, -fives
    while twos > 0 or fives > 0:
        factor, twos, fives = _next_factor(twos, fives)
        is_inexact |= divide(number, factor) != 0
    return is_inexact


def bit_length(number: Vector[int]) -> int:
    if len(number) == 0:
        return 0
    count, top = 32 * (len(number) - 1), number[len(number) - 1]
    while top:
        count, top = count + 1, top >> 1
    return count
