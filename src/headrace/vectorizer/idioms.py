"""Shortens what TensorFlow's Python library traces, where that hides a simple operation."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from headrace.graph.model import Function, Node, Port
from headrace.graph.traversal import pruned
from headrace.vectorizer.families import SLICE_MASKS
from headrace.vectorizer.values import declared_shape

_SPLITS = ("StringSplit", "StringSplitV2")


def without_idioms(function: Function) -> Function:
    """Splitting one string builds a ragged tensor of one row and takes that row: all the tokens."""
    nodes = dict(function.nodes)
    for node in function.nodes.values():
        if node.op == "StridedSlice" and _takes_only_row(node, function.nodes):
            attrs = {"T": node.attrs["T"], "_output_shapes": [(None,)]}
            nodes[node.name] = Node(node.name, "Identity", node.inputs[:1], node.controls, attrs)
    return pruned(replace(function, nodes=nodes))


def _takes_only_row(node: Node, nodes: dict[str, Node]) -> bool:
    split = nodes[node.inputs[0].node]
    if (
        split.op not in _SPLITS
        or node.inputs[0].output != 1
        or any(map(node.attrs.get, SLICE_MASKS))
    ):
        return False
    text = split.inputs[0]
    if declared_shape(nodes[text.node], text.output) != (1,):
        return False

    def spelled(port: Port, depth: int = 20) -> Any:
        """The expression for a tensor, in terms of the split's outputs."""
        source = nodes[port.node]
        if source is split or not depth:
            return f"split:{port.output}" if depth else None
        if source.op == "Const":
            return source.attrs["value"].tolist() if source.attrs["value"].size < 3 else None
        inputs = [spelled(each, depth - 1) for each in source.inputs]
        if source.op == "Cast":
            return inputs[0]
        flags = [name for name in (*SLICE_MASKS, "exclusive", "reverse") if source.attrs.get(name)]
        return (source.op, *inputs, *flags)

    slice_, item = "StridedSlice", ([0], [1], [1], "shrink_axis_mask")
    ids = (slice_, "split:0", [0, 0], [0, 1], [1, 1], "begin_mask", "end_mask", "shrink_axis_mask")
    rows = (slice_, "split:2", *item)
    needed = ("Mul", ("Greater", ("Size", ids), 0), ("AddV2", ("Max", ids, [0]), 1))
    bins = ("Minimum", rows, ("Maximum", rows, needed))
    counts: Any = ("DenseBincount", ("Reshape", ids, [-1]), bins, [])
    splits = ("ConcatV2", [0], ("Cumsum", counts, 0), 0)
    starts = (slice_, splits, [0], [-1], [1], "begin_mask")
    limits = (slice_, splits, [1], [0], [1], "end_mask")
    expected = [("Pack", (slice_, starts, *item)), ("Pack", (slice_, limits, *item)), ("Pack", 1)]
    return [spelled(port) for port in node.inputs[1:]] == expected
