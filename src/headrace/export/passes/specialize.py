"""Optimise the bodies of calls, loops and branches, for the constants and shapes that they get."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from headrace.dtypes import Array
from headrace.errors import MODEL_ERRORS
from headrace.formats.saved_model.library import hashable
from headrace.graph.model import Function, FunctionRef, Node, Port
from headrace.graph.passes import bodies
from headrace.graph.traversal import as_called_by_name, pruned
from headrace.ir.sizes import Sym
from headrace.optimize.inference import Fact, is_splat
from headrace.optimize.scope import Scope, Workspace
from headrace.optimize.sweep import Sweep

MAX_DEPTH = 24
_MAX_COPIED_ELEMENTS = 256


def open_bodies(node: Node, work: Workspace) -> list[Function] | None:
    """The node's functions, or None unless all of them may be rewritten."""
    if node.op not in bodies.WITH_BODIES or not work.behaviours.of(node).is_valid:
        return None
    references = bodies.references(node)
    if node.attrs.get("_XlaMustCompile") or any(work.is_sealed(f.name) for f in references):
        return None
    count = len(node.inputs) - bodies.first_argument(node)
    results = [len(work.behaviours.of(node).outputs)] * len(references)
    if node.op in bodies.LOOPS:
        results[0] = 1
    try:
        functions = [work.library.instantiate(reference) for reference in references]
        for function, expected in zip(functions, results):
            if (len(function.arguments), len(function.results)) != (count, expected):
                return None
            # Run whole, a body also runs the stateful nodes that no result needs.
            is_plain = as_called_by_name(function, work.library) is function
            if not is_plain and bodies.runs_whole(node):
                return None
    except MODEL_ERRORS:
        return None
    return [pruned(function) for function in functions]


def sites(function: Function, work: Workspace) -> Counter[str]:
    """How many of its nodes run each function."""
    if not work.has(function, bodies.WITH_BODIES):
        return Counter()
    users = (node for node in function.nodes.values() if node.op in bodies.WITH_BODIES)
    valid = (node for node in users if work.behaviours.of(node).is_valid)
    return Counter(f.name for node in valid for f in bodies.references(node))


def is_only_site(node: Node, counts: Counter[str]) -> bool:
    """A shared function is not copied for each of its sites."""
    return all(counts[reference.name] <= 1 for reference in bodies.references(node))


def is_guarded_call(sweep: Sweep, node: Node) -> bool:
    """In TensorFlow, only its arguments tie such a body to the TF1 loop or branch around it."""
    return node.op in bodies.CALLS and sweep.is_guarded(node.name)


def specialize_bodies(function: Function, scope: Scope) -> Function:
    if scope.depth >= MAX_DEPTH:
        return function
    counts = sites(function, scope.work)
    return Sweep(function, scope).run(
        lambda sweep, node: _specialize(sweep, node, is_only_site(node, counts)), bodies.WITH_BODIES
    )


def known_arguments(sweep: Sweep, node: Node, functions: list[Function]) -> dict[int, Port]:
    """The arguments that are the node's inputs on every run of its functions."""
    ports = dict(enumerate(node.inputs[bodies.first_argument(node) :]))
    steady = bodies.invariants(functions[-1]) if node.op in bodies.LOOPS else ports
    return {i: ports[i] for i in sorted(steady) if not sweep.is_reference(ports[i])}


def _specialize(sweep: Sweep, node: Node, is_private: bool) -> None:
    if is_guarded_call(sweep, node) or (functions := open_bodies(node, sweep.work)) is None:
        return
    known = known_arguments(sweep, node, functions) if is_private else {}
    reads = [bodies.read_arguments(function) for function in functions]
    old, new = bodies.references(node), list[FunctionRef]()
    for index, (reference, function) in enumerate(zip(old, functions)):
        values: dict[int, Array] = {}
        shapes: dict[str, Fact] = {}
        for position in sorted(reads[index].intersection(known)):
            port = known[position]
            fact = sweep.shapes[port]
            is_last_use = sweep.uses[port] == 1 and sum(position in each for each in reads) == 1
            is_last_use &= sweep.nodes[port.node].op == "Const"
            if fact.value is not None and (is_last_use or _is_slight(fact.value)):
                values[position] = fact.value
            elif fact.shape is not None:
                shape = tuple(None if isinstance(size, Sym) else size for size in fact.shape)
                shapes[function.arguments[position]] = Fact(shape)
        is_body = node.op in bodies.LOOPS and index == 1
        new.append(_optimised(sweep.scope, reference, function, values, shapes, is_body))
    if any(a.name != b.name for a, b in zip(old, new)):
        sweep.put(bodies.with_bodies(node, new))


def _is_slight(value: Array) -> bool:
    return value.size <= _MAX_COPIED_ELEMENTS or (is_splat(value) and value.nbytes <= 1 << 20)


def _optimised(
    outer: Scope,
    reference: FunctionRef,
    function: Function,
    values: dict[int, Array],
    shapes: dict[str, Fact],
    is_body: bool,
) -> FunctionRef:
    work = outer.work
    known = tuple((name, fact.shape) for name, fact in shapes.items())
    bound = tuple((i, hashable(x) if _is_slight(x) else id(x)) for i, x in values.items())
    key: Hashable = hashable(reference), known, bound, is_body
    if key not in work.specialised:
        work.specialised[key] = reference, values  # which is what a recursion will find
        start = pruned(bodies.with_constants(function, values, is_body)) if values else function
        result = work.optimize(start, Scope(work, arguments=shapes, depth=outer.depth + 1))
        if result is not function:
            defined = work.define(result)
            work.specialised[key] = defined, values
            work.specialised[hashable(defined), known, (), is_body] = defined, None
    return work.specialised[key][0]
