"""Inline the calls where that makes a model smaller, and keep its inputs' and outputs' names."""

from __future__ import annotations

from dataclasses import replace

from headrace.errors import MODEL_ERRORS
from headrace.graph.model import ARGUMENT, PLACEHOLDERS, Function, Node, Port
from headrace.graph.passes.calls import callee_of, is_call
from headrace.graph.passes.editing import UniqueNames, identity, rewired
from headrace.graph.passes.inline import inline_calls, inlined_functions
from headrace.graph.traversal import pruned
from headrace.optimize.scope import Scope

_MAX_ADDED_NODES = 64


def inline_functions(function: Function, scope: Scope) -> Function:
    work, library = scope.work, scope.work.library
    calls = [node for node in function.nodes.values() if is_call(node, library)]

    def keep(callee: Function, sites: int) -> bool:
        size = len(callee.nodes) - len(callee.arguments)
        ops = {node.op for node in callee.nodes.values()} - {ARGUMENT}
        is_sealed = work.is_sealed(callee.name) or not all(map(library.find_op, ops))
        return is_sealed or (sites - 1) * size > _MAX_ADDED_NODES

    try:
        chosen = inlined_functions(function, library, keep) if calls else set()
        if not chosen:
            return function
        going = [node for node in calls if callee_of(node, library) in chosen]
        return inline_calls(_shielded(function, scope, going), library, keep)
    except MODEL_ERRORS:  # a call that is malformed, or has a type that we lack, stays as it is
        return function


def _shielded(function: Function, scope: Scope, calls: list[Node]) -> Function:
    """With nodes of their own for the tensors that callers fetch from calls or feed to them."""
    nodes, names = dict(function.nodes), UniqueNames(function.nodes)
    pinned, moved = scope.pinned(function), dict[str, str]()
    for call in calls:
        behaviour = scope.work.behaviours.of(call)
        inputs = list(call.inputs)
        for position, port in enumerate(inputs):
            # A control edge from a fed node would run that node.
            if port.node in scope.fed and nodes[port.node].op not in PLACEHOLDERS:
                copy = identity(names.claim(f"{call.name}/input"), port, behaviour.inputs[position])
                nodes[copy.name], inputs[position] = copy, Port(copy.name)
        call = nodes[call.name] = replace(call, inputs=tuple(inputs))
        if call.name in pinned and behaviour.outputs:
            moved[call.name] = name = names.claim(f"{call.name}/call")
            nodes[name] = replace(call, name=name)
    nodes = {
        name: rewired(
            node,
            (
                p if p.node in scope.fed else Port(moved.get(p.node, p.node), p.output)
                for p in node.inputs
            ),
            (moved.get(control, control) for control in node.controls),
        )
        for name, node in nodes.items()
    }
    for name, inner in moved.items():
        types = list(scope.work.behaviours.of(nodes[inner]).outputs)
        outputs = tuple(Port(inner, i) for i in range(len(types)))
        nodes[name] = Node(name, "IdentityN", outputs, (), {"T": types})
    return pruned(replace(function, nodes=nodes))
