"""Find the conditionals among the Switch and Merge nodes of an acyclic function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.graph import op_table
from headrace.graph.components import strongly_connected_components
from headrace.graph.control_flow import CONTROL_TRIGGER, SWITCH
from headrace.graph.model import Function, Node, Port
from headrace.graph.passes.control_flow.scopes import Scopes
from headrace.graph.traversal import predecessors

COPYABLE = SWITCH | {"Const", "Identity", "RefIdentity"}
"""The ops that every stage of a conditional may run for itself."""


class End(NamedTuple):
    """A way out of a conditional: a Merge, or a node of a branch that something waits for."""

    name: str
    is_merge: bool


@dataclass(eq=False)
class Conditional:
    """A connected piece of the two sides of one predicate."""

    depth: int
    """The depth of the scopes of its two branches."""
    switches: dict[str, Node] = field(default_factory=dict)
    members: dict[str, Node] = field(default_factory=dict)
    """The nodes in its branches, at any depth."""
    stages: list[list[End]] = field(default_factory=list)
    """Its ends, grouped by the If that computes them.

    There is more than one group when a result leads back into a branch, as in a gradient.
    """


def find_conditionals(function: Function, order: list[Node], scopes: Scopes) -> list[Conditional]:
    """The outermost ones that If nodes can replace."""
    finder = _Finder(function, order, scopes)
    found = []
    pending = [(order, 1)]
    while pending:
        nodes, depth = pending.pop()
        left = {node.name: node for node in nodes if scopes.of_node(node.name).depth >= depth}
        for conditional in finder.conditionals(nodes, depth):
            found.append(conditional)
            for name in conditional.members:
                del left[name]
        if left:
            pending.append((list(left.values()), depth + 1))

    cyclic = _on_cycles(found, order)
    _split_into_stages(cyclic, order)
    return [each for each in found if len(each.stages) == 1 or _can_pass_values(each, scopes)]


class _Finder:
    def __init__(self, function: Function, order: list[Node], scopes: Scopes) -> None:
        self._nodes = function.nodes
        self._scopes = scopes
        self._returned = {port.node for port in function.results}
        self._targets = set(function.control_results)
        self._readers: dict[str, list[Node]] = defaultdict(list)
        self._followers: dict[str, list[Node]] = defaultdict(list)
        for node in order:
            for name in dict.fromkeys(port.node for port in node.inputs):
                self._readers[name].append(node)
            for name in node.controls:
                self._followers[name].append(node)

    def conditionals(self, nodes: list[Node], depth: int) -> Iterator[Conditional]:
        seen: set[str] = set()
        for node in nodes:
            if node.name not in seen and self._opens(node, depth):
                conditional, is_closed = self._grow(node, depth)
                seen.update(conditional.switches)
                if is_closed and conditional.stages[0]:
                    yield conditional

    def _opens(self, node: Node, depth: int) -> bool:
        if node.op not in SWITCH or self._scopes.of_node(node.name).depth != depth - 1:
            return False
        sides = [self._scopes.of_port(Port(node.name, side)) for side in (0, 1)]
        return sides[0].is_opposite(sides[1])

    def _grow(self, switch: Node, depth: int) -> tuple[Conditional, bool]:
        """All that is connected to the Switch, and whether no dead tensor can escape from it."""
        sides = [self._scopes.of_port(Port(switch.name, side)) for side in (0, 1)]
        conditional = Conditional(depth)
        ends: dict[End, None] = {}
        is_closed = True

        def is_member(name: str) -> bool:
            return any(side.encloses(self._scopes.of_node(name)) for side in sides)

        def sources(node: Node) -> list[str]:
            ports = [
                p for p in node.inputs if any(s.encloses(self._scopes.of_port(p)) for s in sides)
            ]
            return [*(port.node for port in ports), *filter(is_member, node.controls)]

        pending = [switch.name]
        while pending:
            node = self._nodes[pending.pop()]
            if node.name in conditional.members or node.name in conditional.switches:
                continue
            consumers = self._readers[node.name]
            if is_member(node.name):
                conditional.members[node.name] = node
                pending += sources(node)
                consumers = consumers + self._followers[node.name]
                if node.name in self._targets:
                    ends[End(node.name, is_merge=False)] = None
            else:
                conditional.switches[node.name] = node
            is_closed &= node.name not in self._returned
            for consumer in consumers:
                if is_member(consumer.name):
                    pending.append(consumer.name)
                elif self._scopes.joins_two_sides(consumer):
                    ends[End(consumer.name, is_merge=True)] = None
                    pending += sources(consumer)
                elif consumer.op == CONTROL_TRIGGER:
                    ends[End(node.name, is_merge=False)] = None
                else:
                    is_closed = False
        conditional.stages = [list(ends)]
        return conditional, is_closed


def _owners(conditionals: list[Conditional]) -> dict[str, Conditional]:
    return {name: each for each in conditionals for name in each.members}


def _on_cycles(conditionals: list[Conditional], order: list[Node]) -> list[Conditional]:
    """Those that would depend on themselves if each became a single node."""
    owners = _owners(conditionals)
    needs: dict[str | Conditional, list[str | Conditional]] = defaultdict(list)
    for node in order:
        vertex = owners.get(node.name, node.name)
        needs[vertex] += [owners.get(name, name) for name in predecessors(node)]
    for conditional in conditionals:
        needs[conditional] += conditional.switches
        for end in conditional.stages[0]:
            if end.is_merge:
                needs[end.name].append(conditional)
    components = strongly_connected_components(list(needs), needs.__getitem__)
    cycles = (component for component in components if len(component) > 1)
    return [vertex for cycle in cycles for vertex in cycle if isinstance(vertex, Conditional)]


def _split_into_stages(conditionals: list[Conditional], order: list[Node]) -> None:
    """Group ends by the most times that a path to them has left a conditional."""
    if not conditionals:
        return
    owners = _owners(conditionals)
    merges = {end.name for each in conditionals for end in each.stages[0] if end.is_merge}
    levels: dict[str, int] = {}
    merge_levels: dict[str, int] = {}
    for node in order:
        level = max((levels[port.node] for port in node.inputs), default=0)
        if node.name in merges:
            merge_levels[node.name] = level
            level += 1
        for name in node.controls:
            leaves = node.op == CONTROL_TRIGGER and name in owners
            level = max(level, levels[name] + leaves)
        levels[node.name] = level
    for conditional in conditionals:
        stages = defaultdict(list)
        for end in conditional.stages[0]:
            stages[(merge_levels if end.is_merge else levels)[end.name]].append(end)
        conditional.stages = [stages[level] for level in sorted(stages)]


def _can_pass_values(conditional: Conditional, scopes: Scopes) -> bool:
    """Whether an optional can carry any value in a branch from one stage to a later one."""
    return not any(
        None in scopes.of_node(name).predicates[conditional.depth :]
        or _takes_computed_reference(node, conditional.members)
        for name, node in conditional.members.items()
    )


def _takes_computed_reference(node: Node, members: Mapping[str, Node]) -> bool:
    definition = op_table.find(node.op)
    if definition is None or not definition.inputs or not definition.inputs[0].is_ref:
        return False
    source = members.get(node.inputs[0].node)
    return source is not None and source.op not in COPYABLE
