"""One loaded graph: its resources, and its functions made ready to run."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from headrace.backends.interface import Backend, Cancellation
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError, PermissionDeniedError, ResourceExhaustedError
from headrace.formats.checkpoint import Entry
from headrace.graph.control_flow import FRAMES, has_dataflow_ops
from headrace.graph.model import Function, FunctionRef, Graph, Node
from headrace.graph.traversal import called_functions, reachable_nodes
from headrace.ops.context import Context
from headrace.ops.kernel import Kernel, unsupported
from headrace.ops.registry import definitions
from headrace.ops.resources import Store, Variable
from headrace.ops.schedule import Schedule, Step
from headrace.optimize.calls import is_call, normalised
from headrace.optimize.inline import inline_calls
from headrace.runtime.custom_step import CustomStep
from headrace.runtime.log import Log
from headrace.runtime.plan import Plan
from headrace.runtime.settings import Settings
from headrace.runtime.steps import FramesStep, UnsupportedStep

T = TypeVar("T")

MAX_CALL_DEPTH = 2000
"""Nested host calls. A recursion takes two for each level: its branch and its call."""

_FRAMES_PER_CALL = 12


class CallState(threading.local):
    """What belongs to the call that this thread is in."""

    cancellation = Cancellation()
    log = Log()
    depth = 0
    on_host = False
    """Compile nothing: the call runs once, as a restore does."""
    saved: list[Entry] | None = None
    """Where the save ops put their tensors, while the user is saving the model."""


class Session:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph, self.settings = graph, settings
        self.store = Store()
        self.variables: dict[Hashable, Variable] = {}
        self.state = CallState()
        self.compile_lock = threading.RLock()
        self._resources: dict[Hashable, Any] = {}
        self._schedules: dict[Function, Schedule] = {}
        self._plans: dict[tuple[Function, bool], Plan] = {}
        self._reached_ops: dict[Function, set[str]] = {}

    @functools.cached_property
    def backend(self) -> Backend:
        return self.settings.make_backend()

    def resource(self, key: Hashable | None, make: Callable[[], T]) -> T:
        if key is None:
            return make()
        found: T = (
            self._resources[key]
            if key in self._resources
            else self._resources.setdefault(key, make())
        )
        return found

    def variable(self, key: Hashable | None, name: str, dtype: DType) -> Variable:
        fresh = Variable(name, dtype, self.store)
        return fresh if key is None else self.variables.setdefault(key, fresh)

    def readable(self, path: bytes) -> Path:
        # Links are not followed: a model in a hub's cache is made of links to files elsewhere.
        wanted = Path(os.path.normpath(Path(os.fsdecode(path)).absolute()))
        if not any(wanted.is_relative_to(allowed) for allowed in self.settings.readable):
            where = f"{str(wanted)!r} is outside the model's folder"
            raise PermissionDeniedError(f"{where}; to let it be read, load with allow_files=[...]")
        return wanted

    def saved_tensors(self) -> list[Entry]:
        if self.state.saved is None:
            raise PermissionDeniedError("a model may not write files; use model.save")
        return self.state.saved

    def check_cancellation(self) -> None:
        self.state.cancellation.check()

    def function(self, function: FunctionRef) -> Function:
        return self.graph.library.instantiate(function)

    def schedule(self, function: FunctionRef) -> Schedule:
        body = self.function(function)
        if body not in self._schedules:
            self._schedules.setdefault(body, self.prepare(body))
        return self._schedules[body]

    def prepare(self, function: Function) -> Schedule:
        library = self.graph.library
        with self.compile_lock:
            flat = inline_calls(function, library, self._stays_a_call)
            if has_dataflow_ops(flat):
                from headrace.optimize.functionalize import functionalize  # TF1 graphs only

                flat = functionalize(flat, library)
            return Schedule(flat, functools.partial(self._step, flat))

    def _stays_a_call(self, callee: Function, call_sites: int) -> bool:
        """A shared callee is lowered once, unless the caller's regions have to be cut inside it."""
        known = definitions()
        return call_sites > 1 and all(
            op not in known or any(not definition.on_host for definition in known[op])
            for op in self._ops_reached_by(callee)
        )

    def _ops_reached_by(self, function: Function) -> set[str]:
        if function not in self._reached_ops:
            reached = reachable_nodes(function, self.graph.library)
            self._reached_ops[function] = {node.op for _, node in reached}
        return self._reached_ops[function]

    def _step(self, function: Function, node: Node) -> Step:
        library = self.graph.library
        if is_call(node, library):
            node = normalised(node, function.nodes, library)
        context = Context(self, node, function.name)
        step: Step
        if node.op == FRAMES:
            body = self.function(node.attrs["body"])
            step = FramesStep(context, functools.partial(self._step, body))
        elif unsupported(node.op, node.attrs):
            if custom := library.registered_ops.get(node.op):
                return CustomStep(context, custom, library.find_op(node.op))
            return UnsupportedStep(context, _outputs_used(function, node))
        else:
            step = Kernel(context, self.graph.producer)
        if not step.is_pure:
            callees = (self.function(f) for f in called_functions(node, library))
            ops = {op for callee in callees for op in self._ops_reached_by(callee)}
            step.writes |= any(d.writes for op in ops for d in definitions().get(op, ()))
        return step

    def call(self, function: FunctionRef, arguments: Sequence[Any]) -> list[Any]:
        state = self.state
        state.cancellation.check()
        key = self.function(function), state.on_host
        if (plan := self._plans.get(key)) is None:
            fresh = Plan(self, self.schedule(function), on_host=state.on_host)
            plan = self._plans.setdefault(key, fresh)
        if len(arguments) != len(key[0].arguments):
            counts = f"{len(key[0].arguments)} arguments, not {len(arguments)}"
            raise InvalidArgumentError(f"function {function.name!r} takes {counts}")
        state.depth += 1
        try:
            return self._run_deep(plan, arguments) if state.depth > 32 else plan.run(arguments)
        finally:
            state.depth -= 1

    def _run_deep(self, plan: Plan, arguments: Sequence[Any]) -> list[Any]:
        too_deep = ResourceExhaustedError(f"calls nest more than {MAX_CALL_DEPTH} deep")
        if self.state.depth > MAX_CALL_DEPTH:
            raise too_deep
        sys.setrecursionlimit(sys.getrecursionlimit() + _FRAMES_PER_CALL)
        try:
            return plan.run(arguments)
        except RecursionError:
            raise too_deep from None
        finally:
            sys.setrecursionlimit(sys.getrecursionlimit() - _FRAMES_PER_CALL)


def _outputs_used(function: Function, node: Node) -> int:
    ports = [*function.results, *(port for n in function.nodes.values() for port in n.inputs)]
    return 1 + max((port.output for port in ports if port.node == node.name), default=0)
