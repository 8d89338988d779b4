"""Finds the nodes that depend on constants and unwritten variables alone.

Such a node has no place of its own in the order. Each program that needs it lowers it again, so
its value never passes from one program to the next and is still known to be a weight.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

from headrace.graph.control_flow import SWITCH
from headrace.graph.model import ARGUMENT
from headrace.graph.traversal import predecessors
from headrace.ops.schedule import Schedule, Step

_HANDLES = frozenset({"VarHandleOp", "VariableV2", "Variable"})


class WeightNodes:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.names: set[str] = set()
        self.constant: set[str] = set()
        """Those among them that depend on no variable."""
        self.handles: set[str] = set()
        self._outputs: dict[str, list[Any]] = {}
        function = schedule.function
        ends = {*(port.node for port in function.results), *function.control_results}
        for step in schedule.steps:
            if step.node.name not in ends:
                self._classify(step)

    def _classify(self, step: Step) -> None:
        node, sources = step.node, predecessors(step.node)
        if node.op in SWITCH:
            return
        if step.is_pure and self.constant.issuperset(sources):
            self.constant.add(node.name)
        elif node.op in _HANDLES:
            if sources or step.context.is_anonymous:
                return
            self.handles.add(node.name)
        elif self._schedule.writes:
            return
        elif node.op == "ReadVariableOp":
            handle = self._schedule.function.nodes[sources[0]]
            if not self.names.issuperset(sources[handle.op == ARGUMENT :]):
                return
        elif not (step.is_pure and step.has_lowering and self.names.issuperset(sources)):
            return
        self.names.add(node.name)

    def needed_by(self, names: Iterable[str], have: Container[str]) -> list[Step]:
        """The weight nodes among `names` and their ancestors, in order, except those in `have`."""
        order: list[Step] = []
        seen: set[str] = set()
        stack = [(name, False) for name in names][::-1]
        while stack:
            name, is_ready = stack.pop()
            if is_ready:
                order.append(self._schedule.by_name[name])
            elif name in self.names and name not in have and name not in seen:
                seen.add(name)
                stack.append((name, True))
                stack += ((n, False) for n in predecessors(self._schedule.by_name[name].node))
        return order

    def fold(self, name: str) -> list[Any]:
        """The outputs of a constant node, worked out once."""
        for step in self.needed_by([name], self._outputs):
            outputs = step.run([self._outputs[p.node][p.output] for p in step.node.inputs])
            self._outputs[step.node.name] = outputs
        return self._outputs[name]
