"""For routines: the 64-bit hash functions that TensorFlow applies to strings."""

from __future__ import annotations

from typing import NamedTuple

from headrace.ir.routine import Span, load32, load64, uint8, uint64

_MURMUR = uint64(0xC6A4A7935BD1E995)
_K0, _K1, _K2 = uint64(0xC3A5C85C97CB3127), uint64(0xB492B66FBE98F273), uint64(0x9AE16A3B2F90404F)

_Four = tuple[uint64, uint64, uint64, uint64]


def _mix(x: uint64) -> uint64:
    return x ^ x >> 47


def _rotate(x: uint64, count: int) -> uint64:
    """To the right."""
    return x >> count | x << 64 - count


def _tail(text: Span[uint8]) -> uint64:
    """The bytes after the last whole word."""
    word = 0
    for i, byte in enumerate(text[len(text) & ~7 :]):
        word |= byte << 8 * i
    return uint64(word)


def murmur(text: Span[uint8]) -> uint64:
    """MurmurHash64A with TensorFlow's seed, which it calls Hash64."""
    state = uint64(len(text)) * _MURMUR ^ 0xDECAFCAFFE
    for at in range(0, len(text) - 7, 8):
        state = (state ^ _mix(load64(text, at) * _MURMUR) * _MURMUR) * _MURMUR
    if len(text) & 7:
        state = (state ^ _tail(text)) * _MURMUR
    return _mix(_mix(state) * _MURMUR)


def combine_fingerprints(first: uint64, second: uint64) -> uint64:
    """TensorFlow's FingerprintCat64."""
    return _mix(_mix((first ^ _MURMUR ^ _mix(second * _MURMUR) * _MURMUR) * _MURMUR) * _MURMUR)


def _sip_rounds(count: int, a: uint64, b: uint64, c: uint64, d: uint64) -> _Four:
    for _ in range(count):
        a, c = a + b, c + d
        b, d = _rotate(b, 51) ^ a, _rotate(d, 48) ^ c
        a, c = _rotate(a, 32) + d, c + b
        b, d = _rotate(b, 47) ^ c, _rotate(d, 43) ^ a
        c = _rotate(c, 32)
    return a, b, c, d


def sip(text: Span[uint8], first_key: uint64, second_key: uint64) -> uint64:
    """SipHash-2-4."""
    a, b = first_key ^ 0x736F6D6570736575, second_key ^ 0x646F72616E646F6D
    c, d = first_key ^ 0x6C7967656E657261, second_key ^ 0x7465646279746573
    for at in range(0, len(text) + 1, 8):
        word = load64(text, at) if at + 8 <= len(text) else _tail(text) | uint64(len(text)) << 56
        a, b, c, d = _sip_rounds(2, a, b, c, d ^ word)
        a ^= word
    a, b, c, d = _sip_rounds(4, a, b, c ^ 0xFF, d)
    return a ^ b ^ c ^ d


def _fold(u: uint64, v: uint64, factor: uint64) -> uint64:
    return _mix((v ^ _mix((u ^ v) * factor)) * factor) * factor


def farm(text: Span[uint8]) -> uint64:
    """FarmHash's Fingerprint64."""
    length = len(text)
    factor = _K2 + uint64(2 * length)
    if length == 0:
        return _K2
    if length < 4:
        low, high = text[0] + (text[length >> 1] << 8), length + (text[length - 1] << 2)
        return _mix(uint64(low) * _K2 ^ uint64(high) * _K0) * _K2
    if length < 8:
        return _fold(uint64(length) + (load32(text, 0) << 3), load32(text, length - 4), factor)
    if length <= 16:
        a, b = load64(text, 0) + _K2, load64(text, length - 8)
        return _fold(_rotate(b, 37) * factor + a, (_rotate(a, 25) + b) * factor, factor)
    if length > 64:
        return _farm_blocks(text)
    a, b = load64(text, 0) * (_K1 if length <= 32 else _K2), load64(text, 8)
    c, d = load64(text, length - 8) * factor, load64(text, length - 16) * _K2
    y = _rotate(a + b, 43) + _rotate(c, 30) + d
    z = _fold(y, a + _rotate(b + _K2, 18) + c, factor)
    if length <= 32:
        return z
    e, f = load64(text, 16) * factor, load64(text, 24)
    g, h = (y + load64(text, length - 32)) * factor, (z + load64(text, length - 24)) * factor
    return _fold(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, factor)


class _FarmState(NamedTuple):
    x: uint64
    y: uint64
    z: uint64
    v0: uint64
    v1: uint64
    w0: uint64
    w1: uint64


def _farm_half_block(half: Span[uint8], a: uint64, b: uint64) -> tuple[uint64, uint64]:
    first, last = a + load64(half, 0), load64(half, 24)
    total = first + load64(half, 8) + load64(half, 16)
    return total + last, _rotate(b + first + last, 21) + _rotate(total, 44) + first


def _farm_block(block: Span[uint8], state: _FarmState, factor: uint64, gain: uint64) -> _FarmState:
    x, y, z, v0, v1, w0, w1 = state
    x = _rotate(x + y + v0 + load64(block, 8), 37) * factor ^ w1 * gain
    y = _rotate(y + v1 + load64(block, 48), 42) * factor + v0 * gain + load64(block, 40)
    z = _rotate(z + w0, 33) * factor
    v0, v1 = _farm_half_block(block, v1 * factor, x + w0)
    w0, w1 = _farm_half_block(block[32:], z + w1, y + load64(block, 16))
    return _FarmState(z, y, x, v0, v1, w0, w1)


def _farm_blocks(text: Span[uint8]) -> uint64:
    zero, seed = uint64(0), uint64(81)
    x, y = load64(text, 0) + seed * _K2, seed * _K1 + 113
    state = _FarmState(x, y, _mix(y * _K2 + 113) * _K2, zero, zero, zero, zero)
    for at in range(0, len(text) - 64, 64):
        state = _farm_block(text[at : at + 64], state, _K1, uint64(1))
    x, y, z, v0, v1, w0, w1 = state
    factor, w0 = _K1 + ((z & 0xFF) << 1), w0 + uint64(len(text) - 1 & 63)
    state = _FarmState(x, y, z, v0 + w0, v1, v0 + 2 * w0, w1)
    x, y, z, v0, v1, w0, w1 = _farm_block(text[len(text) - 64 :], state, factor, uint64(9))
    return _fold(_fold(v0, w0, factor) + _mix(y) * _K0 + z, _fold(v1, w1, factor) + x, factor)
