"""The sums that undo a broadcast in a gradient, where sizes are computed at run time.

Whether an axis was stretched then depends on data, and so would the axes of the sum. The axes are
therefore noted with the shape that they stand for, and the sum goes by that shape.
"""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import DType
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import carry


def stretched_axes(b: OpBuilder, left: Shape, right: Shape, dtype: DType) -> list[Value]:
    """The results of `BroadcastGradientArgs`."""
    rank = max(len(left), len(right))
    shapes = [(1,) * (rank - len(shape)) + shape for shape in (left, right)]
    x, y = (b.from_sizes(shape, dtypes.INT64) for shape in shapes)
    fit = b.equal(x, y) | b.equal(x, 1) | b.equal(y, 1)
    b.check(b.all(fit), "the shapes do not broadcast")
    differ = ~b.all(b.equal(x, y)) | (len(left) != len(right))
    found = [b.convert(b.nonzero(b.equal(each, 1) & differ), dtype) for each in (x, y)]
    for axes, shape in zip(found, shapes):
        b.facts.put(("sums to", axes), shape)
    return found


def summed_back(b: OpBuilder, x: Value, axes: Value) -> Value | None:
    """The sum, with its rank kept, if the axes are from `stretched_axes`."""
    shape = b.facts.get(("sums to", axes))
    if shape is None or len(shape) != x.rank:
        return None
    for axis, size in enumerate(map(b.facts.refined, shape)):
        if sizes.low(size) <= 1 and not sizes.same(size, x.shape[axis]):
            x = _summed_if(b, b.reduce("or", b.equal(axes, axis)), x, axis)
    return x


def _summed_if(b: OpBuilder, condition: Value, x: Value, axis: int) -> Value:
    ways = [lambda: [x], lambda: [b.sum(x, [axis], keep_dims=True)]]
    result: Value = carry.choose(b, b.convert(condition, dtypes.INT32), ways)[0]
    return result
