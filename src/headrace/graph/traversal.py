"""Walks over the nodes of a function, and over the functions that they call."""

from __future__ import annotations

import functools
import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from headrace.errors import InvalidArgumentError
from headrace.graph import op_table
from headrace.graph.control_flow import MERGE, NEXT_ITERATION
from headrace.graph.model import ARGUMENT, Function, FunctionRef, Library, Node
from headrace.graph.model import parse_port as parse_port


def predecessors(node: Node) -> list[str]:
    """The names at the far end of each data edge, then of each control edge."""
    return [*(port.node for port in node.inputs), *node.controls]


def topological_order(function: Function, late: Callable[[Node], bool] | None = None) -> list[Node]:
    """The ancestors of the results and control results, each after its predecessors.

    The order is depth-first, so that a node sits near its consumers. A node for which `late` is
    true comes only when no other is ready. The back edges of TF1 loops do not count.
    """
    roots = [*(port.node for port in function.results), *function.control_results]
    order = ancestors(function.nodes, roots)
    return order if late is None else _postpone(order, late)


def ancestors(nodes: Mapping[str, Node], roots: Iterable[str]) -> list[Node]:
    """`roots` and all that they depend on, in depth-first topological order."""
    order: list[Node] = []
    is_placed: dict[str, bool] = {}
    starts = deque(roots)
    while starts:
        start = starts.popleft()
        if start in is_placed:
            continue
        if start not in nodes:
            raise InvalidArgumentError(f"a result comes from node {start!r}, which does not exist")
        is_placed[start] = False
        path = [(nodes[start], iter(predecessors(nodes[start])))]
        while path:
            node, remaining = path[-1]
            for name in remaining:
                if is_placed.get(name):
                    continue
                source = nodes.get(name)
                if source is None:
                    message = f"its input {name!r} does not exist"
                    raise InvalidArgumentError(message).at_node(node.name, node.op)
                if _is_back_edge(source, node):
                    starts.append(name)
                elif name in is_placed:
                    message = f"it is on a cycle, through its input {name!r}"
                    raise InvalidArgumentError(message).at_node(node.name, node.op)
                else:
                    is_placed[name] = False
                    path.append((source, iter(predecessors(source))))
                    break
            else:
                path.pop()
                is_placed[node.name] = True
                order.append(node)
    return order


def _is_back_edge(source: Node, target: Node) -> bool:
    return source.op in NEXT_ITERATION and target.op in MERGE


def _postpone(order: list[Node], late: Callable[[Node], bool]) -> list[Node]:
    keys = [(late(node), index) for index, node in enumerate(order)]
    if not any(is_late for is_late, _ in keys):
        return order
    position = {node.name: index for index, node in enumerate(order)}
    waiting = [0] * len(order)
    followers: list[list[int]] = [[] for _ in order]
    for index, node in enumerate(order):
        for name in predecessors(node):
            if not _is_back_edge(order[position[name]], node):
                waiting[index] += 1
                followers[position[name]].append(index)
    ready = sorted(key for key, count in zip(keys, waiting) if not count)
    postponed = []
    while ready:
        _, index = heapq.heappop(ready)
        postponed.append(order[index])
        for follower in followers[index]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, keys[follower])
    return postponed


def descendants(nodes: Iterable[Node], is_origin: Callable[[Node], bool]) -> set[str]:
    """The names of the origins among `nodes`, and of all that depend on one."""
    consumers = defaultdict(list)
    pending = []
    for node in nodes:
        if is_origin(node):
            pending.append(node.name)
        for name in predecessors(node):
            consumers[name].append(node.name)
    found = set(pending)
    while pending:
        for name in consumers[pending.pop()]:
            if name not in found:
                found.add(name)
                pending.append(name)
    return found


def pruned(function: Function) -> Function:
    """Without the nodes that no result needs. Arguments always stay."""
    nodes = {name: Node(name, ARGUMENT) for name in function.arguments}
    nodes.update((node.name, node) for node in topological_order(function))
    return replace(function, nodes=nodes)


def called_functions(node: Node, library: Library) -> list[FunctionRef]:
    """The function that the op names, if it names one, then those in the attrs."""
    found = [FunctionRef(node.op, node.attrs)] if node.op in library else []
    if not found and _takes_no_function(node.op):
        return found  # with no need to decode its attrs
    for value in node.attrs.values():
        for item in value if isinstance(value, list | tuple) else (value,):
            # An optional func attr that is not set has no name.
            if isinstance(item, FunctionRef) and item.name:
                found.append(item)
    return found


@functools.cache
def _takes_no_function(op: str) -> bool:
    definition = op_table.find(op)
    return definition is not None and all("func" not in x.type for x in definition.attrs.values())


def reachable_nodes(function: Function, library: Library) -> Iterator[tuple[Function, Node]]:
    """Each node that a call of `function` may run, once, with the function that holds it."""
    pending = deque([(function, False)])
    queued = set(pending)
    reported: set[tuple[Function, Node]] = set()
    while pending:
        current, by_name = pending.popleft()
        body = as_called_by_name(current, library) if by_name else current
        for node in topological_order(body):
            if (current, node) in reported:
                continue
            reported.add((current, node))
            yield current, node
            for reference in called_functions(node, library):
                if reference.name in library:
                    callee = library.instantiate(reference), reference.name == node.op
                    if callee not in queued:
                        queued.add(callee)
                        pending.append(callee)


def as_called_by_name(function: Function, library: Library) -> Function:
    """A call by name also runs the stateful nodes that no result needs: make them control results.

    Returns `function` itself if it has none.
    """
    needed = {node.name for node in topological_order(function)}
    extra = tuple(
        name
        for name, node in function.nodes.items()
        if name not in needed and node.op != ARGUMENT and is_stateful(node, library)
    )
    if not extra:
        return function
    return replace(function, control_results=function.control_results + extra)


def is_stateful(node: Node, library: Library) -> bool:
    """TensorFlow's flag, which a function has if any node in it does."""
    pending = [node]
    seen = set()
    while pending:
        current = pending.pop()
        if current.op in library:
            callee = library.instantiate(FunctionRef(current.op, current.attrs))
            if callee not in seen:
                seen.add(callee)
                pending.extend(callee.nodes.values())
        elif current.op != ARGUMENT:
            definition = op_table.find(current.op)
            if definition is not None and definition.stateful:
                return True
    return False
