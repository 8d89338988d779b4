"""Holds one input's values for a chunk of rows, and stacks some of them into a tensor."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.batch import rows
from headrace.batch.rows import Nested
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.formats.saved_model.header import TensorInfo
from headrace.invocation.input_files import as_input, json_shape
from headrace.invocation.signatures import describe_info
from headrace.signature import RaggedArray, SparseArray


@dataclass(frozen=True)
class Cells:
    values: Nested | list[Any]
    """A list has each row's value as JSON would."""
    present: Array | None = None
    """Which rows have a value, unless all do. What the others hold means nothing."""

    def traits(self, info: TensorInfo, is_uniform: bool) -> list[Array]:
        """Numbers for each row. Rows can be in one call if they agree in all of them."""
        values = self.values
        found = [] if self.present is None else [self.present]
        if is_uniform:
            each = values if isinstance(values, list) else rows.as_json(values)
            return [*found, _numbered(map(repr, each))]
        if isinstance(values, list):
            return [*found, _numbered(_form(value, info) for value in values)]
        return found if info.components else found + rows.first_lengths(values)

    def tensor(self, key: str, info: TensorInfo, positions: Array) -> Any:
        if isinstance(self.values, list):
            taken = [self.values[i] for i in positions.tolist()]
            return _from_json(key, info, taken)
        try:
            return _from_arrays(key, info, rows.take(self.values, positions))
        except ValueError as problem:
            expected = f"input {key!r} must be {describe_info(info)}"
            raise InvalidArgumentError(f"{expected}: {problem}") from None


def _numbered(items: Iterable[Hashable]) -> Array:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(item, len(numbers)) for item in items])


def _form(value: Any, info: TensorInfo) -> Hashable:
    if isinstance(value, dict):
        return repr(value.get("dense_shape")), *sorted(value), *json_shape(value.get("real"))
    return None if info.components else tuple(json_shape(value))


def _from_json(key: str, info: TensorInfo, values: list[Any]) -> Any:
    is_in_parts = isinstance(first := values[0], dict)
    if info.kind == "sparse" and is_in_parts:
        return _stacked_sparse(key, info, values)
    if info.kind == "sparse":
        return _sparse_of_lists(key, info, values)
    if is_in_parts and first.keys() == {"real", "imag"}:
        return as_input(key, info, {part: [x[part] for x in values] for part in first})
    return as_input(key, info, values)


def _from_arrays(key: str, info: TensorInfo, values: Nested) -> Any:
    shape = info.shape
    if info.kind == "sparse":
        return _sparse_of_lists(key, info, values)
    if info.kind == "ragged":
        return as_input(
            key, info, _parts(rows.with_levels(values, len(info.components) - 1, shape or ()))
        )
    array = rows.with_levels(values, 0, shape or ())
    assert isinstance(array, np.ndarray)
    if shape is not None and array.ndim != len(shape) and array.ndim <= 2:
        array = _reshaped(array, shape[1:])
    return as_input(key, info, array)


def _parts(values: Nested) -> Any:
    if isinstance(values, RaggedArray):
        return {"values": _parts(values.values), "row_splits": values.row_splits}
    return values


def _reshaped(array: Array, row: tuple[int | None, ...]) -> Array:
    """A feature or a list is flat, so the declared shape has to tell the rest."""
    count, fixed = math.prod(array.shape[1:]), math.prod(n for n in row if n is not None)
    shape = [count // max(fixed, 1) if n is None else n for n in row]
    if row.count(None) > 1 or math.prod(shape) != count:
        raise ValueError(f"{count} value{'s' * (count != 1)} cannot fill a row")
    return array.reshape(len(array), *shape)


def _sparse_of_lists(key: str, info: TensorInfo, values: Nested | list[Any]) -> SparseArray:
    """Each element is at its place in the lists, as in a feature of variable length."""
    is_json = isinstance(values, list)
    found = len(json_shape(values)) if is_json else rows.rank(values)  # type: ignore[arg-type]
    depth = max(len(info.shape or ()) or found, 2) - 1
    flat, splits = TensorInfo("", info.dtype, (None,)), TensorInfo("", dtypes.INT64, (None,))
    ragged = replace(info, kind="ragged", components=(flat, *[splits] * depth))
    lists = as_input(key, ragged, values) if is_json else _from_arrays(key, ragged, values)  # type: ignore[arg-type]
    indices = np.arange(rows.count(lists))[:, None]
    shape = [len(indices)]
    while isinstance(lists, RaggedArray):
        lists, starts = lists
        owners = np.repeat(np.arange(len(indices)), lengths := np.diff(starts))
        indices = np.column_stack([indices[owners], np.arange(len(owners)) - starts[owners]])
        shape.append(lengths.max(initial=0))
    for axis, size in enumerate((info.shape or ())[1:], 1):
        if size is not None and shape[axis] > size:
            problem = f"must be {describe_info(info)}: got a list of {shape[axis]}"
            raise InvalidArgumentError(f"input {key!r} {problem}")
        shape[axis] = size or shape[axis]
    return SparseArray(indices, lists, np.array(shape, np.int64))


def _stacked_sparse(key: str, info: TensorInfo, values: list[Any]) -> SparseArray:
    """The rows have one dense_shape."""
    shapes = (None, None), (None,), (None,)
    parts = tuple(replace(part, shape=shape) for part, shape in zip(info.components, shapes))
    each = [as_input(key, replace(info, components=parts), value) for value in values]
    shape = np.array([len(each), *each[0].dense_shape], np.int64)
    for indices, elements, _ in each:
        if indices.shape != (len(elements), len(shape) - 1):
            raise InvalidArgumentError(f"input {key!r} needs an index for each value and axis")
        if ((indices < 0) | (indices >= shape[1:])).any():
            raise InvalidArgumentError(f"input {key!r} has an index outside its dense_shape")
    owners = np.repeat(np.arange(len(each)), [len(x.values) for x in each])
    indices = np.column_stack([owners, np.concatenate([x.indices for x in each])])
    return SparseArray(indices, np.concatenate([x.values for x in each]), shape)


def groups(traits: list[Array], count: int, is_in_order: bool) -> Iterator[Array]:
    """The positions of the rows that agree. With `is_in_order`, only neighbours go together."""
    varying = [trait for trait in traits if (trait != trait[0]).any()]
    order = np.lexsort(varying) if varying and not is_in_order else np.arange(count)
    differs = np.zeros(count - 1, bool)
    for trait in varying:
        differs |= trait[order[1:]] != trait[order[:-1]]
    return iter(np.split(order, np.flatnonzero(differs) + 1))
