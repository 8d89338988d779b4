"""Prefix beam search over the class probabilities of one sequence."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Sequence

import numpy as np

from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError

_NEVER = -math.inf


def _log_add(x: float, y: float) -> float:
    if x < y:
        x, y = y, x
    return x if y == _NEVER else x + math.log1p(math.exp(y - x))


class _Prefix:
    """A sequence of labels, with the log probabilities of the paths that spell it."""

    __slots__ = ("before", "children", "in_blank", "in_label", "label", "parent", "total")

    def __init__(self, parent: _Prefix | None, label: int) -> None:
        self.parent, self.label = parent, label
        self.children: dict[int, _Prefix] = {}
        self.total = self.in_blank = self.in_label = _NEVER
        self.before = _NEVER, _NEVER
        """`total` and `in_blank` as they were a step ago."""

    def leading_to(self, label: int) -> float:
        """A label can follow itself only after a blank."""
        return self.before[label == self.label]

    def labels(self) -> list[int]:
        prefix, backwards = self, []
        while prefix.parent:
            backwards.append(prefix.label)
            prefix = prefix.parent
        return backwards[::-1]


def _keep_spelling(beam: Sequence[_Prefix], step: list[float]) -> None:
    for prefix in beam:
        prefix.before = prefix.total, prefix.in_blank
    for prefix in beam:
        if parent := prefix.parent:
            if parent.total != _NEVER:
                prefix.in_label = _log_add(prefix.in_label, parent.leading_to(prefix.label))
            prefix.in_label += step[prefix.label]
        prefix.in_blank = prefix.total + step[-1]
        prefix.total = _log_add(prefix.in_blank, prefix.in_label)


def _advance(beam: list[_Prefix], scores: Array, width: int) -> list[_Prefix]:
    """TensorFlow's order of trial is kept, since it decides which prefixes get to grow."""
    step, arrival = scores.tolist(), itertools.count()
    _keep_spelling(beam, step)
    heap = [(prefix.total, next(arrival), prefix) for prefix in beam]
    heapq.heapify(heap)

    def bar() -> float:
        return heap[0][0] if len(heap) == width else _NEVER

    for prefix in beam:
        if not prefix.before[0] > bar():
            continue
        hopeful = np.flatnonzero(scores[:-1] + prefix.before[0] > bar()).tolist()
        for label in sorted({*hopeful, *prefix.children}):
            child, score = prefix.children.get(label), step[label] + prefix.leading_to(label)
            if child and child.total != _NEVER:
                continue
            if score > bar():
                child = child or prefix.children.setdefault(label, _Prefix(prefix, label))
                child.total, child.in_label, child.in_blank = score, score, _NEVER
                if len(heap) == width:
                    heapq.heappop(heap)[2].total = _NEVER
                heapq.heappush(heap, (score, next(arrival), child))
            elif child:
                child.before = _NEVER, _NEVER
    return [prefix for _, _, prefix in sorted(heap, key=lambda entry: (-entry[0], entry[1]))]


def best_paths(steps: Array, width: int, count: int) -> list[tuple[list[int], float]]:
    """Label sequences with their log probabilities, best first. The last class is the blank."""
    beam = [_Prefix(None, -1)]
    beam[0].total = beam[0].in_blank = 0.0
    for scores in steps.astype(float):
        beam = _advance(beam, scores, width)
    if count > len(beam):
        raise InvalidArgumentError(f"{count} paths are wanted, but the beam holds {len(beam)}")
    return [(prefix.labels(), prefix.total) for prefix in beam[:count]]
