"""From a batch of features to the leaves that it reaches, and from those to predictions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from headrace.dtypes import INT32, INT64, UINT32, DType
from headrace.errors import InvalidArgumentError
from headrace.formats.forests.forest import Bank, Link
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.ops.forests import routines
from headrace.ops.forests.layout import COLUMN, MASK, THRESHOLD, Parts
from headrace.ops.host_arrays import require_rank

_WORDS_AT_ONCE = 1 << 19  # encoded rows and their leaves, which should stay in the cache
_FEWEST_ROWS = 16
_POISSON_LIMIT = 19


class Batch(NamedTuple):
    numerical: Value
    boolean: Value
    categorical: Value
    members: Value
    set_starts: Value
    row_starts: Value


def row_count(forest: Parts[Value], batch: Batch) -> Size:
    """A bank that the forest has no feature in may have any number."""
    matrices = dict(zip(batch._fields, batch[: Bank.SETS]))
    require_rank(2, **matrices)
    require_rank(1, **dict(zip(batch._fields[Bank.SETS :], batch[Bank.SETS :])))
    widths = forest.banks.shape[1:]
    for (name, x), width in zip(matrices.items(), widths):
        if x.shape[1] != width:
            raise InvalidArgumentError(f"the forest has {width} {name} features, not {x.shape[1]}")
    counts = [*(x.shape[0] for x in matrices.values()), batch.row_starts.size - 1]
    rows, *others = [count for count, width in zip(counts, widths) if width] or [0]
    for other in others:
        if other != rows:
            raise InvalidArgumentError(f"some features have {rows} rows, and others {other}")
    if rows < 0:
        raise InvalidArgumentError("the row splits of the sets are empty")
    return rows


def by_stretches(
    b: OpBuilder,
    forest: Parts[Value],
    batch: Batch,
    width: Size,
    dtype: DType,
    result_of: Callable[[Value], Value],
) -> Value:
    """[rows, width], a stretch of rows at a time. `result_of` takes their [trees, rows] leaves."""
    rows = row_count(forest, batch)
    each = forest.words.shape[1] + forest.first_leaves.size * forest.values.shape[1]
    most = max(_WORDS_AT_ONCE // max(int(each), 1), _FEWEST_ROWS)
    if sizes.high(rows) <= most:
        return result_of(_leaves(b, forest, batch, b.const(0, INT64), rows))
    blocks = sizes.maximum(sizes.ceildiv(rows, most), 1)
    count = sizes.minimum(sizes.ceildiv(rows, blocks), most)

    def step(done: Value, results: Value) -> list[Value]:
        first = b.minimum(done, b.const(rows - count, INT64))  # the last may overlap
        found = result_of(_leaves(b, forest, batch, first, count))
        joined = b.emit("dynamic_update_slice", [results, found, first, b.const(0, INT64)])
        return [done + b.const(count, INT64), joined]

    start = [b.const(0, INT64), b.zeros((rows, width), dtype)]
    return b.while_loop(lambda done, _: done < b.const(rows, INT64), step, start)[1]


def _leaves(b: OpBuilder, forest: Parts[Value], batch: Batch, first: Value, rows: Size) -> Value:
    stretch, widths = (first, b.const(rows, INT64)), forest.banks.shape[1:]
    plan = forest.numbers, forest.lookups, forest.tables
    word_count, trees = forest.words.shape[1], forest.first_leaves.size
    operands = *stretch, b.from_sizes(widths, INT64), *batch, *plan
    (words,) = b.routine(routines.encode, *operands, shapes=[(rows, word_count)])
    if forest.tests.shape[0] == trees:
        return forest.first_leaves[:, None] + _quick_scorer(b, forest, words)
    features = words, b.const(word_count, INT64), batch.numerical, b.const(widths[0], INT64)
    nodes = forest.roots, forest.splits, forest.terms
    return ~b.routine(routines.walk, *stretch, *features, *nodes, shapes=[(trees, rows)])[0]


def _quick_scorer(b: OpBuilder, forest: Parts[Value], words: Value) -> Value:
    """Every test is made on a vector of rows. Each that holds rules out the leaves on its false
    side, and the first leaf that is left is the one that a walk would reach.
    """
    tests, survivors = forest.tests, forest.survivors
    if tests.shape[1] < 32:
        survivors = b.convert(survivors, UINT32)
    columns = b.emit("copy", [b.transpose(words, [1, 0])])
    tested = b.gather(columns, tests[..., COLUMN]) & tests[..., MASK, None]
    holds = tested > tests[..., THRESHOLD, None]
    left = b.reduce("and", b.select(holds, survivors[..., None], ~b.const(0, survivors.dtype)), [1])
    return b.convert(b.popcount(~left & (left - 1)), INT32)


def predictions(b: OpBuilder, forest: Parts[Value], leaves: Value) -> Value:
    (trees, rows), width = leaves.shape, forest.values.shape[1]
    classes = forest.bias.size // width
    by_class = b.reshape(leaves, (trees // classes, classes, rows))
    sums = b.transpose(b.sum(b.gather(forest.values, by_class), [0]), [1, 0, 2])
    p = _linked(
        b, Link(int(forest.link.size)), b.reshape(sums, (rows, classes * width)) + forest.bias
    )
    return p if forest.bias.size == forest.label_spans.size else b.concat([1 - p, p], 1)


def _linked(b: OpBuilder, link: Link, x: Value) -> Value:
    match link:
        case Link.IDENTITY:
            return x
        case Link.PROBABILITY:
            return b.clip(x, 0, 1)
        case Link.LOGISTIC:
            return b.logistic(x)
        case Link.SOFTMAX:
            return b.minimum(b.exp(x) / b.sum(b.exp(x), [1], keep_dims=True), 1)
        case Link.POISSON:
            return b.exp(b.clip(x, -_POISSON_LIMIT, _POISSON_LIMIT))
        case Link.ISOLATION:
            return b.exp(x * -math.log(2))
