"""Propagates dead tensors, which come from the untaken side of a TF1 `Switch`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from headrace.graph.control_flow import CONTROL_TRIGGER, FRAMES, MERGE
from headrace.graph.dead import DEAD

if TYPE_CHECKING:
    from headrace.ops.schedule import Step

LIVENESS = -1
"""The output number under which a node's own deadness passes, for control edges from it."""


def is_dead(step: Step, inputs: Sequence[Any], controls: Sequence[Any]) -> bool:
    if step.node.op in MERGE:
        return all(x is DEAD for x in inputs)
    return step.node.op not in (CONTROL_TRIGGER, FRAMES) and any(
        x is DEAD for x in (*inputs, *controls)
    )
