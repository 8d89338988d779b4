"""Compares tensors with TensorFlow's, and finds the first node of a call that differs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from headrace import dtypes
from headrace.cli.oracle import Oracle
from headrace.dtypes import Array, DType
from headrace.errors import Error
from headrace.graph.control_flow import ENTER, EXIT, MERGE, SWITCH
from headrace.graph.model import ARGUMENT, Node, Port
from headrace.graph.passes.calls import callee_of, is_call
from headrace.graph.traversal import predecessors, topological_order
from headrace.invocation.request import Invocation
from headrace.invocation.source import Source
from headrace.model import Model
from headrace.runtime.feeds import describe

_TOLERANCE = 1e-4
_TOLERANCE_OF_HALVES = {"float16": 1e-2, "bfloat16": 5e-2}
_MAX_DEPTH = 16


@dataclass(frozen=True)
class Comparison:
    problem: str | None
    largest_error: float = 0.0
    """Among the elements that are finite on both sides."""


def compare(got: Array, want: Array, tolerance: float | None) -> Comparison:
    if want.dtype.names:  # TensorFlow wraps quantised integers in a record
        want = want[want.dtype.names[0]]
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        types = describe(got.dtype, got.shape), describe(want.dtype, want.shape)
        return Comparison("it is {}, but in TensorFlow {}".format(*types))
    largest, same = 0.0, np.asarray(got == want)
    if dtypes.is_float(got.dtype) or dtypes.is_complex(got.dtype):
        same, largest = _close(got, want, _tolerance(got.dtype) if tolerance is None else tolerance)
    if same.all():
        return Comparison(None, largest)
    at = np.unravel_index(np.argmin(same), same.shape)
    values = f"at {[int(i) for i in at]} it is {got[at]!s:.60}, but in TensorFlow {want[at]!s:.60}"
    return Comparison(f"{(~same).sum()} of {same.size} elements differ; {values}", largest)


def _tolerance(dtype: DType) -> float:
    return _TOLERANCE_OF_HALVES.get(dtype.name, _TOLERANCE)


def _close(got: Array, want: Array, tolerance: float) -> tuple[Array, float]:
    wide = np.complex128 if dtypes.is_complex(got.dtype) else np.float64
    got, want = got.astype(wide), want.astype(wide)
    with np.errstate(all="ignore"):
        finite = np.isfinite(got) & np.isfinite(want)
        # A sum of large terms is only as exact as they are. The median is that scale, and unlike
        # the mean it is not swamped by a few masks of -1e9.
        sizes = np.abs(want[finite & (want != 0)])
        scale = float(np.median(sizes)) if sizes.size else 0.0
        same = np.asarray(np.isclose(got, want, tolerance, tolerance * scale, equal_nan=True))
        largest = np.abs(got[finite] - want[finite]).max(initial=0)
    return same, float(min(largest, np.finfo(np.float64).max))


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
        node, problem = difference
        found = Culprit(node.name, node.op, pair.function, problem, _note(node))
        if not is_call(node, pair.graph.library):
            break
        calls.append(node.name)
    return found


def _note(node: Node) -> str | None:
    if node.attrs.get("seed") == 0 and node.attrs.get("seed2") == 0:
        return "It draws random numbers without a seed, so no two runs agree."
    return None


class _Pair:
    """One model in headrace and in TensorFlow, and the nodes that are being looked at."""

    def __init__(self, source: Source, entry: Invocation) -> None:
        file = source.read()
        self._model, self._oracle = Model(file, source.settings()), Oracle(file, entry.feeds())
        self._feeds = {str(port): x for port, x in entry.feeds().items()}
        self.graph = file.graph
        self.function: str | None = None
        order = topological_order(entry.function)
        self._nodes = [self.graph.nodes[node.name] for node in order if node.op != ARGUMENT]

    def open(self, name: str) -> None:
        """Copy the body of a call into both graphs, where its tensors can be fetched."""
        call = self.graph.nodes[name]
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

    def first_difference(self, tolerance: float | None) -> tuple[Node, str] | None:
        tensors = [
            (node, name)
            for node in _unconditional(self._nodes)
            for name in self._oracle.plain_outputs(node.name)
            if name not in self._feeds and _is_meaningful(node, name)
        ]
        names = [name for _, name in tensors]
        ours, theirs = self._model.run(names, self._feeds), self._oracle.run(names, self._feeds)
        for (node, _), got, want in zip(tensors, ours, theirs):
            if problem := compare(got, want, tolerance).problem:
                return node, problem
        return None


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
