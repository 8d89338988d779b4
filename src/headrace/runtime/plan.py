"""Runs a function as a chain of stages, which is found as the function runs.

A stage runs the host nodes that are ready, and then one program. What that program leaves over
is the next stage. A graph with no host node and no size that depends on data is a single stage.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from headrace.errors import InvalidArgumentError
from headrace.graph.model import Port
from headrace.lower.deadness import LIVENESS
from headrace.lower.expectations import Place
from headrace.runtime.host_nodes import HostNodes
from headrace.runtime.records import PlanRecord, StageKey, StageRecord
from headrace.runtime.tuples import picker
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
        self.is_generic = False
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
        self.name, self._arguments = record.name, record.arguments
        self._take_results = picker(record.results)
        self._alive = {
            Port(x.node, LIVENESS): None for x in record.arguments if record.has_dead_tensors
        }
        self.first = self.stage(record.first)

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
        if self._alive:
            values.update(self._alive)
        stage = self.first
        while stage is not None:
            if stage.host_nodes:
                stage.host_nodes.run(values)
            stage = stage.variants.run(values) if stage.variants else stage.next
        try:
            return [*self._take_results(values)]
        except KeyError as missing:
            raise InvalidArgumentError(f"tensor {missing.args[0]} does not exist") from None


class Stage:
    def __init__(self, plan: Plan, record: StageRecord) -> None:
        self.host_nodes = HostNodes(plan, record) if record.host_nodes else None
        self.variants = Variants(plan, record) if record.later else None
        self.next = plan.stage(record.following)
