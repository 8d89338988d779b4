"""Turn SpaceToBatchND, a convolution and BatchToSpaceND into one dilated convolution."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from headrace.graph.model import Function, Node
from headrace.graph.passes.editing import distinct
from headrace.ir import sizes
from headrace.optimize.scope import Scope
from headrace.optimize.shapes import Shapes
from headrace.optimize.sweep import Sweep

_CONVOLUTIONS = "Conv2D", "DepthwiseConv2dNative"


def use_dilation(function: Function, scope: Scope, *, for_tensorflow: bool = True) -> Function:
    """TensorFlow's depthwise kernel for the CPU cannot dilate, but ours can."""
    rule = functools.partial(_dilate, for_tensorflow=for_tensorflow)
    return Sweep(function, scope).run(rule, {"BatchToSpaceND"})


def _dilate(sweep: Sweep, node: Node, for_tensorflow: bool) -> None:
    # A 1-D convolution is a 2-D one between an ExpandDims and a Squeeze.
    squeeze = sweep.producer(node.inputs[0], "Squeeze")
    ops = _CONVOLUTIONS[:1] if for_tensorflow else _CONVOLUTIONS
    conv = sweep.producer((squeeze or node).inputs[0], *ops)
    expand = sweep.producer(conv.inputs[0], "ExpandDims") if conv and squeeze else None
    if conv is None or bool(expand) != bool(squeeze) or not _is_plain(conv):
        return
    spread = sweep.producer((expand or conv).inputs[0], "SpaceToBatchND")
    axes = _spatial_axes(sweep, expand, squeeze)
    block = sweep.value(node.inputs[1])
    if spread is None or not axes or block is None or block.shape != (len(axes),):
        return
    same_block = sweep.value(spread.inputs[1])
    if same_block is None or same_block.tolist() != block.tolist() or block.min() < 1:
        return
    if not all(sweep.is_private(each) for each in (conv, expand, squeeze) if each):
        return
    found = _margins(sweep, spread, node, block.tolist(), look_upstream=for_tensorflow)
    if found is None or (for_tensorflow and not found[1]):
        return
    margins, divides = found
    dilations, paddings = [1] * 4, [0] * 8
    for axis, rate, margin in zip(axes, block.tolist(), margins):
        dilations[axis], paddings[2 * axis : 2 * axis + 2] = rate, margin
    attrs = {**conv.attrs, "dilations": dilations, **_padding(sweep, conv, dilations, paddings)}

    # Where it may fail, the SpaceToBatchND stays for its check. The compiler drops its result.
    controls = sweep.waits(spread, 1, 2) if divides else (spread.name,)
    controls = distinct(conv.controls + controls + sweep.waits(node, 1, 2))
    x = spread.inputs[0]
    if expand:
        name = sweep.fresh(node, expand.op)
        x = sweep.put(replace(expand, name=name, inputs=(x, expand.inputs[1])))
    name = sweep.fresh(node, conv.op) if squeeze else node.name
    dilated = sweep.put(Node(name, conv.op, (x, conv.inputs[1]), controls, attrs))
    if squeeze:
        sweep.put(replace(squeeze, name=node.name, inputs=(dilated,)))


def _is_plain(conv: Node) -> bool:
    attrs, ones = conv.attrs, [1] * 4
    is_dense = attrs["strides"] == ones and attrs["dilations"] == ones
    return bool(is_dense and attrs["padding"] == "VALID" and attrs["data_format"] == "NHWC")


def _spatial_axes(sweep: Sweep, expand: Node | None, squeeze: Node | None) -> list[int]:
    """The axes of the convolution's input that the blocks apply to."""
    if expand is None or squeeze is None:
        return [1, 2]
    added, removed = sweep.value(expand.inputs[1]), squeeze.attrs["squeeze_dims"]
    if added is None or added.size != 1 or len(removed) != 1:
        return []
    return {(1, 1): [2], (-3, -3): [2], (2, 2): [1], (-2, -2): [1], (-3, 1): [2]}.get(
        (added.item(), removed[0]), []
    )


def _margins(
    sweep: Sweep, spread: Node, gather: Node, rates: list[int], look_upstream: bool
) -> tuple[list[tuple[int, int]], bool] | None:
    """The padding that the crops leave, and whether the padded sizes are sure to divide."""
    x, rank, shapes = spread.inputs[0], len(rates) + 2, sweep.shapes
    if not look_upstream or shapes[x].shape is None:
        shapes = Shapes(sweep.nodes, sweep.scope)
        shapes.assume_rank(x, rank)
    shape = shapes[x].shape
    pads, crops = (shapes[each.inputs[2]].elements for each in (spread, gather))
    if shape is None or len(shape) != rank or pads is None or crops is None:
        return None
    if not pads.shape == crops.shape == (len(rates), 2):
        return None
    margins, divides = [], True
    for size, rate, (low, high), (front, back) in zip(
        shape[1:], rates, pads.tolist(), crops.tolist()
    ):
        kept = high - back
        if not sizes.is_static((low, kept, front)) or min(low, kept, sizes.low(back)) < 0 or front:
            return None
        margins.append((low, kept))
        missing = sizes.mod(rate - sizes.mod(size + low + kept, rate), rate)
        divides &= sizes.same(back, missing)
    return margins, divides


def _padding(sweep: Sweep, conv: Node, dilations: list[int], paddings: list[int]) -> dict[str, Any]:
    """By name where it has one, since more converters take that."""
    if not any(paddings):
        return {}
    window = sweep.shapes[conv.inputs[1]].shape
    if window is not None and len(window) == 4 and sizes.is_static(window):
        spans = [(size - 1) * rate for size, rate in zip(window[:2], dilations[1:3])]
        if paddings[2:6] == [n for span in spans for n in (span // 2, span - span // 2)]:
            return {"padding": "SAME"}
    return {"padding": "EXPLICIT", "explicit_paddings": paddings}
