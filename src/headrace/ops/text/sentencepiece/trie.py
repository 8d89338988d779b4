"""A trie in a hash table, which is much quicker to build than a double array.

A node is a position in the table. Its word holds its parent, the byte that leads to it, and its
value. The root is 0, whose word is the hash's factor.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import numpy as np

from headrace.dtypes import INT64, Array
from headrace.errors import ResourceExhaustedError
from headrace.ir.routine import Span, uint8
from headrace.ops.text.double_array import NOTHING, ROOT

_NODE_BITS = 26
_KEY_BITS = _NODE_BITS + 9


def _key(node: int, byte: int) -> int:
    return (node << 8 | byte) + 1


def _position(table: Span[int], key: int) -> int:
    """Of the key, or of the empty word that it would get."""
    mask = len(table) - 2
    at = key * table[ROOT] >> 32 & mask
    while table[at + 1] != 0 and table[at + 1] & (1 << _KEY_BITS) - 1 != key:
        at = at + 1 & mask
    return at + 1


def _shared_length(first: bytes, second: bytes) -> int:
    return next((i for i, (x, y) in enumerate(zip(first, second)) if x != y), len(first))


def build(values: Mapping[bytes, int]) -> Array:
    keys = sorted(values)
    shared = [*map(_shared_length, [b"", *keys], keys)]
    bits = (sum(map(len, keys)) - sum(shared)).bit_length() + 1
    if bits > _NODE_BITS:
        raise ResourceExhaustedError(f"the pieces have over {1 << _NODE_BITS - 1} prefixes")
    array, path = np.zeros((1 << bits) + 1, INT64), [ROOT]
    # From the keys, so that nobody can choose keys that collide.
    array[ROOT] = int.from_bytes(hashlib.sha256(b"".join(keys)).digest()[:7]) | 1
    table: Span[int] = array.data  # type: ignore[assignment]
    for text, length in zip(keys, shared):
        del path[length + 1 :]
        for byte in text[length:]:
            path.append(_position(table, key := _key(path[-1], byte)))
            array[path[-1]] = key
        array[path[-1]] |= values[text] + 1 << _KEY_BITS
    return array


def child(table: Span[int], node: int, byte: int) -> int:
    """For routines, as are the rest."""
    at = _position(table, _key(node, byte))
    return at if table[at] else NOTHING


def descendant(table: Span[int], node: int, path: Span[uint8]) -> int:
    for byte in path:
        if node == NOTHING:
            break
        node = child(table, node, byte)
    return node


def value_at(table: Span[int], node: int) -> int:
    return NOTHING if node <= ROOT else (table[node] >> _KEY_BITS) - 1


def longest_key_end(table: Span[int], text: Span[uint8], start: int) -> int:
    """`start` if no key is there."""
    node, end = ROOT, start
    for at in range(start, len(text)):
        node = child(table, node, text[at])
        if node == NOTHING:
            break
        if value_at(table, node) != NOTHING:
            end = at + 1
    return end
