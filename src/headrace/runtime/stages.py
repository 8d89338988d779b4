"""Decides which nodes a stage runs on the host, and which it leaves to its program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from headrace import dtypes
from headrace.graph.model import Port
from headrace.graph.traversal import predecessors
from headrace.lower.expectations import Place
from headrace.lower.region import ports_read_by
from headrace.lower.weights import WeightNodes
from headrace.ops.schedule import Schedule, Step
from headrace.runtime.records import PlanRecord, StageKey, StageRecord

_STAGES_IN_A_SECTION = 24


class Stager:
    """A stage looks at all the nodes that remain, so a long run of them would take quadratic time.

    Such a run is cut into sections, and a stage looks no further than the end of its own.
    """

    def __init__(self, schedule: Schedule, weights: WeightNodes) -> None:
        self._schedule, self._weights = schedule, weights
        steps = [step for step in schedule.steps if step.node.name not in weights.names]
        self._steps, self._sections = steps, _sections(steps)
        self.afterwards: list[Sequence[Port]] = [schedule.function.results]
        """For each section, what the later ones and the results read."""
        for section in self._sections[:0:-1]:
            self.afterwards.insert(0, ports_read_by(section, schedule, weights, self.afterwards[0]))

    def outline(self, open_sizes: Iterable[Place], *, on_host: bool) -> PlanRecord:
        """A plan with its first stage."""
        schedule, function = self._schedule, self._schedule.function
        carried = range(min(len(function.arguments), len(function.results)))
        plan = PlanRecord(
            function.name,
            [Port(name) for name in function.arguments],
            function.results,
            [i for i in carried if not schedule.returns_unchanged(i)],
            schedule.writes,
            schedule.has_dead_tensors,
            frozenset(open_sizes),
        )
        if on_host:
            refused = {step.node.name: "it runs only once" for step in self._steps}
            plan.first = self.add(plan, len(self._sections) - 1, self._steps, refused)
        else:
            plan.first = self.add(plan, 0, self._sections[0], {})
        return plan

    def add(
        self, plan: PlanRecord, section: int, steps: Sequence[Step], refused: Mapping[str, str]
    ) -> StageKey | None:
        """The stage for what remains of a section, or else the first of the next section."""
        if not steps:
            is_last = section + 1 == len(self._sections)
            return None if is_last else self.add(plan, section + 1, self._sections[section + 1], {})
        key = StageKey(tuple(step.node.name for step in steps), tuple(refused))
        if key not in plan.stages:
            stage = self._stage(section, steps, refused)
            stage.following = None if stage.later else self.add(plan, section, (), {})
            plan.stages[key] = stage
        return key

    def _stage(
        self, section: int, steps: Sequence[Step], refused: Mapping[str, str]
    ) -> StageRecord:
        schedule, weights = self._schedule, self._weights
        reasons: dict[str, str] = {}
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
                reasons.update({name: reason} if reason else {})
            else:
                later.append(step)
                waiting.add(name)
        sources = (name for step in hosted for name in predecessors(step.node))
        hosted[:0] = weights.needed_by(sources, ())
        ports = ports_read_by(later, schedule, weights, self.afterwards[section])
        return StageRecord(
            [step.node for step in hosted],
            {step.node.name for step in hosted} & weights.constant,
            reasons,
            _last_uses(hosted, kept=set(ports)),
            [step.node.name for step in later],
            ports,
            section,
        )


def _sections(steps: Sequence[Step]) -> list[list[Step]]:
    sections: list[list[Step]] = [[]]
    turns: dict[str, int] = {}  # even on the host and odd in a program, rising along each path
    for step in steps:
        turn = max((turns.get(name, 0) for name in predecessors(step.node)), default=0)
        if not _only_orders(step) and turn % 2 == (_reason_for_host(step) is not None):
            turn += 1
        if turn >= 2 * _STAGES_IN_A_SECTION:
            sections.append([])
            turns, turn = {}, 0
        sections[-1].append(step)
        turns[step.node.name] = turn
    return sections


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
