"""Feature crosses: in each row, every way to take one value from each column."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from headrace import dtypes
from headrace.dtypes import INT64, DType
from headrace.errors import InvalidArgumentError, ResourceExhaustedError
from headrace.ir import sizes
from headrace.ir.core import SIZE_LIMIT, Value
from headrace.ir.routine import Span, Vector, routine, uint64
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering
from headrace.ops.strings.hash_functions import combine_fingerprints
from headrace.ops.strings.hashing import bucket_of, farm_hashes, rows_as_strings, sip_hashes
from headrace.ops.strings.joining import joined_rows
from headrace.ops.strings.operands import (
    add_row,
    check_splits,
    integer,
    literal_bytes,
    scalar_bytes,
)
from headrace.ops.strings.printing import decimal

_SEPARATOR = b"_X_"
_LARGEST = (1 << 63) - 1


class _Column(NamedTuple):
    values: Value
    splits: Value
    rows: Value
    width: sizes.Size | None = None
    """If every row has as many values."""


def _dense_column(b: OpBuilder, x: Value) -> _Column:
    require_rank(2, dense_input=x)
    rows, width = x.shape
    splits = b.iota(rows + 1, INT64) * integer(b, width)
    return _Column(b.reshape(x, [x.size]), splits, integer(b, rows), width)


@routine
def _row_splits(indices: Span[int], rows: int, takes_strays: bool, splits: Vector[int]) -> None:
    """An entry that is out of order joins the current row, or else ends the column."""
    if not 0 <= rows < SIZE_LIMIT - 1:
        raise InvalidArgumentError(f"a sparse input cannot have {rows} rows")
    splits.resize(rows + 1)
    end = 0
    for row in range(rows):
        while end < len(indices) and (indices[end] == row or (takes_strays and indices[end] < row)):
            end += 2
        splits[row + 1] = end >> 1


def _sparse_column(
    b: OpBuilder, indices: Value, values: Value, shape: Value, *, takes_strays: bool = False
) -> _Column:
    require_rank(2, indices=indices)
    require_rank(1, values=values, shape=shape)
    if indices.shape != (values.size, 2) or shape.size != 2:
        found = f"indices of shape {list(indices.shape)} and {values.size} values"
        raise InvalidArgumentError(f"a sparse input must be a matrix, but has {found}")
    (splits,) = b.routine(_row_splits, indices, shape[0], b.const(takes_strays))
    return _Column(values, splits, shape[0])


@routine
def _checked_splits(given: Span[int], count: int, splits: Vector[int]) -> None:
    check_splits(given, count)
    splits.extend(given)


def _ragged_column(b: OpBuilder, values: Value, splits: Value) -> _Column:
    require_rank(1, ragged_values=values, row_splits=splits)
    (checked,) = b.routine(_checked_splits, b.convert(splits, INT64), integer(b, values.size))
    return _Column(values, checked, integer(b, splits.size - 1))


def _columns(
    b: OpBuilder, indices: list[Value], values: list[Value], shapes: list[Value], dense: list[Value]
) -> list[_Column]:
    if len(values) != len(indices):
        raise InvalidArgumentError("each sparse input must have indices, values and a shape")
    sparse = map(partial(_sparse_column, b), indices, values, shapes)
    return [*sparse, *map(partial(_dense_column, b), dense)]


@routine
def _combinations(
    splits: Span[int],
    counts: Span[int],
    picks: Vector[int],
    indices: Vector[int],
    longest: Vector[int],
    ends: Vector[int],
) -> None:
    """Takes each column's splits and number of values. `picks` index all the values, joined."""
    columns = len(counts)
    stride = len(splits) // columns
    longest.append(0)
    ends.append(0)
    for row in range(stride - 1):
        total = 1
        for at in range(row, len(splits), stride):
            total = min(total * (splits[at + 1] - splits[at]), SIZE_LIMIT)
        first = len(picks)
        if first + total * max(columns, 2) >= SIZE_LIMIT:
            raise ResourceExhaustedError("the cross has too many combinations")
        picks.resize(first + total * columns)
        add_row(indices, longest, row, total)
        ends.append(len(indices) >> 1)
        offset, repeats = 0, total
        for column in range(columns if total else 0):  # the last one varies fastest
            start, end = splits[column * stride + row], splits[column * stride + row + 1]
            repeats //= end - start
            pick, left = start, repeats
            for at in range(total):
                picks[first + at * columns + column] = offset + pick
                left -= 1
                if left == 0:
                    pick, left = pick + 1 if pick + 1 < end else start, repeats
            offset += counts[column]


class _Cross(NamedTuple):
    picks: Value
    indices: Value
    shape: Value
    splits: Value


def _cross(b: OpBuilder, columns: Sequence[_Column]) -> _Cross:
    if not columns:
        raise InvalidArgumentError("there must be an input")
    dense = [column for column in columns if column.width is not None]
    model = (dense or columns)[0]
    for column in columns:
        if column.rows is not model.rows:
            problem = "the inputs must have the same number of rows, not {} and {}"
            b.check(b.equal(column.rows, model.rows), problem, column.rows, model.rows)
    splits = b.concat([column.splits for column in columns])
    counts = b.from_sizes([column.values.size for column in columns], INT64)
    picks, indices, longest, ends = b.routine(
        _combinations, splits, counts, shapes=[None, None, (), model.splits.shape]
    )
    count = indices.size // 2
    if len(dense) == len(columns):
        count = (model.splits.size - 1) * sizes.product(
            c.width for c in dense if c.width is not None
        )
    picks, indices = b.shaped(picks, [count, len(columns)]), b.shaped(indices, [count, 2])
    return _Cross(picks, indices, b.stack([model.rows, longest]), ends)


def _joined(b: OpBuilder, columns: Sequence[_Column], cross: _Cross, separator: Value) -> Value:
    texts = [x if x.dtype == dtypes.STRING else decimal(b, x) for x, *_ in columns]
    return joined_rows(b, b.gather(b.concat(texts), cross.picks, in_range=True), separator)


@routine
def _combine(
    hashes: Span[int], picks: Span[int], width: int, key: Span[int], buckets: int, out: Vector[int]
) -> None:
    """It starts from the key, if there is one."""
    for start in range(0, len(picks), width):
        state = uint64(key[0] if len(key) else hashes[picks[start]])
        for pick in picks[start + 1 - len(key) : start + width]:
            state = combine_fingerprints(state, uint64(hashes[pick]))
        out.append(bucket_of(state, buckets if buckets > 0 else _LARGEST))


def _combined(
    b: OpBuilder, hashes: Sequence[Value], cross: _Cross, key: Sequence[int], buckets: Value
) -> Value:
    operands = b.concat(hashes), cross.picks, integer(b, len(hashes)), b.const(key, INT64), buckets
    return b.routine(_combine, *operands, shapes=[cross.picks.shape[:1]])[0]


def _crossed(
    b: OpBuilder, columns: Sequence[_Column], dtype: DType, key: int, buckets: int
) -> tuple[Value, _Cross]:
    cross = _cross(b, columns)
    if dtype == dtypes.STRING:
        return _joined(b, columns, cross, literal_bytes(b, _SEPARATOR)), cross
    hashes = [farm_hashes(b, x) if x.dtype == dtypes.STRING else x for x, *_ in columns]
    return _combined(b, hashes, cross, [key], integer(b, buckets)), cross


@lowering("SparseCross")
def sparse_cross(
    b: OpBuilder, *inputs: list[Value], out_type: DType, num_buckets: int, hash_key: int
) -> tuple[Value, Value, Value]:
    values, cross = _crossed(b, _columns(b, *inputs), out_type, hash_key, num_buckets)
    return cross.indices, values, cross.shape


@lowering("SparseCrossV2")
def sparse_cross_v2(
    b: OpBuilder,
    indices: list[Value],
    values: list[Value],
    shapes: list[Value],
    dense: list[Value],
    sep: Value,
) -> tuple[Value, Value, Value]:
    cross = _cross(b, columns := _columns(b, indices, values, shapes, dense))
    return cross.indices, _joined(b, columns, cross, scalar_bytes(b, sep, "sep")), cross.shape


@lowering("SparseCrossHashed")
def sparse_cross_hashed(
    b: OpBuilder,
    indices: list[Value],
    values: list[Value],
    shapes: list[Value],
    dense: list[Value],
    num_buckets: Value,
    strong_hash: Value,
    salt: Value,
) -> tuple[Value, Value, Value]:
    require_rank(0, num_buckets=num_buckets, strong_hash=strong_hash)
    if salt.size != 2:
        raise InvalidArgumentError(f"the salt must have 2 elements, not {salt.size}")
    is_strong = b.array(strong_hash)

    def hashed(x: Value, is_sparse: bool) -> Value:
        if x.dtype != dtypes.STRING:
            if not (is_sparse or is_strong):
                return x
            x = rows_as_strings(b, b.convert(x, dtypes.INT32))  # TensorFlow hashes the low half
        return sip_hashes(b, x, salt) if is_strong else farm_hashes(b, x)

    cross = _cross(b, columns := _columns(b, indices, values, shapes, dense))
    hashes = [hashed(column.values, i < len(values)) for i, column in enumerate(columns)]
    return cross.indices, _combined(b, hashes, cross, [], num_buckets), cross.shape


@lowering("RaggedCross")
def ragged_cross(
    b: OpBuilder,
    ragged_values: list[Value],
    ragged_splits: list[Value],
    indices: list[Value],
    values: list[Value],
    shapes: list[Value],
    dense: list[Value],
    *,
    input_order: str,
    num_buckets: int,
    hash_key: int,
    out_values_type: DType,
    out_row_splits_type: DType,
) -> tuple[Value, Value]:
    kinds = [*"D" * len(dense), *"R" * len(ragged_values), *"S" * len(values)]
    is_paired = len(ragged_values) == len(ragged_splits) and len(values) == len(indices)
    if sorted(input_order) != kinds or not is_paired:
        raise InvalidArgumentError(f"input_order {input_order!r} does not suit the inputs")
    by_kind: dict[str, Iterator[_Column]] = {
        "R": map(partial(_ragged_column, b), ragged_values, ragged_splits),
        "S": map(partial(_sparse_column, b, takes_strays=True), indices, values, shapes),
        "D": map(partial(_dense_column, b), dense),
    }
    columns = [next(by_kind[kind]) for kind in input_order]
    crossed, cross = _crossed(b, columns, out_values_type, hash_key, num_buckets)
    return crossed, b.convert(cross.splits, out_row_splits_type)
