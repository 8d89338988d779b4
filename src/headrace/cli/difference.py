"""Finds the node of a call where the error first grows beyond what its inputs explain."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace.cli.comparison import compare, is_inexact, scale_of, tolerances
from headrace.cli.oracle import Oracle
from headrace.dtypes import Array
from headrace.errors import Error
from headrace.graph.control_flow import ENTER, EXIT, MERGE, SWITCH
from headrace.graph.model import ARGUMENT, Node, Port
from headrace.graph.passes.calls import callee_of, is_call
from headrace.graph.passes.prune import extract
from headrace.graph.traversal import predecessors, topological_order
from headrace.invocation.request import Invocation
from headrace.invocation.source import Source
from headrace.model import Model
from headrace.runtime.model_source import ModelSource

_MAX_DEPTH = 16
_MAX_SUSPECTS = 100
_CANCELLING = 0.01  # of its inputs' scale, below which a node's output is noise around zero

_STEPS = re.compile(
    "Arg(Max|Min)|(Approx|In)?TopK.*|Floor.*|Ceil|Round|Rint|Sign|Cast|.*Equal|Greater|Less"
    "|Bucketize|.*Bound|.*Quant.*|.*NonMaxSuppression.*|Unique.*|.*Argmax|.*Multinomial|CTC.*Decoder"
)
"""The ops whose result may jump where their input hardly moves."""

_TIE = (
    "This is a tie that rounding decided: its inputs agree to rounding, "
    "and on TensorFlow's inputs it gives TensorFlow's answer."
)
_MAGNIFIED = "On TensorFlow's inputs it gives TensorFlow's answer, so it only magnifies rounding."


@dataclass(frozen=True)
class Culprit:
    node: str
    """With the names of the calls around it in front."""
    op: str
    function: str | None
    problem: str
    note: str | None


def first_difference(source: Source, entry: Invocation, tolerance: float | None) -> Culprit | None:
    """Fetches every tensor from both sides. If a call is first to differ, opens it and repeats."""
    calls: list[str] = []
    found: Culprit | None = None
    for _ in range(_MAX_DEPTH):
        try:
            pair = _Pair(source, entry)  # afresh, because a run may change variables
            for name in calls:
                pair.open(name)
            difference = pair.first_difference(tolerance)
        except Error as error:
            if found is None:
                raise
            return replace(found, note=f"Its body could not be compared: {error}")
        if difference is None:
            note = "No node in it differs when all are fetched, so look at how they were fused."
            return found and replace(found, note=note)
        node, problem, remark = difference
        found = Culprit(node.name, node.op, pair.function, problem, remark)
        if not is_call(node, pair.graph.library):
            break
        calls.append(node.name)
    return found


def _unseeded(node: Node) -> str | None:
    if node.attrs.get("seed") == 0 and node.attrs.get("seed2") == 0:
        return "It draws random numbers without a seed, so no two runs agree."
    return None


class _Pair:
    """One model in headrace and in TensorFlow, and the nodes that are being looked at."""

    def __init__(self, source: Source, entry: Invocation) -> None:
        file = source.read()
        self._model = Model(ModelSource.of(file), source.settings())
        self._oracle = Oracle(file, entry.feeds())
        self._feeds = {str(port): x for port, x in entry.feeds().items()}
        self._fed, self.graph = list(entry.feeds()), file.graph
        self._seen = set[str]()
        """The tensors around the calls that have been opened."""
        self.function: str | None = None
        order = topological_order(entry.function)
        self._nodes = [self.graph.nodes[node.name] for node in order if node.op != ARGUMENT]

    def open(self, name: str) -> None:
        """Copy the body of a call into both graphs, where its tensors can be fetched."""
        call = self.graph.nodes[name]
        for port in call.inputs:
            self._seen |= {str(port)} & {*self._oracle.plain_outputs(port.node)}
        body = callee_of(call, self.graph.library)
        arguments = dict(zip(body.arguments, call.inputs))
        inner = [node for node in topological_order(body) if node.op != ARGUMENT]
        scope = name
        while any(other.startswith(f"{scope}/") for other in self.graph.nodes):
            scope += "_body"

        def copy(node: Node) -> Node:
            inputs = (arguments.get(n) or Port(f"{scope}/{n}", i) for n, i in node.inputs)
            waits = tuple(f"{scope}/{n}" for n in node.controls if n not in arguments)
            return Node(f"{scope}/{node.name}", node.op, tuple(inputs), waits, node.attrs)

        copies = {node.name: copy(node) for node in inner}
        self._oracle.add_copies(body.name, copies)
        self.graph.nodes.update((node.name, node) for node in copies.values())
        self.function, self._nodes = body.name, list(copies.values())

    def first_difference(self, tolerance: float | None) -> tuple[Node, str, str | None] | None:
        """The first node that differs even on TensorFlow's inputs, or else the first at all."""
        outputs = {
            node.name: [
                name
                for name in self._oracle.plain_outputs(node.name)
                if name not in self._feeds and _is_meaningful(node, name)
            ]
            for node in _unconditional(self._nodes)
        }
        names = [name for each in outputs.values() for name in each]
        fed = {str(port) for node in outputs for port in self.graph.nodes[node].inputs}
        names += sorted((fed & self._seen) - {*names})
        ours, theirs = (
            dict(zip(names, x.run(names, self._feeds))) for x in (self._model, self._oracle)
        )
        limits = tolerances(extract(self.graph, self._fed, [], list(outputs)), self.graph.library)
        excused = []
        for node in map(self.graph.nodes.__getitem__, outputs):
            own, limit = outputs[node.name], limits[node.name] if tolerance is None else tolerance
            inputs = {name: theirs[name] for name in map(str, node.inputs) if name in theirs}
            if not _problem([*map(ours.get, own)], [*map(theirs.get, own)], limit, {}):
                continue
            moved = {k: x for k, x in inputs.items() if not np.array_equal(x, ours[k])}
            again = self._model.run(own, self._feeds | moved) if moved else [*map(ours.get, own)]
            if problem := _problem(again, [*map(theirs.get, own)], limit, inputs):
                return node, problem, _unseeded(node)
            problem = _problem([*map(ours.get, own)], [*map(theirs.get, own)], limit, {})
            excused.append((node, problem, _TIE if _STEPS.fullmatch(node.op) else _MAGNIFIED))
            if len(excused) == _MAX_SUSPECTS:
                break
        return next((x for x in excused if x[2] is _TIE), excused[0] if excused else None)


def _problem(ours: list[Any], theirs: list[Any], tolerance: float, inputs: dict[str, Array]) -> str:
    scale = _CANCELLING * max((scale_of(x) for x in inputs.values() if is_inexact(x)), default=0)
    problems = (compare(*pair, tolerance, scale).problem for pair in zip(ours, theirs))
    return next(filter(None, problems), "")


def _is_meaningful(node: Node, tensor: str) -> bool:
    """A batch norm's later outputs are scratch space, whose values TensorFlow does not define."""
    has_scratch = "FusedBatchNorm" in node.op and "Grad" not in node.op
    return not has_scratch or tensor.endswith(":0")


def _unconditional(nodes: Sequence[Node]) -> Iterable[Node]:
    """Those outside TF1 branches and loops, where no tensor can be fetched."""
    depths: dict[str, int] = {}
    ops = {node.name: node.op for node in nodes}
    for node in nodes:
        sources = predecessors(node)
        depth = max((depths.get(name, 0) for name in sources), default=0)
        if node.op in SWITCH or node.op in ENTER:
            depth += 1
        elif node.op in EXIT:
            depth -= 2  # its loop's Enter and Switch
        elif node.op in MERGE and not any(ops.get(name) in ENTER for name in sources):
            depth -= 1
        depths[node.name] = max(depth, 0)
        if depth <= 0:
            yield node
