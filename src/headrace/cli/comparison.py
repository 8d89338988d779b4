"""Compares tensors with TensorFlow's, allowing for the rounding on the way to them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.formats.stablehlo.bytecode import read_module
from headrace.formats.stablehlo.model import Region, TensorType
from headrace.graph.model import Function, Library, Node
from headrace.graph.traversal import called_functions, reachable_nodes, topological_order
from headrace.runtime.feeds import describe

FINEST = 1e-4
_OF_COARSE_TYPES = {"float16": 1e-2, "bfloat16": 5e-2}
_NOT_NUMBERS = frozenset({"Shape", "ShapeN", "Size", "Rank"})


def tolerances(function: Function, library: Library) -> dict[str, float]:
    """For each node, that of the coarsest type on the way to it."""
    found: dict[str, float] = {}
    for node in topological_order(function):
        callees = map(library.instantiate, called_functions(node, library))
        inside = (inner for callee in callees for _, inner in reachable_nodes(callee, library))
        own = (_OF_COARSE_TYPES.get(name, FINEST) for x in (node, *inside) for name in _types(x))
        before = (found.get(port.node, FINEST) for port in node.inputs)
        found[node.name] = FINEST if node.op in _NOT_NUMBERS else max(FINEST, *own, *before, 0)
    return found


def _types(node: Node) -> Iterator[str]:
    for value in node.attrs.values():
        items = value if isinstance(value, list) else [value]
        yield from (item.name for item in items if isinstance(item, np.dtype))
    if node.op == "XlaCallModule":
        module = read_module(node.attrs["module"].encode(errors="surrogateescape"))
        yield from _types_in(module.values())


def _types_in(regions: Iterable[Region]) -> Iterator[str]:
    for op in (op for region in regions for op in region.operations):
        yield from (x.type.dtype.name for x in op.results if isinstance(x.type, TensorType))
        yield from _types_in(op.regions)


@dataclass(frozen=True)
class Comparison:
    problem: str | None
    largest_error: float = 0.0
    """Among the elements that are finite on both sides."""


def is_inexact(x: Array) -> bool:
    return dtypes.is_float(x.dtype) or dtypes.is_complex(x.dtype)


def compare(got: Array, want: Array, tolerance: float, least_scale: float = 0.0) -> Comparison:
    if want.dtype.names:  # TensorFlow wraps quantised integers in a record
        want = want[want.dtype.names[0]]
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        types = describe(got.dtype, got.shape), describe(want.dtype, want.shape)
        return Comparison("it is {}, but in TensorFlow {}".format(*types))
    largest, same = 0.0, np.asarray(got == want)
    if is_inexact(got):
        ours, theirs, floor = _wide(got), _wide(want), tolerance * max(scale_of(want), least_scale)
        with np.errstate(all="ignore"):
            same = np.asarray(np.isclose(ours, theirs, tolerance, floor, equal_nan=True))
            errors = np.abs(ours - theirs)[np.isfinite(ours) & np.isfinite(theirs)]
        largest = float(min(errors.max(initial=0), np.finfo(np.float64).max))
    if same.all():
        return Comparison(None, largest)
    at = np.unravel_index(np.argmin(same), same.shape)
    values = f"at {[int(i) for i in at]} it is {got[at]!s:.60}, but in TensorFlow {want[at]!s:.60}"
    return Comparison(f"{(~same).sum()} of {same.size} elements differ; {values}", largest)


def _wide(x: Array) -> Array:
    return x.astype(np.complex128 if dtypes.is_complex(x.dtype) else np.float64)


def scale_of(x: Array) -> float:
    """A sum of large terms is only as exact as they are. The median is that scale, and unlike the
    mean it is not swamped by a few masks of -1e9."""
    sizes = np.abs(_wide(x))
    sizes = sizes[np.isfinite(sizes) & (sizes != 0)]
    return float(np.median(sizes)) if sizes.size else 0.0


def loss(got: Array, want: Array) -> dict[str, float]:
    """What a narrower precision has cost. An output with another shape has nothing in common."""
    if got.shape != want.shape or not got.size:
        return {"equal": float(got.shape == want.shape)}
    if not is_inexact(got):
        return {"equal": float(np.mean(got == want))}
    ours, theirs = _wide(got), _wide(want)
    is_counted = np.isfinite(ours) & np.isfinite(theirs)
    a, b = ours[is_counted], theirs[is_counted]
    lengths = float(np.linalg.norm(a) * np.linalg.norm(b))
    found = {
        "cosine": float(np.vdot(a, b).real / lengths) if lengths else float(np.array_equal(a, b)),
        "largest_error": float(np.abs(a - b).max(initial=0)),
    }
    if lost := np.mean(np.isfinite(theirs) & ~is_counted):
        found["not_finite"] = float(lost)
    if got.ndim > 1 and got.shape[-1] > 1:
        found["same_largest"] = float(np.mean(ours.real.argmax(-1) == theirs.real.argmax(-1)))
    return found
