"""Settle the predicates inside a loop that a conditional around the loop has decided.

The gradient of a loop in a branch has such Switch nodes. Seen from within the loop, its next values
could be dead, and it could not become a While.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from headrace import dtypes
from headrace.graph.control_flow import ENTER, EXIT, NEXT_ITERATION, SWITCH
from headrace.graph.model import Function, Node, Port
from headrace.graph.passes.control_flow.common import (
    constant,
    dependency,
    is_loop_constant,
    is_loop_merge,
)
from headrace.graph.passes.control_flow.frames import Frame, FrameTree
from headrace.graph.passes.control_flow.scopes import ALWAYS, NEVER, Scope, Scopes
from headrace.graph.passes.editing import UniqueNames
from headrace.graph.traversal import topological_order


def settle_inherited_predicates(function: Function) -> Function:
    """Give each such Switch a constant for a predicate."""
    tree = FrameTree(function)
    scopes = _necessary_scopes(function, tree) if tree.root.children else None
    if scopes is None:
        return function
    names = UniqueNames(function.nodes)
    changed: list[Node] = []
    for switch in (node for frame in tree.frames[1:] for node in frame.nodes if node.op in SWITCH):
        is_never = [scopes.of_port(Port(switch.name, side)) is NEVER for side in (0, 1)]
        if is_never[0] != is_never[1]:
            data, predicate = switch.inputs
            after = dependency(predicate, function.nodes, names, changed)
            value = constant(
                names.claim(f"{switch.name}/known"), is_never[0], dtypes.BOOL, (after,)
            )
            changed += [value, replace(switch, inputs=(data, Port(value.name)))]
    return replace(function, nodes=function.nodes | {node.name: node for node in changed})


def _necessary_scopes(function: Function, tree: FrameTree) -> Scopes | None:
    """For each node, a scope that is live whenever it is. The converse need not hold.

    A variable is taken to stay in the scope in which it enters. None if that turns out false.
    """
    scopes = Scopes()
    entry_scopes: dict[Frame, set[Scope]] = defaultdict(lambda: {ALWAYS})
    next_scopes: dict[str, Scope] = {}
    back_edges = []
    for node in topological_order(function):
        frame = tree.owners[node.name]
        if is_loop_merge(node, function.nodes):
            back = [port for port in node.inputs if function.nodes[port.node].op in NEXT_ITERATION]
            back_edges += [(port.node, node.name) for port in back]
            scopes.add(replace(node, inputs=tuple(p for p in node.inputs if p not in back)))
        elif node.op in NEXT_ITERATION:
            next_scopes[node.name] = scopes.of_inputs(node)
            scopes.assume(node, ALWAYS)
        elif node.op in EXIT:  # what held in one iteration means nothing outside
            path = scopes.of_inputs(node).path
            scopes.assume(node, next(s for s in reversed(path) if s in entry_scopes[frame]))
        elif node.op == "Enter" and is_loop_constant(node):
            scopes.add(replace(node, op="Identity"))
        else:
            scopes.add(node)
        if node.op in ENTER:
            entry_scopes[frame].add(scopes.of_node(node.name))
    stays = (
        next_scopes[source] is NEVER or scopes.of_node(merge).encloses(next_scopes[source])
        for source, merge in back_edges
    )
    return scopes if all(stays) else None
