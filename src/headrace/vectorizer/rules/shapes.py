"""Ops that ask for shapes, change them, or join, cut and pad tensors."""

from __future__ import annotations

from headrace.graph.model import Node
from headrace.vectorizer.batch import Batch, shift
from headrace.vectorizer.registry import rule
from headrace.vectorizer.values import Declined, Tensor, Value


@rule("Shape", "ShapeN")
def shape(b: Batch, node: Node, *inputs: Value) -> list[Value]:
    return [Value(b.row_shape(x, node.attrs["out_type"]), None, False) for x in inputs]


@rule("Size")
def size(b: Batch, node: Node, x: Value) -> Value:
    return Value(b.op("Prod", b.row_shape(x, node.attrs["out_type"]), 0), (), False)


@rule("Rank")
@rule("Rank", ragged=True)
def rank(b: Batch, node: Node, x: Value) -> Value:
    return Value(b.const(x.rank), (), False)


@rule("Reshape")
def reshape(b: Batch, node: Node, x: Value, shape: Value) -> list[Tensor]:
    return b.copy(node, x, b.batch_shape(b.shared(shape, "shape")))


@rule("ExpandDims")
def expand_dims(b: Batch, node: Node, x: Value, axis: Value) -> Tensor:
    given = b.known(axis, "axis")
    return b.op("ExpandDims", x, shift(given[0] if isinstance(given, list) else given, x.rank + 1))


@rule("Squeeze")
def squeeze(b: Batch, node: Node, x: Value) -> list[Tensor]:
    axes = node.attrs["squeeze_dims"]
    if not axes:  # name them, or a batch of one would lose its axis too
        if None in x.sizes:
            raise Declined("which axes have size 1 is not known")
        axes = [axis for axis, n in enumerate(x.sizes) if n == 1]
    return b.copy(node, x, squeeze_dims=[shift(a, x.rank) for a in axes]) if axes else [x.tensor]


@rule("Transpose", "ConjugateTranspose")
def transpose(b: Batch, node: Node, x: Value, order: Value) -> list[Tensor]:
    return b.copy(node, x, b.join([0], b.shifted(order, x)))


@rule("BroadcastTo")
def broadcast_to(b: Batch, node: Node, x: Value, shape: Value) -> list[Tensor]:
    if shape.rank != 1 or (rank := shape.sizes[0]) is None or rank < x.rank:
        raise Declined("the rank of its result is unknown")
    target = b.batch_shape(b.shared(shape, "shape"))
    return b.copy(node, b.widened(x.tensor, rank - x.rank), target)


@rule("Fill")
def fill(b: Batch, node: Node, shape: Value, x: Value) -> list[Tensor]:
    if shape.rank != 1 or (rank := shape.sizes[0]) is None or x.rank:
        raise Declined("the rank of its result is unknown")
    target = b.batch_shape(b.shared(shape, "shape"))
    return b.ops("BroadcastTo", b.widened(x.tensor, rank), target)


@rule("Tile")
def tile(b: Batch, node: Node, x: Value, multiples: Value) -> list[Tensor]:
    return b.copy(node, x, b.join([1], b.shared(multiples, "multiples")))


@rule("Pack")
def pack(b: Batch, node: Node, *inputs: Value) -> Value:
    axis = shift(node.attrs["axis"], inputs[0].rank + 1)
    (packed,) = b.copy(node, *map(b.stacked, inputs), axis=axis)
    return Value(packed, None, True, parts=() if inputs[0].rank else inputs)


@rule("Unpack")
def unpack(b: Batch, node: Node, x: Value) -> list[Tensor]:
    return b.copy(node, x, axis=shift(node.attrs["axis"], x.rank))


@rule("ConcatV2")
def concat(b: Batch, node: Node, *inputs: Value) -> list[Tensor]:
    return b.copy(node, *map(b.stacked, inputs[:-1]), b.shifted(inputs[-1], inputs[0]))


@rule("Split")
def split(b: Batch, node: Node, axis: Value, x: Value) -> list[Tensor]:
    return b.copy(node, b.shifted(axis, x), x)


@rule("SplitV")
def split_v(b: Batch, node: Node, x: Value, sizes: Value, axis: Value) -> list[Tensor]:
    return b.copy(node, x, b.shared(sizes, "sizes"), b.shifted(axis, x))


@rule("Pad", "PadV2", "MirrorPad")
def pad(b: Batch, node: Node, x: Value, paddings: Value, *filler: Value) -> list[Tensor]:
    widths = b.join([[0, 0]], b.shared(paddings, "padding"))
    return b.copy(node, x, widths, *(b.shared(value, "padding value") for value in filler))


@rule("OneHot")
def one_hot(b: Batch, node: Node, indices: Value, *settings: Value) -> list[Tensor]:
    others = (b.shared(setting, "depth or values") for setting in settings)
    return b.copy(node, indices, *others, axis=shift(node.attrs["axis"], indices.rank + 1))
