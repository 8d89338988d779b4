"""MapDefun: a function of each row of its arguments, with the results stacked."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError, OpInternalError
from headrace.graph.model import FunctionRef, PartialShape
from headrace.ir.core import NotCompilable, Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_countable
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.flow import loops, variants
from headrace.ops.flow.buffer_list import BufferList
from headrace.ops.flow.buffers import row_of
from headrace.ops.flow.element_shapes import Declared, complete, merged, require_complete
from headrace.ops.registry import host_kernel, lowering

_NO_ROWS = "with no rows, the output shapes must be fully known"


def _check_attrs(*, output_types: list[DType], output_shapes: list[PartialShape]) -> None:
    if len(output_types) != len(output_shapes):
        raise InvalidArgumentError("there must be one output shape for each output type")


def _row_count(arguments: list[Any]) -> Size:
    shapes = [variants.shape_of(x) for x in arguments]
    if not all(shapes) or any(shape[0] != shapes[0][0] for shape in shapes):
        listed = ", ".join(str(list(shape)) for shape in shapes)
        raise InvalidArgumentError(
            f"the arguments must have as many rows, but have shapes {listed}"
        )
    return require_countable(shapes[0][0], "rows")


def _row_shapes(results: list[Any], types: list[DType], shapes: list[Any]) -> list[Declared]:
    """`shapes`, with what one row's results add to them."""
    if len(results) != len(types):
        raise InvalidArgumentError(f"the function gives {len(results)} results, not {len(types)}")
    for result, dtype in zip(results, types):
        if getattr(result, "dtype", dtype) != dtype != dtypes.VARIANT:
            found = f"{dtypes.name(result.dtype)}, not {dtypes.name(dtype)}"
            raise InvalidArgumentError(f"the function gives {found}")
    return [merged(shape, variants.shape_of(x)) for shape, x in zip(shapes, results)]


@lowering("MapDefun", validate=_check_attrs)
def map_defun(
    b: OpBuilder,
    arguments: list[Any],
    captured: list[Any],
    *,
    f: FunctionRef,
    output_types: list[DType],
    output_shapes: list[PartialShape],
) -> list[Value]:
    count = _row_count(arguments)
    if dtypes.VARIANT in output_types:
        raise NotCompilable("it gives variants")
    rows = b.const(count, dtypes.INT32)
    if any(complete(shape) is None for shape in output_shapes):
        b.check(rows > 0, _NO_ROWS, error=OpInternalError)

    def step(state: list[Any]) -> list[Any]:
        i, *outputs = state
        results = b.call(f, [*(row_of(b, x, i) for x in arguments), *captured])
        results = [b.dereference(x) for x in results]
        _row_shapes(results, output_types, output_shapes)
        return [i + 1, *(x.written(b, i, row) for x, row in zip(outputs, results))]

    blank = [BufferList.reserved(b, *each, count) for each in zip(output_types, output_shapes)]
    _, *filled = loops.loop(b, [b.const(0, dtypes.INT32), *blank], lambda x: x[0] < rows, step)
    return [replace(x, are_set=None, any_set=None).stack(b, x.declared) for x in filled]


@host_kernel("MapDefun")
def map_defun_on_host(
    context: Context,
    arguments: list[Any],
    captured: list[Any],
    *,
    f: FunctionRef,
    output_types: list[DType],
    output_shapes: list[PartialShape],
) -> list[Any]:
    if not _row_count(arguments) and any(complete(shape) is None for shape in output_shapes):
        raise OpInternalError(_NO_ROWS)
    shapes: list[Declared] = list(output_shapes)
    results = []
    for row in zip(*map(variants.rows_of, arguments)):
        results.append(context.call(f, [*row, *captured]))
        shapes = _row_shapes(results[-1], output_types, shapes)
    return [
        variants.stacked([result[i] for result in results], require_complete(shape), dtype)
        for i, (shape, dtype) in enumerate(zip(shapes, output_types))
    ]
