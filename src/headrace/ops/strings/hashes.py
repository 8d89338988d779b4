"""The 64-bit hash functions that TensorFlow applies to strings.

Each is written once, for Python integers and NumPy vectors alike. So one pass hashes all the
strings that take the same path through a function, and a few strings cost no NumPy calls.
No FarmHash binding has wheels for every platform and Python that headrace runs on.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from headrace.dtypes import UINT64, Array
from headrace.ops.host_arrays import lengths_of

Word: TypeAlias = Any
"""An integer or a uint64 vector. Only the low 64 bits count, so mask before shifting right."""

MASK = (1 << 64) - 1
_MURMUR = 0xC6A4A7935BD1E995
_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_WORTH_A_VECTOR = 20
_LONG, _SHORT = struct.Struct("<Q").unpack_from, struct.Struct("<I").unpack_from


class _Text:
    __slots__ = ("_data", "length", "path_length")

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.length: Word = len(data)
        self.path_length = len(data)
        """The length to branch on."""

    def read(self, start: Word, width: Word = 8) -> Word:
        return int.from_bytes(self._data[start : start + width], "little")


class _Texts(_Text):
    """Many strings that take one path."""

    def __init__(self, word_at_each_byte: Array, starts: Array, lengths: Array) -> None:
        self._words, self._starts = word_at_each_byte, starts.view(UINT64)
        self.length, self.path_length = lengths.view(UINT64), int(lengths[0])

    def read(self, start: Word, width: Word = 8) -> Word:
        return self._words[(self._starts + start).view(np.int64)] & MASK >> 64 - 8 * width


def _hash_each(
    function: Callable[[_Text], Word], path_of: Callable[[Array], Array], texts: Sequence[bytes]
) -> Array:
    """`path_of` gives one number to all the lengths for which `function` branches alike."""
    if len(texts) < 2 * _WORTH_A_VECTOR:
        return np.fromiter(map(function, map(_Text, texts)), UINT64, len(texts))
    lengths = lengths_of(texts)
    starts, paths = lengths.cumsum() - lengths, path_of(lengths)
    joined = b"".join([*texts, bytes(8)])
    word_at_each_byte = np.ndarray((len(joined) - 7,), "<u8", joined, strides=(1,))
    hashes = np.empty(len(texts), UINT64)
    order = paths.argsort()
    for group in np.split(order, np.flatnonzero(np.diff(paths[order])) + 1):
        if len(group) < _WORTH_A_VECTOR:
            hashes[group] = [function(_Text(texts[i])) for i in group.tolist()]
        else:
            hashes[group] = function(_Texts(word_at_each_byte, starts[group], lengths[group]))
    return hashes


def _mix(x: Word, factor: Word) -> Word:
    x = x * factor & MASK
    return x ^ x >> 47


def _rotate(x: Word, bits: int) -> Word:
    """To the right."""
    x = x & MASK
    return x >> bits | (x << 64 - bits & MASK)


def _murmur(text: _Text) -> Word:
    state, whole = 0xDECAFCAFFE ^ (text.length * _MURMUR), text.path_length // 8 * 8
    for start in range(0, whole, 8):
        state = (state ^ _mix(text.read(start), _MURMUR) * _MURMUR) * _MURMUR & MASK
    if whole < text.path_length:
        state = (state ^ text.read(whole, text.length - whole)) * _MURMUR
    return _mix(_mix(state, 1), _MURMUR)


def murmur_hashes(texts: Sequence[bytes]) -> Array:
    """MurmurHash64A with TensorFlow's seed, which it calls Hash64."""
    return _hash_each(_murmur, lambda lengths: lengths // 8 + (lengths + 7) // 8, texts)


def combine_fingerprints(first: Word, second: Word) -> Word:
    """TensorFlow's FingerprintCat64."""
    return _mix(_mix(first ^ _MURMUR ^ _mix(second, _MURMUR) * _MURMUR, _MURMUR), _MURMUR)


def _sip_rounds(count: int, a: Word, b: Word, c: Word, d: Word) -> tuple[Word, Word, Word, Word]:
    for _ in range(count):
        a, c = a + b & MASK, c + d & MASK
        b, d = _rotate(b, 51) ^ a, _rotate(d, 48) ^ c
        a, c = _rotate(a, 32) + d & MASK, c + b & MASK
        b, d = _rotate(b, 47) ^ c, _rotate(d, 43) ^ a
        c = _rotate(c, 32)
    return a, b, c, d


def keyed_hashes(texts: Sequence[bytes], key: Sequence[int]) -> Array:
    """SipHash-2-4."""
    constants = struct.unpack(">4Q", b"somepseudorandomlygeneratedbytes")
    initial = [(half & MASK) ^ constant for half, constant in zip([*key, *key], constants)]

    def sip(text: _Text) -> Word:
        a, b, c, d = initial
        whole = text.path_length // 8 * 8
        last = text.read(whole, text.length - whole) | (text.length & 0xFF) << 56
        for word in (*map(text.read, range(0, whole, 8)), last):
            a, b, c, d = _sip_rounds(2, a, b, c, d ^ word)
            a = a ^ word
        a, b, c, d = _sip_rounds(4, a, b, c ^ 0xFF, d)
        return a ^ b ^ c ^ d

    return _hash_each(sip, lambda lengths: lengths // 8, texts)


def _fold(u: Word, v: Word, factor: Word) -> Word:
    return _mix(v ^ _mix(u ^ v, factor), factor) * factor & MASK


def _farm(text: _Text) -> Word:
    read, length, path = text.read, text.length, text.path_length
    factor = _K2 + 2 * length
    if path == 0:
        return _K2
    if path < 4:
        low, high = read(0, 1) + (read(length >> 1, 1) << 8), length + (read(length - 1, 1) << 2)
        return _mix(low * _K2 ^ high * _K0, 1) * _K2 & MASK
    if path < 8:
        return _fold(length + (read(0, 4) << 3), read(length - 4, 4), factor)
    if path <= 16:
        a, b = read(0) + _K2, read(length - 8)
        return _fold(_rotate(b, 37) * factor + a, (_rotate(a, 25) + b) * factor, factor)
    if path > 64:
        return _farm_blocks(text)
    a, b = read(0) * (_K1 if path <= 32 else _K2), read(8)
    c, d = read(length - 8) * factor, read(length - 16) * _K2
    y = _rotate(a + b, 43) + _rotate(c, 30) + d
    z = _fold(y, a + _rotate(b + _K2, 18) + c, factor)
    if path <= 32:
        return z
    e, f = read(16) * factor, read(24)
    g, h = (y + read(length - 32)) * factor, (z + read(length - 24)) * factor
    return _fold(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, factor)


def _farm_half_block(words: Sequence[Word], a: Word, b: Word) -> tuple[Word, Word]:
    first = a + words[0]
    total = first + words[1] + words[2]
    return total + words[3] & MASK, _rotate(b + first + words[3], 21) + _rotate(total, 44) + first


def _farm_block(text: _Text, start: Word, state: list[Word], factor: Word, gain: int) -> list[Word]:
    x, y, z, v0, v1, w0, w1 = state
    words = [text.read(start + offset) for offset in range(0, 64, 8)]
    x = _rotate(x + y + v0 + words[1], 37) * factor ^ w1 * gain
    y = _rotate(y + v1 + words[6], 42) * factor + v0 * gain + words[5]
    z = _rotate(z + w0, 33) * factor
    v = _farm_half_block(words[:4], v1 * factor, x + w0)
    w = _farm_half_block(words[4:], z + w1, y + words[2])
    return [word & MASK for word in (z, y, x, *v, *w)]


def _farm_blocks(text: _Text) -> Word:
    zero, seed = text.length & 0, 81
    y = zero + (seed * _K1 + 113 & MASK)
    state = [text.read(0) + (seed * _K2 & MASK), y, _mix(y * _K2 + 113, 1) * _K2, *[zero] * 4]
    for start in range(0, text.path_length - 64, 64):
        state = _farm_block(text, start, state, _K1, 1)
    x, y, z, v0, v1, w0, w1 = state
    factor, w0 = _K1 + ((z & 0xFF) << 1), w0 + (text.length - 1 & 63)
    state = [x, y, z, v0 + w0, v1, v0 + 2 * w0, w1]
    x, y, z, v0, v1, w0, w1 = _farm_block(text, text.length - 64, state, factor, 9)
    return _fold(_fold(v0, w0, factor) + _mix(y, 1) * _K0 + z, _fold(v1, w1, factor) + x, factor)


def _farm_paths(lengths: Array) -> Array:
    paths: Array = np.searchsorted([0, 3, 7, 16, 32], lengths) + (lengths - 1) // 64
    return paths


def _fingerprint(data: bytes) -> int:
    """`_farm`, with the paths for a key's usual lengths written out, at a third of the cost."""
    length = len(data)
    factor = _K2 + 2 * length
    if 8 <= length <= 16:
        a, (b,) = _LONG(data)[0] + _K2 & MASK, _LONG(data, length - 8)
        u, v = (b >> 37 | b << 27) * factor + a, ((a >> 25 | a << 39) + b) * factor
    elif 4 <= length < 8:
        u, (v,) = length + (_SHORT(data)[0] << 3), _SHORT(data, length - 4)
    else:
        return int(_farm(_Text(data)))
    u = (u ^ v) * factor & MASK
    v = (v ^ u ^ u >> 47) * factor & MASK
    return int((v ^ v >> 47) * factor & MASK)


def fingerprints(texts: Sequence[bytes]) -> Array:
    """FarmHash's Fingerprint64."""
    if len(texts) < 3 * _WORTH_A_VECTOR:
        return np.fromiter(map(_fingerprint, texts), UINT64, len(texts))
    return _hash_each(_farm, _farm_paths, texts)
