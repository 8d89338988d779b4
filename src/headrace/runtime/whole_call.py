"""Lowers a whole call to one program with no host nodes, for C, StableHLO and JAX."""

from __future__ import annotations

from collections.abc import Sequence

from headrace.artifact.executable import Part
from headrace.artifact.input_guards import ShapeProfile
from headrace.dtypes import Array
from headrace.graph.traversal import predecessors
from headrace.lower.builder import FAILS, TAKES_HOST_VALUE
from headrace.lower.region import Region
from headrace.ops.schedule import Step
from headrace.runtime.call import Call

_MAX_LISTED = 20


def lower_whole(call: Call, arguments: Sequence[Array], profile: ShapeProfile) -> Region:
    """The region is of use only if it does not need the host."""
    function = call.compiled
    ports = function.record.arguments
    with function.lock:
        return function.lower(Part(None, ports), dict(zip(ports, arguments)), profile, {})


def needs_host(region: Region) -> bool:
    return bool(region.remaining or region.executable.host_calls)


def failure_of(region: Region) -> str | None:
    """The error that these inputs cause, if others might leave no step on the host."""
    reasons = _reasons(region)
    failures = (x.removeprefix(FAILS) for _, x in reasons if x.startswith(FAILS))
    return next(failures, None) if all(step.has_lowering for step, _ in reasons) else None


def host_nodes(region: Region) -> str:
    lines = [f"  {x.node.name!r} ({x.node.op}): {reason}" for x, reason in _reasons(region)]
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"  and {len(lines) - _MAX_LISTED} more"]
    return "\n".join(lines)


def _reasons(region: Region) -> list[tuple[Step, str]]:
    """For each node on the host that does more than wait for another."""
    calls = region.executable.host_calls
    reasons = [(step, calls[number].reason) for number, step in region.host_steps.items()]
    waiting = {step.node.name for step in (*region.remaining, *region.host_steps.values())}
    for step in region.remaining:
        node = step.node
        reason = region.refused.get(node.name) if step.has_lowering else "its op is a host kernel"
        if reason is None and waiting.isdisjoint(predecessors(node)):
            reason = "it needs a size that depends on data"
        if reason is not None:
            reasons.append((step, reason))
    return [x for x in reasons if x[1] != TAKES_HOST_VALUE] or reasons
