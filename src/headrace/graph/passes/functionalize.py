"""Turn TF1 control flow into While and If, as far as that leaves behaviour unchanged."""

from __future__ import annotations

from typing import Any, cast

from headrace.graph.control_flow import has_dataflow_ops
from headrace.graph.model import Function, Library
from headrace.graph.passes.control_flow.conds import convert_conds
from headrace.graph.passes.control_flow.loops import convert_loops


def functionalize(function: Function, library: Library) -> Function:
    """An acyclic function that does the same.

    What has no structured form stays: Switch, Merge and ControlTrigger nodes as they are, here or
    in the new functions, and frames as `_Frames` nodes. Time is linear for each level of nesting.
    """
    if not has_dataflow_ops(function):
        return function
    result = convert_conds(convert_loops(function, library))
    # The new nodes, which nobody else has seen yet, hold bare Functions where references belong.
    pending = [result]
    while pending:
        for node in pending.pop().nodes.values():
            for key, body in node.attrs.items() if node.op in ("If", "While") else ():
                if isinstance(body, Function):
                    pending.append(convert_conds(body))
                    cast(dict[str, Any], node.attrs)[key] = library.define(pending[-1])
    return result
