"""A function's nodes in the order in which they run, each with its kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.graph.control_flow import FRAMES, SWITCH
from headrace.graph.model import ARGUMENT, Function, Node
from headrace.graph.traversal import topological_order
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context

OutputType: TypeAlias = "tuple[DType, tuple[Size | None, ...]]"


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
    is_harmless: bool
    """Running it once more leaves no trace."""
    heavy_from: int | None
    """See `registry.Options`."""

    @property
    def tensor_outputs(self) -> list[bool]:
        """For each output, whether it may be a tensor, as against a resource or a variant."""

    def lower(self, b: OpBuilder, inputs: list[Any]) -> list[Any]: ...

    def output_types(self, b: OpBuilder, inputs: list[Any]) -> list[OutputType | None]: ...

    def run(self, inputs: Sequence[Any]) -> list[Any]: ...


def _writers_of_read_lists(function: Function) -> set[str]:
    """A write can be in place only if the reads of the old list come first."""
    nodes = [x for x in function.nodes.values() if x.op.startswith("TensorList") and x.inputs]
    read = {x.inputs[0] for x in nodes if x.op in ("TensorListGetItem", "TensorListGather")}
    writes = ("TensorListSetItem", "TensorListPushBack", "TensorListScatterIntoExistingList")
    return {x.name for x in nodes if x.op in writes and x.inputs[0] in read}


def _dequeues(function: Function) -> set[str]:
    """In TensorFlow, one waits while an enqueue with no edge to it goes ahead."""
    return {x.name for x in function.nodes.values() if x.op.startswith("QueueDequeue")}


class Schedule:
    """Writes come as late as their edges allow, so a read that TensorFlow races is first.

    Where there are none, heavy kernels come late. The inputs of those that can overlap are then
    there before the first of them runs.
    """

    def __init__(self, function: Function, build: Callable[[Node], Step]) -> None:
        self.function = function
        self.is_restructured = False
        """Whether it had TF1 control flow."""
        needed = (node for node in topological_order(function) if node.op != ARGUMENT)
        self.by_name = {node.name: build(node) for node in needed}
        self._check_ports()
        writers = {name for name, step in self.by_name.items() if step.writes}
        writers |= _writers_of_read_lists(function)
        writers |= _dequeues(function)
        heavy = {name for name, step in self.by_name.items() if step.heavy_from}
        late = writers if writers or len(heavy) < 2 else heavy
        order = topological_order(function, late=lambda node: node.name in late)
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
