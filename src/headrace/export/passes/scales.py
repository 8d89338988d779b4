"""Fold batch norms and scales into the weights before them.

(x @ w + a) * s + b == x @ (w * s) + (a * s + b), where s, a and b hold a number per channel.
The two sides overflow at different x, so a scale is folded only where x is known to be moderate.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.export.passes.ranges import MODERATE, Ranges
from headrace.graph.model import Function, Node, Port
from headrace.graph.passes.editing import distinct, new_node
from headrace.optimize.inference import is_splat
from headrace.optimize.scope import Scope
from headrace.optimize.sweep import Sweep

_RANKS = {"MatMul": 2, "Conv2D": 4, "DepthwiseConv2dNative": 4, "Conv3D": 5}
_NORMS = "FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"
_STEPS = (*_NORMS, "BiasAdd", "Add", "AddV2", "Sub", "Mul")
_CHANNELS_LAST = "NHWC", "NDHWC"
_MAX_STEPS = 5
_MAX_RATIO = 1024
"""How far a constant on the way may exceed the final one. Beyond it, cancellation loses digits."""
_MAX_SCALE = 2.0**20


@dataclass
class _Step:
    node: Node
    position: int
    """Of the input that is not constant."""
    terms: list[tuple[Array | float, Array | float]]
    """Each is a factor, and then an offset."""


def fold_scales(function: Function, scope: Scope) -> Function:
    if not scope.work.has(function, _RANKS):
        return function
    sweep = Sweep(function, scope)
    return sweep.run(partial(_fold, Ranges(sweep)), _STEPS)


def _fold(ranges: Ranges, sweep: Sweep, node: Node) -> None:
    steps: list[_Step] = []
    current: Node | None = node
    while current and current.op in _STEPS and len(steps) < _MAX_STEPS:
        if not (step := _step(sweep, current)):
            return
        steps.insert(0, step)
        current = sweep.producer(current.inputs[step.position], *_STEPS, *_RANKS)
        if current and not sweep.is_private(current):
            return
    if current and current.op in _RANKS and (len(steps) > 1 or node.op in (*_NORMS, "Mul")):
        with np.errstate(all="ignore"):
            _fold_into(ranges, sweep, node, current, steps)


def _step(sweep: Sweep, node: Node) -> _Step | None:
    if node.attrs.get("data_format", "NHWC") not in _CHANNELS_LAST:
        return None
    values = [sweep.value(port) for port in node.inputs]
    position = 1 if values[0] is not None and node.op in ("Add", "AddV2", "Mul") else 0
    del values[position]
    if any(x is None or x.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64) for x in values):
        return None
    if any(x is not None and x.ndim and x.size != x.shape[-1] for x in values):
        return None
    constants = [np.asarray(x, np.float64) for x in values]
    if node.op in _NORMS:
        others = (Port(node.name, i) for i in range(1, len(sweep.behaviour(node).outputs)))
        if (
            node.attrs["is_training"]
            or node.name in sweep.pinned
            or any(map(sweep.uses.get, others))
        ):
            return None
        if len({x.shape for x in constants}) > 1:
            return None
        gamma, beta, mean, variance = constants
        with np.errstate(all="ignore"):
            factor = gamma / np.sqrt(variance + node.attrs["epsilon"])
        return _Step(node, 0, [(1.0, -mean), (factor, beta)])
    (x,) = constants
    term = (x, 0.0) if node.op == "Mul" else (1.0, -x if node.op == "Sub" else x)
    return _Step(node, position, [term])


def _channel_shape(product: Node, weights: Array) -> tuple[int, ...]:
    """The shape in which one number per output channel broadcasts against the weights."""
    if product.op == "DepthwiseConv2dNative":
        return tuple(weights.shape[2:])
    return (weights.shape[0], 1) if product.attrs.get("transpose_b") else weights.shape[-1:]


def _fits(step: _Step, rank: int, channels: int) -> bool:
    shapes = [np.shape(x) for term in step.terms for x in term if isinstance(x, np.ndarray)]
    if step.node.op in _NORMS and rank != len(step.node.attrs["data_format"]):
        return False
    if step.node.op == "BiasAdd" or step.node.op in _NORMS:
        return all(shape == (channels,) for shape in shapes)
    return all(len(shape) <= rank and shape[-1:] in ((), (1,), (channels,)) for shape in shapes)


def _fold_into(ranges: Ranges, sweep: Sweep, node: Node, product: Node, steps: list[_Step]) -> None:
    weights, rank = sweep.value(product.inputs[1]), _RANKS[product.op]
    if weights is None or weights.ndim != rank or not weights.size or is_splat(weights):
        return
    if weights.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return
    if product.attrs.get("data_format", "NHWC") not in _CHANNELS_LAST:
        return
    if sweep.uses[product.inputs[1]] > 1:  # shared weights would be stored twice
        return
    shape = _channel_shape(product, weights)
    channels = int(np.prod(shape))
    if not all(_fits(step, rank, channels) for step in steps):
        return
    scale, shift, largest = np.ones(channels), np.zeros(channels), np.zeros(channels)
    for factor, offset in (term for step in steps for term in step.terms):
        factor, offset = np.ravel(factor), np.ravel(offset)
        scale, largest = scale * factor, np.maximum(largest, abs(shift)) * abs(factor)
        shift = shift * factor + offset
        if not ((abs(scale) <= _MAX_SCALE) & (abs(shift) <= MODERATE)).all():
            return
        if (factor != 1).any() and ranges.of(Port(product.name)).magnitude > MODERATE:
            return
    folded = (weights * scale.reshape(shape)).astype(weights.dtype)
    bias = shift.astype(weights.dtype)
    if not (np.isfinite(folded).all() and np.isfinite(bias).all()):
        return
    # With no bias after it, a negative scale turns a sum of zero into -0.
    if ((scale <= 0) & (bias == 0)).any() or (largest > _MAX_RATIO * (1 + abs(shift))).any():
        return
    frame = sweep.waits(product, 1)
    waits = (c for step in steps for c in sweep.waits_for_inputs(step.node, but=step.position))
    controls = distinct(waits)
    inputs = product.inputs[0], sweep.constant(node, "weights", folded, frame)
    if not bias.any():
        controls = distinct(product.controls + controls)
        sweep.put(replace(product, name=node.name, inputs=inputs, controls=controls))
        return
    scaled = sweep.put(replace(product, name=sweep.fresh(node, product.op), inputs=inputs))
    inputs = scaled, sweep.constant(node, "bias", bias, frame)
    sweep.put(new_node(node.name, "BiasAdd", inputs, controls, T=weights.dtype))
