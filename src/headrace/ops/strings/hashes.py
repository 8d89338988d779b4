"""The 64-bit hash functions that TensorFlow applies to strings.

Each is written once, for Python integers and NumPy vectors alike. So one pass hashes all the
strings of one length, and a few strings cost no NumPy calls.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from headrace.dtypes import UINT64, Array
from headrace.ops.host_arrays import lengths_of

Word: TypeAlias = Any
"""An integer below 2**64, or a uint64 vector."""
Reader: TypeAlias = Callable[[int, int], Word]
"""Takes a start and an end at most 8 bytes apart, and reads them as a little-endian number."""

MASK = (1 << 64) - 1
_MURMUR = 0xC6A4A7935BD1E995
_WORTH_A_VECTOR = 16


def hash_each(function: Callable[[Reader, int], Word], texts: Sequence[bytes]) -> Array:
    """`function` takes a reader of the text, and its length."""

    def hash_one(text: bytes) -> Word:
        return function(lambda start, end: int.from_bytes(text[start:end], "little"), len(text))

    if len(texts) < _WORTH_A_VECTOR:
        return np.fromiter(map(hash_one, texts), UINT64, len(texts))
    lengths = lengths_of(texts)
    starts = lengths.cumsum() - lengths
    joined = b"".join([*texts, bytes(8)])
    word_at_each_byte = np.ndarray((len(joined) - 7,), "<u8", joined, strides=(1,))

    def read(rows: Array, start: int, end: int) -> Word:
        return word_at_each_byte[rows + start] & (MASK >> 64 - 8 * (end - start))

    hashes = np.empty(len(texts), UINT64)
    order = lengths.argsort()
    for group in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        if len(group) < _WORTH_A_VECTOR:
            hashes[group] = [hash_one(texts[i]) for i in group.tolist()]
        else:
            hashes[group] = function(functools.partial(read, starts[group]), int(lengths[group[0]]))
    return hashes


def _shift_mix(x: Word) -> Word:
    return x ^ x >> 47


def murmur(read: Reader, length: int) -> Word:
    """MurmurHash64A with TensorFlow's seed, which it calls Hash64."""
    state, whole = 0xDECAFCAFFE ^ (length * _MURMUR & MASK), length - length % 8
    for start in range(0, whole, 8):
        mixed = _shift_mix(read(start, start + 8) * _MURMUR & MASK) * _MURMUR & MASK
        state = (state ^ mixed) * _MURMUR & MASK
    if whole < length:
        state = (state ^ read(whole, length)) * _MURMUR & MASK
    return _shift_mix(_shift_mix(state) * _MURMUR & MASK)


def combine_fingerprints(first: Word, second: Word) -> Word:
    """TensorFlow's FingerprintCat64."""
    mixed = _shift_mix(second * _MURMUR & MASK) * _MURMUR & MASK
    state = (first ^ _MURMUR ^ mixed) * _MURMUR & MASK
    return _shift_mix(_shift_mix(state) * _MURMUR & MASK)


def _rotate_left(x: Word, bits: int) -> Word:
    return (x << bits & MASK) | x >> 64 - bits


def _sip_rounds(count: int, a: Word, b: Word, c: Word, d: Word) -> tuple[Word, Word, Word, Word]:
    for _ in range(count):
        a, c = a + b & MASK, c + d & MASK
        b, d = _rotate_left(b, 13) ^ a, _rotate_left(d, 16) ^ c
        a, c = _rotate_left(a, 32) + d & MASK, c + b & MASK
        b, d = _rotate_left(b, 17) ^ c, _rotate_left(d, 21) ^ a
        c = _rotate_left(c, 32)
    return a, b, c, d


def keyed_hashes(texts: Sequence[bytes], key: Sequence[int]) -> Array:
    """SipHash-2-4."""
    constants = struct.unpack(">4Q", b"somepseudorandomlygeneratedbytes")
    initial = [(half & MASK) ^ constant for half, constant in zip([*key, *key], constants)]

    def sip(read: Reader, length: int) -> Word:
        a, b, c, d = initial
        for start in range(0, length + 1, 8):
            word = read(start, min(start + 8, length))
            if start + 8 > length:
                word = word | (length & 0xFF) << 56
            # `word & 0` makes all of the state vectors, whose sums wrap around.
            a, b, c, d = _sip_rounds(2, a ^ (word & 0), b, c, d ^ word)
            a = a ^ word
        a, b, c, d = _sip_rounds(4, a, b, c ^ 0xFF, d)
        return a ^ b ^ c ^ d

    return hash_each(sip, texts)


def fingerprints(texts: Sequence[bytes]) -> Array:
    """FarmHash's Fingerprint64."""
    import farmhash

    return np.fromiter(map(farmhash.fingerprint64, texts), UINT64, len(texts))
