"""The constants of Fourier transforms: roots of unity, and the matrices of butterflies."""

from __future__ import annotations

import functools

import numpy as np

from headrace.dtypes import Array

Matrix = tuple[tuple[float, ...], ...]


def roots(rows: int, columns: int, n: int, sign: int) -> Array:
    """exp(sign 2 pi i j k / n) at [j, k], exact at quarter turns."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % n
    powers = np.exp(sign * 2j * np.pi * turns / n)
    return np.where(4 * turns % n == 0, np.round(powers), powers)


def on_parts(matrix: Array) -> Array:
    """The real matrix that does the same to a column of real parts above imaginary ones."""
    return np.block([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])


def from_real_matrix(n: int) -> Array:
    forward = roots(n, n // 2 + 1, n, -1)
    return np.hstack([forward.real, forward.imag])


def to_real_matrix(n: int) -> Array:
    backward = roots(n // 2 + 1, n, n, 1)
    copies = np.where(2 * np.arange(len(backward)) % n == 0, 1, 2)[:, None]  # with the mirror image
    return np.vstack([copies * backward.real, -copies * backward.imag])


def chirp(n: int, sign: int) -> tuple[Array, Array]:
    """exp(sign pi i k² / n), and the scaled spectrum of the filter that its conjugate makes."""
    length = 1 << (2 * n - 2).bit_length()
    wave = np.exp(sign * 1j * np.pi * (np.arange(n) ** 2 % (2 * n)) / n)
    taps = np.concatenate([wave, np.zeros(length - 2 * n + 1), wave[:0:-1]]).conj()
    return wave, np.fft.fft(taps) / length


@functools.cache
def butterfly(n: int, sign: int) -> tuple[Matrix, ...]:
    """Sparse matrices that, one after the other, transform n real parts and n imaginary ones."""
    exact = (on_parts(factor).round(15) for factor in _factors(n, sign))
    return tuple(tuple(map(tuple, np.where(abs(x) < 1e-12, 0, x).tolist())) for x in exact)


def _factors(n: int, sign: int) -> list[Array]:
    p = next(p for p in range(2, n + 1) if n % p == 0)
    if p == n:
        return _prime_factors(n, sign)
    q = n // p
    first = [np.kron(factor, np.eye(p)) for factor in _factors(q, sign)]
    second = [np.kron(np.eye(q), factor) for factor in _prime_factors(p, sign)]
    second[0] = second[0] * roots(q, p, n, sign).ravel()
    second[-1] = second[-1][np.arange(n).reshape(q, p).T.ravel()]
    return first + second


def _prime_factors(p: int, sign: int) -> list[Array]:
    """Between sums and differences of mirror images, every entry is real or imaginary."""
    whole = roots(p, p, p, sign)
    if p == 2:
        return [whole]
    pairs = np.eye(p)
    for j in range(1, p // 2 + 1):
        pairs[j, -j], pairs[-j, j], pairs[-j, -j] = 1, 1, -1
    inverse = np.linalg.inv(pairs)
    return [pairs, inverse @ whole @ inverse, pairs]
