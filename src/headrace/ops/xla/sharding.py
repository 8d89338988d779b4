"""On one device, marks of sharding and placement change nothing, and neither do collectives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.errors import UnimplementedError
from headrace.formats.stablehlo.model import TensorType
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.xla.computations import Computation, only
from headrace.ops.xla.rules import custom_call, rule

SEVERAL_DEVICES = "it needs several devices, and headrace runs on one"


@rule("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier")
@custom_call("Sharding", "xla.sdy.FuncResultSharding", "xla.sdy.PropagationBarrier")
@custom_call("annotate_device_placement", "LayoutConstraint")
def mark(b: OpBuilder, *inputs: Value) -> Sequence[Value]:
    return inputs


@rule("sdy.sharding_group")
def group(b: OpBuilder, x: Value) -> list[Value]:
    return []


@custom_call("SPMDFullToShardShape", "SPMDShardToFullShape")
def whole_shard(b: OpBuilder, x: Value, *, result: TensorType) -> Value:
    if any(n is not None and size != n for size, n in zip(x.shape, result.shape or ())):
        raise UnimplementedError(SEVERAL_DEVICES)
    return x


@rule("sdy.manual_computation", forwards=True)
def on_each_shard(b: OpBuilder, *inputs: Any, regions: list[Computation]) -> list[Any]:
    """A body that expects only a part of an input is refused for its shape."""
    return only(regions).call(b, inputs)


@rule("replica_id", "partition_id")
def device_number(b: OpBuilder) -> Value:
    return b.const(0, dtypes.UINT32)


def require_one_device(devices: Any) -> None:
    if not isinstance(devices, np.ndarray) or devices.size > 2 or devices.any():
        raise UnimplementedError(SEVERAL_DEVICES)


@rule("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "collective_broadcast")
def collective(b: OpBuilder, *inputs: Value, replica_groups: Any) -> Sequence[Value]:
    require_one_device(replica_groups)
    return inputs


@rule("collective_permute")
def permute(b: OpBuilder, x: Value, *, source_target_pairs: Any) -> Value:
    require_one_device(source_target_pairs)
    return x if source_target_pairs.size else b.zeros(x.shape, x.dtype)
