"""A function's nodes in the order in which they run, each with its kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from headrace.errors import InvalidArgumentError
from headrace.graph.control_flow import FRAMES, SWITCH
from headrace.graph.model import ARGUMENT, Function, Node
from headrace.graph.traversal import topological_order
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.tapes import Tapes


class Step(Protocol):
    """What runs one node: a `Kernel`, or the runtime's stand-in for one."""

    context: Context
    node: Node
    writes: bool
    """It may change a variable, itself or in a function that it calls."""
    forwards: bool
    is_pure: bool
    output_count: int
    advice_on_outputs: str
    """For an error, if it may have more outputs than anything declares."""
    has_lowering: bool
    takes_strings: bool
    tapes: Tapes | None

    def lower(self, b: OpBuilder, inputs: list[Any]) -> list[Any]: ...

    def run(self, inputs: Sequence[Any]) -> list[Any]: ...


class Schedule:
    """Writes come as late as their edges allow, so a read that TensorFlow races is first."""

    def __init__(self, function: Function, build: Callable[[Node], Step]) -> None:
        self.function = function
        self.is_restructured = False
        """Whether it had TF1 control flow."""
        needed = (node for node in topological_order(function) if node.op != ARGUMENT)
        self.by_name = {node.name: build(node) for node in needed}
        self._check_ports()
        order = topological_order(
            function, late=lambda node: node.op != ARGUMENT and self.by_name[node.name].writes
        )
        self.steps = [self.by_name[node.name] for node in order if node.op != ARGUMENT]
        self.writes = any(step.writes for step in self.steps)
        self.has_dead_tensors = any(
            step.node.op in SWITCH or step.node.op == FRAMES for step in self.steps
        )

    def _check_ports(self) -> None:
        for step in self.by_name.values():
            for port in step.node.inputs:
                if (source := self.by_name.get(port.node)) and port.output >= source.output_count:
                    problem = f"its input {port} does not exist{source.advice_on_outputs}"
                    error = InvalidArgumentError(problem)
                    raise error.at_node(step.node.name, step.node.op)

    def returns_unchanged(self, position: int) -> bool:
        """Whether result `position` is argument `position`."""
        port, nodes = self.function.results[position], self.function.nodes
        while (node := nodes[port.node]).op in ("Identity", "RefIdentity", "IdentityN"):
            port = node.inputs[port.output]
        return port.node == self.function.arguments[position]
