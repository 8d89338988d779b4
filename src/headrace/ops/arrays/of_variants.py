"""Moving the elements of variant tensors, by the lowerings that move strings on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.ir.core import NotCompilable, Value
from headrace.ops.arrays import creation, gathers, joins, reordering, shapes, slices
from headrace.ops.builder import OpBuilder
from headrace.ops.flow.variants import VARIANTS, elements_of, shape_of, tensor_of
from headrace.ops.registry import lowering

_MOVES: dict[str, Callable[..., Any]] = {
    "BroadcastTo": shapes.broadcast_to,
    "Fill": creation.fill,
    "Gather": gathers.gather,
    "GatherNd": gathers.gather_nd,
    "GatherV2": gathers.gather_v2,
    "Pack": joins.pack,
    "Reshape": shapes.reshape,
    "Roll": reordering.roll,
    "Split": joins.split,
    "SplitV": joins.split_unevenly,
    "StridedSlice": slices.strided_slice,
    "TensorStridedSliceUpdate": slices.strided_slice_update,
    "Tile": shapes.tile,
    "Unpack": joins.unpack,
}


def _as_objects(b: OpBuilder, x: Any) -> Any:
    if isinstance(x, list):
        return [_as_objects(b, item) for item in x]
    if isinstance(x, Value):
        return x
    return b.constant(np.fromiter(elements_of(x), object).reshape(shape_of(x)))


def _as_variants(b: OpBuilder, x: Any) -> Any:
    if isinstance(x, list):
        return [_as_variants(b, item) for item in x]
    return tensor_of(b.unwrap(x).flat, x.shape)


def _on_variants(move: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(move)
    def moved(b: OpBuilder, *inputs: Any, **attrs: Any) -> Any:
        if not b.eager:
            raise NotCompilable("it moves variants, which live on the host")
        return _as_variants(b, move(b, *_as_objects(b, list(inputs)), **attrs))

    return moved


for _op, _move in _MOVES.items():
    lowering(_op, types={"T": VARIANTS["T"], "Tparams": VARIANTS["T"]})(_on_variants(_move))
