"""Normalises function calls, and chooses which to inline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

from headrace.graph.components import strongly_connected_components
from headrace.graph.control_flow import CALLS
from headrace.graph.model import Function, FunctionRef, Library, Node
from headrace.graph.passes.editing import port_dtype, required_attr
from headrace.graph.traversal import as_called_by_name, called_functions, topological_order

CALL = "StatefulPartitionedCall"

# Remembered, or each level of a recursion would define, and so compile, a function of its own.
_by_name_variants: WeakKeyDictionary[Function, FunctionRef] = WeakKeyDictionary()


def is_call(node: Node, library: Library) -> bool:
    return node.op in CALLS or node.op in library


def normalised(node: Node, nodes: Mapping[str, Node], library: Library) -> Node:
    """Any call as a `CALL` node that does the same. `nodes` holds the producers of its inputs."""
    if node.op not in library:
        return Node(node.name, CALL, node.inputs, node.controls, node.attrs)
    reference = _callee_by_name(node, library)
    callee = library.instantiate(reference)
    attrs = {
        "f": reference,
        "Tin": [port_dtype(nodes, port) for port in node.inputs],
        "Tout": [port_dtype(callee.nodes, port) for port in callee.results],
        "config": "",
        "config_proto": "",
        "executor_type": "",
    }
    if signature := library.find_op(node.op):  # it knows the types of arguments too
        attrs["Tin"] = signature.input_dtypes(node.attrs)
        attrs["Tout"] = signature.output_dtypes(node.attrs)
    return Node(node.name, CALL, node.inputs, node.controls, attrs)


def _callee_by_name(node: Node, library: Library) -> FunctionRef:
    reference = FunctionRef(node.op, node.attrs)
    function = library.instantiate(reference)
    if function not in _by_name_variants:
        variant = as_called_by_name(function, library)
        _by_name_variants[function] = reference if variant is function else library.define(variant)
    return _by_name_variants[function]


def callee_of(node: Node, library: Library) -> Function:
    by_name = node.op in library
    return library.instantiate(
        _callee_by_name(node, library) if by_name else required_attr(node, "f")
    )


def functions_to_inline(
    function: Function, library: Library, keep: Callable[[Function, int], bool]
) -> set[Function]:
    """Those that are not recursive and that `keep` lets go.

    `keep` is asked once for each, callers first, with the number of copies that inlining would
    make. So a tower of functions that each call the next one twice cannot grow unnoticed.
    """
    calls: dict[Function, list[Function]] = {}
    uses: dict[Function, list[Function]] = {}

    def used_by(caller: Function) -> list[Function]:
        calls[caller], uses[caller] = [], []
        for node in topological_order(caller):
            if is_call(node, library):
                calls[caller].append(callee_of(node, library))
            else:  # a recursion needs a branch to end it, so it passes through an If or a Case
                references = called_functions(node, library)
                uses[caller] += [library.instantiate(f) for f in references if f.name in library]
        uses[caller] += calls[caller]
        return uses[caller]

    components = strongly_connected_components([function], used_by)
    sites = Counter(calls[function])
    chosen = set()
    for callee, *others in reversed(components):
        if sites[callee] and not others and callee not in uses[callee]:
            if keep(callee, sites[callee]):
                continue
            chosen.add(callee)
            for inner in calls[callee]:
                sites[inner] += sites[callee]
    return chosen
