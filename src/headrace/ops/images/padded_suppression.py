"""Padded non-maximum suppression in primitives, for programs that cannot call a routine.

With it a detector can run on an accelerator, and become a JAX function or StableHLO. Boxes of equal
scores come in the order of their indices.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from headrace import dtypes
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.ops.images.resampling import as_float

_OUT = -math.inf  # the score of a box that is no longer a candidate

Overlap = Callable[[Value], Value]
"""From one box in each row, how much every box of that row overlaps it."""


class Selection(NamedTuple):
    """Both are [rows, capacity], best first. Unfilled places hold index 0 and the score `_OUT`."""

    indices: Value
    scores: Value


def _intersection_over_union(b: OpBuilder, boxes: Value) -> Overlap:
    """Of boxes [rows, count, 4], whose corners may come in either order."""
    y1, x1, y2, x2 = (boxes[..., i] for i in range(4))
    edges = [b.minimum(y1, y2), b.minimum(x1, x2), b.maximum(y1, y2), b.maximum(x1, x2)]
    top, left, bottom, right = edges
    area = (bottom - top) * (right - left)

    def overlap(chosen: Value) -> Value:
        its_top, its_left, its_bottom, its_right, its_area = (
            b.take_along_axis(x, chosen, 1) for x in (*edges, area)
        )
        height = b.maximum(b.minimum(bottom, its_bottom) - b.maximum(top, its_top), 0)
        width = b.maximum(b.minimum(right, its_right) - b.maximum(left, its_left), 0)
        common = height * width
        return b.select(common > 0, common / (area + its_area - common), 0)

    return overlap


def _select(
    b: OpBuilder,
    scores: Value,
    capacity: Size,
    overlap: Overlap,
    most_overlap: Value,
    least_score: Value,
    sigma: Value | None = None,
) -> Selection:
    """Works on all rows at once. With a positive `sigma`, overlap lowers scores instead."""
    rows, count = scores.shape
    capacity = sizes.minimum(capacity, count)
    room = sizes.maximum(capacity, 1)  # for the loop's body to be valid even if it never runs

    def candidates(scores: Value) -> Value:
        return b.select(scores > least_score, scores, _OUT)

    def more(step: Value, scores: Value, *_: Value) -> Value:
        return (step < capacity) & b.reduce("or", scores > _OUT)

    def take_best(step: Value, scores: Value, indices: Value, kept: Value) -> list[Value]:
        best = b.reduce("argmax", scores, [1], keep_dims=True)
        indices = b.dynamic_update_slice(indices, best, [0, step])
        kept = b.dynamic_update_slice(kept, b.take_along_axis(scores, best, 1), [0, step])
        shared = overlap(best)
        rest = b.select(shared > most_overlap, _OUT, scores)
        if sigma is not None:
            lowered = candidates(scores * b.exp(-0.5 / sigma * shared * shared))
            rest = b.select(sigma > 0, lowered, rest)
        return [step + 1, b.select(b.equal(b.iota(count), best), _OUT, rest), indices, kept]

    empty = b.zeros((rows, room), dtypes.INT32), b.full((rows, room), _OUT, scores.dtype)
    state = b.while_loop(more, take_best, [b.const(0, dtypes.INT32), candidates(scores), *empty])
    return Selection(*(b.slice_axis(x, 1, 0, capacity) for x in state[2:]))


def _count(b: OpBuilder, scores: Value) -> Value:
    return b.sum(b.convert(scores > _OUT, dtypes.INT32), [-1])


def _padded(b: OpBuilder, x: Value, length: Size) -> Value:
    """Along the second axis."""
    return b.pad(x, [0] * x.rank, [0, length - x.shape[1], *[0] * (x.rank - 2)])


def suppress(
    b: OpBuilder, boxes: Value, scores: Value, limit: Size, *thresholds: Value
) -> list[Value]:
    """The indices, their scores, and how many they are. `thresholds` may end with a sigma."""
    overlap = _intersection_over_union(b, boxes[None])
    indices, kept = _select(b, scores[None], limit, overlap, *thresholds)
    results = indices, b.select(kept > _OUT, kept, 0)
    return [*(_padded(b, x, limit)[0] for x in results), _count(b, kept)[0]]


def suppress_by_class(
    b: OpBuilder, boxes: Value, scores: Value, per_class: Size, total: Size, *thresholds: Value
) -> list[Value]:
    batch, count, classes = scores.shape
    by_class = b.broadcast_to(b.move_axis(boxes, 2, 1), (batch, classes, count, 4))
    overlap = _intersection_over_union(b, b.reshape(by_class, (batch * classes, count, 4)))
    rows = b.reshape(b.move_axis(scores, 2, 1), (batch * classes, count))
    selection = _select(b, rows, per_class, overlap, *thresholds)

    capacity = selection.scores.shape[1]
    indices, kept = (b.reshape(x, (batch, classes * capacity)) for x in selection)
    order = b.argsort(-kept, sizes.minimum(total, classes * capacity))
    indices, kept = b.take_along_axis(indices, order, 1), b.take_along_axis(kept, order, 1)
    labels, found = order // capacity, kept > _OUT
    chosen = b.gather(by_class, b.iota(batch)[:, None], labels, indices)
    results = (
        b.select(found[..., None], chosen, 0),
        b.select(found, kept, 0),
        b.select(found, as_float(b, labels), 0),
    )
    return [*(_padded(b, x, total) for x in results), _count(b, kept)]
