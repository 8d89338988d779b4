"""Lowers a call as one program, for users that have no host to leave nodes on."""

from __future__ import annotations

from collections.abc import Sequence

from headrace.dtypes import Array
from headrace.graph.traversal import predecessors
from headrace.lower.builder import FAILS
from headrace.lower.executable import Part
from headrace.lower.input_guards import ShapeProfile
from headrace.lower.region import Region
from headrace.runtime.call import Call

_MAX_LISTED = 20


def lower_whole(call: Call, arguments: Sequence[Array], profile: ShapeProfile) -> Region:
    """The region is of use only if no step remains."""
    function = call.compiled
    ports = function.record.arguments
    with function.lock:
        return function.lower(Part(None, ports), dict(zip(ports, arguments)), profile, {})


def failure_of(region: Region) -> str | None:
    """The error that these inputs cause, if others might leave no step on the host."""
    failures = (x.removeprefix(FAILS) for x in region.refused.values() if x.startswith(FAILS))
    return next(failures, None) if all(step.has_lowering for step in region.remaining) else None


def host_nodes(region: Region) -> str:
    """A line for each remaining node that does more than wait for another."""
    remaining, lines = {step.node.name for step in region.remaining}, []
    for step in region.remaining:
        node = step.node
        reason = region.refused.get(node.name) if step.has_lowering else "its op is a host kernel"
        if reason is None and remaining.isdisjoint(predecessors(node)):
            reason = "it needs a size that depends on data"
        if reason is not None:
            lines.append(f"  {node.name!r} ({node.op}): {reason}")
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"  and {len(lines) - _MAX_LISTED} more"]
    return "\n".join(lines)
