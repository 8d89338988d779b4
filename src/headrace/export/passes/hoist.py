"""Loop-invariant code motion: move out of a While what is the same in every iteration.

Only a node that cannot fail moves, since the loop might have run no iteration at all.
"""

from __future__ import annotations

from dataclasses import replace

from headrace.export.passes.specialize import is_only_site, known_arguments, open_bodies, sites
from headrace.graph.model import ARGUMENT, Function, Node, Port
from headrace.graph.passes import bodies
from headrace.graph.passes.editing import UniqueNames, rewired
from headrace.graph.traversal import pruned
from headrace.optimize.behaviour import COPIES
from headrace.optimize.scope import Scope
from headrace.optimize.sweep import Sweep


def hoist_invariants(function: Function, scope: Scope) -> Function:
    counts = sites(function, scope.work)

    def hoist(sweep: Sweep, node: Node) -> None:
        if node.name in sweep.pinned or sweep.is_guarded(node.name) or sweep.may_change(node):
            return
        if is_only_site(node, counts) and (functions := open_bodies(node, scope.work)):
            _hoist(sweep, node, *functions)

    return Sweep(function, scope).run(hoist, bodies.LOOPS)


def _outer_copies(sweep: Sweep, loop: Node, condition: Function, body: Function) -> dict[str, str]:
    """By name in the body, the copies of its invariant nodes. Unused ones are pruned later."""
    known = known_arguments(sweep, loop, [condition, body])
    outer = {Port(body.arguments[i]): port for i, port in known.items()}
    copies: dict[str, str] = {}
    for node in body.nodes.values():
        if node.op == ARGUMENT or node.controls or not all(port in outer for port in node.inputs):
            continue
        behaviour = sweep.behaviour(node)
        if node.op != "Const" and (not behaviour.kernel or node.op in COPIES):
            continue
        inputs = tuple(outer[port] for port in node.inputs)
        copy = replace(node, name=sweep.fresh(loop, node.name), inputs=inputs)
        if not sweep.shapes.predict(copy).can_fail:
            sweep.nodes[copy.name] = copy
            outputs = range(len(behaviour.outputs))
            outer.update((Port(node.name, i), Port(copy.name, i)) for i in outputs)
            # What follows from constants alone is for folding, and would be moved back in.
            if any(sweep.value(port) is None for port in inputs):
                copies[node.name] = copy.name
    return copies


def _hoist(sweep: Sweep, loop: Node, condition: Function, body: Function) -> None:
    copies = _outer_copies(sweep, loop, condition, body)
    inner = (
        port for node in body.nodes.values() if node.name not in copies for port in node.inputs
    )
    ports = list(dict.fromkeys(p for p in (*inner, *body.results) if p.node in copies))
    if not ports:
        return
    names = UniqueNames([*body.nodes, *condition.nodes])
    added = {port: Port(names.claim("invariant")) for port in ports}
    arguments = tuple(port.node for port in added.values())
    nodes = {
        name: rewired(node, (added.get(port, port) for port in node.inputs), node.controls)
        for name, node in body.nodes.items()
    }
    nodes.update((name, Node(name, ARGUMENT)) for name in arguments)
    results = (*(added.get(port, port) for port in body.results), *added.values())
    functions = [
        replace(condition, arguments=condition.arguments + arguments),
        replace(body, nodes=nodes, arguments=body.arguments + arguments, results=results),
    ]
    inputs = [Port(copies[port.node], port.output) for port in ports]
    types = [sweep.behaviour(body.nodes[port.node]).outputs[port.output] for port in ports]
    shapes = loop.attrs["output_shapes"]
    sweep.put(
        bodies.with_bodies(
            loop,
            [sweep.work.define(pruned(function)) for function in functions],
            (*loop.inputs, *inputs),
            T=[*loop.attrs["T"], *types],
            output_shapes=[*shapes, *[None] * len(ports)] if shapes else [],
        )
    )
