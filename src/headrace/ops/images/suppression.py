"""The ops of non-maximum suppression. `greedy` has their routines."""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import FLOAT32, INT32, INT64, DType
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.images import greedy, padded_suppression
from headrace.ops.registry import lowering


def _can_call_routines(b: OpBuilder) -> bool:
    return b.eager or b.computes_sizes


def _scalar(b: OpBuilder, value: Value, name: str, dtype: DType = FLOAT32) -> Value:
    """As float32, after rounding to the dtype of what it is compared with."""
    return b.widen(b.convert(require_rank(value, 0, name), dtype))


def _iou_threshold(b: OpBuilder, value: Value, dtype: DType = FLOAT32) -> Value:
    threshold = _scalar(b, value, "iou_threshold", dtype)
    b.check((threshold >= 0) & (threshold <= 1), "iou_threshold {} is not in [0, 1]", threshold)
    return threshold


def _limit(b: OpBuilder, value: Value, name: str, least: int = 0) -> Value:
    require_rank(value, 0, name)
    b.check(value >= least, f"{name} must be at least {least}, but is {{}}", value)
    return value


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
    require_rank(scores, 1, "scores")
    require_shape(boxes.shape, (scores.shape[0], 4), "boxes")
    limit, dtype = _limit(b, max_output_size, "max_output_size"), scores.dtype
    if most_overlap is None:
        most_overlap = b.const(iou_threshold, dtype)
    if least_score is None:
        least_score = b.const(dtypes.finite_lowest(dtype), dtype)
    thresholds = [
        _iou_threshold(b, most_overlap, dtype),
        _scalar(b, least_score, "score_threshold", dtype),
    ]
    sigma = _scalar(b, b.const(0, dtype) if sigma is None else sigma, "soft_nms_sigma", dtype)
    b.check(sigma >= 0, "soft_nms_sigma must not be negative, but is {}", sigma)

    candidates = b.widen(boxes), b.widen(scores)
    if pad_to_max_output_size and not _can_call_routines(b):
        soft = [sigma] if b.node_op.endswith("V5") else []
        indices, kept, count = padded_suppression.suppress(
            b, *candidates, b.size(limit), *thresholds, *soft
        )
    else:
        in_half = b.const(dtypes.is_half(dtype), dtypes.BOOL)
        indices, kept = b.routine(greedy.suppress, *candidates, limit, *thresholds, sigma, in_half)
        count = b.const(indices.shape[0], INT32)
        if b.node_op.endswith("V5"):
            kept = b.reshape(kept, indices.shape)
        if pad_to_max_output_size:
            indices, kept = (b.pad(x, [0], [b.size(limit) - x.shape[0]]) for x in (indices, kept))
    outputs = {"V4": (indices, count), "V5": (indices, b.convert(kept, dtype), count)}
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
    require_rank(scores, 1, "scores")
    require_shape(overlaps.shape, scores.shape * 2, "overlaps")
    (indices,) = b.routine(
        greedy.suppress_by_table,
        overlaps,
        scores,
        _limit(b, max_output_size, "max_output_size"),
        _scalar(b, most_overlap, "overlap_threshold"),
        _scalar(b, least_score, "score_threshold"),
    )
    return indices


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
    per_class = b.size(_limit(b, max_per_class, "max_output_size_per_class", 1))
    total = b.size(_limit(b, max_total, "max_total_size", 1))
    if pad_per_class:
        total = sizes.minimum(total, per_class * classes)
    thresholds = _iou_threshold(b, most_overlap), _scalar(b, least_score, "score_threshold")

    if _can_call_routines(b):
        limits = b.from_sizes(scores.shape, INT64), max_per_class, b.const(total, INT64)
        results = b.routine(greedy.suppress_by_class, boxes, scores, *limits, *thresholds)
    else:
        results = padded_suppression.suppress_by_class(
            b, boxes, scores, per_class, total, *thresholds
        )
    shapes = (batch, total, 4), (batch, total), (batch, total), (batch,)
    best, *others = map(b.reshape, results, shapes)
    return b.clip(best, 0, 1) if clip_boxes else best, *others
