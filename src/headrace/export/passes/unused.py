"""Remove the arguments, results and loop state that nothing needs.

A value goes only if computing it cannot fail, so that no error goes with it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from headrace.export.passes.specialize import is_guarded_call, is_only_site, open_bodies, sites
from headrace.graph.model import ARGUMENT, Function, Node, Port
from headrace.graph.passes import bodies
from headrace.graph.passes.editing import distinct
from headrace.graph.traversal import ancestors, pruned
from headrace.optimize.scope import Scope
from headrace.optimize.shapes import Shapes
from headrace.optimize.sweep import Sweep

T = TypeVar("T")


def remove_unused_state(function: Function, scope: Scope) -> Function:
    counts = sites(function, scope.work)

    def narrow(sweep: Sweep, node: Node) -> None:
        if is_guarded_call(sweep, node) or (node.name in sweep.pinned and node.op in bodies.LOOPS):
            return
        if is_only_site(node, counts) and (functions := open_bodies(node, scope.work)):
            (_narrow_loop if node.op in bodies.LOOPS else _narrow_call)(sweep, node, functions)

    return Sweep(function, scope).run(narrow, bodies.WITH_BODIES)


def _pick(items: Sequence[T], positions: Sequence[int]) -> list[T]:
    return [items[position] for position in positions]


def _needed_arguments(function: Function, results: Sequence[int]) -> set[int]:
    roots = [*(port.node for port in _pick(function.results, results)), *function.control_results]
    needed = {node.name for node in ancestors(function.nodes, roots)}
    return {i for i, name in enumerate(function.arguments) if name in needed}


def _results_that_matter(sweep: Sweep, node: Node, functions: list[Function]) -> set[int]:
    """Those that are used, and those that alone lead to a node which may fail."""
    count = len(functions[0].results)
    if node.name in sweep.pinned:
        return set(range(count))
    used = {i for i in range(count) if sweep.uses[Port(node.name, i)]}
    if node.op in bodies.LOOPS:
        used |= {0}  # TensorFlow ties the constants of a loop to its first variable
    for function in functions if len(used) < count else ():
        shapes = Shapes(function.nodes, Scope(sweep.work, depth=1))
        roots = [*(function.results[i].node for i in used), *function.control_results]
        runs_anyway = {each.name for each in ancestors(function.nodes, roots)}
        risky: set[str] = set()
        for name, each in function.nodes.items():
            if name not in runs_anyway and each.op != ARGUMENT:
                sources = (*(port.node for port in each.inputs), *each.controls)
                if not risky.isdisjoint(sources) or shapes.can_fail(name):
                    risky.add(name)
        used |= {i for i, port in enumerate(function.results) if port.node in risky}
    return used


def _narrowed(function: Function, arguments: Sequence[int], results: Sequence[int]) -> Function:
    kept = tuple(_pick(function.arguments, arguments)), tuple(_pick(function.results, results))
    return pruned(replace(function, arguments=kept[0], results=kept[1]))


def _narrow_call(sweep: Sweep, node: Node, functions: list[Function]) -> None:
    results = sorted(_results_that_matter(sweep, node, functions))
    arguments = sorted({i for function in functions for i in _needed_arguments(function, results)})
    if not results and functions[0].results:  # with no result, TensorFlow may not run it at all
        return
    if len(results) < len(functions[0].results) or len(arguments) < len(functions[0].arguments):
        narrowed = [_narrowed(function, arguments, results) for function in functions]
        types = _pick(node.attrs["Tin"], arguments), _pick(node.attrs["Tout"], results)
        _replace(sweep, node, narrowed, arguments, results, Tin=types[0], Tout=types[1])


def _narrow_loop(sweep: Sweep, node: Node, functions: list[Function]) -> None:
    condition, body = functions
    if not body.arguments:
        return
    kept = _results_that_matter(sweep, node, [body]) | _needed_arguments(condition, [0])
    while not (needed := _needed_arguments(body, sorted(kept))) <= kept:
        kept |= needed
    if len(state := sorted(kept)) < len(body.arguments):
        narrowed = [_narrowed(condition, state, [0]), _narrowed(body, state, state)]
        _replace(sweep, node, narrowed, state, state, T=_pick(node.attrs["T"], state))


def _replace(
    sweep: Sweep,
    node: Node,
    functions: list[Function],
    arguments: list[int],
    results: list[int],
    **attrs: Any,
) -> None:
    first = bodies.first_argument(node)
    inputs = [*range(first), *(first + i for i in arguments)]
    dropped = sorted(set(range(len(node.inputs))) - set(inputs))
    if node.op in bodies.CALLS:
        dropped = []  # what leads only to an ignored argument of a call is not computed
    if shapes := node.attrs.get("output_shapes"):
        attrs["output_shapes"] = _pick(shapes, results) if len(shapes) > max(results) else []
    references = [sweep.work.define(function) for function in functions]
    new = bodies.with_bodies(node, references, _pick(node.inputs, inputs), **attrs)
    new = replace(new, controls=distinct(sweep.waits(node, *dropped)))
    sweep.put(new)
    sweep.aliases.update(
        (Port(node.name, old), Port(node.name, i)) for i, old in enumerate(results)
    )
