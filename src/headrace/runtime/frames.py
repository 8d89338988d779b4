"""Run TF1 frames that have no structured form, by the rules of TensorFlow's executor."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from headrace.errors import InvalidArgumentError
from headrace.graph.control_flow import (
    CONTROL_TRIGGER,
    ENTER,
    EXIT,
    LOOP_COND,
    MERGE,
    NEXT_ITERATION,
    SWITCH,
)
from headrace.graph.dead import DEAD
from headrace.graph.model import ARGUMENT, Function, Node
from headrace.graph.traversal import topological_order

RunNode = Callable[[Node, list[Any]], list[Any]]
Outputs = list[Any] | None
"""None for a dead node."""

_CONTROL = -1
_FORWARDING = ENTER | EXIT | NEXT_ITERATION | {LOOP_COND, CONTROL_TRIGGER}


def run_frames(body: Function, arguments: list[Any], run_node: RunNode) -> list[Any]:
    """The results of `body`. Arguments and results may be DEAD; a result that never comes is.

    `run_node` runs each live node that is not control flow.
    """
    if body not in _wirings:
        _wirings[body] = _Wiring(body)
    return _Executor(_wirings[body], run_node).run(arguments)


class _Wiring:
    """The edges of a body, from their sources."""

    def __init__(self, body: Function) -> None:
        order = topological_order(body)
        self.arguments = [body.nodes[name] for name in body.arguments]
        self.sources = [n for n in order if not (n.inputs or n.controls or n.op == ARGUMENT)]
        self.enter_counts = Counter(node.attrs["frame_name"] for node in order if node.op in ENTER)
        self.result_count = len(body.results)
        # As (output, consumer, input). The results are the inputs of no node.
        edges: dict[str, list[tuple[int, Node | None, int]]] = defaultdict(list)
        for node in order:
            for slot, port in enumerate(node.inputs):
                edges[port.node].append((port.output, node, slot))
            for name in node.controls:
                edges[name].append((_CONTROL, node, _CONTROL))
        for slot, port in enumerate(body.results):
            edges[port.node].append((port.output, None, slot))
        self.edges = dict(edges)


_wirings: WeakKeyDictionary[Function, _Wiring] = WeakKeyDictionary()


@dataclass(slots=True)
class _Arrivals:
    """What one node has received in one iteration."""

    inputs: list[Any]
    missing: int
    """Edges yet to arrive. For a Merge, its control edges and one more for all its data."""
    dead: int = 0
    is_decided: bool = False
    """Whether a Merge has a live input, or will never have one."""


@dataclass(slots=True, eq=False)
class _Iteration:
    frame: _Frame
    arrivals: dict[Node, _Arrivals] = field(default_factory=dict)
    children: dict[str, _Frame] = field(default_factory=dict)
    running: int = 0
    following: _Iteration | None = None


@dataclass(slots=True, eq=False)
class _Frame:
    name: str
    parent: _Iteration | None
    depth: int
    missing_enters: int
    max_iterations: int
    iterations: deque[_Iteration] = field(default_factory=deque)
    """Those that have begun and are not over, oldest first."""
    constants: list[tuple[Node, Outputs]] = field(default_factory=list)
    next_values: list[tuple[Node, Outputs]] = field(default_factory=list)
    """For the iteration that has not begun."""
    is_queued: bool = False
    dead_exits: list[Node] = field(default_factory=list)
    live_exits: set[Node] = field(default_factory=set)


class _Executor:
    def __init__(self, wiring: _Wiring, run_node: RunNode) -> None:
        self._wiring = wiring
        self._run_node = run_node
        self._results: list[Any] = [DEAD] * wiring.result_count
        self._ready: deque[tuple[Node, _Iteration, list[Any] | None]] = deque()
        self._can_advance: list[tuple[int, int, _Frame]] = []
        self._tickets = itertools.count()

    def run(self, arguments: list[Any]) -> list[Any]:
        # An Enter that never comes keeps the outermost frame open.
        top = self._begin_iteration(_Frame("", None, 0, missing_enters=1, max_iterations=1))
        for node, value in zip(self._wiring.arguments, arguments, strict=True):
            self._send(node, None if value is DEAD else [value], top)
        for node in self._wiring.sources:
            self._schedule(node, top, [])
        while self._ready or self._can_advance:
            if self._ready:
                node, iteration, inputs = self._ready.popleft()
                self._route(
                    node, None if inputs is None else self._compute(node, inputs), iteration
                )
                iteration.running -= 1
                self._retire(iteration.frame)
            else:
                # Only now, and innermost first, so that few iterations hold values at a time.
                _, _, frame = heapq.heappop(self._can_advance)
                frame.is_queued = False
                self._begin_iteration(frame)
                self._retire(frame)
        return self._results

    def _compute(self, node: Node, inputs: list[Any]) -> list[Any]:
        if node.op in SWITCH:
            data, predicate = inputs[0], np.asarray(inputs[1])
            if predicate.ndim:
                message = f"the predicate must be a scalar, but has shape {list(predicate.shape)}"
                raise InvalidArgumentError(message).at_node(node.name, node.op)
            return [DEAD, data] if bool(predicate) else [data, DEAD]
        if node.op in MERGE:
            index = next(index for index, value in enumerate(inputs) if value is not DEAD)
            return [inputs[index], np.array(index, np.int32)]
        if node.op in _FORWARDING:
            return inputs
        return self._run_node(node, inputs)

    def _route(self, node: Node, outputs: Outputs, iteration: _Iteration) -> None:
        frame = iteration.frame
        if node.op in ENTER:
            self._enter(node, outputs, iteration)
        elif node.op in EXIT and frame.parent is not None:
            if outputs is None:
                if iteration.following is None:
                    frame.dead_exits.append(node)
            elif node not in frame.live_exits:
                frame.live_exits.add(node)
                self._send(node, outputs, frame.parent)
        elif node.op not in NEXT_ITERATION:
            self._send(node, outputs, iteration)
        elif outputs is not None:
            if iteration.following is None:
                frame.next_values.append((node, outputs))
            else:
                self._send(node, outputs, iteration.following)

    def _enter(self, node: Node, outputs: Outputs, parent: _Iteration) -> None:
        name = node.attrs["frame_name"]
        if name not in parent.children:
            enters, limit = self._wiring.enter_counts[name], node.attrs["parallel_iterations"]
            frame = _Frame(name, parent, parent.frame.depth + 1, enters, max(limit, 1))
            parent.children[name] = frame
            self._begin_iteration(frame)
        frame = parent.children[name]
        if node.attrs["is_constant"]:
            frame.constants.append((node, outputs))
            for iteration in frame.iterations:
                self._send(node, outputs, iteration)
        else:
            self._send(node, outputs, frame.iterations[0])
        frame.missing_enters -= 1
        self._retire(frame)

    def _begin_iteration(self, frame: _Frame) -> _Iteration:
        iteration = _Iteration(frame)
        if frame.iterations:
            frame.iterations[-1].following = iteration
        frame.iterations.append(iteration)
        values, frame.next_values, frame.dead_exits = frame.next_values, [], []
        for node, outputs in (*values, *frame.constants):
            self._send(node, outputs, iteration)
        return iteration

    def _retire(self, frame: _Frame) -> None:
        """Drop the iterations that are over, and the frames that this empties."""
        while True:
            iterations = frame.iterations
            while iterations and not frame.missing_enters:
                oldest = iterations[0]
                if oldest.running or oldest.children:
                    break
                iterations.popleft()
            if frame.next_values:
                if not frame.is_queued and len(iterations) < frame.max_iterations:
                    frame.is_queued = True
                    heapq.heappush(self._can_advance, (-frame.depth, next(self._tickets), frame))
                return
            if iterations or frame.parent is None:
                return
            for node in frame.dead_exits:
                if node not in frame.live_exits:
                    self._send(node, None, frame.parent)
            del frame.parent.children[frame.name]
            frame = frame.parent.frame

    def _send(self, source: Node, outputs: Outputs, iteration: _Iteration) -> None:
        for output, node, slot in self._wiring.edges.get(source.name, ()):
            if outputs is not None and output >= len(outputs):
                raise InvalidArgumentError(f"tensor {source.name}:{output} does not exist")
            value = DEAD if outputs is None else None if output == _CONTROL else outputs[output]
            if node is None:
                self._results[slot] = value
                continue
            arrivals = iteration.arrivals.get(node)
            if arrivals is None:
                edges = len(node.controls) + (1 if node.op in MERGE else len(node.inputs))
                arrivals = iteration.arrivals[node] = _Arrivals([DEAD] * len(node.inputs), edges)
            if node.op in MERGE:
                self._reach_merge(node, arrivals, slot, value, source, iteration)
                continue
            if slot != _CONTROL:
                arrivals.inputs[slot] = value
            arrivals.dead += value is DEAD
            arrivals.missing -= 1
            if not arrivals.missing:
                del iteration.arrivals[node]
                is_dead = arrivals.dead and node.op != CONTROL_TRIGGER
                self._schedule(node, iteration, None if is_dead else arrivals.inputs)

    def _reach_merge(
        self,
        node: Node,
        arrivals: _Arrivals,
        slot: int,
        value: Any,
        source: Node,
        iteration: _Iteration,
    ) -> None:
        if slot != _CONTROL:
            if arrivals.is_decided:
                return
            arrivals.inputs[slot] = value
            arrivals.dead += value is DEAD
            # No dead value comes round a loop, so one from an Enter is all that there will be.
            if value is DEAD and arrivals.dead < len(node.inputs) and source.op not in ENTER:
                return
            arrivals.is_decided = True
        arrivals.missing -= 1
        if not arrivals.missing:
            inputs, arrivals.inputs = arrivals.inputs, []
            is_dead = all(each is DEAD for each in inputs)
            self._schedule(node, iteration, None if is_dead else inputs)

    def _schedule(self, node: Node, iteration: _Iteration, inputs: list[Any] | None) -> None:
        iteration.running += 1
        self._ready.append((node, iteration, inputs))
