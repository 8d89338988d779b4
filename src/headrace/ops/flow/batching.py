"""TensorFlow Serving's batching inside a graph. Here each call is a batch of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from headrace.errors import FailedPreconditionError, InvalidArgumentError
from headrace.graph.model import FunctionRef
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.flow.control import call, call_on_host
from headrace.ops.flow.variants import shape_of
from headrace.ops.registry import host_kernel, lowering
from headrace.state.resources import dereferenced


def _have_equal_rows(tensors: Sequence[Any]) -> bool:
    shapes = [shape_of(x) for x in tensors]
    return all(shape and shape[0] == shapes[0][0] for shape in shapes)


def _batch(inputs: list[Any]) -> list[Any]:
    if not _have_equal_rows(inputs):
        raise InvalidArgumentError("the inputs must have a first axis, of one size")
    return inputs


def _results(inputs: list[Any], results: list[Any]) -> list[Any]:
    if not _have_equal_rows([inputs[0], *results]):
        raise FailedPreconditionError("the results must have a row for each row of the inputs")
    return results


@lowering("BatchFunction", forwards=True)
def batch_function(
    b: OpBuilder, inputs: list[Any], captured: list[Any], *, f: FunctionRef
) -> list[Any]:
    inputs = _batch([b.dereference(x) for x in inputs])
    return _results(inputs, call(b, [*inputs, *captured], f=f))


@host_kernel("BatchFunction", forwards=True)
def batch_function_on_host(
    context: Context, inputs: list[Any], captured: list[Any], *, f: FunctionRef
) -> list[Any]:
    inputs = _batch([dereferenced(x) for x in inputs])
    return _results(inputs, call_on_host(context, [*inputs, *captured], f=f))
