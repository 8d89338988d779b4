"""Strongly connected components of any directed graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


def strongly_connected_components(
    roots: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]
) -> list[list[Vertex]]:
    """The components that `roots` lead to, each after all that it leads to (Tarjan's method)."""
    components: list[list[Vertex]] = []
    finished: set[Vertex] = set()
    unassigned: list[Vertex] = []
    lowest: dict[Vertex, int] = {}
    path: list[tuple[Vertex, int, Iterator[Vertex]]] = []

    def visit(vertex: Vertex) -> None:
        lowest[vertex] = len(unassigned)
        path.append((vertex, len(unassigned), iter(neighbours(vertex))))
        unassigned.append(vertex)

    for root in roots:
        if root not in lowest:
            visit(root)
        while path:
            vertex, position, remaining = path[-1]
            for neighbour in remaining:
                if neighbour not in lowest:
                    visit(neighbour)
                    break
                if neighbour not in finished:
                    lowest[vertex] = min(lowest[vertex], lowest[neighbour])
            else:
                path.pop()
                if lowest[vertex] == position:
                    components.append(unassigned[position:])
                    finished.update(unassigned[position:])
                    del unassigned[position:]
                else:
                    parent = path[-1][0]
                    lowest[parent] = min(lowest[parent], lowest[vertex])
    return components
