"""Non-maximum suppression: take the best box, drop those that overlap it, and repeat."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import NotCompilable, Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.images.resampling import as_float
from headrace.ops.registry import lowering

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


def _scalar(b: OpBuilder, value: Value, name: str) -> Value:
    require_rank(value, 0, name)
    return as_float(b, value)


def _iou_threshold(b: OpBuilder, value: Value) -> Value:
    threshold = _scalar(b, value, "iou_threshold")
    b.check((threshold >= 0) & (threshold <= 1), "iou_threshold {} is not in [0, 1]", threshold)
    return threshold


def _limit(b: OpBuilder, value: Value, name: str, least: int = 0) -> Size:
    require_rank(value, 0, name)
    limit = b.size(value)
    if limit < least:
        raise InvalidArgumentError(f"{name} must be at least {least}, but is {limit}")
    return limit


def _require_host(b: OpBuilder) -> None:
    if not b.eager:
        raise NotCompilable("the number of boxes that it keeps depends on the data")


def _count(b: OpBuilder, scores: Value) -> Value:
    return b.sum(b.convert(scores > _OUT, dtypes.INT32), [-1])


def _padded(b: OpBuilder, x: Value, length: Size) -> Value:
    """Along the second axis."""
    return b.pad(x, [0] * x.rank, [0, length - x.shape[1], *[0] * (x.rank - 2)])


@lowering("NonMaxSuppression", *(f"NonMaxSuppressionV{version}" for version in (2, 3, 4, 5)))
def non_max_suppression(
    b: OpBuilder,
    boxes: Value,
    scores: Value,
    max_output_size: Value,
    most_overlap: Value | None = None,
    least_score: Value | None = None,
    sigma: Value | None = None,
    *,
    iou_threshold: float = 0.5,
    pad_to_max_output_size: bool = False,
) -> Value | tuple[Value, ...]:
    if not pad_to_max_output_size:
        _require_host(b)
    require_rank(scores, 1, "scores")
    require_shape(boxes.shape, (scores.shape[0], 4), "boxes")
    limit = _limit(b, max_output_size, "max_output_size")
    if most_overlap is None:
        most_overlap = b.const(iou_threshold, dtypes.FLOAT32)
    if least_score is None:
        least_score = b.const(_OUT, dtypes.FLOAT32)
    if sigma is not None:
        sigma = _scalar(b, sigma, "soft_nms_sigma")
        b.check(sigma >= 0, "soft_nms_sigma must not be negative, but is {}", sigma)
    overlap = _intersection_over_union(b, b.widen(boxes)[None])
    thresholds = _iou_threshold(b, most_overlap), _scalar(b, least_score, "score_threshold")
    indices, kept = _select(b, b.widen(scores)[None], limit, overlap, *thresholds, sigma)
    count, kept = _count(b, kept)[0], b.convert(b.select(kept > _OUT, kept, 0), scores.dtype)
    indices, kept = (
        _padded(b, x, limit)[0] if pad_to_max_output_size else x[0, : b.size(count)]
        for x in (indices, kept)
    )
    outputs = {"V4": (indices, count), "V5": (indices, kept, count)}
    return outputs.get(b.node_op[-2:], indices)


@lowering("NonMaxSuppressionWithOverlaps")
def suppression_with_overlaps(
    b: OpBuilder,
    overlaps: Value,
    scores: Value,
    max_output_size: Value,
    most_overlap: Value,
    least_score: Value,
) -> Value:
    _require_host(b)
    require_rank(scores, 1, "scores")
    require_shape(overlaps.shape, scores.shape * 2, "overlaps")
    indices, kept = _select(
        b,
        scores[None],
        _limit(b, max_output_size, "max_output_size"),
        lambda chosen: b.gather(b.transpose(overlaps, [1, 0]), chosen[0]),
        _scalar(b, most_overlap, "overlap_threshold"),
        _scalar(b, least_score, "score_threshold"),
    )
    return indices[0, : b.size(_count(b, kept))]


@lowering("CombinedNonMaxSuppression")
def combined_suppression(
    b: OpBuilder,
    boxes: Value,
    scores: Value,
    max_per_class: Value,
    max_total: Value,
    most_overlap: Value,
    least_score: Value,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> tuple[Value, ...]:
    require_rank(scores, 3, "scores")
    require_rank(boxes, 4, "boxes")
    batch, count, classes = scores.shape
    require_shape(boxes.shape, (batch, count, 1 if boxes.shape[2] == 1 else classes, 4), "boxes")
    per_class = _limit(b, max_per_class, "max_output_size_per_class", 1)
    total = _limit(b, max_total, "max_total_size", 1)
    if pad_per_class:
        total = sizes.minimum(total, per_class * classes)

    by_class = b.broadcast_to(b.move_axis(boxes, 2, 1), (batch, classes, count, 4))
    overlap = _intersection_over_union(b, b.reshape(by_class, (batch * classes, count, 4)))
    rows = b.reshape(b.move_axis(scores, 2, 1), (batch * classes, count))
    thresholds = _iou_threshold(b, most_overlap), _scalar(b, least_score, "score_threshold")
    selection = _select(b, rows, per_class, overlap, *thresholds)

    capacity = selection.scores.shape[1]
    indices, kept = (b.reshape(x, (batch, classes * capacity)) for x in selection)
    order = b.argsort(-kept, sizes.minimum(total, classes * capacity))
    indices, kept = b.take_along_axis(indices, order, 1), b.take_along_axis(kept, order, 1)
    labels, found = order // capacity, kept > _OUT
    chosen = b.gather(by_class, b.iota(batch)[:, None], labels, indices)
    results = (
        b.select(found[..., None], b.clip(chosen, 0, 1) if clip_boxes else chosen, 0),
        b.select(found, kept, 0),
        b.select(found, as_float(b, labels), 0),
    )
    return *(_padded(b, x, total) for x in results), _count(b, kept)
