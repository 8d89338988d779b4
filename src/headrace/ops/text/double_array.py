"""For routines: walks the double-array tries that the library darts-clone builds.

A trie is a 32-bit *unit* for each node. Whatever points outside it leads nowhere.
"""

from __future__ import annotations

from headrace.ir.routine import Span, uint8
from headrace.ops.words import half_word_at

ROOT, NOTHING = 0, -1
_HOLDS_VALUE, _HAS_VALUE, _FAR = 1 << 31, 1 << 8, 1 << 9


def _unit(trie: Span[uint8], node: int) -> int:
    return half_word_at(trie, 4 * node) if 0 <= node < len(trie) >> 2 else _HOLDS_VALUE


def _children(trie: Span[uint8], node: int) -> int:
    unit = _unit(trie, node)
    return node ^ (unit >> 10 << (8 if unit & _FAR else 0))


def child(trie: Span[uint8], node: int, byte: int) -> int:
    found = _children(trie, node) ^ byte
    return found if _unit(trie, found) & (_HOLDS_VALUE | 0xFF) == byte else NOTHING


def descendant(trie: Span[uint8], node: int, path: Span[uint8]) -> int:
    for byte in path:
        node = child(trie, node, byte)
        if node == NOTHING:
            break
    return node


def value_at(trie: Span[uint8], node: int) -> int:
    if not _unit(trie, node) & _HAS_VALUE:
        return NOTHING
    return _unit(trie, _children(trie, node)) & _HOLDS_VALUE - 1


def longest_key(trie: Span[uint8], text: Span[uint8], start: int) -> tuple[int, int]:
    """The value of the longest one that is at `start`, and where it ends."""
    node, value, end = ROOT, NOTHING, start
    for at in range(start, len(text)):
        node = child(trie, node, text[at])
        if node == NOTHING:
            break
        found = value_at(trie, node)
        if found != NOTHING:
            value, end = found, at + 1
    return value, end


def up_to_null(data: Span[uint8], start: int) -> Span[uint8]:
    """A string as C reads it. Values of tries often point to one."""
    end = start = min(start, len(data))
    while end < len(data) and data[end] != 0:
        end += 1
    return data[start:end]
