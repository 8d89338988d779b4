"""Writes answers as CSV or Parquet."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from headrace import dtypes
from headrace.batch import rows
from headrace.batch.job import Job
from headrace.batch.rows import Rows
from headrace.batch.runner import Answer
from headrace.errors import InvalidArgumentError
from headrace.formats.saved_model.header import TensorInfo
from headrace.invocation import json_tensors
from headrace.signature import RaggedArray

_GROUP_ROWS, _GROUP_BYTES = 1 << 16, 1 << 24
_FORMULA = r"^([\t\r\n]|[\s\p{Z}]*[-+=@＝＋－＠])"  # noqa: RUF001 - Excel takes the wide forms too
_UNFIT = pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError

_as_json = json.JSONEncoder(ensure_ascii=False, default=json_tensors.encode_other).encode


def write_csv(answers: Iterable[Answer], job: Job, file: BinaryIO) -> None:
    infos = job.definition.outputs
    names = [*job.columns.kept, *_inert(pa.array(list(infos), pa.string())).to_pylist()]
    pyarrow.csv.write_csv(pa.table([pa.array([], pa.string())] * len(names), names), file)
    for answer in answers:
        columns = [*map(_kept_cells, answer.kept.values())]
        columns += (_cells(x, _is_single(infos[key], job)) for key, x in answer.outputs.items())
        options = pyarrow.csv.WriteOptions(include_header=False)
        pyarrow.csv.write_csv(pa.table(columns, names), file, options)


def _inert(texts: Any) -> Any:
    """An apostrophe in front keeps a spreadsheet from taking text for a formula."""
    return pc.replace_substring_regex(texts, _FORMULA, r"'\1", max_replacements=1)


def _is_single(info: TensorInfo, job: Job) -> bool:
    """Whether the model declares one number or text for each row."""
    row = None if info.shape is None else info.shape[not job.takes_scalars :]
    return not info.components and row is not None and all(n == 1 for n in row)


def _cells(values: Rows, is_single: bool) -> Any:
    if isinstance(values, np.ndarray) and is_single and values.size == len(values):
        values = values.reshape(-1)
    if not isinstance(values, np.ndarray) or values.ndim > 1 or dtypes.is_complex(values.dtype):
        return _texts(rows.as_json(values))
    return _inert(_texts(rows.as_json(values))) if values.dtype.hasobject else _arrow(values)


def _texts(values: Sequence[Any]) -> Any:
    """Text stands as it is, and anything else as JSON."""
    plain = (json_tensors.encode_other(x) if isinstance(x, bytes) else x for x in values)
    texts = [x if x is None or isinstance(x, str) else _as_json(x) for x in plain]
    return pa.array([x and x.encode(errors="backslashreplace") for x in texts], pa.large_string())


def _kept_cells(column: Any) -> Any:
    if isinstance(column, np.ndarray):
        column = _arrow(column)
    if isinstance(column, list):
        return _texts(column)
    is_number = pa.types.is_integer(column.type) or column.type in (pa.float32(), pa.float64())
    return column if is_number or column.type == pa.string() else _texts(python_values(column))


def python_values(column: Any) -> list[Any]:
    """Times and decimals become text, since Python's own types would round them."""
    is_exact = pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type)
    values: list[Any] = (column.cast(pa.string()) if is_exact else column).to_pylist()
    return values


def numpy_or_python_values(column: Any) -> Any:
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    return column.to_numpy() if is_number and not column.null_count else python_values(column)


def _arrow(values: Rows) -> Any:
    """Each axis is a list of any length, so that the type does not depend on the rows."""
    if isinstance(values, dict):
        return pa.StructArray.from_arrays([*map(_arrow, values.values())], list(values))
    if isinstance(values, RaggedArray) or values.ndim > 1:
        inner, splits = rows.as_lists(values)
        return pa.ListArray.from_arrays(pa.array(splits, pa.int32()), _arrow(inner))
    if dtypes.is_complex(values.dtype):
        return _arrow({"real": values.real, "imag": values.imag})
    if values.dtype.kind in "OS":
        return pa.array(values.tolist(), pa.binary())
    is_narrow = values.dtype.kind == "V" or dtypes.is_half(values.dtype)
    return pa.array(values.astype(np.float32) if is_narrow else values.view(values.dtype.str))


def _with_text(kind: Any) -> Any:
    if pa.types.is_list(kind):
        return pa.list_(_with_text(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _with_text(field.type)) for field in kind])
    return pa.string() if kind == pa.binary() else kind


def write_parquet(answers: Iterable[Answer], job: Job, file: BinaryIO) -> None:
    """The first row group settles the types. Its strings are text, unless one is not UTF-8."""
    groups = _row_groups(answers)
    place, first = next(groups, ("", None))
    if first is None:
        first = _empty(job)
    outputs = job.definition.outputs
    schema = pa.schema(
        _settled(field, column) if field.name in outputs else field
        for field, column in zip(first.schema, first.columns)
    )
    with pq.ParquetWriter(file, schema) as writer:
        for place, table in itertools.chain([(place, first)], groups):  # noqa: B020
            fields = zip(schema, table.columns)
            writer.write_table(pa.table([_conformed(*x, place) for x in fields], schema=schema))


def _settled(field: Any, column: Any) -> Any:
    try:
        return field.with_type(column.cast(_with_text(field.type)).type)
    except pa.ArrowInvalid:
        return field


def _conformed(field: Any, column: Any, place: str) -> Any:
    """Only where no value changes."""
    own = pa.schema([field.with_type(_with_text(column.type))])

    def convert() -> Any:
        wanted = pa.schema([field.with_type(_with_text(field.type))])
        if pa.unify_schemas([wanted, own], promote_options="permissive") != wanted:
            raise pa.ArrowInvalid(f"it was {field.type}, and now is {column.type}")
        return column.cast(field.type)

    return column if column.type == field.type else _fitting(convert, f"{place}: {field.name!r}")


def _fitting(make: Callable[[], Any], what: str) -> Any:
    try:
        return make()
    except (*_UNFIT, UnicodeEncodeError) as problem:
        advice = "write .jsonl or .csv instead"
        raise InvalidArgumentError(f"{what} cannot have one type ({problem}); {advice}") from None


def _row_groups(answers: Iterable[Answer]) -> Iterator[tuple[str, Any]]:
    """Each with the place of its first row."""
    tables: list[Any] = []
    start, count, size = "", 0, 0

    def joined() -> tuple[str, Any]:
        what = f"{start} on: a column"
        return f"{start} on", _fitting(
            lambda: pa.concat_tables(tables, promote_options="permissive"), what
        )

    for answer in answers:
        start = start or answer.file.place(answer.numbers[0])
        tables.append(table := _table(answer))
        count, size = count + len(table), size + table.nbytes
        if count >= _GROUP_ROWS or size >= _GROUP_BYTES:
            yield joined()
            tables, start, count, size = [], "", 0, 0
    if tables:
        yield joined()


def _table(answer: Answer) -> Any:
    columns, place = {}, answer.file.place(answer.numbers[0], answer.numbers[-1])
    for name, column in answer.kept.items():
        if isinstance(column, list | np.ndarray):
            convert = pa.array if isinstance(column, list) else _arrow
            column = _fitting(lambda: convert(column), f"{place}: {name!r}")  # noqa: B023
        columns[name] = column
    return pa.table(columns | {key: _arrow(x) for key, x in answer.outputs.items()})


def _empty(job: Job) -> Any:
    """With no rows to go by, the types are those that the model declares."""
    columns = {name: pa.nulls(0) for name in job.columns.kept}
    for key, info in job.definition.outputs.items():
        is_known = info.shape is not None and info.kind != "sparse" and info.dtype != dtypes.VARIANT
        rank = max(len(info.shape or ()) + job.takes_scalars, 1)
        columns[key] = _arrow(np.zeros((0,) * rank, info.dtype)) if is_known else pa.nulls(0)
    return pa.table(columns)
