"""Makes a function ready to run: calls inlined, control flow structured, a step for each node."""

from __future__ import annotations

import functools

from headrace.graph.control_flow import FRAMES, has_dataflow_ops
from headrace.graph.expansion import require_modest_expansion
from headrace.graph.model import Function, Graph, Node
from headrace.graph.passes.calls import is_call, normalised
from headrace.graph.passes.inline import inline_calls
from headrace.graph.traversal import called_functions, reachable_nodes
from headrace.ops.context import Context, Host
from headrace.ops.kernel import Kernel, unsupported
from headrace.ops.registry import definitions
from headrace.ops.schedule import Schedule, Step
from headrace.optimize.ahead import AheadOfCompiler
from headrace.runtime.custom_step import CustomStep
from headrace.runtime.steps import FramesStep, UnsupportedStep


class Scheduler:
    def __init__(self, host: Host, graph: Graph) -> None:
        self._host, self.graph = host, graph
        self._reached_ops: dict[Function, set[str]] = {}
        self._measured: set[Function] = set()
        self._ahead_of_compiler = AheadOfCompiler(graph)

    def schedule(self, function: Function) -> Schedule:
        library = self.graph.library
        require_modest_expansion(function, library, self._measured)
        flat = inline_calls(function, library, self._stays_a_call)
        if is_restructured := has_dataflow_ops(flat):
            from headrace.graph.passes.functionalize import functionalize  # TF1 graphs only

            flat = functionalize(flat, library)
        flat = self._ahead_of_compiler(flat)
        schedule = Schedule(flat, functools.partial(self.step, flat))
        schedule.is_restructured = is_restructured
        return schedule

    def _stays_a_call(self, callee: Function, call_sites: int) -> bool:
        """A shared callee is lowered once, unless its caller's program may have to end in it."""
        known = definitions()
        return call_sites > 1 and all(
            op not in known or any(not x.on_host or x.shapes for x in known[op])
            for op in self.ops_reached_by(callee)
        )

    def ops_reached_by(self, function: Function) -> set[str]:
        if function not in self._reached_ops:
            reached = reachable_nodes(function, self.graph.library)
            self._reached_ops[function] = {node.op for _, node in reached}
        return self._reached_ops[function]

    def step(self, function: Function, node: Node) -> Step:
        library = self.graph.library
        if is_call(node, library):
            node = normalised(node, function.nodes, library)
        is_known = node.op == FRAMES or not unsupported(node.op, node.attrs)
        outputs = 0 if is_known else _outputs_used(function, node)
        return self.build(Context(self._host, node, function.name), outputs)

    def build(self, context: Context, outputs: int) -> Step:
        """`outputs` counts those of an op that has no definition."""
        node, library = context.node, self.graph.library
        step: Step
        if node.op == FRAMES:
            body = library.instantiate(node.attrs["body"])
            step = FramesStep(context, functools.partial(self.step, body))
        elif unsupported(node.op, node.attrs):
            if custom := library.registered_ops.get(node.op):
                return CustomStep(context, custom, library.find_op(node.op))
            return UnsupportedStep(context, outputs)
        else:
            step = Kernel(context, self.graph.producer)
        if not step.is_pure:
            callees = (library.instantiate(f) for f in called_functions(node, library))
            ops = {op for callee in callees for op in self.ops_reached_by(callee)}
            step.writes |= any(d.writes for op in ops for d in definitions().get(op, ()))
        return step


def _outputs_used(function: Function, node: Node) -> int:
    ports = [*function.results, *(port for n in function.nodes.values() for port in n.inputs)]
    return 1 + max((port.output for port in ports if port.node == node.name), default=0)
