"""What the two forms of a TF1 TensorArray have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from headrace.dtypes import DType
from headrace.ir.core import Value
from headrace.ir.sizes import Shape
from headrace.ops.builder import OpBuilder
from headrace.ops.flow.element_shapes import Declared

WRITTEN_TWICE = "index {} has already been written to"
NOT_WRITTEN = "index {} has not been written to, and the element shape is not fully known"


class TensorArray(ABC):
    """What a handle stands for. Its methods take the flow, and those that write return one."""

    dtype: DType

    @abstractmethod
    def count(self, b: OpBuilder, flow: Any) -> Value: ...

    @abstractmethod
    def read(self, b: OpBuilder, flow: Any, index: Value) -> Any: ...

    @abstractmethod
    def write(self, b: OpBuilder, flow: Any, index: Value, item: Any) -> Any: ...

    @abstractmethod
    def gather(self, b: OpBuilder, flow: Any, indices: Value, shape: Declared) -> Any: ...

    @abstractmethod
    def scatter(self, b: OpBuilder, flow: Any, indices: Value, rows: Any) -> Any: ...

    @abstractmethod
    def concat(self, b: OpBuilder, flow: Any, row: Declared) -> tuple[Value, Value]: ...

    @abstractmethod
    def split(self, b: OpBuilder, flow: Any, tensor: Value, lengths: Value) -> Any: ...

    @abstractmethod
    def gradient(self, b: OpBuilder, source: str, prefix: Shape) -> TensorArray:
        """Zeros like this array, made once for each `source`. From now on it cannot grow."""

    @abstractmethod
    def close(self, b: OpBuilder) -> None: ...
