"""Refuses a graph that inlining would blow up, before any work is spent on it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from headrace.errors import ResourceExhaustedError
from headrace.graph.components import strongly_connected_components
from headrace.graph.control_flow import CALLS, require_shallow
from headrace.graph.model import Function, Library
from headrace.graph.traversal import called_functions, topological_order

MAX_COPIED_NODES = 500_000
"""Thirty functions that each call the next one twice would make a billion."""


class _Use(NamedTuple):
    callee: Function
    is_control_flow: bool


def require_modest_expansion(function: Function, library: Library, passed: set[Function]) -> None:
    """`passed` remembers the callees. A recursion is never expanded: it counts once."""
    if function in passed:
        return
    uses: dict[Function, list[_Use]] = {}

    def callees(caller: Function) -> list[Function]:
        uses[caller] = list(_uses(caller, library))
        return [use.callee for use in uses[caller]]

    components = strongly_connected_components([function], callees)
    limit = MAX_COPIED_NODES + sum(len(each.nodes) for each in uses)
    sizes: dict[Function, int] = {}
    depths: dict[Function, int] = {}
    for members in components:
        below = [use for each in members for use in uses[each] if use.callee in sizes]
        size = sum(len(each.nodes) for each in members) + sum(sizes[use.callee] for use in below)
        if size > limit:
            raise ResourceExhaustedError(
                f"inlining the calls in function {members[0].name!r} would add more than "
                f"{MAX_COPIED_NODES:,} nodes"
            )
        depth = max((depths[use.callee] + use.is_control_flow for use in below), default=0)
        require_shallow(depth)
        sizes |= dict.fromkeys(members, size)
        depths |= dict.fromkeys(members, depth)
    passed.update(each for each in uses if each is not function)


def _uses(caller: Function, library: Library) -> Iterator[_Use]:
    for node in topological_order(caller):
        for reference in called_functions(node, library):
            if reference.name in library:
                is_call = node.op in CALLS or node.op in library
                yield _Use(library.instantiate(reference), not is_call)
