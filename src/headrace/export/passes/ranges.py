"""Range analysis: bounds on a tensor's elements for any input. A NaN lies within any bounds."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from headrace import dtypes
from headrace.graph.model import Node, Port
from headrace.optimize.sweep import Sweep

MODERATE = 2.0**60
"""A float32 this small is far from overflow: after rounding, a long sum or one more product."""

_MAX_DEPTH = 32

PRODUCTS = "MatMul", "Conv2D", "DepthwiseConv2dNative", "Conv3D"


class Range(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


_SQUASHING = {"Relu6": Range(0, 6), "Sigmoid": Range(0, 1), "Softmax": Range(0, 1)} | dict.fromkeys(
    ["Tanh", "Erf", "Sin", "Cos"], Range(-1, 1)
)
# Each element of their result lies between zero and the elements of their first input.
_CONTAINED = (
    *("Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose", "Slice", "StridedSlice"),
    *("GatherV2", "Pad", "MirrorPad", "Relu", "AvgPool", "Mean"),
)
_BINARY = "Add", "AddV2", "BiasAdd", "Sub", "Mul", "RealDiv", "Maximum", "Minimum"
_KNOWN = *_SQUASHING, *_CONTAINED, *_BINARY, *PRODUCTS, "Cast", "ConcatV2"


class Ranges:
    """Of the float32 and float64 tensors that a sweep has passed."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._found = sweep, dict[Port, Range]()

    def of(self, port: Port, depth: int = 0) -> Range:
        if port not in self._found:
            low, high = self._work_out(port, depth)
            self._found[port] = Range(
                low if abs(low) <= MODERATE else -math.inf,
                high if abs(high) <= MODERATE else math.inf,
            )
        return self._found[port]

    def _work_out(self, port: Port, depth: int) -> Range:
        if (value := self._sweep.value(port)) is not None:
            return Range(float(value.min()), float(value.max())) if value.size else Range(0, 0)
        if depth == _MAX_DEPTH or not (node := self._sweep.producer(port, *_KNOWN)):
            return Range()
        if node.op in _SQUASHING:
            return _SQUASHING[node.op]
        if node.op == "Cast":
            source = node.attrs["SrcT"]
            if dtypes.is_integer(source):
                return Range(float(dtypes.lowest(source)), float(dtypes.highest(source)))
            return Range(0, 1) if source == dtypes.BOOL else Range()
        x = self.of(node.inputs[0], depth + 1)
        if node.op in _CONTAINED:
            return Range(min(x.low, 0), max(x.high, 0))
        if node.op in PRODUCTS:
            return self._product(node, x)
        if node.op == "ConcatV2":
            parts = [self.of(part, depth + 1) for part in node.inputs[:-1]]
            return Range(min(part.low for part in parts), max(part.high for part in parts))
        return _combined(node.op, x, self.of(node.inputs[1], depth + 1))

    def _product(self, node: Node, x: Range) -> Range:
        if (weights := self._sweep.value(node.inputs[1])) is None:
            return Range()
        reach = x.magnitude * float(np.abs(weights).sum(dtype=np.float64))
        return Range(-reach, reach)


def _combined(op: str, x: Range, y: Range) -> Range:
    if op in ("Maximum", "Minimum"):
        return Range(*map(max if op == "Maximum" else min, x, y))
    if op == "RealDiv":
        is_far_from_zero = y.low == y.high and abs(y.low) > 1 / MODERATE
        reach = x.magnitude / abs(y.low) if is_far_from_zero else math.inf
    else:
        reach = x.magnitude * y.magnitude if op == "Mul" else x.magnitude + y.magnitude
    return Range(-reach, reach)
