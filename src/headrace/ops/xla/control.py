"""Loops, branches, tuples, tokens, assertions, and calls back into TensorFlow's functions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from headrace import dtypes
from headrace.errors import UnimplementedError
from headrace.formats.stablehlo.model import TOKEN, TensorType
from headrace.ir.core import Value
from headrace.ir.failure import literal
from headrace.ir.simplify import splat
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import carry
from headrace.ops.xla.computations import Computation, only
from headrace.ops.xla.rules import Caller, common_shape, custom_call, require, rule


def _scalar(item: Any, dtype: dtypes.DType, name: str) -> Value:
    if not isinstance(item, Value) or item.shape or item.dtype != dtype:
        require(False, f"its {name} must be a scalar of {dtypes.name(dtype)}, not {item}")
    scalar: Value = item
    return scalar


def _without_tuples(items: list[Any]) -> list[Any]:
    if any(isinstance(x, tuple) for x in items):
        raise UnimplementedError("headrace does not support tuples in loops and branches")
    return items


@rule("while", forwards=True)
def while_loop(b: OpBuilder, *start: Any, regions: list[Computation]) -> list[Any]:
    require(len(regions) == 2, "it takes a condition and a body")
    condition, body = regions
    _without_tuples(list(start))
    # Weights and sizes pass through the state unchanged, and stay known for what they are.
    varying = [i for i, x in enumerate(start) if x is not TOKEN and i not in body.unchanged]

    def arguments(state: Sequence[Value]) -> list[Any]:
        carried = dict(zip(varying, state))
        return [carried.get(i, invariant) for i, invariant in enumerate(start)]

    def goes_on(*state: Value) -> Value:
        results = condition.call(b, arguments(state))
        return _scalar(results[0] if len(results) == 1 else results, dtypes.BOOL, "condition")

    def advance(*state: Value) -> list[Value]:
        results = body.call(b, arguments(state))
        require(len(results) == len(start), f"its body must give {len(start)} values")
        return b.decided(lambda: [_like(b, results[i], x) for i, x in zip(varying, state)])

    return arguments(b.while_loop(goes_on, advance, [start[i] for i in varying]))


def _like(b: OpBuilder, item: Any, old: Value) -> Value:
    require(isinstance(item, Value) and item.dtype == old.dtype, f"its body changes {old}")
    return b.emit("reshape", [item], shape=common_shape([old, item]))


@rule("case")
def case(b: OpBuilder, index: Value, *, regions: list[Computation]) -> list[Any]:
    require(regions, "it has no branches")

    def branch(region: Computation) -> list[Any]:
        return _without_tuples(region.call(b, []))

    if (known := splat(_scalar(index, dtypes.INT32, "index"))) is not None:
        return regions[known if 0 <= known < len(regions) else -1].call(b, [])
    return carry.choose(b, index, [partial(branch, region) for region in regions])


@rule("if")
def if_(b: OpBuilder, condition: Value, *, regions: list[Computation]) -> list[Any]:
    index = b.convert(~_scalar(condition, dtypes.BOOL, "condition"), dtypes.INT32)
    return case(b, index, regions=regions)


@rule("map")
def map_elements(
    b: OpBuilder, *inputs: Value, regions: list[Computation], result: TensorType
) -> list[Value]:
    common_shape(inputs)
    return only(regions).on_scalars(b, inputs, [result.dtype])(b, *inputs)


@rule("optimization_barrier", "builtin.unrealized_conversion_cast", forwards=True)
def unchanged(b: OpBuilder, *items: Any) -> Sequence[Any]:
    return items


@rule("tuple", forwards=True)
def make_tuple(b: OpBuilder, *items: Any) -> list[Any]:
    return [items]


@rule("get_tuple_element", forwards=True)
def tuple_element(b: OpBuilder, items: Any, *, index: int) -> list[Any]:
    require(isinstance(items, tuple) and 0 <= index < len(items), f"there is no element {index}")
    return [items[index]]


@rule("after_all", "create_token", forwards=True)
def token(b: OpBuilder, *earlier: Any) -> list[Any]:
    """Effects happen in the order of the module's text, so tokens hold nothing."""
    return [TOKEN]


@custom_call("shape_assertion")
def shape_assertion(
    b: OpBuilder, condition: Value, *sizes: Value, error_message: str, caller: Caller
) -> list[Value]:
    details: list[Value] = []

    def slot(match: re.Match[str]) -> str:
        require(int(match[1]) < len(sizes), "its message names an operand that it lacks")
        size = b.convert(sizes[int(match[1])], dtypes.INT64)
        details.append(_scalar(size, dtypes.INT64, "detail"))
        return "{}"

    if caller.checks_shapes:
        template = re.sub(r"\{\{([0-9]{1,4})\}\}", slot, literal(error_message))
        b.check(_scalar(condition, dtypes.BOOL, "condition"), template, *details)
    return []


@custom_call("tf.call_tf_function")
def call_tensorflow(
    b: OpBuilder, *arguments: Value, called_index: int, caller: Caller
) -> list[Value]:
    require(0 <= called_index < len(caller.functions), f"there is no function {called_index}")
    results = [b.dereference(x) for x in b.call(caller.functions[called_index], arguments)]
    require(all(isinstance(x, Value) for x in results), "its function must give tensors")
    return results
