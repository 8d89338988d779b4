"""The 64-bit hash functions that TensorFlow applies to strings.

Each is written once, for Python integers, NumPy vectors and the registers of generated code alike.
No FarmHash binding has wheels for every platform and Python that headrace runs on.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

Word: TypeAlias = Any
"""Only the low 64 bits count, so mask before shifting right."""

Advance: TypeAlias = Callable[[Word, list[Word]], list[Word]]

MASK = (1 << 64) - 1
FARM_PATHS = 0, 3, 7, 16, 32, 64
"""The lengths after which `farm` takes another path."""

_MURMUR = 0xC6A4A7935BD1E995
_K0, _K1, K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_SIP = struct.unpack(">4Q", b"somepseudorandomlygeneratedbytes")


class Text(Protocol):
    length: Word
    path_length: int
    """A length to branch on."""

    def read(self, start: Word, width: Word = 8) -> Word: ...

    def blocks(self, step: int, spare: int, state: list[Word], advance: Advance) -> list[Word]:
        """Advances the state at each start in `range(0, length - spare, step)`."""


def _mix(x: Word, factor: Word) -> Word:
    x = x * factor & MASK
    return x ^ x >> 47


def _rotate(x: Word, bits: int) -> Word:
    """To the right."""
    x = x & MASK
    return x >> bits | (x << 64 - bits & MASK)


def _tail(text: Text) -> Word:
    return text.read(text.length >> 3 << 3, text.length & 7)


def murmur(text: Text) -> Word:
    """MurmurHash64A with TensorFlow's seed, which it calls Hash64."""

    def advance(start: Word, state: list[Word]) -> list[Word]:
        return [(state[0] ^ _mix(text.read(start), _MURMUR) * _MURMUR) * _MURMUR & MASK]

    (state,) = text.blocks(8, 7, [0xDECAFCAFFE ^ (text.length * _MURMUR)], advance)
    has_tail = (text.length & 7) + 7 >> 3
    return _mix(_mix(state ^ _tail(text), 1 + has_tail * (_MURMUR - 1)), _MURMUR)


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


def _sip_word(word: Word, state: list[Word]) -> list[Word]:
    a, b, c, d = state
    a, b, c, d = _sip_rounds(2, a, b, c, d ^ word)
    return [a ^ word, b, c, d]


def sip(text: Text, first_key: Word, second_key: Word) -> Word:
    """SipHash-2-4."""
    state = [(half & MASK) ^ x for half, x in zip([first_key, second_key] * 2, _SIP)]
    state = text.blocks(8, 7, state, lambda start, old: _sip_word(text.read(start), old))
    a, b, c, d = _sip_word(_tail(text) | (text.length & 0xFF) << 56, state)
    a, b, c, d = _sip_rounds(4, a, b, c ^ 0xFF, d)
    return a ^ b ^ c ^ d


def _fold(u: Word, v: Word, factor: Word) -> Word:
    return _mix(v ^ _mix(u ^ v, factor), factor) * factor & MASK


def farm(text: Text) -> Word:
    """FarmHash's Fingerprint64."""
    read, length, path = text.read, text.length, text.path_length
    factor = K2 + 2 * length
    if path == 0:
        return K2
    if path < 4:
        low, high = read(0, 1) + (read(length >> 1, 1) << 8), length + (read(length - 1, 1) << 2)
        return _mix(low * K2 ^ high * _K0, 1) * K2 & MASK
    if path < 8:
        return _fold(length + (read(0, 4) << 3), read(length - 4, 4), factor)
    if path <= 16:
        a, b = read(0) + K2, read(length - 8)
        return _fold(_rotate(b, 37) * factor + a, (_rotate(a, 25) + b) * factor, factor)
    if path > 64:
        return _farm_blocks(text)
    a, b = read(0) * (_K1 if path <= 32 else K2), read(8)
    c, d = read(length - 8) * factor, read(length - 16) * K2
    y = _rotate(a + b, 43) + _rotate(c, 30) + d
    z = _fold(y, a + _rotate(b + K2, 18) + c, factor)
    if path <= 32:
        return z
    e, f = read(16) * factor, read(24)
    g, h = (y + read(length - 32)) * factor, (z + read(length - 24)) * factor
    return _fold(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, factor)


def _farm_half_block(words: Sequence[Word], a: Word, b: Word) -> tuple[Word, Word]:
    first = a + words[0]
    total = first + words[1] + words[2]
    return total + words[3] & MASK, _rotate(b + first + words[3], 21) + _rotate(total, 44) + first


def _farm_block(text: Text, start: Word, state: list[Word], factor: Word, gain: int) -> list[Word]:
    x, y, z, v0, v1, w0, w1 = state
    words = [text.read(start + offset) for offset in range(0, 64, 8)]
    x = _rotate(x + y + v0 + words[1], 37) * factor ^ w1 * gain
    y = _rotate(y + v1 + words[6], 42) * factor + v0 * gain + words[5]
    z = _rotate(z + w0, 33) * factor
    v = _farm_half_block(words[:4], v1 * factor, x + w0)
    w = _farm_half_block(words[4:], z + w1, y + words[2])
    return [word & MASK for word in (z, y, x, *v, *w)]


def _farm_blocks(text: Text) -> Word:
    zero, seed = text.length & 0, 81
    y = zero + (seed * _K1 + 113 & MASK)
    state = [text.read(0) + (seed * K2 & MASK), y, _mix(y * K2 + 113, 1) * K2, *[zero] * 4]
    state = text.blocks(64, 64, state, lambda at, old: _farm_block(text, at, old, _K1, 1))
    x, y, z, v0, v1, w0, w1 = state
    factor, w0 = _K1 + ((z & 0xFF) << 1), w0 + (text.length - 1 & 63)
    state = [x, y, z, v0 + w0, v1, v0 + 2 * w0, w1]
    x, y, z, v0, v1, w0, w1 = _farm_block(text, text.length - 64, state, factor, 9)
    return _fold(_fold(v0, w0, factor) + _mix(y, 1) * _K0 + z, _fold(v1, w1, factor) + x, factor)
