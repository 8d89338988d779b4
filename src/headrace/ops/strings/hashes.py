"""Hashes arrays of strings: in generated code where there is some, and otherwise in NumPy.

There, one pass hashes all the strings that take the same path through a function, and a few strings
cost no NumPy calls.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

import numpy as np

from headrace.dtypes import UINT64, Array
from headrace.hash_functions import FARM_PATHS, K2, MASK, Advance, Word, farm, murmur, sip
from headrace.ops.host_arrays import elements, lengths_of
from headrace.ops.routines import Routines

_WORTH_A_VECTOR = 20
_LONG, _SHORT = struct.Struct("<Q").unpack_from, struct.Struct("<I").unpack_from


class _Text:
    __slots__ = ("_data", "length", "path_length")

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.length: Word = len(data)
        self.path_length = len(data)

    def read(self, start: Word, width: Word = 8) -> Word:
        return int.from_bytes(self._data[start : start + width], "little")

    def blocks(self, step: int, spare: int, state: list[Word], advance: Advance) -> list[Word]:
        for start in range(0, self.path_length - spare, step):
            state = advance(start, state)
        return state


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


def _farm_paths(lengths: Array) -> Array:
    paths: Array = np.searchsorted(FARM_PATHS[:-1], lengths) + (lengths - 1) // 64
    return paths


def _fingerprint(data: bytes) -> int:
    """`farm`, with the paths for a key's usual lengths written out, at a third of the cost."""
    length = len(data)
    factor = K2 + 2 * length
    if 8 <= length <= 16:
        a, (b,) = _LONG(data)[0] + K2 & MASK, _LONG(data, length - 8)
        u, v = (b >> 37 | b << 27) * factor + a, ((a >> 25 | a << 39) + b) * factor
    elif 4 <= length < 8:
        u, (v,) = length + (_SHORT(data)[0] << 3), _SHORT(data, length - 4)
    else:
        return int(farm(_Text(data)))
    u = (u ^ v) * factor & MASK
    v = (v ^ u ^ u >> 47) * factor & MASK
    return int((v ^ v >> 47) * factor & MASK)


def _whole_words(lengths: Array) -> Array:
    return lengths // 8


def _fingerprints(texts: Sequence[bytes], key: Sequence[int]) -> Array:
    if len(texts) < 3 * _WORTH_A_VECTOR:
        return np.fromiter(map(_fingerprint, texts), UINT64, len(texts))
    return _hash_each(farm, _farm_paths, texts)


_IN_NUMPY: dict[str, Callable[[Sequence[bytes], Sequence[int]], Array]] = {
    "farm": _fingerprints,
    "murmur": lambda texts, _: _hash_each(murmur, _whole_words, texts),
    "sip": lambda texts, key: _hash_each(lambda text: sip(text, *key), _whole_words, texts),
}


def hashes(
    function: str,
    texts: Array,
    routines: Routines | None,
    buckets: int = 0,
    key: Sequence[int] = (0, 0),
) -> Array:
    """By "farm", "murmur" or "sip", modulo `buckets` unless that is 0. The int64s hold uint64s."""
    if routines and (found := routines.hashes(function, texts, buckets, key)) is not None:
        return found
    return buckets_of(_IN_NUMPY[function](elements(texts), key), buckets).reshape(texts.shape)


def buckets_of(hashed: Array, count: int) -> Array:
    return (hashed.view(UINT64) % np.uint64(count) if count else hashed).view(np.int64)
