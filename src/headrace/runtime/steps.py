"""Builds what runs each node: its kernel, or a stand-in where it has none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from headrace.errors import UnimplementedError
from headrace.graph.model import Node
from headrace.ir.core import NotCompilable
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.schedule import OutputType, Step


class _HostStep:
    writes = forwards = is_pure = is_harmless = has_lowering = False
    heavy_from: int | None = None

    def __init__(self, context: Context, output_count: int) -> None:
        self.advice_on_outputs = ""
        self.context, self.node, self.output_count = context, context.node, output_count
        self.tensor_outputs = [True] * output_count

    def lower(self, b: OpBuilder, inputs: list[Any]) -> list[Any]:
        raise NotCompilable("it runs on the host")

    def output_types(self, b: OpBuilder, inputs: list[Any]) -> list[OutputType | None]:
        return [None] * self.output_count


class UnsupportedStep(_HostStep):
    """Fails only if it is reached, so that it does no harm in a branch that is not taken."""

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        error = UnimplementedError("headrace does not support this op")
        raise error.at_node(self.node.name, self.node.op)


class FramesStep(_HostStep):
    """TF1 frames that have no structured form, run node by node."""

    def __init__(self, context: Context, build: Callable[[Node], Step]) -> None:
        super().__init__(context, context.node.attrs["outputs"])
        self._body = context.host.function(self.node.attrs["body"])
        self._build = build
        self._steps: dict[str, Step] = {}

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        from headrace.runtime.frames import run_frames

        return run_frames(self._body, list(inputs), self._run_node)

    def _run_node(self, node: Node, inputs: list[Any]) -> list[Any]:
        self.context.host.check_deadline()
        if node.name not in self._steps:
            self._steps[node.name] = self._build(node)
        return self._steps[node.name].run(inputs)
