"""Variant tensors: a scalar one is its Python object, and any other is a `VariantTensor`."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering

VARIANTS = {"T": lambda dtype: dtype == dtypes.VARIANT}


class Summable(ABC):
    """A variant that can be a gradient."""

    @abstractmethod
    def zeros_like(self, b: OpBuilder) -> Summable: ...

    @abstractmethod
    def plus(self, b: OpBuilder, other: Any) -> Summable:
        """`other` is of the same class."""


class _Nothing:
    def __repr__(self) -> str:
        return "an empty variant"


NOTHING = _Nothing()
"""The zero of the variant type."""


@dataclass(frozen=True, eq=False)
class VariantTensor:
    """Of rank 1 or more. It lives on the host."""

    items: Array

    @property
    def shape(self) -> Shape:
        return tuple(self.items.shape)


def tensor_of(items: Iterable[Any], shape: Shape) -> Any:
    """The variant tensor with these elements, in row-major order."""
    array = np.fromiter(items, object).reshape([int(size) for size in shape])
    return VariantTensor(array) if shape else array.item()


def elements_of(tensor: Any) -> list[Any]:
    return list(tensor.items.flat) if isinstance(tensor, VariantTensor) else [tensor]


def shape_of(x: Any) -> Shape:
    """Of a tensor of any dtype."""
    return x.shape if isinstance(x, Value | np.ndarray | VariantTensor) else ()


def zeros(b: OpBuilder, shape: Shape, dtype: DType) -> Any:
    if dtype == dtypes.VARIANT:
        return tensor_of([NOTHING] * int(sizes.product(shape)), shape)
    return b.zeros(shape, dtype)


def rows_of(tensor: Any) -> list[Any]:
    """A host tensor of any dtype, split along its first axis."""
    if isinstance(tensor, VariantTensor):
        return [VariantTensor(row) if tensor.items.ndim > 1 else row for row in tensor.items]
    rows: list[Any] = [None] * len(tensor)  # fails at once where an empty tensor has 2**40 rows
    for i in range(len(rows)):
        rows[i] = tensor[i, ...]
    return rows


def stacked(rows: Sequence[Any], shape: Shape, dtype: DType) -> Any:
    """Host tensors of one shape along a new first axis. A row that is None gives zeros."""
    whole = len(rows), *map(int, shape)
    is_variant = dtype == dtypes.VARIANT
    result = np.full(whole, NOTHING, object) if is_variant else dtypes.zeros(whole, dtype)
    for i, row in enumerate(rows):
        if row is not None:
            result[i : i + 1] = row.items if isinstance(row, VariantTensor) else row
    return VariantTensor(result) if is_variant else result


@lowering("ZerosLike", types=VARIANTS)
def zeros_like(b: OpBuilder, x: Any) -> Any:
    if isinstance(x, Value):
        return b.zeros(x.shape, x.dtype)
    if isinstance(x, Summable):
        return x.zeros_like(b)
    if x is not NOTHING:
        raise InvalidArgumentError(f"a {type(x).__name__} has no zero")
    return x


def _in_shape(b: OpBuilder, x: Value, shape: Shape) -> Value:
    """Checks the sizes that are computed at run time, without a question that restarts the op."""
    if not sizes.computed_in((x.shape, shape)):
        return x
    for pair in zip(shape, x.shape):
        if not sizes.same(*pair):
            m, n = (b.const(size, dtypes.INT64) for size in pair)
            b.check(b.equal(m, n), "cannot add elements of sizes {} and {}", m, n)
    return b.emit("reshape", [x], shape=shape)


def add(b: OpBuilder, x: Any, y: Any) -> Any:
    if x is NOTHING or y is NOTHING:
        return y if x is NOTHING else x
    if isinstance(x, Value) and isinstance(y, Value) and x.rank == y.rank:
        y = _in_shape(b, y, x.shape)
    if shape_of(x) != shape_of(y):
        raise InvalidArgumentError(f"cannot add shapes {list(shape_of(x))} and {list(shape_of(y))}")
    if type(x) is not type(y) or not isinstance(x, Value | Summable):
        raise InvalidArgumentError(f"cannot add a {type(x).__name__} and a {type(y).__name__}")
    return x + y if isinstance(x, Value) else x.plus(b, y)


@lowering("AddN", types=VARIANTS)
def add_n(b: OpBuilder, inputs: list[Any]) -> Any:
    return functools.reduce(functools.partial(add, b), inputs)
