"""Joins, selects and counts the rows of outputs, which may be dense, ragged or sparse."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from headrace.dtypes import Array
from headrace.invocation import json_tensors
from headrace.signature import RaggedArray, SparseArray

Nested: TypeAlias = Array | RaggedArray
Rows: TypeAlias = Array | RaggedArray | dict[str, Nested]
"""A dict has the parts of a sparse tensor for each row, without the axis for rows."""


def splits_of(lengths: Any) -> Array:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def count(rows: Rows) -> int:
    if isinstance(rows, dict):
        return count(rows["values"])
    return len(rows.row_splits) - 1 if isinstance(rows, RaggedArray) else len(rows)


def levels(rows: Nested) -> int:
    """How many axes are ragged."""
    return 1 + levels(rows.values) if isinstance(rows, RaggedArray) else 0


def flat_values(rows: Nested) -> Array:
    return flat_values(rows.values) if isinstance(rows, RaggedArray) else rows


def take(rows: Any, positions: Array) -> Any:
    if isinstance(rows, dict):
        return {name: take(part, positions) for name, part in rows.items()}
    if not isinstance(rows, RaggedArray):
        return rows[positions]
    starts = rows.row_splits[positions]
    lengths = rows.row_splits[positions + 1] - starts
    splits = splits_of(lengths)
    inner = np.arange(splits[-1]) + np.repeat(starts - splits[:-1], lengths)
    return RaggedArray(take(rows.values, inner), splits)


def concatenate(parts: Sequence[Any]) -> Any:
    """They have one rank. An axis in which they differ becomes ragged."""
    if isinstance(parts[0], dict):
        return {name: concatenate([part[name] for part in parts]) for name in parts[0]}
    if all(isinstance(x, np.ndarray) and x.shape[1:] == parts[0].shape[1:] for x in parts):
        return np.concatenate(parts)
    lists = [*map(as_lists, parts)]
    lengths = np.concatenate([np.diff(x.row_splits) for x in lists])
    return RaggedArray(concatenate([x.values for x in lists]), splits_of(lengths))


def as_lists(rows: Nested) -> RaggedArray:
    """With its second axis ragged. A scalar becomes a list of one."""
    if isinstance(rows, RaggedArray):
        return rows
    length = rows.shape[1] if rows.ndim > 1 else 1
    values = rows.reshape(len(rows) * length, *rows.shape[2:])
    return RaggedArray(values, np.arange(len(rows) + 1) * length)


def rank(rows: Nested) -> int:
    return levels(rows) + flat_values(rows).ndim


def with_levels(rows: Nested, wanted: int, shape: Sequence[int | None] = ()) -> Nested:
    """Raises ValueError if an axis that is to be dense is uneven. Of no rows, `shape` tells."""
    if wanted:
        values, splits = as_lists(rows)
        return RaggedArray(with_levels(values, wanted - 1, shape[1:]), splits)
    if not isinstance(rows, RaggedArray):
        return rows
    lengths, inner = np.diff(rows.row_splits), with_levels(rows.values, 0, shape[1:])
    assert isinstance(inner, np.ndarray)
    if (lengths != lengths[:1]).any():
        raise ValueError("its lists differ in length")
    length = lengths[0] if len(lengths) else (*shape, None, None)[1] or 0
    return inner.reshape(len(lengths), length, *inner.shape[1:])


def first_lengths(rows: Nested) -> list[Array]:
    """For each ragged axis, the length of each row's first list along it."""
    found, positions = [], np.arange(count(rows))
    exists = np.ones(len(positions), bool)
    while isinstance(rows, RaggedArray):
        starts, ends = (rows.row_splits.take(positions + i, mode="clip") for i in (0, 1))
        found.append((ends - starts) * exists)
        rows, positions, exists = rows.values, starts, found[-1] > 0
    return found


def of_sparse(sparse: SparseArray) -> dict[str, Nested]:
    """Raises ValueError if it has no axis for rows, or an index outside it."""
    indices, values, shape = sparse
    if indices.ndim != 2 or shape.shape != indices.shape[1:] or values.shape != indices.shape[:1]:
        raise ValueError("the parts of a sparse tensor do not agree")
    if not len(shape) or ((indices[:, 0] < 0) | (indices[:, 0] >= shape[0])).any():
        raise ValueError("a sparse tensor has an index outside its rows")
    order = np.argsort(indices[:, 0], kind="stable")
    splits = splits_of(np.bincount(indices[:, 0], minlength=shape[0]))
    return {
        "indices": RaggedArray(indices[order, 1:], splits),
        "values": RaggedArray(values[order], splits),
        "dense_shape": np.tile(shape[1:], (shape[0], 1)),
    }


def as_json(rows: Rows, encode: Callable[[Array], Any] = json_tensors.encode) -> list[Any]:
    """A value for each row."""
    if isinstance(rows, RaggedArray):
        values = as_json(rows.values, encode)
        return [values[a:b] for a, b in itertools.pairwise(rows.row_splits.tolist())]
    parts: Any = (
        {k: as_json(x, encode) for k, x in rows.items()} if isinstance(rows, dict) else encode(rows)
    )
    is_in_parts = isinstance(parts, dict)  # sparse or complex
    return [dict(zip(parts, row)) for row in zip(*parts.values())] if is_in_parts else parts
