"""Replace calls by copies of their bodies.

A call is *guarded* if it lies downstream of a Switch or an Enter, so that it may be dead or in a
frame. Its copy must then share that fate as a whole. Any other call needs only its order kept.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from headrace.errors import InvalidArgumentError
from headrace.graph.control_flow import CONTROL_TRIGGER, ENTER, MERGE, SWITCH
from headrace.graph.model import ARGUMENT, Function, Library, Node, Port
from headrace.graph.passes.calls import callee_of, functions_to_inline, is_call, normalised
from headrace.graph.passes.editing import (
    UniqueNames,
    distinct,
    follow,
    guarded_nodes,
    identity,
    no_op,
    port_dtype,
    required_attr,
    rewired,
)
from headrace.graph.traversal import predecessors, pruned, topological_order


def inline_calls(
    function: Function, library: Library, keep: Callable[[Function, int], bool]
) -> Function:
    """Inline calls, and the calls in them, unless `keep(callee, call_sites)` or they recurse.

    The calls that stay become StatefulPartitionedCall nodes. As in TensorFlow, what leads only to
    an ignored argument or an unused output is not computed.
    """
    if not any(is_call(node, library) for node in function.nodes.values()):
        return function
    return _Inliner(function, library, inlined_functions(function, library, keep)).run()


def inlined_functions(
    function: Function, library: Library, keep: Callable[[Function, int], bool]
) -> set[Function]:
    return functions_to_inline(
        function, library, lambda callee, sites: keep(callee, sites) or _needs_own_scope(callee)
    )


def _needs_own_scope(function: Function) -> bool:
    """Whether deadness would leak between the body and its caller without the call between them."""
    order = topological_order(function)
    returned = {port.node for port in function.results}
    if (guarded_nodes(order) - returned).intersection(function.control_results):
        return True
    arguments = set(function.arguments)
    return any(
        node.op == CONTROL_TRIGGER
        or (node.op in MERGE and any(port.node in arguments for port in node.inputs))
        for node in order
    )


@dataclass(frozen=True)
class _Template:
    """What is the same for all copies of a body, among guarded calls or among the others."""

    nodes: list[Node]
    guarded: set[str]
    """The nodes that the body's own control flow guards."""
    entries: set[str]
    """The nodes that must wait for what the call waits for."""
    after_entries: set[str]
    awaited: tuple[str, ...]
    """The nodes that a consumer of any output waits for."""
    complete: set[str]
    """The nodes that come after all of `awaited` as it is."""


def _template(function: Function, library: Library, guarded: bool) -> _Template:
    nodes = [node for node in topological_order(function) if node.op != ARGUMENT]
    awaited = function.control_results
    if guarded:
        awaited += tuple(port.node for port in function.results)
    awaited = distinct(name for name in awaited if function.nodes[name].op != ARGUMENT)

    inner_guarded = guarded_nodes(nodes)
    entries: set[str] = set()
    after_entries: set[str] = set()
    # For each node, a bit for each awaited node that it comes after.
    awaited_before = {name: 1 << bit for bit, name in enumerate(awaited)}
    for node in nodes:
        sources = predecessors(node)
        mask = awaited_before.get(node.name, 0)
        # Parts of an inner call may run ahead of its data inputs, and so may a Merge.
        is_loose_call = is_call(node, library) and not guarded and node.name not in inner_guarded
        for name in node.controls if is_loose_call or node.op in MERGE else sources:
            if name in awaited_before:
                mask = mask | awaited_before[name] if mask else awaited_before[name]
        if mask:
            awaited_before[node.name] = mask
        if is_loose_call:
            entries.add(node.name)
        elif after_entries.isdisjoint(sources):
            if node.op == "Const" and not guarded:
                continue
            entries.add(node.name)
        after_entries.add(node.name)

    everything = (1 << len(awaited)) - 1
    returned = {port.node for port in function.results}
    complete = {name for name in returned if awaited_before.get(name, 0) == everything}
    return _Template(nodes, inner_guarded, entries, after_entries, awaited, complete)


class _Inliner:
    def __init__(self, function: Function, library: Library, chosen: set[Function]) -> None:
        self._function = pruned(function)
        self._library = library
        self._chosen = chosen
        self._nodes = dict(self._function.nodes)
        self._names = UniqueNames(self._nodes)
        self._frame_names = UniqueNames(
            required_attr(node, "frame_name") for node in self._nodes.values() if node.op in ENTER
        )
        self._templates: dict[tuple[Function, bool], _Template] = {}
        self._aliases: dict[Port, Port] = {}
        self._output_counts: dict[str, int] = {}
        guarded = guarded_nodes(self._nodes.values())
        self._pending = [
            (name, name in guarded) for name, node in self._nodes.items() if is_call(node, library)
        ]

    def run(self) -> Function:
        targets = set(self._function.control_results)
        while self._pending:
            name, guarded = self._pending.pop()
            # A control edge from a call waits for its results only in these cases.
            is_strict = guarded or name in targets or self._nodes[name].op in self._library
            callee = callee_of(self._nodes[name], self._library)
            call = self._nodes[name] = normalised(self._nodes[name], self._nodes, self._library)
            if len(call.inputs) != len(callee.arguments):
                raise InvalidArgumentError(
                    f"function {callee.name!r} takes {len(callee.arguments)} arguments, "
                    f"not {len(call.inputs)}"
                ).at_node(call.name, call.op)
            if callee in self._chosen:
                self._expand(call, callee, guarded, is_strict)
        nodes = {
            name: rewired(node, map(self._resolve, node.inputs), node.controls)
            for name, node in self._nodes.items()
        }
        results = tuple(map(self._resolve, self._function.results))
        return pruned(replace(self._function, nodes=nodes, results=results))

    def _resolve(self, port: Port) -> Port:
        port = follow(self._aliases, port)
        if port.node in self._output_counts:
            count = self._output_counts[port.node]
            raise InvalidArgumentError(f"'{port}' is used, but that call has {count} outputs")
        return port

    def _expand(self, call: Node, callee: Function, guarded: bool, is_strict: bool) -> None:
        if (callee, guarded) not in self._templates:
            self._templates[callee, guarded] = _template(callee, self._library, guarded)
        template = self._templates[callee, guarded]
        bound = dict(zip(callee.arguments, call.inputs))
        names = {node.name: self._fresh(call, node.name) for node in template.nodes}
        gate = self._gate(call, guarded)

        def outer_port(port: Port) -> Port:
            return bound.get(port.node) or Port(names[port.node], port.output)

        def outer_controls(inner: Iterable[str]) -> tuple[str, ...]:
            return distinct(names.get(name) or bound[name].node for name in inner)

        for node in template.nodes:
            controls = outer_controls(node.controls)
            if node.name in template.entries:
                controls = distinct(controls + gate)
            inputs = tuple(map(outer_port, node.inputs))
            self._add(Node(names[node.name], node.op, inputs, controls, node.attrs))
            if is_call(node, self._library):
                self._pending.append((names[node.name], guarded or node.name in template.guarded))
        self._rename_frames(call, names.values())

        awaited = outer_controls(template.awaited)
        if len(callee.results) > 1:
            awaited = self._joined(call, "effects", awaited)
        for index, result in enumerate(callee.results):
            port = outer_port(result)
            waits = () if result.node in template.complete else awaited
            waits += () if result.node in template.after_entries else gate
            if waits:
                dtype = port_dtype({call.name: call}, Port(call.name, index))
                port = Port(self._add(identity(self._fresh(call, "output"), port, dtype, waits)))
            self._aliases[Port(call.name, index)] = port
        self._output_counts[call.name] = len(callee.results)

        # The call's name lives on for the control edges from it.
        ends = [*callee.control_results, *(port.node for port in callee.results if is_strict)]
        waits = () if template.after_entries.intersection(ends) else gate
        self._add(no_op(call.name, outer_controls(ends) + waits))

    def _gate(self, call: Node, guarded: bool) -> tuple[str, ...]:
        """The control inputs for the entries of the body."""
        sources = list(call.controls)
        for port in call.inputs if guarded else ():
            producer = self._nodes[port.node]
            if producer.op in SWITCH:  # a control edge from a Switch is live on both sides
                side = identity(self._fresh(call, "input"), port, port_dtype(self._nodes, port))
                sources.append(self._add(side))
            else:
                sources.append(port.node)
        return self._joined(call, "inputs", distinct(sources))

    def _joined(self, call: Node, label: str, names: tuple[str, ...]) -> tuple[str, ...]:
        """One name that stands for many, so that edges add up and do not multiply."""
        return names if len(names) < 2 else (self._add(no_op(self._fresh(call, label), names)),)

    def _rename_frames(self, call: Node, copied: Iterable[str]) -> None:
        frames: dict[str, str] = {}
        for node in map(self._nodes.__getitem__, copied):
            if node.op in ENTER:
                frame = required_attr(node, "frame_name")
                if frame not in frames:
                    frames[frame] = self._frame_names.claim(f"{call.name}/{frame}")
                self._add(replace(node, attrs={**node.attrs, "frame_name": frames[frame]}))

    def _fresh(self, call: Node, label: str) -> str:
        return self._names.claim(f"{call.name}/{label}")

    def _add(self, node: Node) -> str:
        self._nodes[node.name] = node
        return node.name
