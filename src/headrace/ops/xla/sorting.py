"""Sorts by any comparison, and the greatest elements of rows."""

from __future__ import annotations

from collections.abc import Sequence

from headrace import dtypes
from headrace.formats.stablehlo.model import TensorType
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.shaping import normalize_axis
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_min_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.xla.computations import Computation, ScalarFunction, Trace, only
from headrace.ops.xla.elementwise import sort_key
from headrace.ops.xla.layout import result_shape
from headrace.ops.xla.rules import common_shape, custom_call, one_for_each, require, rule


def _keys(trace: Trace) -> list[tuple[Value, bool]] | None:
    """If it compares one key after another: each key, and whether it descends."""
    b, parameters = trace.b, trace.parameters
    mirrored = trace.replay(b, [parameters[i ^ 1] for i in range(len(parameters))])
    from_first = trace.replay(b, [parameters[i & ~1] for i in range(len(parameters))])
    keys, test = [], trace.results[0]
    while True:
        less, otherwise = test.operands if test.op == "or" else (test, None)
        if less.op != "lt" or mirrored[less.operands[0]] is not less.operands[1]:
            return None
        x, y = less.operands
        if from_first[x] is not x and from_first[y] is not y:
            return None
        keys.append((x, from_first[x] is not x))
        if otherwise is None:
            return keys
        if otherwise.op != "and" or not _is_tie(otherwise.operands[0], x, y):
            return None
        test = otherwise.operands[1]


def _is_tie(test: Value, x: Value, y: Value) -> bool:
    if test.op != "eq":
        return False
    # Booleans are ordered as integers, but may be tested for equality as they are.
    is_bool = test.operands[0].dtype == dtypes.BOOL and x.op == y.op == "convert"
    return set(test.operands) == ({*x.operands, *y.operands} if is_bool else {x, y})


def _order_by_keys(b: OpBuilder, keys: Sequence[Value], count: Size) -> Value:
    order = b.argsort(keys[-1], count if len(keys) == 1 else None)
    for key in reversed(keys[:-1]):
        ranks = b.argsort(b.take_along_axis(key, order, -1, in_range=True))
        order = b.take_along_axis(order, ranks, -1, in_range=True)
    return b.slice_axis(order, -1, 0, count)


def _order_by_merging(b: OpBuilder, rows: Sequence[Value], is_less: ScalarFunction) -> Value:
    """A stable merge sort, in which each element seeks its place in the neighbouring run."""
    shape, length = rows[0].shape, rows[0].shape[-1]
    place = b.positions(shape, -1, dtypes.INT64)

    def at(x: Value, indices: Value) -> Value:
        return b.take_along_axis(x, indices, -1, in_range=True)

    def merge(width: Value, order: Value) -> list[Value]:
        own = [at(x, order) for x in rows]
        run = place // width
        is_second, start = b.equal(run & 1, 1), b.minimum((run ^ 1) * width, length)
        end = b.minimum(start + width, length)

        def search(step: Value, found: Value) -> list[Value]:
            others = [at(x, found + step - 1) for x in own]
            pairs = (
                b.select(is_second, *pair) for x, y in zip(own, others) for pair in ((x, y), (y, x))
            )
            goes_before = is_less(b, *pairs)[0] ^ is_second  # of equals, the first run's
            return [step >> 1, b.select(goes_before & (found + step <= end), found + step, found)]

        _, found = b.while_loop(lambda step, _: step > 0, search, [width, start])
        target = place - (run & 1) * width + found - start
        # Sorting the targets loses no element, even if the comparison contradicts itself.
        return [width * 2, at(order, b.argsort(target))]

    first = [b.const(1, dtypes.INT64), b.positions(shape, -1)]
    return b.while_loop(lambda width, _: width < length, merge, first)[1]


def _descending(key: Value) -> Value:
    return ~key if dtypes.is_integer(key.dtype) else -key


def _sorted(
    b: OpBuilder, inputs: Sequence[Value], axis: int, comparator: Computation, count: Size | None
) -> list[Value]:
    """The first `count` of each row. It is always stable."""
    axis = normalize_axis(axis, len(common_shape(inputs)))
    rows = [b.move_axis(x, axis, -1) for x in inputs]
    count = rows[0].shape[-1] if count is None else count
    twice = [x for x in rows for _ in range(2)]
    is_less = comparator.on_scalars(b, twice, [dtypes.BOOL])
    if is_less.trace and (keys := _keys(is_less.trace)):
        values = is_less.trace.replay(b, twice)
        columns = [_descending(values[key]) if descends else values[key] for key, descends in keys]
        order = _order_by_keys(b, [b.broadcast_to(x, rows[0].shape) for x in columns], count)
    elif sizes.same(rows[0].size, 0):
        order = b.slice_axis(b.positions(rows[0].shape, -1), -1, 0, count)
    else:
        order = b.slice_axis(_order_by_merging(b, rows, is_less), -1, 0, count)
    return [b.move_axis(b.take_along_axis(x, order, -1, in_range=True), -1, axis) for x in rows]


@rule("sort")
def sort(b: OpBuilder, *inputs: Value, dimension: int, regions: list[Computation]) -> list[Value]:
    return _sorted(b, inputs, dimension, only(regions), None)


@custom_call("chlo.top_k", "mhlo.topk", "stablehlo.dynamic_top_k")
def top_k(
    b: OpBuilder, x: Value, count: Value | None = None, *, k: int = -1, largest: bool = True
) -> list[Value]:
    key = sort_key(b, require_min_rank(x, 1, "the input"))
    order = b.argsort(~key if largest else key, k if count is None else b.size(count))
    return [b.take_along_axis(x, order, -1, in_range=True), order]


@custom_call("ApproxTopK", "stablehlo.dynamic_approx_top_k")
def approximate_top_k(
    b: OpBuilder,
    *operands: Value,
    reduction_dim: int,
    regions: list[Computation],
    result: TensorType,
    result_shapes: list[Value],
) -> list[Value]:
    """Exact, as XLA's is on a CPU. After the inputs come their initial values, and perhaps k."""
    require(len(operands) > 1, "it has too few operands")
    shape = result_shape(b, result, result_shapes)
    one_for_each(operands[0].rank, result=shape)
    count = shape[normalize_axis(reduction_dim, len(shape))]
    return _sorted(b, operands[: len(operands) // 2], reduction_dim, only(regions), count)
