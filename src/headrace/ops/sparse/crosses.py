"""Feature crosses: in each row, every way to take one value from each column."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT64, UINT64, Array, DType
from headrace.errors import InvalidArgumentError
from headrace.hash_functions import MASK, combine_fingerprints
from headrace.ops.host_arrays import (
    elements,
    ranges,
    require_below,
    require_rank,
    row_lengths,
    rows_as_sparse,
    scalar,
    splits_of,
    vector,
)
from headrace.ops.registry import host_kernel
from headrace.ops.routines import Routines
from headrace.ops.sparse.coordinates import checked
from headrace.ops.strings.hashes import buckets_of, hashes

_SEPARATOR = b"_X_"
_LARGEST = (1 << 63) - 1
_ONE = np.int64(1).tobytes()


class _Column(NamedTuple):
    values: Array
    lengths: Array


def _dense_column(x: Array) -> _Column:
    require_rank(2, dense_input=x)
    return _Column(x.ravel(), np.array([x.shape[1]]).repeat(len(x)))


def _sparse_column(indices: Array, values: Array, shape: Array) -> _Column:
    checked(indices, values, shape)
    if shape.size != 2:
        raise InvalidArgumentError(f"a sparse input must be a matrix, not {shape.tolist()}")
    rows = indices[:, 0]
    require_below(shape[0], rows, "row")
    return _Column(values[rows.argsort(kind="stable")], np.bincount(rows, minlength=shape[0]))


def _ragged_column(values: Array, splits: Array) -> _Column:
    require_rank(1, ragged_values=values)
    return _Column(values, row_lengths(splits, values.size))


def _columns(
    indices: list[Array], values: list[Array], shapes: list[Array], dense: list[Array]
) -> list[_Column]:
    sparse = [_sparse_column(*parts) for parts in zip(indices, values, shapes, strict=True)]
    return sparse + list(map(_dense_column, dense))


def _cross(
    columns: Sequence[_Column], encode: Callable[[Array], Array]
) -> tuple[list[Array], Array]:
    """What each column gives to each combination, and how many combinations each row has."""
    if len({len(column.lengths) for column in columns}) != 1:
        raise InvalidArgumentError("there must be inputs, all with the same number of rows")
    ones = _ONE * len(columns[0].lengths)
    if all(column.lengths.tobytes() == ones for column in columns):
        return [encode(column.values) for column in columns], columns[0].lengths
    all_lengths = [column.lengths for column in columns]
    if np.prod(all_lengths, axis=0, dtype=float).sum() > _LARGEST / 2:
        raise MemoryError("the cross has too many combinations")
    counts = np.prod(all_lengths, axis=0)
    remaining, chosen = ranges(0, counts), []
    for values, lengths in reversed(columns):  # the last column varies fastest
        remaining, position = np.divmod(remaining, lengths.repeat(counts))
        chosen.append(encode(values)[(lengths.cumsum() - lengths).repeat(counts) + position])
    return chosen[::-1], counts


def _as_text(values: Array) -> Array:
    return values if values.dtype == dtypes.STRING else vector(map(b"%d".__mod__, values.tolist()))


def _as_hashes(routines: Routines | None, values: Array) -> Array:
    is_text = values.dtype == dtypes.STRING
    return hashes("farm", values, routines).view(UINT64) if is_text else values.astype(UINT64)


def _combined(chosen: Sequence[Array], routines: Routines | None) -> Array:
    combine = routines.combine_fingerprints if routines else combine_fingerprints
    return functools.reduce(combine, chosen)


def _joined(columns: Sequence[_Column], separator: bytes) -> tuple[Array, Array]:
    chosen, counts = _cross(columns, _as_text)
    return vector(map(separator.join, zip(*map(elements, chosen)))), counts


def _hashed(
    columns: Sequence[_Column], key: int, num_buckets: int, routines: Routines | None
) -> tuple[Array, Array]:
    chosen, counts = _cross(columns, functools.partial(_as_hashes, routines))
    seeds = np.array([key & MASK], UINT64).repeat(len(chosen[0]))
    return buckets_of(_combined([seeds, *chosen], routines), num_buckets or _LARGEST), counts


@host_kernel("SparseCross")
def sparse_cross(
    *inputs: list[Array],
    out_type: DType,
    num_buckets: int,
    hash_key: int,
    routines: Routines | None,
) -> tuple[Array, Array, Array]:
    if out_type == dtypes.STRING:
        return rows_as_sparse(*_joined(_columns(*inputs), _SEPARATOR), routines)
    return rows_as_sparse(*_hashed(_columns(*inputs), hash_key, num_buckets, routines), routines)


@host_kernel("SparseCrossV2")
def sparse_cross_v2(
    indices: list[Array], values: list[Array], shapes: list[Array], dense: list[Array], sep: Array
) -> tuple[Array, Array, Array]:
    return rows_as_sparse(*_joined(_columns(indices, values, shapes, dense), scalar(sep, "sep")))


@host_kernel("SparseCrossHashed")
def sparse_cross_hashed(
    indices: list[Array],
    values: list[Array],
    shapes: list[Array],
    dense: list[Array],
    num_buckets: Array,
    strong_hash: Array,
    salt: Array,
    *,
    routines: Routines | None,
) -> tuple[Array, Array, Array]:
    if salt.size != 2:
        raise InvalidArgumentError(f"the salt must have 2 elements, not {salt.size}")

    is_strong = scalar(strong_hash, "strong_hash")

    def hashed(column: _Column, is_sparse: bool) -> _Column:
        texts = column.values
        if texts.dtype != dtypes.STRING:
            if not (is_sparse or is_strong):
                return column
            # TensorFlow hashes only an integer's low half.
            texts = vector((item & 0xFFFFFFFF).to_bytes(4, "little") for item in texts.tolist())
        function = "sip" if is_strong else "farm"
        return _Column(hashes(function, texts, routines, key=elements(salt)), column.lengths)

    columns = enumerate(_columns(indices, values, shapes, dense))
    encoded = [hashed(column, i < len(values)) for i, column in columns]
    chosen, counts = _cross(encoded, functools.partial(_as_hashes, routines))
    count = scalar(num_buckets, "num_buckets")
    crossed = buckets_of(_combined(chosen, routines), count if count > 0 else _LARGEST)
    return rows_as_sparse(crossed, counts, routines)


@host_kernel("RaggedCross")
def ragged_cross(
    ragged_values: list[Array],
    ragged_splits: list[Array],
    indices: list[Array],
    values: list[Array],
    shapes: list[Array],
    dense: list[Array],
    *,
    input_order: str,
    num_buckets: int,
    hash_key: int,
    out_values_type: DType,
    out_row_splits_type: DType,
    routines: Routines | None,
) -> tuple[Array, Array]:
    if sorted(input_order) != [*"D" * len(dense), *"R" * len(ragged_values), *"S" * len(values)]:
        raise InvalidArgumentError(f"input_order {input_order!r} does not suit the inputs")
    by_kind: dict[str, Iterator[_Column]] = {
        "R": map(_ragged_column, ragged_values, ragged_splits),
        "S": map(_sparse_column, indices, values, shapes),
        "D": map(_dense_column, dense),
    }
    columns = [next(by_kind[kind]) for kind in input_order]
    if out_values_type == INT64:
        crossed, counts = _hashed(columns, hash_key, num_buckets, routines)
    else:
        crossed, counts = _joined(columns, _SEPARATOR)
    return crossed, splits_of(counts, out_row_splits_type)
