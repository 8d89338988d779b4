"""Runs a function as a chain of stages, which is found as the function runs.

A stage runs the host nodes that are ready, and then one program. What that program leaves over
is the next stage. A graph with no host node and no size that depends on data is a single stage.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.errors import InvalidArgumentError
from headrace.graph.dead import DEAD
from headrace.graph.model import Port
from headrace.lower.deadness import LIVENESS, is_dead
from headrace.lower.expectations import Place
from headrace.runtime.records import PlanRecord, StageKey, StageRecord
from headrace.runtime.variants import Variants

if TYPE_CHECKING:
    from headrace.lower.weights import WeightNodes
    from headrace.ops.schedule import Schedule, Step
    from headrace.runtime.session import Session
    from headrace.runtime.stages import Stager


class Plan:
    """`label` tells it from the graph's other plans in every process. If the cache has a plan so
    labelled, `make_schedule` and `open_sizes` are not called until something is left to compile.
    """

    def __init__(
        self,
        session: Session,
        label: Hashable | None,
        make_schedule: Callable[[], Schedule],
        *,
        on_host: bool = False,
        is_whole_call: bool = False,
        open_sizes: Callable[[Schedule], Iterable[Place]] = lambda _: (),
    ) -> None:
        self.session, self.is_whole_call = session, is_whole_call
        self.open_now: set[Place] = set()
        """Sizes that the user has said will vary."""
        self.folded: dict[str, list[Any]] = {}
        self._make_schedule = make_schedule
        self._schedule: Schedule | None = None
        self._weights: WeightNodes | None = None
        self._stager: Stager | None = None
        self._stages: dict[StageKey, Stage] = {}
        self._entry: str | None = None

        record = None
        if cache := session.cache:
            kind = on_host, is_whole_call
            self._entry, record = cache.find(session, label, kind, lambda: self.schedule)
        self.is_from_cache = record is not None
        if record is None:
            record = self.stager.outline(open_sizes(self.schedule), on_host=on_host)
        self.record: PlanRecord = record
        self.name, self._arguments, self._results = record.name, record.arguments, record.results
        self.first = first = self.stage(record.first)
        self.is_one_program = bool(first and not first.record.host_nodes and not record.writes)
        """As far as shows before lowering, and leaving out those that write variables."""

    @property
    def schedule(self) -> Schedule:
        # Not a cached_property, whose own lock would be taken in the wrong order.
        if self._schedule is None:
            self._schedule = self._make_schedule()
        return self._schedule

    @property
    def weights(self) -> WeightNodes:
        from headrace.lower.weights import WeightNodes

        if self._weights is None:
            self._weights = WeightNodes(self.schedule, self.folded)
        return self._weights

    @property
    def stager(self) -> Stager:
        from headrace.runtime.stages import Stager

        if self._stager is None:
            self._stager = Stager(self.schedule, self.weights)
        return self._stager

    def stage(self, key: StageKey | None) -> Stage | None:
        if key and key not in self._stages:
            self._stages.setdefault(key, Stage(self, self.record.stages[key]))
        return self._stages[key] if key else None

    def steps_for(self, stage: StageRecord) -> list[Step]:
        if self._schedule:
            return [self.schedule.by_name[node.name] for node in stage.host_nodes]
        return [self.session.kernel(node, self.name) for node in stage.host_nodes]

    def keep(self) -> None:
        """Have the cache take the record as it is when the current call ends."""
        if self._entry:
            self.session.unsaved[self._entry] = self.record

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(self._arguments, arguments))
        if self.record.has_dead_tensors:
            values.update((Port(port.node, LIVENESS), None) for port in self._arguments)
        stage = self.first
        while stage is not None:
            if stage.record.host_nodes:
                stage.run_on_host(values)
            stage = stage.variants.run(values) if stage.variants else stage.next
        try:
            return [values[port] for port in self._results]
        except KeyError as missing:
            raise InvalidArgumentError(f"tensor {missing.args[0]} does not exist") from None


class Stage:
    def __init__(self, plan: Plan, record: StageRecord) -> None:
        self._plan, self.record = plan, record
        self._steps: list[Step] = []
        self.variants = Variants(plan, record) if record.later else None
        self.next = plan.stage(record.following)

    def run_on_host(self, values: dict[Port, Any]) -> None:
        plan, record = self._plan, self.record
        has_dead_tensors, constant = plan.record.has_dead_tensors, record.constant
        with np.errstate(all="ignore"):
            for step, releases in zip(self._steps or self._first_run(), record.releases):
                node = step.node
                if node.name in constant:
                    outputs = plan.folded.get(node.name) or self._fold(step, values)
                    values[Port(node.name, LIVENESS)] = None
                elif has_dead_tensors:
                    outputs = _run_unless_dead(step, values)
                else:
                    outputs = step.run(_inputs(step, values))
                for position, output in enumerate(outputs):
                    values[Port(node.name, position)] = output
                for port in releases:
                    del values[port]

    def _fold(self, step: Step, values: dict[Port, Any]) -> list[Any]:
        return self._plan.folded.setdefault(step.node.name, step.run(_inputs(step, values)))

    def _first_run(self) -> list[Step]:
        plan, reasons = self._plan, self.record.reasons
        for node in self.record.host_nodes:
            if reason := reasons.get(node.name):
                plan.session.state.log.on_host[plan.name, node.name] = node, reason
        self._steps = plan.steps_for(self.record)
        return self._steps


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
