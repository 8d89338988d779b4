"""Makes a call's inputs from a batch of rows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.cli import input_files, json_tensors
from headrace.cli.batch.reading import JSON_LINES, Batch
from headrace.cli.json_tensors import UNNAMED
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.formats.example import feature_values, parse_examples
from headrace.formats.signature_def import TensorInfo
from headrace.runtime.feeds import describe


def inputs_of(batch: Batch, infos: Mapping[str, TensorInfo], *, whole: bool) -> dict[str, Any]:
    """Each with the rows as its first axis. With `whole`, a record is the only input's string."""
    values: Mapping[str, Any]
    if isinstance(batch.rows, dict):
        values = batch.rows
    elif batch.file.form == JSON_LINES:
        values = _from_json(batch.rows, infos)
    elif whole:
        [(key, info)] = infos.items()
        values = {key: _as_rows(key, info, np.array(batch.rows, object), [1] * len(batch.rows))}
    else:
        values = _from_examples(batch.rows, infos)
    if UNNAMED in values and len(infos) > 1:
        raise InvalidArgumentError(f"it has one unnamed value, but the inputs are {list(infos)}")
    if UNNAMED in values:
        values = dict.fromkeys(infos, values[UNNAMED])
    _require_all(values, infos)
    return {key: input_files.as_input(key, info, values[key]) for key, info in infos.items()}


def _require_all(row: Mapping[str, Any], infos: Mapping[str, TensorInfo]) -> None:
    if missing := [key for key in infos if key not in row]:
        raise InvalidArgumentError(f"it has no value for {', '.join(map(repr, missing))}")


def _from_json(lines: Sequence[bytes], infos: Mapping[str, TensorInfo]) -> dict[str, Any]:
    try:
        rows = list(map(json_tensors.parse, lines))
    except ValueError as problem:
        reason = getattr(problem, "msg", problem)  # without its own count of lines
        raise InvalidArgumentError(f"it is not valid JSON: {reason}") from None
    if not any(isinstance(row, dict) for row in rows):
        return {UNNAMED: rows}
    for row in rows:
        _require_all(row if isinstance(row, dict) else {}, infos)
    columns: dict[str, Any] = {key: [row[key] for row in rows] for key in infos}
    for key, column in columns.items():
        if all(isinstance(x, dict) and x.keys() == {"real", "imag"} for x in column):
            columns[key] = {part: [x[part] for x in column] for part in ("real", "imag")}
    return columns


def _from_examples(records: Sequence[bytes], infos: Mapping[str, TensorInfo]) -> dict[str, Array]:
    examples, columns = parse_examples(records), {}
    for example in examples:
        _require_all(example, infos)
    for key, info in infos.items():
        stored = dtypes.INT64 if info.dtype.kind in "biu" else dtypes.FLOAT32
        stored = dtypes.STRING if info.dtype == dtypes.STRING else stored
        values, counts = feature_values([example[key] for example in examples], stored, key)
        columns[key] = _as_rows(key, info, values, counts)
    return columns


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
