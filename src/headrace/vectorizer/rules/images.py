"""Ops whose input is a batch already, as a convolution's is. The two batch axes merge."""

from __future__ import annotations

from headrace import dtypes
from headrace.graph.model import Node
from headrace.vectorizer import families
from headrace.vectorizer.batch import Batch
from headrace.vectorizer.registry import rule
from headrace.vectorizer.values import Declined, Tensor, Value

_BATCHED = families.names("""
    Conv2D DepthwiseConv2dNative Dilation2D MaxPool MaxPoolV2 AvgPool LRN ExtractImagePatches
    SpaceToDepth DepthToSpace ResizeBilinear ResizeNearestNeighbor ResizeBicubic ResizeArea
    ScaleAndTranslate
""")


def _merged(b: Batch, x: Tensor) -> Tensor:
    both = b.op("Pack", [b.op("Mul", b.count(), b.size(x, 1))])
    return b.op("Reshape", x, b.join(both, b.sizes_from(x, 2)))


def _parted(b: Batch, merged: Tensor, like: Value) -> Tensor:
    row = b.join(b.op("Pack", [b.row_size(like, 0)]), b.sizes_from(merged, 1))
    return b.op("Reshape", merged, b.batch_shape(row))


@rule(*_BATCHED)
def on_images(b: Batch, node: Node, images: Value, *settings: Value) -> Tensor:
    if images.rank != 4:
        raise Declined("its input does not have four axes")
    others = [b.shared(setting, "filter or size") for setting in settings]
    return _parted(b, b.copy(node, _merged(b, images.tensor), *others)[0], images)


@rule("FusedBatchNormV3")
def batch_norm(b: Batch, node: Node, images: Value, *statistics: Value) -> list[Tensor]:
    if node.attrs["is_training"] or b.used_outputs - {0}:
        raise Declined("it takes statistics over its own batch")
    return [on_images(b, node, images, *statistics)]


@rule("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def transform(b: Batch, node: Node, images: Value, transforms: Value, *settings: Value) -> Tensor:
    if images.rank != 4 or images.sizes[0] is None or transforms.shape != (images.sizes[0], 8):
        raise Declined("it does not have one transform for each image")
    others = [b.shared(setting, "size or fill value") for setting in settings]
    inputs = (_merged(b, b.stacked(x)) for x in (images, transforms))
    return _parted(b, b.copy(node, *inputs, *others)[0], images)


@rule("AdjustContrastv2")
def adjust_contrast(b: Batch, node: Node, images: Value, factor: Value) -> Tensor:
    if images.rank < 3 or factor.rank:
        raise Declined("its inputs are not images and a scalar")
    if not factor.is_stacked:
        return b.copy(node, images, factor)[0]
    if images.dtype != dtypes.FLOAT32:
        raise Declined("its factor differs between elements, and its images are not float32")
    mean = b.op("Mean", images, [-3, -2], keep_dims=True)
    scaled = b.op("Mul", b.op("Sub", images, mean), b.widened(factor.tensor, images.rank))
    return b.op("AddV2", scaled, mean)
