"""Applies the rules to a function's nodes, and gathers those that have none into loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from headrace.graph import op_table
from headrace.graph.model import ARGUMENT, Function, Library, Node, Port
from headrace.graph.passes.inline import inline_calls
from headrace.graph.traversal import ancestors, predecessors, topological_order
from headrace.vectorizer import families, registry
from headrace.vectorizer.batch import Batch
from headrace.vectorizer.effects import draws, draws_by_seed
from headrace.vectorizer.emitter import output_dtypes
from headrace.vectorizer.fallback import row_by_row
from headrace.vectorizer.idioms import without_idioms
from headrace.vectorizer.uniformity import uniform_ports
from headrace.vectorizer.values import Declined, Fallback, Tensor, Value, declared_shape, is_opaque

_MAX_RANK = 4
"""Of a row. Many of TensorFlow's kernels stop at five axes."""

_TRIVIAL = frozenset({"Identity", "NoOp"})


def flattened(function: Function, library: Library) -> Function:
    return without_idioms(inline_calls(function, library, lambda callee, sites: False))


def convert(
    b: Batch, function: Function, arguments: Sequence[Value], uniform_results: Sequence[int] = ()
) -> list[Value]:
    """Add a flattened function to `b`. The caller vouches for the shapes of `uniform_results`."""
    outer = b.scope, b.controls, b.used_outputs, b.uniform_outputs
    try:
        return _Conversion(b, function, arguments, uniform_results).run()
    finally:
        b.scope, b.controls, b.used_outputs, b.uniform_outputs = outer


class _Conversion:
    def __init__(
        self, b: Batch, function: Function, arguments: Sequence[Value], promised: Sequence[int]
    ) -> None:
        self._b, self._function, self._entry = b, function, b.controls
        self._values = {
            Port(name): x for name, x in zip(function.arguments, arguments, strict=True)
        }
        self._uniform = uniform_ports(function, (function.results[i] for i in promised))
        self._pending = [node for node in topological_order(function) if node.op != ARGUMENT]
        for node in self._pending:
            if opdef := op_table.find(node.op):
                opdef.check_input_count(node)
        self._awaited = {*function.control_results, *(n for x in self._pending for n in x.controls)}
        self._used: dict[str, set[int]] = defaultdict(set)
        for port in self._ports_still_needed():
            self._used[port.node].add(port.output)
        self._done: dict[str, tuple[str, ...]] = dict.fromkeys(function.arguments, ())
        """For each node that is converted, the new nodes that a control edge from it waits for."""
        self._loop: dict[str, Node] = {}
        """The nodes of the next MapDefun."""

    def run(self) -> list[Value]:
        while self._pending or self._loop:
            waiting = [node for node in self._pending if not self._place(node)]
            is_stuck = len(waiting) == len(self._pending)
            self._pending = waiting
            if is_stuck and not self._widen_loop():
                self._close_loop()
        return [self._values[port] for port in self._function.results]

    def _ports_still_needed(self) -> list[Port]:
        inputs = (port for node in self._pending for port in node.inputs)
        return list(dict.fromkeys([*inputs, *self._function.results]))

    def _is_ready(self, node: Node) -> bool:
        return all(name in self._done or name in self._loop for name in predecessors(node))

    def _is_confined(self, port: Port) -> bool:
        """Whether it is made in the loop, and its rows cannot be stacked to leave it."""
        return port.node in self._loop and (
            port not in self._uniform
            or is_opaque(output_dtypes(self._loop[port.node])[port.output])
        )

    def _place(self, node: Node) -> bool:
        """False if it has to wait for the loop to end."""
        if not self._is_ready(node):
            return False
        if any(map(self._is_confined, node.inputs)):
            self._loop[node.name] = node
        elif any(name in self._loop for name in predecessors(node)):
            if node.op in registry.RULES or not any(p.node in self._loop for p in node.inputs):
                return False
            self._fall_back(node, "there is no rule for this op")
        else:
            b = self._b
            before = len(b.must_run), len(b.fallbacks), b.rules_applied
            try:
                self._convert(node)
            except Declined as reason:
                del b.must_run[before[0] :], b.fallbacks[before[1] :]
                b.rules_applied = before[2]
                self._fall_back(node, str(reason))
        return True

    def _fall_back(self, node: Node, reason: str) -> None:
        self._loop[node.name] = node
        self._b.fallbacks.append(Fallback(node.name, node.op, reason))

    def _enter(self, nodes: Sequence[Node]) -> None:
        waits = (new for x in nodes for name in x.controls for new in self._done.get(name, ()))
        self._b.scope, self._b.controls = nodes[0].name, (*self._entry, *dict.fromkeys(waits))

    def _convert(self, node: Node) -> None:
        b, inputs = self._b, [self._values[port] for port in node.inputs]
        self._enter([node])
        checks_before = len(b.must_run)
        if any(x.is_stacked for x in inputs) or draws(node, b.library):
            outputs = self._by_rule(node, inputs)
            b.rules_applied += node.op not in _TRIVIAL
        else:
            tensors = b.copy(node, *inputs)
            outputs = [Value(x, declared_shape(node, i), False) for i, x in enumerate(tensors)]
            if not outputs:
                b.keep_last()
        for i, x in enumerate(outputs):
            if x.shape is None and node.op == "Identity":  # inlining adds some, with no shape
                x = replace(x, shape=inputs[0].shape)
            self._values[Port(node.name, i)] = x
        if node.name in self._awaited:
            made = (b.nodes[x.tensor.port.node] for x in outputs)
            b.must_run += [new.name for new in made if new.op not in (ARGUMENT, "Const")]
        self._done[node.name] = tuple(b.must_run[checks_before:])

    def _by_rule(self, node: Node, inputs: list[Value]) -> list[Value]:
        b, is_ragged = self._b, any(x.lengths for x in inputs)
        if draws_by_seed(node, b.library):
            raise Declined("its seed gives each element its numbers in turn")
        rule = (registry.RAGGED_RULES if is_ragged else registry.RULES).get(node.op)
        if rule is None:
            on = " on rows that differ in length" if is_ragged else ""
            raise Declined(f"there is no rule for this op{on}")
        shapes = [declared_shape(node, i) for i in range(len(output_dtypes(node)))]
        rank = max(len(shape or ()) for shape in [*shapes, *(x.shape for x in inputs), ()])
        if rank > _MAX_RANK and node.op not in families.UNARY:
            raise Declined(f"a batch would have {rank + 1} axes")
        # Counting the rows of a tensor at hand keeps that count a size in compiled code.
        dense = (x for x in inputs if x.is_stacked and not x.lengths and not x.dtype.hasobject)
        b.rows = next((x.tensor for x in dense), b.rows)
        b.used_outputs = self._used[node.name]
        b.uniform_outputs = {i for i in b.used_outputs if Port(node.name, i) in self._uniform}
        uniform = b.uniform_outputs
        returned = rule(b, node, *inputs)
        outputs = []
        for i, x in enumerate(returned if isinstance(returned, list) else [returned]):
            if not isinstance(x, Value):
                x = Value(x, shapes[i], True)
            elif shapes[i] is not None:
                x = replace(x, shape=shapes[i])
            outputs.append(_evened(b, x, x.lengths) if x.lengths and i in uniform else x)
        return outputs

    def _widen_loop(self) -> bool:
        """Take in what stands between the loop and a node that needs one of its confined values."""
        needy = [node.name for node in self._pending if any(map(self._is_confined, node.inputs))]
        pending = set(self._pending)
        between = [node for node in ancestors(self._function.nodes, needy) if node in pending]
        self._loop.update((node.name, node) for node in between)
        self._pending = [node for node in self._pending if node.name not in self._loop]
        return bool(between)

    def _close_loop(self) -> None:
        nodes = list(self._loop.values())
        wanted = [port for port in self._ports_still_needed() if port.node in self._loop]
        if any(map(self._is_confined, wanted)):
            raise Declined(
                "a result may differ in shape between elements, or is not a plain tensor"
            )
        self._enter(nodes)
        stacked = row_by_row(
            self._b, self._function.name, nodes, self._values, wanted, self._awaited
        )
        self._values.update(zip(wanted, stacked))
        self._done.update(dict.fromkeys(self._loop, (self._b.must_run[-1],)))
        self._loop = {}


def _evened(b: Batch, x: Value, lengths: Tensor) -> Value:
    """A ragged value whose rows must be equally long, stacked."""
    b.check(b.op("Equal", lengths, b.op("Max", lengths, 0)), "the elements differ in shape")
    shape = b.batch_shape(b.join([-1], b.sizes_from(x.tensor, 1)))
    return Value(b.op("Reshape", x, shape), x.shape, True)
