"""One walk over a function, in which a rule may replace each node after its predecessors.

A name that survives stands for the same values as before. A replacement runs, fails and is dead
when the node was, so an operand that it no longer needs becomes a control input.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from headrace.dtypes import Array, DType
from headrace.graph.control_flow import CONTROL_TRIGGER, FRAME_OPS, MERGE, SWITCH
from headrace.graph.model import ARGUMENT, PLACEHOLDERS, Function, Node, Port
from headrace.graph.passes.editing import (
    UniqueNames,
    const,
    distinct,
    guarded_nodes,
    identity,
    no_op,
    rewired,
)
from headrace.graph.traversal import descendants, pruned
from headrace.optimize.behaviour import Behaviour
from headrace.optimize.scope import Scope
from headrace.optimize.shapes import Shapes

MAX_CONTROLS = 8
"""More than these are joined in a NoOp, or a chain could gather a quadratic number of edges."""

_SEARCH_LIMIT = 48
_MAY_RUN_EARLY = MERGE | FRAME_OPS | {CONTROL_TRIGGER}


class Sweep:
    """`function.nodes` must be in topological order, as `pruned` leaves them."""

    def __init__(self, function: Function, scope: Scope) -> None:
        self.function, self.scope, self.work = function, scope, scope.work
        self.pinned = scope.pinned(function)
        self.nodes: dict[str, Node] = {}
        """Those visited so far, as they now are."""
        self.shapes = Shapes(self.nodes, scope)
        self.aliases: dict[Port, Port] = {}
        self.control_aliases: dict[str, tuple[str, ...]] = {}
        self._anchors: dict[Port, str] = {}
        self._changed = False

    def run(
        self, rule: Callable[[Sweep, Node], None], ops: Collection[str] | None = None
    ) -> Function:
        """`rule` sees the valid nodes that are not fed, and of them only `ops` if given."""
        function, fed = self.function, self.scope.fed
        if ops is not None and not self.work.has(function, ops):
            return function
        for name, node in function.nodes.items():
            if self.aliases or self.control_aliases:
                node = self._rewired(node)
            self.nodes[name] = node
            if (
                (ops is None or node.op in ops)
                and name not in fed
                and self.behaviour(node).is_valid
            ):
                rule(self, node)
        results = tuple(self.aliases.get(port, port) for port in function.results)
        if not self._changed and results == function.results:
            return function
        return pruned(replace(function, nodes=self.nodes, results=results))

    def _rewired(self, node: Node) -> Node:
        inputs = [self.aliases.get(port, port) for port in node.inputs]
        if node.op in MERGE:  # it would take an input from these for the start of a loop
            inputs = [
                old if new != old and self.nodes[new.node].op in FRAME_OPS else new
                for old, new in zip(node.inputs, inputs)
            ]
        controls = (c for name in node.controls for c in self.control_aliases.get(name, (name,)))
        new = rewired(node, inputs, controls)
        self._changed |= new is not node
        return new

    # What is known

    def behaviour(self, node: Node) -> Behaviour:
        return self.work.behaviours.of(node)

    def value(self, port: Port) -> Array | None:
        return self.shapes[port].value

    def producer(self, port: Port, *ops: str) -> Node | None:
        """The node behind a first output, if it is one of `ops` and may be looked into."""
        node = self.nodes[port.node]
        if node.op not in ops or port.output or node.name in self.scope.fed:
            return None
        return node if self.behaviour(node).is_valid else None

    @functools.cached_property
    def uses(self) -> Counter[Port]:
        """Data edges and results, as they were before the sweep."""
        inputs = (port for node in self.function.nodes.values() for port in node.inputs)
        return Counter([*inputs, *self.function.results])

    @functools.cached_property
    def awaited(self) -> set[str]:
        """The sources of control edges, as they were before the sweep."""
        sources = (name for node in self.function.nodes.values() for name in node.controls)
        return {*sources, *self.function.control_results}

    def is_private(self, node: Node) -> bool:
        """Whether it goes away with the one consumer of its only output."""
        return self.uses[Port(node.name)] <= 1 and node.name not in self.awaited

    @functools.cached_property
    def _guarded(self) -> set[str]:
        return guarded_nodes(self.function.nodes.values())

    def is_guarded(self, name: str) -> bool:
        """Whether it may be dead, or in a frame."""
        return name in self._guarded or (name not in self.function.nodes and bool(self._guarded))

    @functools.cached_property
    def _after_references(self) -> set[str]:
        nodes = self.function.nodes.values()
        return descendants(nodes, lambda n: n.op != ARGUMENT and self._may_give_reference(n))

    def _may_give_reference(self, node: Node) -> bool:
        behaviour = self.behaviour(node)
        return behaviour.gives_reference or not behaviour.is_valid

    def is_reference(self, port: Port) -> bool:
        node = self.nodes[port.node]
        return node.op != ARGUMENT and self._may_give_reference(node)

    def may_change(self, node: Node) -> bool:
        """Whether an input may share its buffer with a reference variable."""
        return node.name in self._after_references

    def implied(self, inputs: Iterable[Port], controls: Iterable[str] = ()) -> set[str]:
        """Some of the nodes that ran, and were live, before a node with these edges can run."""
        fed, nodes = self.scope.fed, self.nodes
        found: set[str] = set()
        pending = [(tuple(inputs), tuple(controls))]
        for ports, names in pending:
            if len(found) > _SEARCH_LIMIT:
                break
            ran = (p.node for p in ports if p.node not in fed or nodes[p.node].op in PLACEHOLDERS)
            for name in (*ran, *names):
                if name not in found:
                    found.add(name)
                    node = nodes[name]
                    if self.waits_for_all(node):
                        pending.append((node.inputs[:_SEARCH_LIMIT], node.controls[:_SEARCH_LIMIT]))
        return found

    def waits_for_all(self, node: Node) -> bool:
        """Whether it runs only after all its predecessors, in their frame, and dies with any."""
        if node.op in _MAY_RUN_EARLY or node.op in PLACEHOLDERS:
            return False
        behaviour = self.behaviour(node)
        return behaviour.is_valid and not behaviour.calls  # TensorFlow may inline a function

    # Edits

    @functools.cached_property
    def _names(self) -> UniqueNames:
        return UniqueNames(self.function.nodes)

    def fresh(self, node: Node, label: str) -> str:
        return self._names.claim(f"{node.name}/{label}")

    def put(self, node: Node) -> Port:
        """Add a node, or replace the one of its name."""
        if len(node.controls) > MAX_CONTROLS and node.op == "Const":
            node = replace(node, controls=self.joined(node, node.controls))
        self.nodes[node.name] = node
        self.shapes.forget(node.name)
        self._changed = True
        return Port(node.name)

    def joined(self, node: Node, controls: Sequence[str]) -> tuple[str, ...]:
        if len(controls) <= MAX_CONTROLS:
            return tuple(controls)
        return (self.put(no_op(self.fresh(node, "after"), controls)).node,)

    def constant(self, node: Node, label: str, value: Array, controls: Iterable[str]) -> Port:
        """A constant for `node` to take. `controls` must put it in the node's frame."""
        return self.put(const(self.fresh(node, label), value, controls))

    def is_anchor(self, port: Port) -> bool:
        """Whether a control edge from the node means what a data edge from `port` does."""
        node = self.nodes[port.node]
        if node.op == ARGUMENT or node.op in PLACEHOLDERS:
            return True
        behaviour = self.behaviour(node)
        is_plain = behaviour.is_valid and not behaviour.calls and not behaviour.gives_reference
        return is_plain and node.op not in SWITCH and node.name not in self.scope.fed

    def anchor(self, port: Port, dtype: DType) -> tuple[str, ...]:
        """Control inputs that stand in for a data edge."""
        node = self.nodes[port.node]
        if node.op == ARGUMENT:
            return ()
        if not self.is_anchor(port):
            if port not in self._anchors:
                name = self.fresh(node, f"output_{port.output}")
                self._anchors[port] = self.put(identity(name, port, dtype)).node
            return (self._anchors[port],)
        return node.controls if node.op == "Const" else (node.name,)

    def waits(self, node: Node, *dropped: int) -> tuple[str, ...]:
        """The node's control inputs, and others in place of the data inputs at `dropped`."""
        types = self.behaviour(node).inputs
        anchors = (name for i in dropped for name in self.anchor(node.inputs[i], types[i]))
        return distinct([*node.controls, *anchors])

    def waits_for_inputs(self, node: Node, but: int | None = None) -> tuple[str, ...]:
        return self.waits(node, *(i for i in range(len(node.inputs)) if i != but))

    def forward(self, node: Node, port: Port, controls: Iterable[str] = ()) -> None:
        """Replace a node that has one output by a copy of `port`."""
        copy = identity(node.name, port, self.behaviour(node).outputs[0], controls)
        self.put(copy)
        if not copy.controls and not self.is_reference(port):
            self.aliases[Port(node.name)] = port

    def split(self, node: Node, ports: Sequence[Port]) -> None:
        """Replace a node by other tensors, one for each output. Each is live when the node was."""
        types = self.behaviour(node).outputs
        self.put(Node(node.name, "IdentityN", tuple(ports), (), {"T": list(types)}))
        self.aliases.update((Port(node.name, i), port) for i, port in enumerate(ports))
