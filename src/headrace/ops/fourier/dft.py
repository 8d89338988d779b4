"""Fourier transforms along the last axis, as matrix products on real and imaginary parts.

A short one is a product with a constant. One of length n = p q, seen as a [p, q] matrix, is q
transforms of length p, a rotation of each element, and p transforms of length q (Cooley and Tukey).
That takes more operations than butterflies do, but they run at the speed of a matrix product.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from headrace.dtypes import Array, DType
from headrace.ir.builder import Builder
from headrace.ir.core import Value
from headrace.ir.sizes import Size

_LONGEST_DIRECT = 64
_LONGEST_DIRECT_PRIME = 384
FORWARD, BACKWARD = -1, 1


class Parts(NamedTuple):
    real: Value
    imag: Value

    def each(self, change: Callable[[Value], Value]) -> Parts:
        return Parts(change(self.real), change(self.imag))

    @property
    def length(self) -> int:
        return int(self.real.shape[-1])


def transform(b: Builder, x: Parts, sign: int) -> Parts:
    """The sums of x[j] exp(sign 2 pi i j k / n), with no scaling."""
    n, dtype = x.length, x.real.dtype
    if _is_direct(n):
        return _halves(b.dot(b.concat(x, -1), b.constant(_complex_matrix(n, sign, dtype))))
    p, q = _factors(n)
    if p == 1:
        return _by_convolution(b, x, sign)
    columns = transform(b, x.each(lambda part: _swap(b, _fold(b, part, p, q))), sign)
    rows = _rotated(b, columns.each(lambda part: _swap(b, part)), n, sign)
    return transform(b, rows, sign).each(lambda part: _unfold(b, _swap(b, part)))


def from_real(b: Builder, x: Value) -> Parts:
    """The forward transform's first n // 2 + 1 terms. The others are their mirror images."""
    n = int(x.shape[-1])
    if _is_direct(n):
        return _halves(b.dot(x, b.constant(_from_real_matrix(n, x.dtype))))
    p, q = _factors(n)
    if p == 1:
        whole = transform(b, Parts(x, b.zeros(x.shape, x.dtype)), FORWARD)
    else:
        columns = from_real(b, _swap(b, _fold(b, x, p, q)))
        rows = _rotated(b, columns.each(lambda part: _swap(b, part)), n, FORWARD)
        terms = transform(b, rows, FORWARD).each(lambda part: _swap(b, part))
        # Term k + p j is at [j, k], for k up to p / 2. Term n - k - p j is at [q - 1 - j, p - k].
        images = terms.each(lambda part: part[..., ::-1, :])
        whole = _mirrored(b, terms, images, p).each(lambda x: _unfold(b, x[..., : q // 2 + 1, :]))
    return whole.each(lambda part: part[..., : n // 2 + 1])


def to_real(b: Builder, x: Parts, n: int) -> Value:
    """The backward transform of length `n` whose first terms are `x`, with no scaling."""
    if _is_direct(n):
        return b.dot(b.concat(x, -1), b.constant(_to_real_matrix(n, x.real.dtype)))
    (p, q), whole = _factors(n), _mirrored(b, x, x, n)
    if p == 1:
        return transform(b, whole, BACKWARD).real
    rows = whole.each(lambda part: _swap(b, _fold(b, part, q, p)[..., : p // 2 + 1]))
    rows = _rotated(b, transform(b, rows, BACKWARD), n, BACKWARD)
    return _unfold(b, _swap(b, to_real(b, rows.each(lambda part: _swap(b, part)), p)))


def _is_direct(n: int) -> bool:
    return n <= _LONGEST_DIRECT or (n <= _LONGEST_DIRECT_PRIME and _factors(n)[0] == 1)


def _factors(n: int) -> tuple[int, int]:
    """The two nearest to the square root, the lesser first."""
    p = next(p for p in range(math.isqrt(n), 0, -1) if n % p == 0)
    return p, n // p


def _fold(b: Builder, x: Value, rows: Size, columns: Size) -> Value:
    return b.reshape(x, [*x.shape[:-1], rows, columns])


def _unfold(b: Builder, x: Value) -> Value:
    return b.reshape(x, [*x.shape[:-2], x.shape[-2] * x.shape[-1]])


def _swap(b: Builder, x: Value) -> Value:
    return b.move_axis(x, -1, -2)


def _halves(x: Value) -> Parts:
    half = x.shape[-1] // 2
    return Parts(x[..., :half], x[..., half:])


def _mirrored(b: Builder, x: Parts, source: Parts, n: int) -> Parts:
    """`x` made `n` long, by conjugates from `source`: element n - k from element k."""
    images = source.each(lambda part: part[..., n - x.length : 0 : -1])
    return Parts(b.concat([x.real, images.real], -1), b.concat([x.imag, -images.imag], -1))


def _times(b: Builder, x: Parts, factor: tuple[Array, Array]) -> Parts:
    real, imag = map(b.constant, factor)
    return Parts(x.real * real - x.imag * imag, x.real * imag + x.imag * real)


def _rotated(b: Builder, x: Parts, n: int, sign: int) -> Parts:
    return _times(b, x, _roots(int(x.real.shape[-2]), x.length, n, sign, x.real.dtype))


def _by_convolution(b: Builder, x: Parts, sign: int) -> Parts:
    """Bluestein's way for any length: j k = (j² + k² - (k - j)²) / 2."""
    n, rest = x.length, [0] * (x.real.rank - 1)
    chirp, response = _chirp(n, sign, x.real.dtype)
    extra = len(response[0]) - n
    padded = _times(b, x, chirp).each(lambda part: b.pad(part, [*rest, 0], [*rest, extra]))
    convolved = transform(b, _times(b, transform(b, padded, FORWARD), response), BACKWARD)
    return _times(b, convolved.each(lambda part: part[..., :n]), chirp)


def _parts_of(z: Array, dtype: DType) -> tuple[Array, Array]:
    return _shared(z.real, dtype), _shared(z.imag, dtype)


def _shared(array: Array, dtype: DType) -> Array:
    array = np.array(array, dtype, order="C")
    array.flags.writeable = False
    return array


@functools.lru_cache(32)
def _roots(rows: int, columns: int, n: int, sign: int, dtype: DType) -> tuple[Array, Array]:
    """exp(sign 2 pi i j k / n) at [j, k], exact at quarter turns."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % n
    roots = np.exp(sign * 2j * np.pi * turns / n)
    return _parts_of(np.where(4 * turns % n == 0, np.round(roots), roots), dtype)


@functools.lru_cache(32)
def _complex_matrix(n: int, sign: int, dtype: DType) -> Array:
    real, imag = _roots(n, n, n, sign, dtype)
    return _shared(np.block([[real, imag], [-imag, real]]), dtype)


@functools.lru_cache(32)
def _from_real_matrix(n: int, dtype: DType) -> Array:
    return _shared(np.hstack(_roots(n, n // 2 + 1, n, FORWARD, dtype)), dtype)


@functools.lru_cache(32)
def _to_real_matrix(n: int, dtype: DType) -> Array:
    real, imag = _roots(n // 2 + 1, n, n, BACKWARD, dtype)
    copies = np.where(2 * np.arange(len(real)) % n == 0, 1, 2)[:, None]  # the mirror image counts
    return _shared(np.vstack([copies * real, -copies * imag]), dtype)


@functools.lru_cache(8)
def _chirp(n: int, sign: int, dtype: DType) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """exp(sign pi i k² / n), and the scaled spectrum of the filter that its conjugate makes."""
    length = 1 << (2 * n - 2).bit_length()
    chirp = np.exp(sign * 1j * np.pi * (np.arange(n) ** 2 % (2 * n)) / n)
    taps = np.concatenate([chirp, np.zeros(length - 2 * n + 1), chirp[:0:-1]]).conj()
    return _parts_of(chirp, dtype), _parts_of(np.fft.fft(taps) / length, dtype)
