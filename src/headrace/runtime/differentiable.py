"""Lowers a call so that its program has TensorFlow's gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from headrace.graph.model import Function, Node
from headrace.graph.passes.calls import CALL
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.derivatives import Gradient
from headrace.ops.kernel import Kernel
from headrace.ops.schedule import Step
from headrace.runtime.call import Call
from headrace.runtime.scheduler import Scheduler
from headrace.runtime.session import Session


def differentiable(call: Call) -> Call:
    """The same call on the same state, in a session whose programs only JAX may run."""
    model = call.session
    session = Session(model.graph, model.settings)
    session.store, session.variables = model.store, model.variables
    session.resources, session.compile_lock = model.resources, model.compile_lock
    session.scheduler = _Scheduler(session, model.graph)
    return call.in_session(session)


class _Scheduler(Scheduler):
    def _stays_a_call(self, callee: Function, call_sites: int) -> bool:
        return self._has_own_gradient(callee.name) or super()._stays_a_call(callee, call_sites)

    def _has_own_gradient(self, name: str) -> bool:
        """TF1's `tf.nn.swish` has one only to save memory."""
        return name in self.graph.library.gradients and not name.startswith("swish_f")

    def step(self, function: Function, node: Node) -> Step:
        step = super().step(function, node)
        callee = step.node.attrs["f"].name if step.node.op == CALL else ""
        gradient = Gradient(node, function.nodes, is_custom=self._has_own_gradient(callee))
        if gradient.is_derivative or not isinstance(step, Kernel):
            return step
        kernel = _WithGradient(step.context, self.graph.producer, gradient)
        kernel.writes = step.writes
        return kernel


class _WithGradient(Kernel):
    def __init__(self, context: Context, producer: int, gradient: Gradient) -> None:
        super().__init__(context, producer)
        self._gradient = gradient

    def lower(self, b: OpBuilder, inputs: Sequence[Any]) -> list[Any]:
        outputs = super().lower(b, inputs)
        return [self._gradient.attached(b, inputs, x) for x in outputs]
