"""How an element's flat components nest, in a form that JSON can hold."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from headrace.data.live import tensorflow
from headrace.errors import UnimplementedError
from headrace.signature import RaggedArray, SparseArray

Structure: TypeAlias = list[Any]
"""A kind, and then its details."""

Assembler: TypeAlias = Callable[[Iterator[Any]], Any]


def describe(spec: Any) -> Structure:
    tf = tensorflow()
    if isinstance(spec, tf.TensorSpec):
        return ["tensor"]
    if isinstance(spec, tf.SparseTensorSpec):
        return ["sparse"]
    if isinstance(spec, tf.RaggedTensorSpec):
        return ["ragged", spec.ragged_rank]
    if type(spec).__name__ == "NoneTensorSpec":
        return ["none"]
    if isinstance(spec, Mapping) and all(isinstance(key, str | int) for key in spec):
        return ["dict", list(spec), [describe(spec[key]) for key in sorted(spec)]]
    if isinstance(spec, tuple):
        items = list(map(describe, spec))
        fields = getattr(spec, "_fields", None)
        return ["named", type(spec).__name__, list(fields), items] if fields else ["tuple", items]
    raise UnimplementedError(f"elements that hold a {type(spec).__name__} cannot be NumPy arrays")


def assembler(structure: Structure) -> Assembler:
    """A function that nests the components that it takes from an iterator."""
    match structure:
        case ["tensor"]:
            return next
        case ["none"]:
            return lambda _: None
        case ["sparse"]:
            return lambda parts: SparseArray(next(parts), next(parts), next(parts))
        case ["ragged", int(rank)] if rank >= 0:
            return functools.partial(_ragged, rank)
        case ["tuple", list(items)]:
            makers = list(map(assembler, items))
            return lambda parts: tuple([make(parts) for make in makers])
        case ["named", str(name), list(fields), list(items)] if len(fields) == len(items):
            named: Any = collections.namedtuple(name, fields, rename=True)  # type: ignore[misc]
            values = assembler(["tuple", items])
            return lambda parts: named(*values(parts))
        case ["dict", list(keys), list(items)] if len(set(keys)) == len(items):
            order, values = sorted(keys), assembler(["tuple", items])
            return lambda parts: dict.fromkeys(keys) | dict(zip(order, values(parts)))
    raise ValueError(f"{structure!r:.80} describes no structure")


def width_of(structure: Structure) -> int:
    """How many components its assembler takes."""
    match structure:
        case ["tensor"]:
            return 1
        case ["sparse"]:
            return 3
        case ["ragged", int(rank)]:
            return rank + 1
        case [_, *_, list(items)]:
            return sum(map(width_of, items))
    return 0


def _ragged(rank: int, parts: Iterator[Any]) -> Any:
    values, *splits = (next(parts) for _ in range(rank + 1))
    return functools.reduce(RaggedArray, reversed(splits), values)
