"""Lowers a call as one program, for users that have no host to leave nodes on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from headrace.dtypes import Array
from headrace.graph.model import Port
from headrace.graph.traversal import predecessors
from headrace.ir.core import Block, Program
from headrace.lower.deadness import LIVENESS
from headrace.lower.expectations import Expectations, History
from headrace.lower.region import FAILS, Region, lower_region
from headrace.runtime.plan import Plan

_MAX_LISTED = 20


def alive(inputs: Mapping[Port, Any]) -> dict[Port, Any]:
    """The inputs, each with the mark that it is not a dead tensor."""
    return {**inputs, **{Port(port.node, LIVENESS): None for port in inputs}}


def lower_whole(plan: Plan, inputs: Mapping[Port, Array], history: History) -> Region:
    """The region is of use only if no step remains."""
    steps = [step for step in plan.schedule.steps if step.node.name not in plan.weights.names]
    if not steps:
        return Region(Program(Block(), []), [], Expectations(), [], {}, {}, [], [], {})
    return lower_region(plan.schedule, plan.weights, steps, alive(inputs), history, {})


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
