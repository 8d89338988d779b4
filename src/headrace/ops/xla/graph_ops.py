"""XLA's ops as nodes of a graph, as jax2tf wrote them before it had modules."""

from __future__ import annotations

from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.formats.stablehlo.dimension_numbers import parse_numbers
from headrace.formats.stablehlo.model import TensorType
from headrace.graph.model import FunctionRef, PartialShape
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_min_rank, require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import control
from headrace.ops.maths.einsum import einsum
from headrace.ops.registry import host_kernel, lowering
from headrace.ops.xla import (
    elementwise,
    indexing,
    layout,
    linear_algebra,
    products,
    random_bits,
    reductions,
    sorting,
)
from headrace.ops.xla.computations import Computation
from headrace.ops.xla.interpreter import find_custom_call
from headrace.ops.xla.rules import Caller, common_shape, require

_ALGORITHMS = {1: "PHILOX", 2: "THREE_FRY", 3: "DEFAULT"}

lowering("XlaWhile", forwards=True)(control.while_loop)
host_kernel("XlaWhile", forwards=True)(control.while_on_host)
lowering("XlaIf", forwards=True)(control.if_)
host_kernel("XlaIf", forwards=True)(control.if_on_host)
lowering("XlaPad")(layout.dynamic_pad)
lowering("XlaReducePrecision")(elementwise.reduce_precision)


def _regions(*functions: FunctionRef) -> list[Computation]:
    return [Computation.of_function(function) for function in functions]


def _padding(b: OpBuilder, amounts: Value) -> Value:
    require_shape(amounts.shape[1:], [2], "each row of the padding")
    return amounts


def _integers(b: OpBuilder, vector: Value) -> list[int]:
    return [int(n) for n in layout.size_vector(b, require_rank(vector, 1, "a list of sizes"))]


@lowering("XlaDot", "XlaDotV2")
def dot(
    b: OpBuilder,
    x: Value,
    y: Value,
    *,
    dimension_numbers: bytes,
    preferred_element_type: DType | None = None,
) -> Value:
    result = TensorType(x.dtype if preferred_element_type is None else preferred_element_type, None)
    return products.dot_general(b, x, y, **parse_numbers("Dot", dimension_numbers), result=result)


@lowering("XlaConv", "XlaConvV2")
def convolution(
    b: OpBuilder,
    x: Value,
    filters: Value,
    strides: Value,
    padding: Value,
    lhs_dilation: Value,
    rhs_dilation: Value,
    feature_group_count: Value,
    *,
    dimension_numbers: bytes,
    preferred_element_type: DType | None = None,
    batch_group_count: int = 1,
) -> Value:
    dtype = x.dtype if preferred_element_type is None else preferred_element_type
    return products.convolution(
        b,
        x,
        filters,
        _padding(b, padding),
        **parse_numbers("Convolution", dimension_numbers),
        window_strides=_integers(b, strides),
        lhs_dilation=_integers(b, lhs_dilation),
        rhs_dilation=_integers(b, rhs_dilation),
        feature_group_count=b.integer(feature_group_count),
        batch_group_count=batch_group_count,
        result=TensorType(dtype, None),
    )


@lowering("XlaEinsum")
def xla_einsum(b: OpBuilder, x: Value, y: Value, *, equation: str) -> Value:
    return einsum(b, [x, y], equation=equation)


@lowering("XlaGather")
def gather(
    b: OpBuilder, x: Value, indices: Value, slice_sizes: Value, *, dimension_numbers: bytes
) -> Value:
    return indexing.gather(b, x, indices, slice_sizes, **parse_numbers("Gather", dimension_numbers))


@lowering("XlaScatter")
def scatter(
    b: OpBuilder, *operands: Value, update_computation: FunctionRef, dimension_numbers: bytes
) -> Value:
    numbers = parse_numbers("Scatter", dimension_numbers)
    return indexing.scatter(b, *operands, regions=_regions(update_computation), **numbers)[0]


@lowering("XlaVariadicReduce", "XlaVariadicReduceV2")
def variadic_reduce(
    b: OpBuilder,
    inputs: list[Value],
    initial: list[Value],
    *,
    dimensions_to_reduce: list[int],
    reducer: FunctionRef,
) -> list[Value]:
    regions = _regions(reducer)
    return reductions.reduce(b, *inputs, *initial, dimensions=dimensions_to_reduce, regions=regions)


@lowering("XlaReduce")
def reduce(
    b: OpBuilder, x: Value, initial: Value, *, dimensions_to_reduce: list[int], reducer: FunctionRef
) -> Value:
    regions = _regions(reducer)
    return reductions.reduce(b, x, initial, dimensions=dimensions_to_reduce, regions=regions)[0]


@lowering("XlaReduceWindow")
def reduce_window(b: OpBuilder, *operands: Value, computation: FunctionRef) -> Value:
    _padding(b, operands[-1])
    return reductions.dynamic_reduce_window(b, *operands, regions=_regions(computation))[0]


@lowering("XlaSelectAndScatter")
def select_and_scatter(
    b: OpBuilder,
    x: Value,
    window: Value,
    strides: Value,
    padding: Value,
    source: Value,
    initial: Value,
    *,
    select: FunctionRef,
    scatter: FunctionRef,
) -> Value:
    return reductions.select_and_scatter(
        b,
        x,
        source,
        initial,
        window_dimensions=layout.shape_in(b, window),
        window_strides=_integers(b, strides),
        padding=layout.size_vector(b, _padding(b, padding)),
        regions=_regions(select, scatter),
    )


@lowering("XlaKeyValueSort")
def key_value_sort(b: OpBuilder, *inputs: Value) -> list[Value]:
    common_shape(inputs)
    order = b.argsort(elementwise.sort_key(b, require_min_rank(inputs[0], 1, "the keys")))
    return [b.take_along_axis(x, order, -1, in_range=True) for x in inputs]


@lowering("XlaSort", types={"T": lambda dtype: dtype.kind not in "OV" or dtypes.is_float(dtype)})
def sort(b: OpBuilder, x: Value) -> Value:
    return key_value_sort(b, x)[0]


@lowering("XlaVariadicSort")
def variadic_sort(
    b: OpBuilder, inputs: list[Value], axis: Value, *, comparator: FunctionRef
) -> list[Value]:
    return sorting.sort(b, *inputs, dimension=b.integer(axis), regions=_regions(comparator))


@lowering("XlaRngBitGenerator")
def bit_generator(
    b: OpBuilder, algorithm: Value, state: Value, shape: Value, *, dtype: DType
) -> list[Value]:
    number = b.integer(algorithm)
    require(number in _ALGORITHMS, f"algorithm {number} is unknown")
    extents = tuple(layout.shape_in(b, shape))
    return random_bits.generate(b, _ALGORITHMS[number], state, extents, dtype)


@lowering("XlaSelfAdjointEig")
def self_adjoint_eig(b: OpBuilder, matrix: Value, *, lower: bool) -> tuple[Value, Value]:
    """It always converges, whatever `max_iter` and `epsilon` allow."""
    vectors, values = linear_algebra.hermitian_eig(b, matrix, lower)
    return b.convert(values, matrix.dtype), vectors


@lowering("XlaSvd")
def svd(b: OpBuilder, matrix: Value) -> list[Value]:
    return [b.convert(x, matrix.dtype) for x in linear_algebra.svd(b, matrix, full=True)]


@lowering("XlaBroadcastHelper")
def broadcast_helper(b: OpBuilder, x: Value, y: Value, dimensions: Value) -> tuple[Value, Value]:
    """Gives the operand of lower rank the other's, with sizes of 1."""
    if not (axes := _integers(b, dimensions)):
        require(x.rank == y.rank or not (x.rank and y.rank), f"{x} and {y} need broadcast_dims")
        return x, y
    require(axes == sorted(axes), f"broadcast_dims must ascend, but are {axes}")
    if x.rank < y.rank:
        return layout.aligned(b, x, axes, y.rank), y
    return x, layout.aligned(b, y, axes, x.rank)


@lowering("XlaDequantize")
def dequantize(
    b: OpBuilder, x: Value, *, min_range: float, max_range: float, mode: str, transpose_output: bool
) -> Value:
    """Each word holds four bytes, the highest first."""
    require(mode == "MIN_COMBINED", f"the mode must be MIN_COMBINED, not {mode!r}")
    words, half = require_min_rank(x, 1, "the input")[..., None], dtypes.bfloat16()
    levels = (words >> b.const(np.array([24, 16, 8, 0], np.uint32))) & 0xFF
    low, high = b.const(min_range, half), b.const(max_range, half)
    y = b.convert(levels, half) * ((high - low) / 255) + low
    y = b.reshape(y, (*x.shape[:-1], 4 * x.shape[-1]))
    return b.transpose(y, reversed(range(y.rank))) if transpose_output else y


@lowering("XlaCustomCallV2")
def custom_call(
    b: OpBuilder,
    operands: list[Value],
    *,
    call_target_name: str,
    backend_config: str,
    result_dtypes: list[DType],
    result_shapes: list[PartialShape],
) -> list[Value]:
    types = [*map(TensorType, result_dtypes, result_shapes)]
    offered: dict[str, Any] = {"backend_config": backend_config, "caller": Caller(), "regions": []}
    offered |= {"results": types, "result": types[0] if types else None, "result_shapes": []}
    results = find_custom_call(call_target_name)(b, operands, offered)
    require([x.dtype for x in results] == result_dtypes, f"{call_target_name} gives {results}")
    return results


@lowering("XlaCustomCall")
def single_custom_call(
    b: OpBuilder,
    operands: list[Value],
    *,
    target_name: str,
    backend_config: str,
    dtype: DType,
    shape: PartialShape,
) -> Value:
    return custom_call(
        b,
        operands,
        call_target_name=target_name,
        backend_config=backend_config,
        result_dtypes=[dtype],
        result_shapes=[shape],
    )[0]
