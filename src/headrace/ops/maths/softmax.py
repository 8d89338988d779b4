"""Softmax over the last axis, and the losses built on it."""

from __future__ import annotations

from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.shaping import broadcast_shapes
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import rounded_once
from headrace.ops.registry import lowering


def _shifted_exponentials(b: OpBuilder, logits: Value) -> tuple[Value, Value, Value]:
    """The logits less each row's greatest, their exponentials, and each row's sum of those."""
    if not logits.rank:
        raise InvalidArgumentError("the logits must have at least one axis")
    shifted = logits - b.reduce("max", logits, [-1], keep_dims=True)
    exponentials = b.exp(shifted)
    return shifted, exponentials, b.sum(exponentials, [-1], keep_dims=True)


@lowering("Softmax")
@rounded_once
def softmax(b: OpBuilder, logits: Value) -> Value:
    _, exponentials, total = _shifted_exponentials(b, logits)
    return exponentials * (1 / total)


@lowering("LogSoftmax")
@rounded_once
def log_softmax(b: OpBuilder, logits: Value) -> Value:
    shifted, _, total = _shifted_exponentials(b, logits)
    return shifted - b.log(total)


@lowering("SoftmaxCrossEntropyWithLogits")
def cross_entropy(b: OpBuilder, features: Value, labels: Value) -> tuple[Value, Value]:
    shape = broadcast_shapes(features.shape, labels.shape)
    logits, wanted = (b.broadcast_to(b.widen(x), shape) for x in (features, labels))
    require_rank(logits, 2, "the logits")
    shifted, exponentials, total = _shifted_exponentials(b, logits)
    loss = b.sum(wanted * (b.log(total) - shifted), [1])
    backprop = exponentials * (1 / total) - wanted
    return b.convert(loss, features.dtype), b.convert(backprop, features.dtype)


@lowering("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(b: OpBuilder, features: Value, labels: Value) -> tuple[Value, Value]:
    require_rank(features, 2, "the logits")
    require_rank(labels, 1, "the labels")
    batch, classes = features.shape
    if labels.shape[0] != batch or classes == 0:
        shapes = f"{list(labels.shape)} do not fit logits of shape {list(features.shape)}"
        raise InvalidArgumentError(f"labels of shape {shapes}")
    least, most = b.reduce("min", labels), b.reduce("max", labels)
    count = b.const(classes, labels.dtype)
    b.check(
        (least >= 0) & (most < count),
        "Received a label value of {} which is outside the valid range of [0, {})",
        b.select(least < 0, least, most),
        count,
    )
    shifted, exponentials, total = _shifted_exponentials(b, b.widen(features))
    is_label = b.equal(b.iota(classes, labels.dtype), labels[:, None])
    loss = b.log(total[:, 0]) - b.sum(b.select(is_label, shifted, 0), [1])
    backprop = exponentials * (1 / total) - b.convert(is_label, total.dtype)
    return b.convert(loss, features.dtype), b.convert(backprop, features.dtype)
