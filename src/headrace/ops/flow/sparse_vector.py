"""A persistent map from indices to values, so that updating a host list copies little."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

_SHIFTS = 24, 18, 12, 6, 0
_MASK = 63
_Node = dict[int, Any]


class SparseVector:
    """A trie over non-negative int32 indices. An index that was never set holds None."""

    __slots__ = ("_root",)

    def __init__(self, root: _Node | None = None) -> None:
        self._root = root or {}

    @staticmethod
    def of(entries: Iterable[tuple[int, Any]]) -> SparseVector:
        root: _Node = {}
        for index, value in entries:
            node, (*path, last) = root, _path(index)
            for key in path:
                node = node.setdefault(key, {})
            node[last] = value
        return SparseVector(root)

    def get(self, index: int) -> Any:
        node: Any = self._root
        for key in _path(index):
            if (node := node.get(key)) is None:
                break
        return node

    def put(self, index: int, value: Any) -> SparseVector:
        node = root = self._root.copy()
        *path, last = _path(index)
        for key in path:
            child = node[key] = dict(node.get(key, ()))
            node = child
        node[last] = value
        return SparseVector(root)

    def entries(self) -> Iterator[tuple[int, Any]]:
        """Those that are set, in no particular order."""
        level: list[tuple[int, Any]] = [(0, self._root)]
        for shift in _SHIFTS:
            level = [(at | key << shift, x) for at, node in level for key, x in node.items()]
        return (entry for entry in level if entry[1] is not None)

    def merge(self, other: SparseVector, combine: Callable[[Any, Any], Any]) -> SparseVector:
        """The union. It visits only the paths that both have."""

        def merged(a: Any, b: Any, depth: int) -> Any:
            if a is None or b is None:
                return b if a is None else a
            if depth == len(_SHIFTS):
                return combine(a, b)
            return a | b | {key: merged(a[key], b[key], depth + 1) for key in a.keys() & b.keys()}

        return SparseVector(merged(self._root, other._root, 0))


def _path(index: int) -> list[int]:
    return [
        index >> 24,
        index >> 18 & _MASK,
        index >> 12 & _MASK,
        index >> 6 & _MASK,
        index & _MASK,
    ]
