"""headrace's own ops, which `graph/passes/embeddings.py` puts in the place of a sparse lookup."""

from __future__ import annotations

from headrace.dtypes import FLOAT64, INT64, DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, float32, routine, sqrt
from headrace.ir.sizes import product
from headrace.ops.arrays.checks import count_of, require_min_rank, require_rank
from headrace.ops.arrays.grouping import sort_by_group
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering

_COMBINERS = "Sum", "Mean", "SqrtN"
_SUM, _MEAN = _COMBINERS.index("Sum"), _COMBINERS.index("Mean")


@lowering("_WithRepeats")
def with_repeats(b: OpBuilder, x: Value, *, out_idx: DType) -> tuple[Value, Value]:
    """For a `Unique` whose users would only undo it."""
    return x, b.iota(require_rank(x, 1, "x").size, out_idx)


@routine
def _fill_bags(
    entry_rows: Span[int],
    ids: Span[int],
    row_count: int,
    prunes: bool,
    bags: Vector[int],
    splits: Vector[int],
) -> None:
    """The ids, row by row. `prunes` leaves out the negative ones."""
    if not prunes and len(ids) != len(entry_rows):
        raise InvalidArgumentError(f"there are {len(entry_rows)} indices for {len(ids)} values")
    rows: Vector[int] = Vector(INT64)
    kept: Vector[int] = Vector(INT64)
    for entry, each in enumerate(ids):
        if each >= 0 or not prunes:
            if entry >= len(entry_rows):
                raise InvalidArgumentError(f"value {entry} of the sparse tensor has no index")
            rows.append(entry_rows[entry])
            kept.append(each)
    sort_by_group(rows, row_count, bags, splits)
    for position in range(len(bags)):
        bags[position] = kept[bags[position]]


def _embedding(table: Span[float32], count: int, width: int, number: int) -> Span[float32]:
    if not 0 <= number < count:
        raise InvalidArgumentError(f"index {number} is not in [0, {count})")
    return table[number * width : number * width + width]


@routine
def _combine_bags(
    table: Span[float32],
    count: int,
    width: int,
    bags: Span[int],
    splits: Span[int],
    default: int,
    zeroes_empty: bool,
    combiner: int,
    out: Vector[float32],
) -> None:
    sums: Vector[float] = Vector(FLOAT64)
    for row in range(len(splits) - 1):
        bag = bags[splits[row] : splits[row + 1]]
        if len(bag) <= 1:
            only = _embedding(table, count, width, bag[0] if len(bag) else default)
            if zeroes_empty and len(bag) == 0:
                out.resize(len(out) + width)
            else:
                out.extend(only)
            continue
        sums.clear()
        sums.resize(width)
        for number in bag:
            for column, x in enumerate(_embedding(table, count, width, number)):
                sums[column] += float(x)
        length, start = 1.0 if combiner == _SUM else float(len(bag)), len(out)
        scale = 1.0 / (length if combiner == _MEAN else sqrt(length))
        out.resize(start + width)
        for column in range(width):
            out[start + column] = float32(sums[column] * scale)


@lowering("_EmbeddingBags")
def embedding_bags(
    b: OpBuilder,
    table: Value,
    indices: Value,
    ids: Value,
    shape: Value,
    default: Value,
    *,
    combiner: str,
    prunes: bool,
    zeroes_empty: bool,
    nodes: list[str],
    ops: list[str],
) -> Value:
    """`nodes` and `ops` are those that filled the empty rows and read the table, for errors."""
    b.node, b.node_op = nodes[0], ops[0]
    require_rank(indices, 2, "indices")
    if require_rank(shape, 1, "dense_shape").size == 0 or indices.shape[1] != shape.size:
        raise InvalidArgumentError(f"{indices} and {shape} are not of one sparse tensor")
    rows = count_of(b, shape[0], "the count of rows")
    entries = indices[:, 0], require_rank(ids, 1, "values")
    bags, splits = b.routine(_fill_bags, *entries, shape[0], b.const(prunes))
    b.node, b.node_op = nodes[1], ops[1]
    count, *inner = require_min_rank(table, 1, "the table").shape
    if zeroes_empty:
        require_rank(table, 2, "the table")
    sizes = (b.const(n, INT64) for n in (count, product(inner)))
    options = b.const(zeroes_empty), b.const(_COMBINERS.index(combiner), INT64)
    operands = table, *sizes, bags, splits, require_rank(default, 0, "default_value"), *options
    return b.routine(_combine_bags, *operands, shapes=[[rows, *inner]])[0]
