"""Read the condition and the body out of a frame that is shaped as a while loop.

Within one iteration a loop is a conditional on its predicate: the body is the true side and the
Exit nodes are the false side. What comes before the Switch nodes is the condition.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from headrace import dtypes
from headrace.graph import op_table
from headrace.graph.control_flow import (
    CONTROL_TRIGGER,
    ENTER,
    EXIT,
    LOOP_COND,
    MERGE,
    NEXT_ITERATION,
    SWITCH,
)
from headrace.graph.model import ARGUMENT, Function, Library, Node, Port
from headrace.graph.passes.control_flow.common import (
    Constants,
    is_loop_constant,
    is_loop_merge,
    scalar_check,
    without_idle_controls,
)
from headrace.graph.passes.control_flow.scopes import ALWAYS, NEVER, Scopes
from headrace.graph.passes.editing import UniqueNames, rewired
from headrace.graph.traversal import ancestors, descendants, is_stateful, predecessors


class NotALoopError(Exception):
    """A While would not do what the frame does. The message says why."""


@dataclass(frozen=True)
class Loop:
    variables: list[Node]
    """The Enter of each variable."""
    constants: list[Node]
    """The Enter of each loop constant that is passed in, after the variables."""
    copied: list[Node]
    """The Enter of each loop constant that the functions have a copy of."""
    exits: list[tuple[Node, int]]
    """Each Exit, with the position of the value that it gives."""
    deciders: set[str]
    """The variables' Enter nodes that are each enough, when dead, to keep all else from running."""
    cond: Function
    body: Function

    def with_enters(self, change: Callable[[Node], Node]) -> Loop:
        groups = self.variables, self.constants, self.copied
        variables, constants, copied = ([change(node) for node in group] for group in groups)
        return replace(self, variables=variables, constants=constants, copied=copied)


def read_loop(
    name: str,
    nodes: dict[str, Node],
    scopes: Scopes,
    constants: Constants,
    names: UniqueNames,
    library: Library,
) -> Loop:
    """`nodes` are the frame's, in topological order, with inner loops already converted."""
    reader = _Reader(nodes, scopes, library)
    enters = [node for node in nodes.values() if is_loop_constant(node)]
    copies = {node.name: constants.behind(node.inputs[0]) for node in enters}
    exited = {nodes[node.inputs[0].node].inputs[0].node for node in reader.exits}
    passed = [node for node in enters if copies[node.name] is None or node.name in exited]
    arguments = tuple(node.name for node in (*reader.merges, *passed))

    inputs = {argument: Node(argument, ARGUMENT) for argument in arguments}
    copied = [node for node in enters if node.name not in inputs]
    for enter, copy in copies.items():
        if copy is not None and enter not in inputs:
            inputs[enter] = replace(copy, name=enter, controls=())
    shared = inputs | reader.condition_nodes

    check = scalar_check(names.claim(f"{name}/predicate"), reader.predicate)
    cond_nodes = shared | {check.name: check}
    cond = Function(f"{name}/cond", cond_nodes, arguments, (Port(check.name),), reader.cond_effects)
    results = (*reader.next_values, *(Port(node.name) for node in passed))
    body_nodes = shared | reader.body_nodes
    body = Function(f"{name}/body", body_nodes, arguments, results, reader.body_effects)

    positions = {argument: index for index, argument in enumerate(arguments)}
    exits = [(node, positions[nodes[node.inputs[0].node].inputs[0].node]) for node in reader.exits]
    cond, body = without_idle_controls(cond), without_idle_controls(body)
    return Loop(reader.enters, passed, copied, exits, reader.deciders(), cond, body)


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NotALoopError(otherwise)


class _Reader:
    def __init__(self, nodes: dict[str, Node], scopes: Scopes, library: Library) -> None:
        self._nodes = nodes
        self._scopes = scopes
        self._library = library
        self.merges = [node for node in nodes.values() if is_loop_merge(node, nodes)]
        self.enters = [self._input_of(merge, ENTER) for merge in self.merges]
        self._nexts = [self._input_of(merge, NEXT_ITERATION) for merge in self.merges]
        self.exits = [node for node in nodes.values() if node.op in EXIT]
        self._merge_names = {merge.name for merge in self.merges}
        self._check_variables()

        _require(self.exits, "it has no Exit")
        first = nodes[self.exits[0].inputs[0].node]
        _require(first.op in SWITCH, "an Exit does not follow a Switch")
        self.predicate = first.inputs[1]
        self._going_on = scopes.child(ALWAYS, scopes.origin(self.predicate), 1)
        _require(self._going_on.predicate, "its predicate is a constant")
        self._switches = {name: node for name, node in nodes.items() if self._is_loop_switch(node)}
        one_iteration = (node for name, node in nodes.items() if name not in self._merge_names)
        self._after_switches = descendants(one_iteration, lambda node: node.name in self._switches)
        self._check_exits()

        self.condition_nodes: dict[str, Node] = {}
        self.body_nodes: dict[str, Node] = {}
        for node in nodes.values():
            self._classify(node)
        self.next_values = [self._in_body(node.inputs[0]) for node in self._nexts]
        self.body_effects = self._body_controls([c for node in self._nexts for c in node.controls])
        used = {name for node in self.condition_nodes.values() for name in predecessors(node)}
        used.add(self.predicate.node)
        self.cond_effects = tuple(name for name in self.condition_nodes if name not in used)
        self._check_effects()

    def deciders(self) -> set[str]:
        if any(map(self._has_effect, self.condition_nodes.values())):
            return set()
        needed = {self.predicate.node}
        for node in reversed(self.condition_nodes.values()):
            if node.name in needed and node.op not in MERGE | {CONTROL_TRIGGER}:
                needed.update(predecessors(node))
        return {
            enter.name for enter, merge in zip(self.enters, self.merges) if merge.name in needed
        }

    def _input_of(self, merge: Node, ops: frozenset[str]) -> Node:
        found = [
            self._nodes[port.node] for port in merge.inputs if self._nodes[port.node].op in ops
        ]
        _require(len(merge.inputs) == 2 and found, "a Merge lacks an Enter or a NextIteration")
        return found[0]

    def _check_variables(self) -> None:
        _require(self.merges, "it has no variables")
        _require(not any(map(is_loop_constant, self.enters)), "a variable starts as a constant")
        _require(not any(merge.controls for merge in self.merges), "a Merge has control inputs")
        for node in self._nodes.values():
            if node.op in ENTER or node.name in self._merge_names:
                continue
            for source in map(self._nodes.__getitem__, predecessors(node)):
                is_sometimes_absent = source.op in NEXT_ITERATION or (
                    source.op in ENTER and not is_loop_constant(source)
                )
                _require(not is_sometimes_absent, "a node runs in only some iterations")
            indices = [
                port for port in node.inputs if port.node in self._merge_names and port.output
            ]
            _require(not indices, "the index of a variable's Merge is used")

    def _is_loop_switch(self, node: Node) -> bool:
        return (
            node.op in SWITCH
            and self._scopes.of_node(node.name) is ALWAYS
            and self._scopes.of_port(Port(node.name, 1)) is self._going_on
        )

    def _check_exits(self) -> None:
        for node in self._switches.values():
            _require(self._after_switches.isdisjoint(predecessors(node)), "a Switch comes late")
        for node in self.exits:
            switch = self._switches.get(node.inputs[0].node)
            if switch is None or node.inputs[0].output != 0:
                raise NotALoopError("an Exit is not on the false side of the predicate")
            source = self._nodes[switch.inputs[0].node]
            _require(source.name in self._merge_names or source.op in ENTER, "an Exit is computed")
            _require(not node.controls, "an Exit has control inputs")

    def _classify(self, node: Node) -> None:
        if node.op in ENTER | EXIT or node.name in self._merge_names or node.name in self._switches:
            return
        scope = self._scopes.of_node(node.name)
        if node.op in NEXT_ITERATION:
            _require(scope is self._going_on, "a next value is not live just when the body is")
        elif node.name in self._after_switches:
            is_harmless = node.op in (CONTROL_TRIGGER, "NoOp") or scope is NEVER
            _require(is_harmless or self._going_on.encloses(scope), "a node runs as the loop ends")
            inputs = map(self._in_body, node.inputs)
            self.body_nodes[node.name] = rewired(node, inputs, self._body_controls(node.controls))
        elif node.op == LOOP_COND:
            self.condition_nodes[node.name] = replace(node, op="Identity", attrs={"T": dtypes.BOOL})
        else:
            self.condition_nodes[node.name] = node

    def _in_body(self, port: Port) -> Port:
        if port.node not in self._switches:
            return port
        _require(port.output == 1, "the false side of the predicate leads to more than an Exit")
        return self._switches[port.node].inputs[0]

    def _body_controls(self, names: Iterable[str]) -> tuple[str, ...]:
        """Without those that the condition, which runs first, is sure to have run."""
        return tuple(
            name
            for name in names
            if name not in self._switches
            and (name in self._after_switches or self._scopes.of_node(name) is not ALWAYS)
        )

    def _check_effects(self) -> None:
        inputs = {name: Node(name, ARGUMENT) for name in self._nodes}
        roots = [*(port.node for port in self.next_values), *self.body_effects]
        for node in ancestors(inputs | self.condition_nodes | self.body_nodes, roots):
            is_repeated = node.name in self.condition_nodes and self._has_effect(node)
            _require(not is_repeated, "the body needs the result of an effect in the condition")
        # The others would run even where the loop as a whole is dead.
        tied = descendants(self.condition_nodes.values(), self._reads_variable)
        for node in self.condition_nodes.values():
            _require(
                node.name in tied or not self._has_effect(node), "an effect is outside the loop"
            )

    def _reads_variable(self, node: Node) -> bool:
        return not self._merge_names.isdisjoint(predecessors(node))

    def _has_effect(self, node: Node) -> bool:
        if node.op in SWITCH | MERGE or node.op == "RefIdentity":
            return False
        definition = op_table.find(node.op)
        writes = definition is not None and any(each.is_ref for each in definition.inputs)
        return writes or is_stateful(node, self._library)
