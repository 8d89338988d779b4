"""Ops that work on each number by itself, and checks."""

from __future__ import annotations

from headrace import dtypes
from headrace.graph.model import Node
from headrace.vectorizer import families
from headrace.vectorizer.batch import Batch
from headrace.vectorizer.registry import rule
from headrace.vectorizer.values import Declined, Tensor, Value, is_complete


@rule(*families.UNARY, *families.UNARY_CHECKED, "Bitcast")
def unary(b: Batch, node: Node, x: Value) -> list[Tensor]:
    return b.copy(node, x)


@rule("IdentityN")
def identity_n(b: Batch, node: Node, *inputs: Value) -> list[Value]:
    return list(inputs)


@rule(*families.BROADCASTING)
def broadcasting(b: Batch, node: Node, *inputs: Value) -> list[Tensor]:
    is_lenient = not node.attrs.get("incompatible_shape_error", True)
    if is_lenient and all(x.rank for x in inputs) and not _have_one_shape(inputs):
        raise Declined("it gives a scalar where the shapes do not match")
    return b.copy(node, *b.aligned(inputs))


def _have_one_shape(inputs: tuple[Value, ...]) -> bool:
    return all(is_complete(x.shape) and x.shape == inputs[0].shape for x in inputs)


@rule("AddN")
def add_n(b: Batch, node: Node, *inputs: Value) -> list[Tensor]:
    return b.copy(node, *map(b.stacked, inputs))


@rule("Select")
def select(b: Batch, node: Node, condition: Value, x: Value, y: Value) -> Tensor:
    """A condition of lower rank picks along the first axis."""
    if not _have_one_shape((x, y)) or condition.shape not in ((), x.sizes[:1], x.shape):
        raise Declined("the shapes of its inputs are not known to match")
    mask = b.widened(b.stacked(condition), x.rank - condition.rank, at=-1)
    return b.op("SelectV2", mask, x, y)


@rule("ClipByValue")
def clip_by_value(b: Batch, node: Node, x: Value, low: Value, high: Value) -> list[Tensor]:
    if low.rank or high.rank:
        raise Declined("its limits are not scalars")
    return b.copy(node, x, b.shared(low, "lower limit"), b.shared(high, "upper limit"))


@rule("BiasAdd")
def bias_add(b: Batch, node: Node, x: Value, bias: Value) -> Tensor:
    if node.attrs["data_format"] != "NHWC" or bias.shape != x.sizes[-1:] or None in bias.sizes:
        raise Declined("its channels are not last, or not known")
    return b.op("AddV2", *b.aligned([x, bias]))


@rule("EnsureShape")
def ensure_shape(b: Batch, node: Node, x: Value) -> list[Tensor]:
    shape = node.attrs["shape"]
    return b.copy(node, x, shape=None if shape is None else (None, *shape))


@rule("Assert")
def assert_(b: Batch, node: Node, condition: Value, *data: Value) -> list[Tensor]:
    """Shows the data of the first row that fails."""
    holds = b.op("Reshape", b.stacked(condition), b.batch_shape(b.const([])))
    first = b.op("ArgMin", b.cast(holds, dtypes.INT32), 0)
    shown = [b.op("GatherV2", x, first, 0) if x.is_stacked else x for x in data]
    b.copy(node, b.all(holds), *shown)
    b.keep_last()
    return []
