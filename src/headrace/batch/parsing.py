"""Makes a call's inputs from a batch of rows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.batch.reading import JSON_LINES, Batch
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.formats.records.example import feature_values, parse_examples
from headrace.formats.saved_model.signature_def import TensorInfo
from headrace.invocation import input_files, json_tensors
from headrace.invocation.json_tensors import UNNAMED
from headrace.runtime.feeds import describe


@dataclass(frozen=True)
class Columns:
    """The inputs that rows are searched for, each with an axis for the rows."""

    infos: Mapping[str, TensorInfo]
    required: Sequence[str]
    """A row must have these. The others have a value without it."""
    uniform: Mapping[str, int | None]
    """Those that have no such axis in the model, with their ranks. A call takes one row's value."""


def inputs_of(batch: Batch, columns: Columns, *, whole: bool) -> dict[str, Any]:
    """Those that the rows have. With `whole`, a record is the only input's string.

    It also raises if the rows cannot go into one call.
    """
    infos, main = columns.infos, columns.required or list(columns.infos)
    values: Mapping[str, Any]
    if isinstance(batch.rows, dict):
        values = batch.rows
    elif batch.file.form == JSON_LINES:
        values = _from_json(batch.rows, columns)
    elif whole:
        [key] = main
        records = np.array(batch.rows, object)
        values = {key: _as_rows(key, infos[key], records, [1] * len(records))}
    else:
        values = _from_examples(batch.rows, columns)
    if UNNAMED in values and len(main) > 1:
        raise InvalidArgumentError(f"it has one unnamed value, but the inputs are {list(main)}")
    if UNNAMED in values:
        values = {main[0]: values[UNNAMED]}
    keys = _keys_in([values], columns)
    inputs = {key: input_files.as_input(key, infos[key], values[key]) for key in keys}
    return inputs | {key: _one_for_all(key, inputs[key]) for key in keys if key in columns.uniform}


def _one_for_all(key: str, rows: Array) -> Array:
    if len(rows) > 1 and not (rows == rows[0]).all():
        raise InvalidArgumentError(f"the rows differ in {key!r}")
    return rows[0, ...]


def _keys_in(rows: Sequence[Mapping[str, Any]], columns: Columns) -> list[str]:
    """The inputs that the rows have, which must be the same in each."""
    keys = [key for key in columns.infos if key in columns.required or any(key in x for x in rows)]
    for row in rows:
        if missing := [key for key in keys or columns.infos if key not in row]:
            raise InvalidArgumentError(f"it has no value for {', '.join(map(repr, missing))}")
    return keys


def _from_json(lines: Sequence[bytes], columns: Columns) -> dict[str, Any]:
    try:
        rows = list(map(json_tensors.parse, lines))
    except ValueError as problem:
        reason = getattr(problem, "msg", problem)  # without its own count of lines
        raise InvalidArgumentError(f"it is not valid JSON: {reason}") from None
    if not any(isinstance(row, dict) for row in rows):
        return {UNNAMED: rows}
    keys = _keys_in([row if isinstance(row, dict) else {} for row in rows], columns)
    values: dict[str, Any] = {key: [row[key] for row in rows] for key in keys}
    for key, column in values.items():
        if all(isinstance(x, dict) and x.keys() == {"real", "imag"} for x in column):
            values[key] = {part: [x[part] for x in column] for part in ("real", "imag")}
    return values


def _from_examples(records: Sequence[bytes], columns: Columns) -> dict[str, Array]:
    examples, found = parse_examples(records), {}
    for key in _keys_in(examples, columns):
        info = columns.infos[key]
        stored = dtypes.INT64 if info.dtype.kind in "biu" else dtypes.FLOAT32
        stored = dtypes.STRING if info.dtype == dtypes.STRING else stored
        values, counts = feature_values([example[key] for example in examples], stored, key)
        found[key] = _as_rows(key, info, values, counts)
    return found


def _as_rows(key: str, info: TensorInfo, values: Array, counts: Sequence[int]) -> Any:
    """A feature is flat, so the declared shape has to tell the rest."""
    if info.kind == "ragged" and len(info.components) == 2:
        return {"values": values, "row_splits": np.cumsum([0, *counts])}
    if len(set(counts)) > 1:
        raise InvalidArgumentError(f"feature {key!r} differs in length from row to row")
    count = counts[0]
    row = ((None,) * (count != 1)) if info.shape is None else info.shape[1:]
    fixed = math.prod(n for n in row if n is not None)
    shape = [count // max(fixed, 1) if n is None else n for n in row]
    if row.count(None) > 1 or math.prod(shape) != count:
        expected = f"a row of {describe(info.dtype, info.shape)}"
        raise InvalidArgumentError(f"the {count} values of feature {key!r} do not make {expected}")
    return values.reshape(len(counts), *shape)
