"""Finds the rank of a decoded image from what is done with it.

`DecodeImage` gives an animation a fourth axis, so only the file tells the rank, and a program would
have to end there. But most models go on to a node that fails for all ranks but one.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from headrace.graph.control_flow import has_dataflow_ops
from headrace.graph.model import Function, Node
from headrace.graph.traversal import topological_order

_RESIZES = {"ResizeBilinear", "ResizeBicubic", "ResizeArea", "ResizeNearestNeighbor"}
_TAKE_BATCHES = _RESIZES | {"ScaleAndTranslate", "CropAndResize", "Conv2D"}
_SAME_RANK = {"Identity", "Cast", "Slice", "Pad", "PadV2", "ReverseV2", "Transpose"}
_ARITHMETIC = {"Add", "AddV2", "Sub", "Mul", "Div", "RealDiv", "Maximum", "Minimum"}


def with_image_ranks(function: Function) -> Function:
    """Gives such nodes the attrs `_rank` and `_needed_by`. Another rank then fails at once."""
    if has_dataflow_ops(function):  # the node that needs the rank might not run
        return function
    needs: dict[str, dict[int, str]] = defaultdict(dict)
    changed = {}
    for node in reversed(topological_order(function)):
        own = needs[node.name]
        if node.op == "DecodeImage" and (rank := min(own.keys() & {3, 4}, default=0)):
            attrs = {**node.attrs, "_rank": rank, "_needed_by": own[rank]}
            changed[node.name] = replace(node, attrs=attrs)
        elif not node.inputs:
            continue
        elif (demand := _demand(node)) is not None:
            needs[node.inputs[0].node][demand] = node.name
        elif (added := _added_axes(function, node)) is not None:
            needs[node.inputs[0].node].update({n - added: name for n, name in own.items()})
    return replace(function, nodes=function.nodes | changed)


def _demand(node: Node) -> int | None:
    """The rank that its first input must have."""
    if node.op == "EnsureShape" and isinstance(shape := node.attrs.get("shape"), tuple):
        return len(shape)
    return 4 if node.op in _TAKE_BATCHES else None


def _added_axes(function: Function, node: Node) -> int | None:
    """How many more its output has than its first input, if that is an image."""
    if node.op == "Squeeze" and isinstance(axes := node.attrs.get("squeeze_dims"), list | tuple):
        return -1 if len(axes) == 1 else None
    if node.op in _ARITHMETIC:
        other = function.nodes[node.inputs[-1].node]
        is_per_channel = other.op == "Const" and getattr(other.attrs.get("value"), "ndim", 2) < 2
        return 0 if is_per_channel else None
    return 1 if node.op == "ExpandDims" else 0 if node.op in _SAME_RANK else None
