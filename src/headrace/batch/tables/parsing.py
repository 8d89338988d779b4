"""Makes the values of inputs and features from Arrow's columns."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace import dtypes
from headrace.batch import rows
from headrace.batch.cells import Cells
from headrace.batch.columns import Columns
from headrace.batch.examples import Feature
from headrace.batch.files import CSV, Chunk
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.formats.saved_model.header import TensorInfo
from headrace.invocation import json_tensors
from headrace.runtime.feeds import as_tensor
from headrace.signature import RaggedArray

_TEXTS = pa.string(), pa.large_string(), pa.string_view()
_BYTES = pa.binary(), pa.large_binary(), pa.binary_view()
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType

_JSON_OF_NUMBERS = r"^\s*[\[{]"
_JSON_OF_STRINGS = r"""^\s*(\[\s*["'\[\]{]|\{\s*"indices")"""
_WITH_COMMA = re.compile(r"\s*[-+]?[\d. ]*,\d[\d.,]*([eE][-+]?\d+)?\s*")


def parse(chunk: Chunk, columns: Columns) -> tuple[dict[str, Cells | Feature], Mapping[str, Any]]:
    """The inputs or features, and the kept columns."""
    assert not isinstance(chunk.rows, list)
    wanted, is_csv = columns.wanted(chunk.has_features), chunk.file.form == CSV
    found, kept, name = dict[str, Cells | Feature](), dict(chunk.kept), ""
    try:
        for name, column in chunk.rows.items():
            info, is_required = wanted.infos[name], name in wanted.required
            if is_csv:
                column = _from_text(_decoded(column), info, is_required)
            is_feature = chunk.has_features and name in columns.features.infos
            found[name] = _values(column, info, is_required, is_feature)
        for name in kept if is_csv else ():
            kept[name] = pc.fill_null(_decoded(kept[name]), "")
    except (ValueError, pa.ArrowNotImplementedError) as problem:
        raise InvalidArgumentError(f"column {name!r} {problem}") from None
    return found, kept


def _decoded(cells: Any) -> Any:
    try:
        return cells.cast(pa.string())
    except pa.ArrowInvalid:
        raise ValueError("is not UTF-8. Save the file as UTF-8") from None


def _from_text(cells: Any, info: TensorInfo, is_required: bool) -> Any:
    """A column of the input's type, or a list where some cells hold JSON. Empty ones are null."""
    is_text = info.dtype == dtypes.STRING
    is_sequence = bool(info.components) or any(n != 1 for n in (info.shape or ())[1:])
    cells = cells if is_text else pc.utf8_trim_whitespace(cells)
    if is_sequence or not (is_text and is_required):  # there, "" is the empty text
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
    if cells.null_count and is_required and not info.components:
        advice = '. Write "" for an empty text' * (is_text and not is_sequence)
        raise ValueError(f"has an empty cell, and the model has no default for it{advice}")
    if is_text and not is_sequence:
        return cells
    is_json = pc.match_substring_regex(cells, _JSON_OF_STRINGS if is_text else _JSON_OF_NUMBERS)
    if not pc.any(is_json).as_py():
        return cells
    plain = pc.if_else(is_json, None, cells)
    values = (plain if is_text else _numbers(plain, info.dtype)).to_pylist()
    if len(info.shape or ()) > 1:
        values = [None if x is None else [x] for x in values]
    return [
        _json(text) if holds_json else value
        for text, holds_json, value in zip(cells.to_pylist(), is_json.to_pylist(), values)
    ]


def _json(text: str) -> Any:
    try:
        return json_tensors.parse(text.encode())
    except ValueError as problem:
        reason = getattr(problem, "msg", problem)
        raise ValueError(f"has {text[:40]!r}, which is no list in JSON: {reason}") from None


def _numbers(texts: Any, dtype: DType) -> Any:
    kinds = {"b": pa.bool_(), "i": pa.int64(), "u": pa.uint64()}
    if dtype.kind in kinds:  # as pandas writes a column of integers in which one is missing
        texts = (
            pc.replace_substring_regex(texts, r"^\+?(.*?)(\.00?)?$", r"\1")
            if _has_marks(texts)
            else texts
        )
    try:
        return texts.cast(kinds.get(dtype.kind, pa.float64()))
    except pa.ArrowInvalid:
        text = texts.drop_null()[0].as_py()  # the message is shown only for a single row
        if _WITH_COMMA.fullmatch(text):
            cause = "with a decimal comma or a thousands separator. Write numbers as in 1234.5"
            raise ValueError(f"has {text[:40]!r}, {cause}") from None
        raise ValueError(f"has {text[:40]!r}, which is no {dtypes.name(dtype)}") from None


def _has_marks(texts: Any) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, r"[+.]")).as_py())


def _plain(column: Any) -> Any:
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def _values(column: Any, info: TensorInfo, is_required: bool, is_feature: bool) -> Cells | Feature:
    """A null is a missing value, or the empty list where a row may have any length."""
    if not isinstance(column, list) and pa.types.is_struct((column := _plain(column)).type):
        column = column.to_pylist()
    if isinstance(column, list):
        if info.components:
            return Cells([[] if x is None else x for x in column])
        return Cells(column, np.array([x is not None for x in column]))
    valid = column.is_valid().to_numpy(zero_copy_only=False) if column.null_count else None
    if valid is not None and is_required and not info.components:
        raise ValueError("has a null, and the model has no default for it")
    levels = []
    while isinstance(column.type, _LISTS):
        levels.append(rows.splits_of(pc.list_value_length(column).fill_null(0).to_numpy()))
        if (column := _plain(column.flatten())).null_count:
            raise ValueError("has a null in a list")
    if not levels and (valid is not None or is_feature):
        splits = np.arange(len(column) + 1) if valid is None else rows.splits_of(valid)
        column = column.drop_null()
        if is_feature or info.components:
            levels.append(splits)
    if is_feature:
        splits = levels[0]
        for inner in levels[1:]:
            splits = inner[splits]
        return _feature(splits, column, info.dtype)
    values: Any = _array(column, info.dtype)
    if valid is not None and not levels:
        values, found = dtypes.zeros(valid.shape, values.dtype).copy(), values
        values[valid] = found
    for splits in reversed(levels):
        values = RaggedArray(values, splits)
    return Cells(values, None if info.components else valid)


def _feature(splits: Array, column: Any, dtype: DType) -> Feature:
    if dtype != dtypes.STRING or not len(column):
        return Feature.of(splits, _array(column, dtype))
    _, starts, data = (column := _bytes(column)).buffers()
    offsets = np.frombuffer(starts, np.int64)[column.offset :][: len(column) + 1]
    values = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return Feature(splits, values, offsets - offsets[0])


def _bytes(column: Any) -> Any:
    if column.type not in (*_TEXTS, *_BYTES) and not pa.types.is_fixed_size_binary(column.type):
        raise ValueError(f"is {column.type}, but the model takes strings")
    return column.cast(pa.large_binary())


def _array(column: Any, dtype: DType) -> Array:
    """It has no nulls."""
    if not len(column):
        return np.zeros(0, dtype)
    is_untyped_text = dtype == dtypes.VARIANT and column.type in (*_TEXTS, *_BYTES)
    if dtype == dtypes.STRING or is_untyped_text:
        strings: Array = _bytes(column).to_numpy(zero_copy_only=False)
        return strings
    if column.type in _TEXTS or pa.types.is_decimal(column.type):
        column = _numbers(column.cast(pa.string()), dtype)
    is_number = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if not any(test(column.type) for test in is_number):
        raise ValueError(f"is {column.type}, but the model takes {dtypes.name(dtype)}")
    try:
        return as_tensor(column.to_numpy(zero_copy_only=False), dtype)
    except ValueError as problem:
        raise ValueError(f"must be {dtypes.name(dtype)}: {problem}") from None
