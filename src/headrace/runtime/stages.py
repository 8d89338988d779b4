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


def outline(
    schedule: Schedule, weights: WeightNodes, open_sizes: Iterable[Place], *, on_host: bool
) -> PlanRecord:
    """A plan with its first stage."""
    function = schedule.function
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
    steps = [step for step in schedule.steps if step.node.name not in weights.names]
    refused = {step.node.name: "it runs only once" for step in steps} if on_host else {}
    plan.first = add_stage(plan, schedule, weights, steps, refused)
    return plan


def add_stage(
    plan: PlanRecord,
    schedule: Schedule,
    weights: WeightNodes,
    steps: Sequence[Step],
    refused: Mapping[str, str],
) -> StageKey | None:
    if not steps:
        return None
    key = StageKey(tuple(step.node.name for step in steps), tuple(refused))
    if key not in plan.stages:
        plan.stages[key] = _stage(schedule, weights, steps, refused)
    return key


def _stage(
    schedule: Schedule, weights: WeightNodes, steps: Sequence[Step], refused: Mapping[str, str]
) -> StageRecord:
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
    ports = ports_read_by(later, schedule, weights)
    return StageRecord(
        [step.node for step in hosted],
        {step.node.name for step in hosted} & weights.constant,
        reasons,
        _last_uses(hosted, kept=set(ports)),
        [step.node.name for step in later],
        ports,
    )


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
