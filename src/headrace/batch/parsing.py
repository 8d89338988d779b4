"""Parses a chunk, once, into the values of each input."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace import dtypes
from headrace.batch import rows
from headrace.batch.cells import Cells
from headrace.batch.columns import Columns, Wanted, listed
from headrace.batch.examples import Feature, serialized
from headrace.batch.files import CSV, JSON_LINES, PARQUET, Chunk
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.formats.records.example import feature_list, feature_values, parse_examples
from headrace.formats.saved_model.header import TensorInfo
from headrace.invocation import input_files, json_tensors
from headrace.invocation.json_tensors import UNNAMED
from headrace.ir.routine import RunRoutine
from headrace.signature import RaggedArray


class Parsed(NamedTuple):
    inputs: dict[str, Cells]
    kept: Mapping[str, Any]
    """An array of NumPy or Arrow for each, or a list."""


def parse(chunk: Chunk, columns: Columns, run: RunRoutine) -> Parsed:
    found: dict[str, Any]
    kept, has_features = chunk.kept, chunk.has_features
    if chunk.file.form in (CSV, PARQUET):
        from headrace.batch.tables import parsing

        values, kept = parsing.parse(chunk, columns)
        found = dict[str, Any](values)
    elif not isinstance(chunk.rows, list):
        found = {key: Cells(column) for key, column in chunk.rows.items()}
    elif chunk.file.form == JSON_LINES:
        found, kept, has_features = _from_json(chunk.rows, columns)
    else:
        found, kept = _from_records(chunk.rows, columns)
    if UNNAMED in found:
        if len(main := columns.inputs.required or list(columns.inputs.infos)) > 1:
            raise InvalidArgumentError(f"it has one unnamed value, but the inputs are {list(main)}")
        found = {main[0]: found[UNNAMED]}
    if has_features:
        assert columns.records is not None
        infos = columns.features.infos
        features = {k: _feature(infos[k], found.pop(k)) for k in infos if k in found}
        _require(columns.features.required, {k: np.diff(x.splits) for k, x in features.items()})
        found[columns.records] = Cells(serialized(features, len(chunk.numbers), run))
    inputs: dict[str, Cells] = found
    _require(columns.inputs.required, {key: cells.present for key, cells in inputs.items()})
    masks = [cells.present for cells in inputs.values() if cells.present is not None]
    if len(masks) == len(found) and not np.any(masks, 0).all():
        raise _lacking(list(columns.inputs.infos))
    return Parsed(inputs, kept)


def _require(keys: Sequence[str], present: Mapping[str, Array | None]) -> None:
    if missing := [k for k in keys if k not in present or not np.all(_or_all(present[k]))]:
        raise _lacking(missing)


def _or_all(mask: Array | None) -> Any:
    return True if mask is None else mask


def _lacking(keys: Sequence[str]) -> InvalidArgumentError:
    return InvalidArgumentError(f"it has no value for {listed(keys)}")


def _present(found: Sequence[Mapping[str, Any]], key: str) -> Array | None:
    mask = np.array([key in row for row in found])
    return None if mask.all() else mask


def _keys_in(found: Sequence[Mapping[str, Any]], wanted: Wanted) -> list[str]:
    return [key for key in wanted.infos if any(key in row for row in found)]


def _kept(found: Sequence[Mapping[str, Any]], names: Sequence[str]) -> dict[str, list[Any]]:
    if missing := [name for name in names if any(name not in row for row in found)]:
        raise InvalidArgumentError(f"it has no {listed(missing)} to keep")
    return {name: [row[name] for row in found] for name in names}


def _from_json(
    lines: Sequence[bytes], columns: Columns
) -> tuple[dict[str, Cells], dict[str, list[Any]], bool]:
    try:
        values = list(map(json_tensors.parse, lines))
    except ValueError as problem:
        reason = getattr(problem, "msg", problem)  # without its own count of lines
        raise InvalidArgumentError(f"it is not valid JSON: {reason}") from None
    objects = [value if isinstance(value, dict) else {} for value in values]
    kept, main = _kept(objects, columns.kept), columns.inputs.required or list(columns.inputs.infos)
    if len(main) == 1:  # bare values may stand among objects
        objects = [x if isinstance(x, dict) else {main[0]: x} for x in values]
    elif not any(isinstance(value, dict) for value in values):
        return {UNNAMED: Cells(values)}, kept, False
    has_records = any(isinstance(x.get(columns.records or ""), str | bytes) for x in objects)
    has_features = not has_records and bool(_keys_in(objects, columns.features))
    keys = _keys_in(objects, columns.wanted(has_features))
    found = {key: Cells([x.get(key) for x in objects], _present(objects, key)) for key in keys}
    return found, kept, has_features


def _from_records(
    records: Sequence[bytes], columns: Columns
) -> tuple[dict[str, Cells], dict[str, list[Any]]]:
    examples = parse_examples(records) if columns.kept or not columns.records else []
    lists = {name: [*map(feature_list, x)] for name, x in _kept(examples, columns.kept).items()}
    kept = {name: [x[0] if len(x) == 1 else x for x in each] for name, each in lists.items()}
    if columns.records:
        return {columns.records: Cells(np.array(records, object))}, kept
    found = {}
    for key in _keys_in(examples, columns.inputs):
        info = columns.inputs.infos[key]
        stored = dtypes.INT64 if info.dtype.kind in "biu" else dtypes.FLOAT32
        stored = dtypes.STRING if info.dtype == dtypes.STRING else stored
        values, counts = feature_values([x.get(key, b"") for x in examples], stored, key)
        flat: Any = RaggedArray(values, rows.splits_of(counts))
        if info.shape is None and not info.components:  # a single value is then a scalar
            flat = [x[0] if len(x) == 1 else x for x in rows.as_json(flat, np.ndarray.tolist)]
        found[key] = Cells(flat, _present(examples, key))
    return found, kept


def _feature(info: TensorInfo, cells: Cells | Feature) -> Feature:
    if isinstance(cells, Feature):
        return cells
    values: Any = cells.values
    if isinstance(values, list):
        lists = [list(_flattened(value)) for value in values]
        lengths, values = [*map(len, lists)], [item for each in lists for item in each]
    else:
        lengths, values = [math.prod(values.shape[1:])] * len(values), values.ravel()
    flat = TensorInfo(info.name, info.dtype, (None,))
    return Feature.of(rows.splits_of(lengths), input_files.as_input(info.name, flat, values))


def _flattened(value: Any) -> Iterator[Any]:
    pending = [] if value is None else [value]
    while pending:
        if isinstance(item := pending.pop(), list):
            pending += reversed(item)
        else:
            yield item
