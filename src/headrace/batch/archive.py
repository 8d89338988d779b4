"""Writes answers as an .npz file."""

from __future__ import annotations

import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np

from headrace import dtypes
from headrace.batch import rows
from headrace.batch.job import Job
from headrace.batch.rows import Nested
from headrace.batch.runner import Answer
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.invocation import output_files
from headrace.runtime.feeds import as_tensor
from headrace.signature import RaggedArray


class _Unfit(Exception):
    def __init__(self, problem: str, position: int | None = None) -> None:
        self.problem, self.position = problem, position


def write_arrays(answers: Iterable[Answer], job: Job, file: BinaryIO, folder: Path) -> None:
    with ExitStack() as stack:
        spools: dict[str, _Spool] = {}
        members = _Members(job)
        for answer in answers:
            try:
                for name, array in members.of(answer):
                    if name not in spools:
                        # Beside the output, because the usual temporary folder may be in memory.
                        spool = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                        spools[name] = _Spool(spool)
                    spools[name].append(name, _storable(name, array))
            except _Unfit as unfit:
                ends = (0, -1) if unfit.position is None else (unfit.position,)
                place = answer.file.place(*(answer.numbers[i] for i in ends))
                advice = "write .jsonl or .parquet instead"
                raise InvalidArgumentError(f"{place}: {unfit.problem}; {advice}") from None
        with zipfile.ZipFile(file, "w") as archive:
            for name, each in spools.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    each.copy_to(member)
            for name, shape in members.dense_shapes.items():
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, shape)


def _storable(name: str, array: Array) -> Array:
    try:
        return output_files.storable(name, array)
    except InvalidArgumentError as error:
        raise _Unfit(str(error).partition(";")[0]) from None


class _Members:
    """Sparse and ragged outputs go by their parts, which count on from one answer to the next."""

    def __init__(self, job: Job) -> None:
        self._job, self._rows = job, 0
        self._ends: dict[str, int] = {}
        self.dense_shapes: dict[str, Array] = {}

    def of(self, answer: Answer) -> Iterator[tuple[str, Array]]:
        yield from ((name, _kept(name, column)) for name, column in answer.kept.items())
        for key, value in answer.outputs.items():
            info = self._job.definition.outputs[key]
            if isinstance(value, dict):
                yield from self._sparse(key, value)
            else:
                depth = len(info.components) - 1 + self._job.takes_scalars if info.components else 0
                yield from self._ragged(key, value, depth)
        self._rows += len(answer.numbers)

    def _ragged(self, name: str, value: Nested, depth: int) -> Iterator[tuple[str, Array]]:
        if not depth:
            if isinstance(value, RaggedArray):
                lengths = np.stack(rows.first_lengths(value), 1)
                odd = int((lengths != lengths[0]).any(1).argmax())
                raise _Unfit(f"a row of output {name!r} differs in shape from those before", odd)
            yield name, value
            return
        values, splits = rows.as_lists(value)
        end = self._ends.get(name)
        yield f"{name}/row_splits", splits.astype(np.int64)[end is not None :] + (end or 0)
        self._ends[name] = (end or 0) + int(splits[-1])
        yield from self._ragged(f"{name}/values", values, depth - 1)

    def _sparse(self, name: str, parts: dict[str, Any]) -> Iterator[tuple[str, Array]]:
        (indices, splits), shapes = parts["indices"], parts["dense_shape"]
        owners = np.repeat(self._rows + np.arange(len(shapes)), np.diff(splits))
        yield f"{name}/indices", np.column_stack([owners, indices])
        yield f"{name}/values", parts["values"].values
        shape = np.array([self._rows + len(shapes), *shapes.max(0)], np.int64)
        key = f"{name}/dense_shape"
        self.dense_shapes[key] = np.maximum(shape, self.dense_shapes.get(key, shape))


def _kept(name: str, column: Any) -> Array:
    if isinstance(column, np.ndarray):
        return column
    if not isinstance(column, list):
        from headrace.batch.tables.writing import numpy_or_python_values

        if isinstance(column := numpy_or_python_values(column), np.ndarray):
            return column
    items = np.array(column, object)
    kinds = set(map(type, items.flat))
    if kinds <= {str, bytes}:
        return as_tensor(column, dtypes.STRING)
    array = np.array(column) if kinds <= {int, float, bool} else items
    if not array.dtype.hasobject and not (kinds >= {int, float} and array.tolist() != column):
        return array
    raise _Unfit(f"the values of column {name!r} make no array")


class _Spool:
    """One output on disk, until the end tells its length and the width of its strings."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._pieces, self._count = file, 0, 0
        self._row: tuple[int, ...] = ()
        self._dtype = np.dtype(bool)

    def append(self, key: str, rows: Array) -> None:
        if not self._pieces:
            self._row, self._dtype = rows.shape[1:], rows.dtype
        if rows.shape[1:] != self._row:
            shapes = f"{list(rows.shape[1:])} here, but {list(self._row)} before"
            raise _Unfit(f"a row of output {key!r} has shape {shapes}", 0)
        if rows.dtype.kind != self._dtype.kind:  # NumPy would round, or make text of numbers
            raise _Unfit(f"column {key!r} is {rows.dtype} here, but {self._dtype} before", 0)
        self._dtype = np.result_type(self._dtype, rows.dtype)
        self._pieces, self._count = self._pieces + 1, self._count + len(rows)
        np.save(self._file, rows, allow_pickle=False)

    def copy_to(self, member: IO[bytes]) -> None:
        shape = self._count, *self._row
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        self._file.seek(0)
        for _ in range(self._pieces):
            member.write(np.load(self._file).astype(self._dtype).tobytes())
