"""What the two forms of a TensorList have in common."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Self

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.ops.flow.element_shapes import Declared, declared_by, merged
from headrace.ops.flow.variants import Summable

BAD_INDEX = "index {} is out of range for a list of {} elements"
FULL = "the list is full at {} elements"
EMPTY = "cannot pop from an empty list"


@dataclass(frozen=True, eq=False)
class TensorList(Summable):
    """Immutable. An element that was never set reads as zeros, if its shape can be told.

    The ops check dtypes and declared shapes; the methods check what depends on the contents.
    An `element_shape` is a shape tensor that says more about the elements that are not set.
    """

    dtype: DType
    declared: Declared
    limit: Size | None
    """The most elements that pushes may bring it to."""

    def narrowed(self, b: OpBuilder, element_shape: Value | None) -> Declared:
        if element_shape is None:
            return self.declared
        return merged(self.declared, declared_by(b, element_shape))

    def require_dtype(self, dtype: DType) -> Self:
        if dtype != self.dtype:
            types = f"{dtypes.name(self.dtype)}, not {dtypes.name(dtype)}"
            raise InvalidArgumentError(f"the list holds {types}")
        return self

    @abstractmethod
    def count(self, b: OpBuilder) -> Value:
        """The length, as an int32 scalar."""

    @abstractmethod
    def get(self, b: OpBuilder, index: Value, element_shape: Value | None) -> Any: ...

    @abstractmethod
    def set(self, b: OpBuilder, index: Value, item: Any) -> Self: ...

    @abstractmethod
    def push(self, b: OpBuilder, item: Any) -> Self: ...

    @abstractmethod
    def pop(self, b: OpBuilder, element_shape: Value | None) -> tuple[Self, Any]: ...

    @abstractmethod
    def stack(self, b: OpBuilder, shape: Declared, expected: int | None = None) -> Any:
        """`expected` is the length, where the graph states it."""

    @abstractmethod
    def gather(self, b: OpBuilder, indices: Value, shape: Declared) -> Any: ...

    @abstractmethod
    def scatter(self, b: OpBuilder, indices: Value, rows: Any) -> Self: ...

    @abstractmethod
    def concat(
        self, b: OpBuilder, shape: Declared, leading: Value | None = None
    ) -> tuple[Value, Value]:
        """The elements joined on their first axis, and their sizes along it.

        `leading` gives that size for the elements that are not set.
        """

    @abstractmethod
    def grown(self, b: OpBuilder, least: Size) -> Self:
        """With unset elements added, if it has fewer than `least`."""

    @abstractmethod
    def resized(self, b: OpBuilder, length: Size) -> Self: ...
