"""Turns what a caller passes into the array that a tensor of the graph takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.graph.model import Graph, PartialShape, Port

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"})


def describe(dtype: DType, shape: PartialShape) -> str:
    sizes = "..." if shape is None else ", ".join("?" if n is None else str(n) for n in shape)
    return f"{dtypes.name(dtype)}[{sizes}]"


@dataclass
class Feed:
    label: str
    port: Port
    dtype: DType
    shape: PartialShape
    _accepted: tuple[int, ...] | None = None

    @classmethod
    def of(cls, graph: Graph, port: Port, label: str) -> Feed:
        from headrace.optimize.editing import port_dtype  # a warm start has no graph

        node = graph.nodes[port.node]
        shape = node.attrs.get("shape") if node.op in PLACEHOLDERS else None
        return cls(label, port, port_dtype(graph.nodes, port), shape)

    def convert(self, value: Any) -> Array:
        dtype = self.dtype
        if type(value) is not np.ndarray or value.dtype != dtype or dtype.hasobject:
            try:
                value = as_tensor(value, dtype)
            except (ValueError, TypeError, OverflowError) as problem:
                raise self.refusal(str(problem)) from None
        if value.shape != self._accepted:
            if not fits(value.shape, self.shape):
                raise self.refusal(f"got shape {list(value.shape)}")
            self._accepted = value.shape
        return value  # type: ignore[no-any-return]

    def refusal(self, problem: str) -> InvalidArgumentError:
        expected = describe(self.dtype, self.shape)
        return InvalidArgumentError(f"input {self.label!r} must be {expected}: {problem}")


def fits(shape: tuple[int | None, ...], declared: PartialShape) -> bool:
    return declared is None or (
        len(shape) == len(declared) and all(n is None or n == m for m, n in zip(shape, declared))
    )


def as_tensor(value: Any, dtype: DType) -> Array:
    """Floats may round. Any other conversion must keep each value, or raises ValueError."""
    if dtype == dtypes.STRING:
        return _as_strings(value)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        value = np.from_dlpack(value)
    given = np.asarray(value)
    if dtype in (dtypes.VARIANT, dtypes.RESOURCE):  # the graph does not say what it takes
        return _as_strings(value) if given.dtype.kind in "OSU" else given
    if given.dtype == dtype:
        return given
    if given.dtype.kind == "O" and all(isinstance(item, int | float) for item in given.flat):
        given = np.array(given.tolist())
    is_number = given.dtype.kind in "biufc" or dtypes.is_float(given.dtype)
    if not is_number or (dtypes.is_complex(given.dtype) and not dtypes.is_complex(dtype)):
        raise ValueError(f"got {'strings' if given.dtype.kind in 'SU' else given.dtype}")
    with np.errstate(all="ignore"):
        converted = given.astype(dtype)
        if dtype.kind in "biu" and not (
            np.array_equal(converted.astype(given.dtype), given)
            and np.array_equal(converted < 0, given < 0)
        ):
            raise ValueError(f"got {given.dtype} values that it cannot hold")
    return converted


def _as_strings(value: Any) -> Array:
    given = np.asarray(value, object)
    items = given.ravel().tolist()
    if set(map(type, items)) <= {bytes}:
        return given
    if odd := [item for item in items if not isinstance(item, str | bytes | bytearray)]:
        raise ValueError(f"got {type(odd[0]).__name__}")
    encoded = np.empty(len(items), object)
    encoded[:] = [item.encode() if isinstance(item, str) else bytes(item) for item in items]
    return encoded.reshape(given.shape)
