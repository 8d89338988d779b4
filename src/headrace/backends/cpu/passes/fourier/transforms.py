"""Fourier transforms on real and imaginary parts, with no scaling.

A transform of length r m, seen as an [r, m] matrix, is m butterflies of radix r, a rotation of each
element, and r transforms of length m (Cooley and Tukey). As in Stockham's order, each step moves
its radix behind the axis that is left, so vectors run along it and the result needs no shuffle.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from headrace.backends.cpu.passes.fourier import tables
from headrace.dtypes import Array
from headrace.ir import sizes
from headrace.ir.builder import Builder
from headrace.ir.core import Value

FORWARD, BACKWARD = -1, 1

_MAX_RADIX = 8  # its real and imaginary parts fill sixteen registers
_SHORT_ROW = 8  # too short for a vector
# Up to these lengths, a matmul with a constant matrix is quicker.
_DIRECT, _DIRECT_REAL, _DIRECT_PRIME = 32, 64, 384


class Parts(NamedTuple):
    real: Value
    imag: Value

    def each(self, change: Callable[[Value], Value]) -> Parts:
        return Parts(change(self.real), change(self.imag))


def transform(b: Builder, x: Parts, axis: int, sign: int) -> Parts:
    """The sums of x[j] exp(sign 2 pi i j k / n)."""
    shape = x.real.shape
    n, has_long_rows = int(shape[axis]), sizes.hint(sizes.product(shape[axis + 1 :])) >= _SHORT_ROW
    if n == 1:
        return x
    if n <= _DIRECT and not has_long_rows:
        return _at_the_end(b, x, axis, lambda x: _by_matmul(b, x, sign))
    radices, rest = _radices(n)
    for radix in radices:
        x = _step(b, x, axis, radix, sign)
    if rest > 1:
        method = _by_matmul if rest <= _DIRECT_PRIME else _by_convolution
        x = _at_the_end(b, x, axis, lambda x: method(b, x, sign))
    return x.each(lambda part: b.reshape(part, shape))


def from_real(b: Builder, x: Value) -> Parts:
    """The first n // 2 + 1 terms along the last axis. The others are their mirror images."""
    n = int(x.shape[-1])
    if _is_direct_real(n):
        return _halves(b.dot(x, _constant(b, tables.from_real_matrix(n), x)))
    if n % 2:
        whole = transform(b, Parts(x, b.zeros(x.shape, x.dtype)), x.rank - 1, FORWARD)
        return whole.each(lambda part: part[..., : n // 2 + 1])
    # Even and odd elements are transformed at once, as the parts of one complex sequence.
    both = transform(b, Parts(x[..., ::2], x[..., 1::2]), x.rank - 1, FORWARD)
    both = both.each(lambda part: b.concat([part, part[..., :1]], -1))
    turned = 1j * tables.roots(2, n // 2 + 1, n, FORWARD)[1]
    return _with_mirror_image(b, both, (1 - turned) / 2, (1 + turned) / 2)


def to_real(b: Builder, x: Parts, n: int) -> Value:
    """The backward transform of length `n` along the last axis, whose first terms are `x`."""
    last = x.real.rank - 1
    if _is_direct_real(n):
        return b.dot(b.concat(x, -1), _constant(b, tables.to_real_matrix(n), x.real))
    if n % 2:
        real, imag = x.each(lambda part: part[..., :0:-1])
        whole = Parts(b.concat([x.real, real], -1), b.concat([x.imag, -imag], -1))
        return transform(b, whole, last, BACKWARD).real
    is_own_image = b.constant(np.arange(n // 2 + 1) % (n // 2) == 0)
    x = Parts(x.real, b.select(is_own_image, 0, x.imag))
    turned = 1j * tables.roots(2, n // 2, n, BACKWARD)[1]
    both = transform(b, _with_mirror_image(b, x, 1 + turned, 1 - turned), last, BACKWARD)
    return b.reshape(b.stack(both, last + 1), [*x.real.shape[:-1], n])


def _is_direct_real(n: int) -> bool:
    return n <= _DIRECT_REAL or (n <= _DIRECT_PRIME and _radices(n)[1] > n // 4)


@functools.cache
def _radices(n: int) -> tuple[tuple[int, ...], int]:
    """Few and even ones, and what no radix divides. The first is the length of later vectors."""
    options = []
    for radix in (r for r in range(2, _MAX_RADIX + 1) if n % r == 0):
        later, rest = _radices(n // radix)
        options.append(((radix, *later), rest))

    def cost(option: tuple[tuple[int, ...], int]) -> tuple[int, ...]:
        first = (radices := option[0])[0]
        return len(radices), first < _SHORT_ROW, first % _SHORT_ROW, sum(radices), -first

    return min(options, key=cost, default=((), n))


def _step(b: Builder, x: Parts, axis: int, radix: int, sign: int) -> Parts:
    """From [..., r m, *after] to [..., m, r, *after]."""
    before, (n, *after) = x.real.shape[:axis], x.real.shape[axis:]
    rest = int(n) // radix
    stacked = b.concat(x.each(lambda part: b.reshape(part, [*before, radix, rest, *after])), axis)
    matrices = tables.butterfly(radix, sign)
    mixed = b.emit("mix", [stacked], axes=(axis,) * len(matrices), matrices=matrices)
    mixed = b.move_axis(mixed, axis, axis + 1)
    if rest > 1 and sizes.hint(sizes.product(after)) < _SHORT_ROW:
        mixed = b.emit("copy", [mixed])
    x = Parts(*(b.slice_axis(mixed, axis + 1, start, radix) for start in (0, radix)))
    rotations = tables.roots(rest, radix, int(n), sign).reshape(rest, radix, *[1] * len(after))
    return _times(b, x, rotations) if rest > 1 else x


def _at_the_end(b: Builder, x: Parts, axis: int, method: Callable[[Parts], Parts]) -> Parts:
    result = method(x.each(lambda part: b.move_axis(part, axis, -1)))
    return result.each(lambda part: b.move_axis(part, -1, axis))


def _by_matmul(b: Builder, x: Parts, sign: int) -> Parts:
    n = int(x.real.shape[-1])
    matrix = tables.on_parts(tables.roots(n, n, n, sign)).T
    return _halves(b.dot(b.concat(x, -1), _constant(b, matrix, x.real)))


def _by_convolution(b: Builder, x: Parts, sign: int) -> Parts:
    """Bluestein's way for any length: j k = (j² + k² - (k - j)²) / 2."""
    n, last = int(x.real.shape[-1]), x.real.rank - 1
    chirp, response = tables.chirp(n, sign)
    low, high = [0] * (last + 1), [*[0] * last, len(response) - n]
    padded = _times(b, x, chirp).each(lambda part: b.pad(part, low, high))
    filtered = _times(b, transform(b, padded, last, FORWARD), response)
    return _times(b, transform(b, filtered, last, BACKWARD).each(lambda x: x[..., :n]), chirp)


def _with_mirror_image(b: Builder, x: Parts, own: Array, mirrored: Array) -> Parts:
    """own[k] x[k] + mirrored[k] conj(x[-1 - k]), for as many k as there are factors."""
    real, imag = x.each(lambda part: part[..., ::-1][..., : len(own)])
    first = _times(b, x.each(lambda part: part[..., : len(own)]), own)
    c, s = _constant(b, mirrored.real, real), _constant(b, mirrored.imag, real)
    return Parts(first.real + (real * c + imag * s), first.imag + (real * s - imag * c))


def _times(b: Builder, x: Parts, factors: Array) -> Parts:
    real, imag = _constant(b, factors.real, x.real), _constant(b, factors.imag, x.real)
    return Parts(x.real * real - x.imag * imag, x.real * imag + x.imag * real)


def _constant(b: Builder, array: Array, like: Value) -> Value:
    return b.constant(np.array(array, like.dtype, order="C"))


def _halves(x: Value) -> Parts:
    half = x.shape[-1] // 2
    return Parts(x[..., :half], x[..., half:])
