"""Keep a shape error a run-time error, after other passes have made it visible statically.

TensorFlow infers shapes as it loads a graph, and refuses all of it for one node that cannot fit,
even a node in a branch that is never taken.
"""

from __future__ import annotations

from dataclasses import replace

from headrace.graph.model import Function, Node
from headrace.graph.passes.editing import new_node
from headrace.graph.traversal import pruned
from headrace.optimize.scope import Scope
from headrace.optimize.sweep import Sweep


def preserve_shape_errors(function: Function, scope: Scope) -> Function:
    return Sweep(pruned(function), scope).run(_hide)


def _hide(sweep: Sweep, node: Node) -> None:
    behaviour = sweep.behaviour(node)
    if behaviour.kernel and sweep.shapes.outcome(node.name).has_shape_error:
        veils = (
            new_node(sweep.fresh(node, "input"), "PlaceholderWithDefault", [p], dtype=t, shape=None)
            for p, t in zip(node.inputs, behaviour.inputs)
        )
        sweep.put(replace(node, inputs=tuple(map(sweep.put, veils))))
