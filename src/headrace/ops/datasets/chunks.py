"""*Chunks*: several elements of equal shapes, stacked, as they pass between stages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from headrace.dtypes import Array
from headrace.ops.flow.variants import VariantTensor, tensor_of

Chunk: TypeAlias = list[Any]
"""Each column is an array or a `VariantTensor`."""


def array_of(column: Any) -> Array:
    array: Array = column.items if type(column) is VariantTensor else column
    return array


def like(column: Any, array: Array) -> Any:
    """`array` as a column of the same kind."""
    return VariantTensor(array) if type(column) is VariantTensor else array


def length(chunk: Chunk) -> int:
    return len(array_of(chunk[0]))


def row_shapes(chunk: Chunk) -> list[tuple[int, ...]]:
    return [array_of(column).shape[1:] for column in chunk]


def size_in_bytes(chunk: Chunk) -> int:
    """At least 1. Strings are taken to be as long as the first."""
    total = 1
    for x in chunk:
        has_strings = type(x) is np.ndarray and x.dtype.hasobject and x.size
        total += array_of(x).nbytes + (x.size * len(x.flat[0]) if has_strings else 0)
    return total


def rows(chunk: Chunk, index: Any) -> Chunk:
    """By a slice, a mask or row numbers. With None, the whole chunk as one element."""
    return [x[index] if type(x) is np.ndarray else like(x, array_of(x)[index]) for x in chunk]


def joined(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    return [like(parts[0], np.concatenate(list(map(array_of, parts)))) for parts in zip(*chunks)]


def element(chunk: Chunk, row: int = 0) -> list[Any]:
    def component(column: Any) -> Any:
        if type(column) is not VariantTensor:
            return column[row, ...]
        return VariantTensor(column.items[row]) if column.items.ndim > 1 else column.items[row]

    return list(map(component, chunk))


def of_element(components: Sequence[Any]) -> Chunk:
    return [
        like(x, array_of(x)[None])
        if isinstance(x, np.ndarray | VariantTensor)
        else tensor_of([x], (1,))
        for x in components
    ]


def kept(values: Sequence[Any]) -> list[Any]:
    """In a form that nobody can change, for a dataset to hold on to."""
    copies = list(values)
    for i, x in enumerate(values):
        if isinstance(x, np.ndarray) and x.flags.writeable:
            copies[i] = x.copy()
            copies[i].flags.writeable = False
    return copies
