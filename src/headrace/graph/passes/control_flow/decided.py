"""Bypass each Switch whose predicate is already decided, and each Merge that has no choice.

Gradient code makes many of these. Afterwards a control edge into a Merge is an ordinary one: it
is dead only if the Merge is.
"""

from __future__ import annotations

from dataclasses import replace

from headrace import dtypes
from headrace.graph.control_flow import CONTROL_TRIGGER, MERGE, SWITCH
from headrace.graph.model import Function, Node, Port
from headrace.graph.passes.control_flow.common import constant, dependency, forwarding
from headrace.graph.passes.control_flow.scopes import NEVER, Scopes
from headrace.graph.passes.editing import UniqueNames, distinct, rewired
from headrace.graph.traversal import predecessors, pruned, topological_order


def bypass_decided(function: Function) -> Function:
    return _Bypasser(function).run()


class _Bypasser:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._nodes: dict[str, Node] = {}
        self._names = UniqueNames(function.nodes)
        self._scopes = Scopes()
        self._ports: dict[Port, Port] = {}
        self._controls: dict[str, str] = {}
        # What leads to a node that is never live still runs. A trigger waits for it instead.
        self._stand_ins: dict[str, str] = {}
        self._must_run: list[str] = []

    def run(self) -> Function:
        for original in topological_order(self._function):
            node = rewired(
                original,
                (self._ports.get(port, port) for port in original.inputs),
                (self._controls.get(name, name) for name in original.controls),
            )
            if node.op == CONTROL_TRIGGER:
                node = rewired(node, (), map(self._awaitable, node.controls))
            self._add(node)
            if self._scopes.of_node(node.name) is NEVER:
                self._stand_ins[node.name] = self._trigger(node, predecessors(node))
            elif node.op in SWITCH:
                self._bypass_switch(node)
            elif node.op in MERGE:
                self._bypass_merge(node)
        results = tuple(self._ports.get(port, port) for port in self._function.results)
        targets = distinct(map(self._awaitable, [*self._function.control_results, *self._must_run]))
        return pruned(
            replace(self._function, nodes=self._nodes, results=results, control_results=targets)
        )

    def _bypass_switch(self, switch: Node) -> None:
        scope = self._scopes.of_node(switch.name)
        for port in (Port(switch.name, 0), Port(switch.name, 1)):
            if self._scopes.of_port(port) is scope:
                data, predicate = switch.inputs
                added: list[Node] = []
                controls = (
                    *switch.controls,
                    dependency(predicate, self._nodes, self._names, added),
                )
                taken = forwarding(switch, self._fresh(switch, "taken"), data, controls)
                for node in (*added, taken):
                    self._add(node)
                self._ports[port] = Port(taken.name)
                self._controls[switch.name] = taken.name

    def _bypass_merge(self, merge: Node) -> None:
        scope = self._scopes.of_node(merge.name)
        if not all(self._scopes.of_node(name).encloses(scope) for name in merge.controls):
            merge = rewired(merge, merge.inputs, [self._trigger(merge, list(merge.controls))])
            self._nodes[merge.name] = merge
        live = [port for port in merge.inputs if self._scopes.of_port(port) is not NEVER]
        if len(live) == 1:
            self._add(forwarding(merge, merge.name, live[0], merge.controls))
            index = merge.inputs.index(live[0])
            name = self._add(
                constant(self._fresh(merge, "index"), index, dtypes.INT32, (merge.name,))
            )
            self._ports[Port(merge.name, 1)] = Port(name)
            self._must_run += [port.node for port in merge.inputs if port != live[0]]

    def _awaitable(self, name: str) -> str:
        name = self._controls.get(name, name)
        return self._stand_ins.get(name, name)

    def _trigger(self, node: Node, names: list[str]) -> str:
        controls = distinct(map(self._awaitable, names))
        return self._add(Node(self._fresh(node, "ready"), CONTROL_TRIGGER, (), controls))

    def _fresh(self, node: Node, label: str) -> str:
        return self._names.claim(f"{node.name}/{label}")

    def _add(self, node: Node) -> str:
        self._nodes[node.name] = node
        self._scopes.add(node)
        return node.name
