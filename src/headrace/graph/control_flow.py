"""The ops of TF1 control flow, each with its variant for reference variables."""

from __future__ import annotations

from headrace.errors import ResourceExhaustedError
from headrace.graph.model import Function

SWITCH = frozenset({"Switch", "RefSwitch"})
MERGE = frozenset({"Merge", "RefMerge"})
ENTER = frozenset({"Enter", "RefEnter"})
EXIT = frozenset({"Exit", "RefExit"})
NEXT_ITERATION = frozenset({"NextIteration", "RefNextIteration"})
LOOP_COND = "LoopCond"
CONTROL_TRIGGER = "ControlTrigger"

FRAME_OPS = ENTER | EXIT | NEXT_ITERATION
DATAFLOW_OPS = SWITCH | MERGE | FRAME_OPS

FRAMES = "_Frames"
"""The op of a node that stands for frames which have no structured form."""

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})

MAX_NESTING = 256
"""Each level costs a walk over all those inside it."""


def has_dataflow_ops(function: Function) -> bool:
    return any(node.op in DATAFLOW_OPS for node in function.nodes.values())


def require_shallow(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ResourceExhaustedError(f"loops and branches nest more than {MAX_NESTING} deep")
