"""Works out the conditions under which each node of an acyclic TF1 graph is live."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from headrace.graph import op_table
from headrace.graph.control_flow import CONTROL_TRIGGER, FRAMES, MERGE, SWITCH, require_shallow
from headrace.graph.model import Node, Port


@dataclass(eq=False)
class Scope:
    """Two tensors of one scope are live at exactly the same times.

    Scopes form a tree. A child is live when its parent is and `predicate` has the value `side`.
    An opaque child has no predicate: all that is known is that it needs its parent to be live.
    """

    parent: Scope | None = None
    predicate: Port | None = None
    side: int = 0
    path: tuple[Scope, ...] = field(init=False, repr=False)
    """From the root down to this scope, so that an index is a depth."""
    predicates: tuple[Port | None, ...] = field(init=False, repr=False)
    """The predicate of each scope on the path."""

    def __post_init__(self) -> None:
        self.path = (*self.parent.path, self) if self.parent else (self,)
        self.predicates = (*self.parent.predicates, self.predicate) if self.parent else (None,)
        require_shallow(len(self.predicates) - self.predicates.count(None))

    @property
    def depth(self) -> int:
        return len(self.path) - 1

    def encloses(self, other: Scope) -> bool:
        return other.depth >= self.depth and other.path[self.depth] is self

    def is_opposite(self, other: Scope) -> bool:
        return (
            self.predicate is not None
            and self.predicate == other.predicate
            and self.parent is other.parent
            and self.side != other.side
        )


ALWAYS = Scope()
NEVER = Scope(ALWAYS)


def _common_scope(first: Scope, second: Scope) -> Scope:
    return next(scope for scope in reversed(first.path) if scope.encloses(second))


class Scopes:
    """The scopes of the nodes added so far. A node must be added after its predecessors."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._nodes: dict[str, Scope] = {}
        self._ports: dict[Port, Scope] = {}
        self._children: dict[tuple[Scope, Port, int], Scope] = {}
        self._joins: dict[frozenset[Scope], Scope] = {}
        self._origins: dict[Port, Port] = {}
        self._truths: dict[Port, bool] = {}
        self._ops: dict[str, str] = {}
        for node in nodes:
            self.add(node)

    def of_node(self, name: str) -> Scope:
        """Where the node runs, which is also the scope of a control edge from it."""
        return self._nodes[name]

    def of_port(self, port: Port) -> Scope:
        if port not in self._ports and self._ops[port.node] == FRAMES:
            self._ports[port] = Scope(ALWAYS)
        return self._ports.get(port) or self._nodes[port.node]

    def of_inputs(self, node: Node) -> Scope:
        """Where all that the node waits for is live."""
        scopes = [*map(self.of_port, node.inputs), *map(self.of_node, node.controls)]
        # Deepest first, so that the scopes which that one implies change nothing.
        return reduce(self._join, sorted(scopes, key=lambda scope: -scope.depth), ALWAYS)

    def origin(self, port: Port) -> Port:
        """The tensor of which this one is a copy. Predicates are compared by origin."""
        return self._origins.get(port, port)

    def child(self, parent: Scope, predicate: Port, side: int) -> Scope:
        key = parent, predicate, side
        if key not in self._children:
            if parent is NEVER:
                return NEVER
            if predicate in self._truths:
                self._children[key] = parent if self._truths[predicate] == side else NEVER
            elif predicate in parent.predicates:
                decided = parent.path[parent.predicates.index(predicate)]
                self._children[key] = parent if decided.side == side else NEVER
            else:
                self._children[key] = Scope(*key)
        return self._children[key]

    def joins_two_sides(self, node: Node) -> bool:
        """Whether it is the Merge at the end of a conditional."""
        if node.op not in MERGE or len(node.inputs) != 2:
            return False
        return self.of_port(node.inputs[0]).is_opposite(self.of_port(node.inputs[1]))

    def assume(self, node: Node, scope: Scope) -> None:
        """Add a node whose scope does not follow from its inputs."""
        self._nodes[node.name] = scope
        self._ops[node.name] = node.op

    def add(self, node: Node) -> None:
        self.assume(node, ALWAYS)
        if node.op in MERGE:
            self._nodes[node.name] = self._of_merge(node)
        elif node.op not in (CONTROL_TRIGGER, FRAMES):
            self._nodes[node.name] = self.of_inputs(node)

        if node.op in SWITCH:
            data, predicate = map(self.origin, node.inputs)
            for side in (0, 1):
                port = Port(node.name, side)
                self._ports[port] = self.child(self._nodes[node.name], predicate, side)
                if node.op == "Switch":  # what a RefSwitch gives may have changed when it is read
                    self._origins[port] = data
        elif node.op == "Const":
            value = node.attrs.get("value")
            if isinstance(value, np.ndarray) and value.dtype == np.bool_ and value.ndim == 0:
                self._truths[Port(node.name)] = bool(value)
        elif node.op == "Identity" and node.inputs:
            data = self.origin(node.inputs[0])
            if not (node.controls and self._is_reference(data)):
                self._origins[Port(node.name)] = data

    def _is_reference(self, port: Port) -> bool:
        definition = op_table.find(self._ops[port.node])
        return definition is not None and any(output.is_ref for output in definition.outputs)

    def _join(self, first: Scope, second: Scope) -> Scope:
        if first.encloses(second):
            return second
        if second.encloses(first):
            return first
        if NEVER in (first, second):
            return NEVER
        key = frozenset((first, second))
        if key not in self._joins:
            common = _common_scope(first, second)
            fork = common.depth + 1
            is_contradiction = first.path[fork].is_opposite(second.path[fork])
            self._joins[key] = NEVER if is_contradiction else Scope(common)
        return self._joins[key]

    def _of_merge(self, node: Node) -> Scope:
        scopes = [self.of_port(port) for port in node.inputs]
        live = [scope for scope in scopes if scope is not NEVER]
        if len(live) < 2:
            return live[0] if live else NEVER
        common = reduce(_common_scope, scopes)
        return common if common in live or self.joins_two_sides(node) else Scope(common)
