"""The arrays that programs read a forest from.

A row of features is first encoded as int32 *words*, so that every split but an oblique one is the
same test: `words[column] & mask > threshold`.

- A number becomes a *key*, an integer in the same order. It has a word in which a missing value is
  the lowest, one in which it is the highest, or both.
- A category selects a row of a table, and a set is the `or` of its members' rows. With few
  categories, each has a bit of one word. With many, each distinct condition has a bit.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from headrace.dtypes import FLOAT32, INT32, INT64, UINT8, UINT64, Array

T = TypeVar("T")

COLUMN, MASK, THRESHOLD, IF_FALSE, IF_TRUE = range(SPLIT := 5)
"""An oblique split has the complement of its number of terms, its first term, and a float32."""

TERM = 3
LOOKUP = 5


class Parts(NamedTuple, Generic[T]):
    """Programs are compiled for the shapes of these, and never for their elements."""

    banks: T
    """It is empty, and has an axis for each bank, as long as that has features."""
    link: T
    """It is as long as the number of the link."""
    numbers: T
    """For each of a row's first words, a number's position and the key of a missing value."""
    lookups: T
    """For each run of the other words: bank, position, categories, start in `tables`, words."""
    tables: T
    """Each starts with the row of a missing value."""
    words: T
    """It is empty, and its last axis is as long as an encoded row."""
    splits: T
    """For walking. A child is the offset of a split here, or the complement of a leaf."""
    roots: T
    terms: T
    """Of oblique splits: a number's position, and the bits of its weight and of its stand-in."""
    tests: T
    """In place of those three where trees are small: [tree, split, the first fields of a split]."""
    survivors: T
    """For each of the tests, a bit for each leaf that can still be reached if it holds."""
    first_leaves: T
    values: T
    bias: T
    label_spans: T
    label_bytes: T


_TYPES = Parts(
    *((UINT8, 5), (UINT8, 1), (INT32, 2), (INT32, 2), (INT32, 1), (UINT8, 2)),
    *((INT32, 1), (INT32, 1), (INT32, 1), (INT32, 3), (UINT64, 2)),
    *((INT32, 1), (FLOAT32, 2), (FLOAT32, 1), (INT64, 1), (UINT8, 1)),
)
DTYPES = Parts(*(dtype for dtype, _ in _TYPES))


def packed(parts: Parts[Array]) -> Array:
    """As one vector of int64 for the cache: the shape of each, and then its bytes."""
    pieces: list[Array] = []
    for part, dtype in zip(parts, DTYPES):
        data = np.ascontiguousarray(part, dtype).ravel().view(UINT8)
        pieces += np.array(part.shape, INT64), np.pad(data, (0, -len(data) % 8)).view(INT64)
    vector = np.concatenate(pieces)
    vector.flags.writeable = False
    return vector


def unpacked(vector: Array) -> Parts[Array]:
    parts = []
    for dtype, rank in _TYPES:
        shape, vector = vector[:rank].tolist(), vector[rank:]
        length = -(-math.prod(shape) * dtype.itemsize // 8)
        parts.append(vector[:length].view(dtype)[: math.prod(shape)].reshape(shape))
        vector = vector[length:]
    return Parts(*parts)
