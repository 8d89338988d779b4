"""Shapes and values of a function's tensors, worked out when a pass first asks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from headrace.errors import MODEL_ERRORS
from headrace.graph.model import ARGUMENT, PLACEHOLDERS, Node, Port
from headrace.ir import sizes
from headrace.optimize.behaviour import COPIES
from headrace.optimize.inference import UNKNOWN, Fact, Outcome
from headrace.optimize.scope import Scope

# These ops fail on any other rank, so their results have a rank even where their inputs have none.
_INPUT_RANKS = {
    "MatMul": (2, 2),
    "Conv2D": (4, 4),
    "DepthwiseConv2dNative": (4, 4),
    "Conv3D": (5, 5),
    "MaxPool": (4,),
    "AvgPool": (4,),
    "DepthToSpace": (4,),
    "SpaceToDepth": (4,),
    "ResizeBilinear": (4,),
    "ResizeNearestNeighbor": (4,),
}
_REDUCTIONS = frozenset({"Sum", "Mean", "Prod", "Max", "Min", "All", "Any"})
_TOTAL = frozenset(
    {"Abs", "Neg", "Square", "Sqrt", "Rsqrt", "Exp", "Log", "Tanh", "Sigmoid", "Relu", "Relu6"}
    | {"Floor", "Ceil", "Sign", "LogicalNot", "Cast", "Shape", "Rank", "Size", "NoOp"}
)
"""They take any shape and any value."""
_TOTAL_WITH_A_SCALAR = frozenset(
    {"Add", "AddV2", "Sub", "Mul", "Maximum", "Minimum", "LogicalAnd", "LogicalOr"}
    | {"Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"}
)


class Shapes:
    def __init__(self, nodes: Mapping[str, Node], scope: Scope) -> None:
        self._nodes, self._scope = nodes, scope
        self._outcomes: dict[str, Outcome] = {}
        self._assumed: dict[Port, Fact] = {}
        self._symbols = 0

    def __getitem__(self, port: Port) -> Fact:
        if port in self._assumed:
            return self._assumed[port]
        outputs = self.outcome(port.node).outputs
        return outputs[port.output] if port.output < len(outputs) else UNKNOWN

    def assume_rank(self, port: Port, rank: int) -> None:
        """Cut the function at `port`. Call it before anything is asked."""
        self._assumed[port] = self._with_symbols(Fact((None,) * rank))

    def forget(self, name: str) -> None:
        """The node was replaced by one with the same values, of which more may be known."""
        self._outcomes.pop(name, None)

    def can_fail(self, name: str) -> bool:
        """Also true of a node that has an effect."""
        return self.outcome(name).can_fail

    def outcome(self, name: str) -> Outcome:
        pending = [name]
        while pending:
            if pending[-1] in self._outcomes:
                pending.pop()
                continue
            node = self._nodes[pending[-1]]
            ports = self._ports_that_matter(node)
            missing = [
                p.node for p in ports if p.node not in self._outcomes and p not in self._assumed
            ]
            if missing:
                pending += missing
            else:
                self._outcomes[node.name] = self.predict(node)
        return self._outcomes[name]

    def _ports_that_matter(self, node: Node) -> Sequence[Port]:
        if node.name in self._scope.fed or not node.inputs:
            return ()
        behaviour = self._scope.work.behaviours.of(node)
        if not behaviour.is_valid:
            return ()
        if node.op == "Merge":
            sources = (self._nodes.get(port.node) for port in node.inputs)
            return node.inputs if all(n and n.op != "NextIteration" for n in sources) else ()
        if node.op == "Enter":
            return node.inputs if node.attrs["is_constant"] else ()
        return node.inputs if behaviour.kernel or node.op in COPIES or node.op == "Switch" else ()

    def predict(self, node: Node) -> Outcome:
        """For any node whose inputs are in the function."""
        outcome = self._infer(node, [self[port] for port in self._ports_that_matter(node)])
        if any(size is None for fact in outcome.outputs for size in fact.shape or ()):
            return replace(outcome, outputs=[self._with_symbols(x) for x in outcome.outputs])
        return outcome

    def _infer(self, node: Node, inputs: list[Fact]) -> Outcome:
        op, work = node.op, self._scope.work
        if op == ARGUMENT:
            return Outcome([self._scope.arguments.get(node.name, UNKNOWN)], can_fail=False)
        behaviour = work.behaviours.of(node)
        if not behaviour.is_valid:
            return Outcome()
        if op in PLACEHOLDERS or (op == "PlaceholderWithDefault" and node.name in self._scope.fed):
            return Outcome([Fact(node.attrs["shape"])])
        if node.name in self._scope.fed or len(inputs) != len(node.inputs):
            return Outcome()
        if op == "Const":
            return _constant(node)
        if op in COPIES or op == "Enter":
            source = self._nodes[node.inputs[0].node]
            return Outcome(inputs, op == "Enter" or work.behaviours.of(source).gives_reference)
        if op == "Switch":
            return Outcome([inputs[0]] * 2, can_fail=inputs[1].shape != ())
        if op == "Merge":
            return Outcome([_common(inputs), Fact(())], can_fail=False)
        if behaviour.kernel is None:
            return Outcome()
        if any(fact.shape is None for fact in inputs):
            return self._without_ranks(node, inputs)
        return work.inference.outcome(behaviour, inputs)

    def _without_ranks(self, node: Node, inputs: list[Fact]) -> Outcome:
        behaviours = self._scope.work.behaviours
        if ranks := _INPUT_RANKS.get(node.op):
            for position, rank in enumerate(ranks):
                if inputs[position].shape is None:
                    inputs[position] = self._with_symbols(Fact((None,) * rank))
            return Outcome(self._scope.work.inference.outcome(behaviours.of(node), inputs).outputs)
        if node.op in _REDUCTIONS and not node.attrs["keep_dims"] and self._names_all_axes(node):
            return Outcome([Fact(())])
        has_scalar = node.op in _TOTAL_WITH_A_SCALAR and any(x.shape == () for x in inputs)
        # Reading a variable that was never initialised fails, whatever op does it.
        reads = any(behaviours.of(self._nodes[p.node]).gives_reference for p in node.inputs)
        outputs = {"Rank": [Fact(())], "Size": [Fact(())], "Shape": [Fact((None,))]}.get(node.op)
        return Outcome(outputs or (), reads or not (has_scalar or node.op in _TOTAL))

    def _names_all_axes(self, node: Node) -> bool:
        """As `tf.reduce_sum(x)` does for an unknown rank: by Range(0, Rank(x), 1)."""
        axes, fed = self._nodes[node.inputs[1].node], self._scope.fed
        if axes.op != "Range" or len(axes.inputs) != 3 or axes.name in fed:
            return False
        start, limit, step = axes.inputs
        rank = self._nodes[limit.node]
        is_rank = rank.op == "Rank" and rank.inputs == node.inputs[:1] and rank.name not in fed
        return is_rank and [str(self[port].value) for port in (start, step)] == ["0", "1"]

    def _with_symbols(self, fact: Fact) -> Fact:
        if fact.shape is None or not any(size is None for size in fact.shape):
            return fact
        inference, first = self._scope.work.inference, self._symbols
        self._symbols += len(fact.shape)
        numbered = enumerate(fact.shape, first)
        return Fact(tuple(inference.symbol(i) if size is None else size for i, size in numbered))


def _constant(node: Node) -> Outcome:
    try:
        value = node.attrs["value"]
    except MODEL_ERRORS:
        return Outcome()
    return Outcome([Fact.of(value)], False) if value.dtype == node.attrs["dtype"] else Outcome()


def _common(facts: list[Fact]) -> Fact:
    shapes = [fact.shape for fact in facts if fact.shape is not None]
    if len(shapes) < len(facts) or len(set(map(len, shapes))) > 1:
        return UNKNOWN
    columns = zip(*shapes)
    return Fact(tuple(c[0] if all(sizes.same(c[0], n) for n in c) else None for c in columns))
