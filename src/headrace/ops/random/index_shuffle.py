"""A permutation that is never stored: the Simon cipher, repeated until an index is in range."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ops.registry import host_kernel

_MAX_ROUNDS = 1000
_KEY_SEQUENCE = 0x7369F885192C0EF5  # Simon's published constant z2
_FEW = 16  # fewer indices than this walk faster as Python integers than as an array


class _Cipher:
    """On Python integers and on uint64 arrays alike."""

    def __init__(self, seed: list[int], last: int, rounds: int) -> None:
        self._width = max(8, math.ceil(math.log2(max(last, 1)) / 2))
        self._mask = mask = (1 << self._width) - 1
        self._keys = keys = [word & mask for word in seed]
        for i in range(rounds - len(seed)):
            mixed = self._rotated(keys[-1], -3) ^ self._rotated(keys[-1], -4)
            keys.append((mask - 3) ^ ((_KEY_SEQUENCE & mask) >> i & 1) ^ keys[-3] ^ mixed)

    def _rotated(self, word: Any, bits: int) -> Any:
        bits %= self._width
        return (word << bits | word >> (self._width - bits)) & self._mask

    def __call__(self, block: Any) -> Any:
        high, low = block >> self._width & self._mask, block & self._mask
        for key in self._keys:
            mixed = self._rotated(low, 1) & self._rotated(low, 8) ^ self._rotated(low, 2)
            high, low = low, high ^ mixed ^ key
        return high << self._width | low


def _shuffled(indices: Array, seed: list[int], last: int, rounds: int) -> Array:
    encrypt = _Cipher(seed, last, rounds)
    result: Array = encrypt(indices.astype(np.uint64))
    pending = np.flatnonzero(result > last)
    while len(pending) >= _FEW:
        result[pending] = encrypt(result[pending])
        pending = pending[result[pending] > last]
    for position in pending:
        block = int(result[position])
        while block > last:
            block = encrypt(block)
        result[position] = block
    return result


def _check_rounds(*, rounds: int) -> None:
    if rounds % 2 or not 4 <= rounds <= _MAX_ROUNDS:
        raise InvalidArgumentError(f"rounds must be even and from 4 to {_MAX_ROUNDS}, not {rounds}")


@host_kernel("RandomIndexShuffle", validate=_check_rounds)
def index_shuffle(index: Array, seed: Array, max_index: Array, *, rounds: int) -> Array:
    count = max(index.size, max_index.size, seed.size // 3)
    shapes = {index.shape, max_index.shape, seed.shape[:-1]}
    if seed.shape[-1:] != (3,) or not shapes <= {(), (count,)}:
        given = ", ".join(str(list(x.shape)) for x in (index, seed, max_index))
        raise InvalidArgumentError(f"the shapes must be [n], [n, 3], [n] or lack n, not {given}")
    if ((index < 0) | (index > max_index)).any():
        raise InvalidArgumentError("an index must be from 0 to max_index")
    indices = np.broadcast_to(index, count)
    if seed.ndim == 1 and not max_index.ndim:
        result = _shuffled(indices, seed.tolist(), int(max_index), rounds)
    else:
        seeds, lasts = np.broadcast_to(seed, (count, 3)), np.broadcast_to(max_index, count)
        rows = zip(indices[:, None], seeds.tolist(), lasts.tolist())
        result = np.concatenate([_shuffled(*row, rounds) for row in rows])
    return result.astype(index.dtype).reshape(max(shapes))
