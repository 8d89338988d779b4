"""How a model reads a dataset: by an iterator, or all at once."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError
from headrace.forking import new_lock
from headrace.graph.model import FunctionRef, PartialShape
from headrace.ops import host_shapes
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.datasets import chunks
from headrace.ops.datasets.reader import (
    MANY,
    Reader,
    dataset_of,
)
from headrace.ops.flow.element_shapes import merged
from headrace.ops.flow.optionals import Optional, from_value, none
from headrace.ops.flow.variants import NOTHING, shape_of
from headrace.ops.host_arrays import scalar
from headrace.ops.registry import host_kernel
from headrace.ops.tables.lookup import table_of


class _Iterator:
    def __init__(self) -> None:
        self.lock = new_lock()
        self.reader: Reader | None = None


def _iterator_of(value: Any) -> _Iterator:
    if not isinstance(value, _Iterator):
        raise InvalidArgumentError("it needs an iterator, but got another kind of resource")
    return value


def _checked(element: list[Any], types: list[DType], shapes: list[PartialShape]) -> list[Any]:
    found = [x.dtype if isinstance(x, np.ndarray) else dtypes.VARIANT for x in element]
    if found != types:
        have, wanted = (", ".join(map(dtypes.name, listed)) for listed in (found, types))
        raise InvalidArgumentError(f"the dataset gives {have}, not {wanted}")
    for x, shape in zip(element, shapes):
        merged(shape, shape_of(x))
    return [np.asarray(x, order="C") if isinstance(x, np.ndarray) else x for x in element]


@host_kernel("Iterator", "IteratorV2")
def shared_iterator(context: Context) -> _Iterator:
    return context.shared("iterator", _Iterator)


@host_kernel("AnonymousIterator", "AnonymousIteratorV3")
def anonymous_iterator() -> _Iterator:
    return _Iterator()


@host_kernel("AnonymousIteratorV2")
def anonymous_iterator_with_deleter() -> tuple[_Iterator, Any]:
    return _Iterator(), NOTHING


@host_kernel("DeleteIterator")
def delete_iterator(iterator: Any, _: Any) -> None:
    _iterator_of(iterator).reader = None


@host_kernel("MakeIterator")
def make_iterator(dataset: Any, iterator: Any) -> None:
    _iterator_of(iterator).reader = dataset_of(dataset).open()


@host_kernel("OneShotIterator")
def one_shot_iterator(context: Context, *, dataset_factory: FunctionRef) -> _Iterator:
    iterator = context.shared("iterator", _Iterator)
    with iterator.lock:
        if iterator.reader is None:
            make_iterator(context.call(dataset_factory, [])[0], iterator)
    return iterator


def _handles(context: Context) -> dict[bytes, _Iterator]:
    return context.host.resource("iterator handles", dict)


@host_kernel("IteratorToStringHandle", harmless=True, shapes=host_shapes.scalar)
def to_string_handle(context: Context, iterator: Any) -> bytes:
    handle = b"iterator %d" % id(iterator)
    _handles(context)[handle] = _iterator_of(iterator)
    return handle


@host_kernel("IteratorFromStringHandle", "IteratorFromStringHandleV2", harmless=True)
def from_string_handle(context: Context, handle: Array) -> _Iterator:
    if (iterator := _handles(context).get(scalar(handle, "the handle"))) is None:
        raise InvalidArgumentError("the string is not the handle of an iterator")
    return iterator


def _next(value: Any, types: list[DType], shapes: list[PartialShape]) -> list[Any] | None:
    with (iterator := _iterator_of(value)).lock:
        if iterator.reader is None:
            raise FailedPreconditionError("the iterator is not initialised; run its initialiser")
        element = iterator.reader.next_element()
    return element and _checked(element, types, shapes)


def _declared(
    b: OpBuilder, *_: Any, output_types: list[DType], output_shapes: list[PartialShape]
) -> list[PartialShape]:
    if len(output_types) != len(output_shapes):
        return [None] * len(output_types)
    is_tensor = (dtype not in (dtypes.VARIANT, dtypes.RESOURCE) for dtype in output_types)
    return [shape if known else None for shape, known in zip(output_shapes, is_tensor)]


@host_kernel("IteratorGetNext", "IteratorGetNextSync", shapes=_declared)
def get_next(
    iterator: Any, *, output_types: list[DType], output_shapes: list[PartialShape]
) -> list[Any]:
    if (element := _next(iterator, output_types, output_shapes)) is None:
        raise OutOfRangeError("end of sequence")
    return element


@host_kernel("IteratorGetNextAsOptional")
def get_next_as_optional(
    context: Context, iterator: Any, *, output_types: list[DType], output_shapes: list[PartialShape]
) -> Optional:
    element, b = _next(iterator, output_types, output_shapes), OpBuilder(context)
    return none(b) if element is None else from_value(b, [*map(b.wrap, element)])


@host_kernel("ReduceDataset")
def reduce(
    context: Context,
    dataset: Any,
    state: list[Any],
    captured: list[Any],
    *,
    f: FunctionRef,
    output_types: list[DType],
    output_shapes: list[PartialShape],
) -> list[Any]:
    # Reading ahead would hide from the dataset's own functions what `f` assigns.
    ahead = 1 if context.host.schedule(f).writes else MANY
    for element in dataset_of(dataset).open().elements(ahead):
        state = context.call(f, [*state, *element, *captured])
    return _checked(state, output_types, output_shapes)


@host_kernel("DatasetToSingleElement", shapes=_declared)
def single_element(
    dataset: Any, *, output_types: list[DType], output_shapes: list[PartialShape]
) -> list[Any]:
    found = list(itertools.islice(dataset_of(dataset).open().elements(1), 2))
    if len(found) != 1:
        raise InvalidArgumentError(f"the dataset has {'several elements' if found else 'none'}")
    return _checked(found[0], output_types, output_shapes)


@host_kernel("DatasetCardinality", shapes=host_shapes.scalar)
def cardinality(dataset: Any) -> Array:
    return np.array(dataset_of(dataset).cardinality, dtypes.INT64)


@host_kernel("InitializeTableFromDataset")
def initialize_table(context: Context, table: Any, dataset: Any) -> None:
    reader = dataset_of(dataset).open()
    parts = list(iter(lambda: reader.read(MANY), None))
    if not parts or any(chunks.row_shapes(part) != [(), ()] for part in parts):
        raise InvalidArgumentError("the dataset must give pairs of a scalar key and a scalar value")
    table_of(table).load(OpBuilder(context), *chunks.joined(parts))
