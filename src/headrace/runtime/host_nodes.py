"""The nodes that a stage runs on the host, with all that does not change worked out once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from headrace.errors import InvalidArgumentError
from headrace.graph.dead import DEAD
from headrace.graph.model import Port
from headrace.lower.deadness import LIVENESS, is_dead
from headrace.ops.host_arrays import frozen
from headrace.runtime.records import StageRecord
from headrace.runtime.tuples import picker

if TYPE_CHECKING:
    from headrace.ops.schedule import Step
    from headrace.runtime.plan import Plan

_Run = Callable[[Sequence[Any]], list[Any]]

_HANDLES = {"VarHandleOp"} | {
    kind + version
    for kind in ("HashTable", "MutableHashTable", "MutableHashTableOfTensors")
    for version in ("", "V2")
}


class _Task(NamedTuple):
    run: _Run
    take: Callable[[Mapping[Port, Any]], Sequence[Any]]
    outputs: list[Port]
    releases: list[Port]
    step: Step


class HostNodes:
    def __init__(self, plan: Plan, stage: StageRecord) -> None:
        self._plan, self._stage = plan, stage
        self._resolved: tuple[dict[Port, Any], list[_Task]] | None = None
        """The values that are the same in every call, and the tasks that give the others."""

    @np.errstate(all="ignore")
    def run(self, values: dict[Port, Any]) -> None:
        constants, tasks = self._resolved or self._resolve()
        values.update(constants)
        for run, take, ports, releases, step in tasks:
            try:
                inputs = take(values)
            except KeyError as missing:
                raise _no_such_input(step, missing) from None
            if len(ports) == 1:
                values[ports[0]] = run(inputs)[0]
            else:
                values.update(zip(ports, run(inputs)))
            for port in releases:
                del values[port]

    def _resolve(self) -> tuple[dict[Port, Any], list[_Task]]:
        plan, stage = self._plan, self._stage
        for node in stage.host_nodes:
            if reason := stage.reasons.get(node.name):
                plan.session.state.log.on_host[plan.name, node.name] = node, reason
        constants: dict[Port, Any] = {}
        tasks = []
        for step, releases in zip(plan.steps_for(stage), stage.releases):
            name, inputs = step.node.name, step.node.inputs
            outputs = [Port(name, position) for position in range(step.output_count)]
            if step.tapes:
                step.tapes.fix(constants)
            if name in stage.constant or _is_lasting_handle(step):
                constants.update(zip(outputs, map(frozen, self._fold(step, constants))))
                if plan.record.has_dead_tensors:
                    constants[Port(name, LIVENESS)] = None
            elif plan.record.has_dead_tensors:
                take = picker([*inputs, *(Port(x, LIVENESS) for x in step.node.controls)])
                run: _Run = partial(_run_unless_dead, step)
                tasks.append(_Task(run, take, [Port(name, LIVENESS), *outputs], releases, step))
            elif step.node.op != "NoOp":
                run = list if step.node.op == "Identity" else step.run
                tasks.append(_Task(run, picker(inputs), outputs, releases, step))
        self._resolved = constants, tasks
        return self._resolved

    def _fold(self, step: Step, constants: Mapping[Port, Any]) -> list[Any]:
        try:
            inputs = [constants[port] for port in step.node.inputs]
        except KeyError as missing:
            raise _no_such_input(step, missing) from None
        folded, name = self._plan.folded, step.node.name
        return folded.get(name) or folded.setdefault(name, step.run(inputs))


def _is_lasting_handle(step: Step) -> bool:
    return step.node.op in _HANDLES and not (step.node.controls or step.context.is_anonymous)


def _no_such_input(step: Step, missing: KeyError) -> Exception:
    error = InvalidArgumentError(f"its input {missing.args[0]} does not exist")
    return error.at_node(step.node.name, step.node.op)


def _run_unless_dead(step: Step, inputs_and_controls: Sequence[Any]) -> list[Any]:
    """The node's own deadness, and then its outputs."""
    count = len(step.node.inputs)
    inputs = inputs_and_controls[:count]
    if is_dead(step, inputs, inputs_and_controls[count:]):
        return [DEAD] * (1 + step.output_count)
    return [None, *step.run(inputs)]
