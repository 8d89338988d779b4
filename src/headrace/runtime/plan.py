"""Runs a function as a chain of stages, which is found as the function runs.

A stage runs the host nodes that are ready, and then one program. What that program leaves over
is the next stage. A graph with no host node and no size that depends on data is a single stage.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.graph.dead import DEAD
from headrace.graph.model import Port
from headrace.graph.traversal import predecessors
from headrace.lower.expectations import Place
from headrace.lower.region import LIVENESS, is_dead, ports_read_by
from headrace.lower.weights import WeightNodes
from headrace.ops.schedule import Schedule, Step
from headrace.runtime.variants import Variants

if TYPE_CHECKING:
    from headrace.runtime.session import Session


class Plan:
    def __init__(
        self,
        session: Session,
        schedule: Schedule,
        *,
        on_host: bool = False,
        is_whole_call: bool = False,
        open_sizes: Iterable[Place] = (),
    ) -> None:
        self.session, self.schedule = session, schedule
        self.weights = WeightNodes(schedule)
        self.open_sizes = frozenset(open_sizes)
        self.open_now: set[Place] = set()
        """Sizes that the user has said will vary."""
        self.is_whole_call = is_whole_call
        self.name = schedule.function.name
        self._arguments = [Port(name) for name in schedule.function.arguments]
        self._results = schedule.function.results
        self._stages: dict[Any, Stage] = {}
        steps = [step for step in schedule.steps if step.node.name not in self.weights.names]
        refused = {step.node.name: "it runs only once" for step in steps} if on_host else {}
        self.first = self.stage(steps, refused)
        self.is_one_program = bool(self.first and not self.first.host_steps and not schedule.writes)
        """As far as shows before lowering, and leaving out those that write variables."""

    def stage(self, steps: Sequence[Step], refused: Mapping[str, str]) -> Stage | None:
        if not steps:
            return None
        key = tuple(step.node.name for step in steps), tuple(refused)
        if key not in self._stages:
            self._stages[key] = Stage(self, steps, refused)
        return self._stages[key]

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(self._arguments, arguments))
        if self.schedule.has_dead_tensors:
            values.update((Port(port.node, LIVENESS), None) for port in self._arguments)
        stage = self.first
        while stage is not None:
            if stage.host_steps:
                stage.run_on_host(values)
            stage = stage.variants.run(values) if stage.variants else None
        try:
            return [values[port] for port in self._results]
        except KeyError as missing:
            raise InvalidArgumentError(f"tensor {missing.args[0]} does not exist") from None


class Stage:
    def __init__(self, plan: Plan, steps: Sequence[Step], refused: Mapping[str, str]) -> None:
        self._plan = plan
        self._reasons: dict[str, str] = {}
        hosted: list[Step] = []
        later: list[Step] = []
        waiting: set[str] = set()
        has_host_nodes = bool(refused) or any(map(_reason_for_host, steps))
        for step in steps:
            name = step.node.name
            reason = refused.get(name) or _reason_for_host(step)
            is_free = has_host_nodes and _only_orders(step)
            if (reason or is_free) and waiting.isdisjoint(predecessors(step.node)):
                hosted.append(step)
                self._reasons.update({name: reason} if reason else {})
            else:
                later.append(step)
                waiting.add(name)
        sources = (name for step in hosted for name in predecessors(step.node))
        self.host_steps = [*plan.weights.needed_by(sources, ()), *hosted]
        ports = ports_read_by(later, plan.schedule, plan.weights)
        self._releases = _last_uses(self.host_steps, kept=set(ports))
        is_all = plan.is_whole_call and not hosted
        self.variants = Variants(plan, later, ports, is_all) if later else None

    def run_on_host(self, values: dict[Port, Any]) -> None:
        plan = self._plan
        if self._reasons:
            self._log()
        has_dead_tensors, constant = plan.schedule.has_dead_tensors, plan.weights.constant
        with np.errstate(all="ignore"):
            for step, releases in zip(self.host_steps, self._releases):
                node = step.node
                if node.name in constant:
                    outputs = plan.weights.fold(node.name)
                    values[Port(node.name, LIVENESS)] = None
                elif has_dead_tensors:
                    outputs = _run_unless_dead(step, values)
                else:
                    outputs = step.run(_inputs(step, values))
                for position, output in enumerate(outputs):
                    values[Port(node.name, position)] = output
                for port in releases:
                    del values[port]

    def _log(self) -> None:
        reasons, self._reasons = self._reasons, {}
        for name, reason in reasons.items():
            node = self._plan.schedule.by_name[name].node
            self._plan.session.state.log.on_host[self._plan.name, name] = node, reason


def _reason_for_host(step: Step) -> str | None:
    if not step.has_lowering:
        return "its op is a host kernel"
    return "it works on strings" if step.takes_strings else None


def _only_orders(step: Step) -> bool:
    """Whether it is too slight to end a run of host nodes, by asking for a program of its own."""
    node = step.node
    if node.op == "Identity":
        return node.attrs["T"] in (dtypes.STRING, dtypes.VARIANT, dtypes.RESOURCE)
    return node.op == "NoOp"


def _last_uses(steps: Sequence[Step], kept: set[Port]) -> list[list[Port]]:
    last = {port: i for i, step in enumerate(steps) for port in step.node.inputs}
    releases: list[list[Port]] = [[] for _ in steps]
    for port in last.keys() - kept:
        releases[last[port]].append(port)
    return releases


def _inputs(step: Step, values: Mapping[Port, Any]) -> list[Any]:
    try:
        return [values[port] for port in step.node.inputs]
    except KeyError as missing:
        error = InvalidArgumentError(f"its input {missing.args[0]} does not exist")
        raise error.at_node(step.node.name, step.node.op) from None


def _run_unless_dead(step: Step, values: dict[Port, Any]) -> list[Any]:
    inputs = _inputs(step, values)
    dead = is_dead(step, inputs, [values[Port(name, LIVENESS)] for name in step.node.controls])
    values[Port(step.node.name, LIVENESS)] = DEAD if dead else None
    return [DEAD] * step.output_count if dead else step.run(inputs)
