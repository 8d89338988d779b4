"""Constants, placeholders and identity ops."""

from __future__ import annotations

from typing import Any

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.graph.dead import DEAD
from headrace.ir.core import NotCompilable, Value
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import host_kernel, lowering


@lowering("Const", "HostConst")
def const(b: OpBuilder, *, value: Array) -> Value:
    return b.constant(value)


@lowering(
    "Identity", "RefIdentity", "IdentityN", "LoopCond", "DebugGradientRefIdentity", forwards=True
)
def identity(b: OpBuilder, x: Any) -> Any:
    return x


@host_kernel("Identity", forwards=True)
def identity_on_host(x: Any) -> Any:
    """Host loops are full of them, and a builder for each would double their cost."""
    return x


@lowering(
    "Snapshot",
    "DeepCopy",
    "_EagerConst",
    "StopGradient",
    "PreventGradient",
    "GuaranteeConst",
    "PlaceholderWithDefault",
    "DebugGradientIdentity",
    "DebugIdentity",
    "DebugIdentityV2",
    "DebugIdentityV3",
    forwards=True,
)
def snapshot(b: OpBuilder, x: Any) -> Any:
    return b.dereference(x)


@lowering("NoOp", "ControlTrigger")
def no_op(b: OpBuilder) -> None:
    """Only its control edges matter."""


@lowering("Switch", "RefSwitch", forwards=True)
def switch(b: OpBuilder, data: Any, pred: Any) -> tuple[Any, Any]:
    pred = b.dereference(pred)
    if not isinstance(pred, Value) or pred.constant is None:
        raise NotCompilable("its branches have no structured form")
    if pred.shape or pred.dtype != dtypes.BOOL:
        raise InvalidArgumentError(f"the predicate must be a scalar bool, but is {pred}")
    data = data if b.node_op == "RefSwitch" else b.dereference(data)
    return (DEAD, data) if pred.constant.item() else (data, DEAD)


@lowering("Merge", "RefMerge", forwards=True)
def merge(b: OpBuilder, inputs: list[Any]) -> tuple[Any, Value]:
    index = next(i for i, x in enumerate(inputs) if x is not DEAD)
    value = inputs[index] if b.node_op == "RefMerge" else b.dereference(inputs[index])
    return value, b.const(index, dtypes.INT32)


@lowering("RefSelect", forwards=True)
def select_reference(b: OpBuilder, index: Any, inputs: list[Any]) -> Any:
    position = b.integer(require_rank(b.dereference(index), 0, "the index"))
    if not 0 <= position < len(inputs):
        raise InvalidArgumentError(f"index {position} is out of range for {len(inputs)} inputs")
    return inputs[position]


@lowering("DeviceIndex")
def device_index(b: OpBuilder, *, device_names: list[str]) -> Value:
    """Which of a function's versions to run: the CPU's, or else the default after the last."""
    return b.const([*device_names, "CPU"].index("CPU"), dtypes.INT32)


@host_kernel("Placeholder", "PlaceholderV2")
def placeholder(*, dtype: DType) -> None:
    raise InvalidArgumentError(f"this {dtypes.name(dtype)} placeholder must be fed a value")
