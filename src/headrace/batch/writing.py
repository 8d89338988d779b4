"""Streams a batch run's results into the output file."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from headrace.batch import rows
from headrace.batch.archive import write_arrays
from headrace.batch.job import Job
from headrace.batch.runner import Answer
from headrace.formats.filesystem.drafts import replacing
from headrace.invocation import json_tensors

TABLES = (".csv", ".parquet")
FORMS = (*TABLES, ".jsonl", ".npz")


def write(answers: Iterable[Answer], job: Job, path: Path) -> None:
    """`path` changes only once all are there."""
    suffix = path.suffix.lower()
    with replacing(path) as file:
        if suffix in TABLES:
            from headrace.batch.tables.writing import write_csv, write_parquet

            (write_csv if suffix == ".csv" else write_parquet)(answers, job, file)
        elif suffix == ".npz":
            write_arrays(answers, job, file, path.resolve().parent)
        else:
            file.writelines(map(_lines, answers))


def _lines(answer: Answer) -> bytes:
    columns = {name: _json_rows(column) for name, column in answer.kept.items()}
    columns |= {key: rows.as_json(x) for key, x in answer.outputs.items()}
    encode = json.JSONEncoder(default=json_tensors.encode_other).encode
    return "".join(f"{encode(dict(zip(columns, x)))}\n" for x in zip(*columns.values())).encode()


def _json_rows(column: Any) -> list[Any]:
    if isinstance(column, np.ndarray):
        return rows.as_json(column, _json_of_array)
    if isinstance(column, list):
        return column

    from headrace.batch.tables.writing import python_values

    return python_values(column)


def _json_of_array(array: Any) -> Any:
    return array.astype(str).tolist() if array.dtype.kind in "Mm" else json_tensors.encode(array)
