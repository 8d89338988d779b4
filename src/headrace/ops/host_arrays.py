"""What host kernels share: checks of rank, arrays of strings, and rows of differing lengths."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import numpy as np

from headrace.dtypes import INT64, STRING, Array, DType, is_half
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value

_RANK_NAMES = ("a scalar", "a vector", "a matrix")


def require_rank(rank: int, /, **tensors: Array | Value) -> None:
    for name, x in tensors.items():
        if len(x.shape) != rank:
            wanted = _RANK_NAMES[rank] if rank < len(_RANK_NAMES) else f"of rank {rank}"
            raise InvalidArgumentError(f"{name} must be {wanted}, but has shape {list(x.shape)}")


def scalar(x: Array, name: str) -> Any:
    if x.shape:
        require_rank(0, **{name: x})
    return x.item()


def elements(x: Array) -> list[Any]:
    """As Python objects, in row-major order."""
    flat: list[Any] = x.ravel().tolist()
    return flat


def vector(items: Iterable[Any], dtype: DType = STRING) -> Array:
    """Unlike `np.array`, it looks into no item, and keeps the zeros at the end of a string."""
    return np.fromiter(items, dtype)


def widened(x: Array) -> Array:
    """Half types as float32, which NumPy computes in."""
    return x.astype(np.float32) if is_half(x.dtype) else x


def frozen(value: Any) -> Any:
    """For a value that many calls share, so that none hands it to its caller to keep."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def map_elements(function: Callable[[Any], Any], x: Array, dtype: DType = STRING) -> Array:
    return np.fromiter(map(function, elements(x)), dtype, x.size).reshape(x.shape)


def lengths_of(rows: Sequence[Sized]) -> Array:
    return np.fromiter(map(len, rows), INT64, len(rows))


def flatten_rows(rows: Sequence[Any], dtype: DType) -> tuple[Array, Array]:
    """The items of all rows in one vector, and each row's length."""
    return np.fromiter(itertools.chain.from_iterable(rows), dtype, sum(map(len, rows))), lengths_of(
        rows
    )


def splits_of(lengths: Array, dtype: DType = INT64) -> Array:
    """Where each row starts, and where the last one ends."""
    splits = np.zeros(len(lengths) + 1, dtype)
    lengths.cumsum(out=splits[1:])
    return splits


def row_ids_of(lengths: Array) -> Array:
    return np.arange(len(lengths)).repeat(lengths)


def ranges(starts: Array | int, lengths: Array) -> Array:
    """`range(start, start + length)` for each row, joined."""
    offsets = (starts + lengths - lengths.cumsum()).repeat(lengths)
    joined: Array = np.arange(len(offsets)) + offsets
    return joined


def rows_as_sparse(values: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """A sparse matrix with each row's values at its left."""
    indices = np.stack([row_ids_of(lengths), ranges(0, lengths)], axis=1, dtype=INT64)
    return indices, values, np.array([len(lengths), lengths.max(initial=0)], INT64)


def row_lengths(splits: Array, value_count: int | None = None) -> Array:
    """Checks that the splits start at 0, never fall, and end at `value_count`."""
    require_rank(1, splits=splits)
    if not splits.size or splits[0] != 0:
        raise InvalidArgumentError("row splits must start with 0")
    lengths: Array = np.subtract(splits[1:], splits[:-1], dtype=INT64)
    if np.count_nonzero(lengths < 0):
        raise InvalidArgumentError("row splits must not decrease")
    if value_count is not None and splits[-1] != value_count:
        raise InvalidArgumentError(f"row splits end at {splits[-1]}, not at {value_count}")
    return lengths


def require_below(limit: int, indices: Array, what: str) -> None:
    # Unlike min and max, these two are not built on the slow machinery of reductions.
    if indices.size and (
        indices.item(indices.argmin()) < 0 or indices.item(indices.argmax()) >= limit
    ):
        culprit = indices[(indices < 0) | (indices >= limit)][0]
        raise InvalidArgumentError(f"{what} {culprit} is not in [0, {limit})")
