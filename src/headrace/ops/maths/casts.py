"""From one element type to another."""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import UnimplementedError
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


@lowering("Cast")
def cast(b: OpBuilder, x: Value, *, SrcT: DType, DstT: DType) -> Value:
    if SrcT == DstT:
        return x
    if dtypes.STRING in (SrcT, DstT):
        raise UnimplementedError(f"cannot cast {dtypes.name(SrcT)} to {dtypes.name(DstT)}")
    return b.convert(x, DstT)
