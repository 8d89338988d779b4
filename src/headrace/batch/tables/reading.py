"""Reads the columns that a job needs from a CSV or Parquet file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.batch.columns import Columns, Layout, has, listed
from headrace.batch.files import CSV, Chunk, InputFile
from headrace.batch.tables.csv_files import CsvFile
from headrace.dtypes import Array
from headrace.errors import DataLossError, InvalidArgumentError
from headrace.formats.filesystem.files import translate_os_errors

_BUFFER_BYTES = 1 << 16  # for each column. With none, pyarrow reads a row group whole.


def read(file: InputFile, columns: Columns, length_for: Callable[[float], int]) -> Iterator[Chunk]:
    with translate_os_errors(file.path):
        table = CsvFile(file, columns) if file.form == CSV else _ParquetFile(file, columns)
        layout, length = table.layout, length_for(table.row_bytes)
        for numbers, arrays in _recut(table.blocks(length), length):
            rows, kept = ({k: arrays[i] for k, i in x.items()} for x in (layout.read, table.kept))
            size = int(len(numbers) * table.stored_row_bytes)
            yield Chunk(file, numbers, rows, size, kept, layout.has_features)


Block = tuple[Array, Mapping[int, Any]]
"""The numbers of some rows, and their columns by position."""


def _recut(blocks: Iterator[Block], length: int) -> Iterator[tuple[Any, Mapping[int, Any]]]:
    """Each is a copy unless it fits as it is, since a slice would be pickled with all its block."""
    pending: list[Block] = []
    count = 0
    for numbers, arrays in blocks:
        if not pending and len(numbers) == length:
            yield numbers, arrays
            continue
        start = 0
        while start < len(numbers):
            cut = slice(start, start := min(start + length - count, len(numbers)))
            pending.append((numbers[cut], {i: array[cut] for i, array in arrays.items()}))
            if (count := count + cut.stop - cut.start) == length:
                yield _joined(pending)
                pending, count = [], 0
    if pending:
        yield _joined(pending)


def _joined(blocks: list[Block]) -> Block:
    arrays = {i: pa.concat_arrays([each[i] for _, each in blocks]) for i in blocks[0][1]}
    return np.concatenate([numbers for numbers, _ in blocks]), arrays


class _ParquetFile:
    def __init__(self, file: InputFile, columns: Columns) -> None:
        self._file = file
        try:
            self._source = pq.ParquetFile(file.path, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            self._names = names = self._source.schema_arrow.names
        except (pa.ArrowException, OSError, UnicodeDecodeError) as problem:
            raise DataLossError(f"{file.name} is a damaged Parquet file: {problem}") from None
        try:
            self.layout: Layout = columns.layout(names)
            if missing := self.layout.missing:
                raise InvalidArgumentError(f"there is no column for {listed(missing)}{has(names)}")
            self.kept = columns.kept_among(names)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{file.name}: {error}") from None
        self._wanted = sorted({*self.layout.read.values(), *self.kept.values()})
        self.stored_row_bytes = file.size / max(self._source.metadata.num_rows, 1)
        # What a row takes in the file says little, as a dictionary holds each long text once.
        numbers, arrays = next(self.blocks(16), ((), {}))
        self.row_bytes = sum(x.nbytes for x in arrays.values()) / max(len(numbers), 1)

    def blocks(self, length: int) -> Iterator[Block]:
        names, done = [self._names[i] for i in self._wanted], 0
        try:
            for batch in self._source.iter_batches(length, columns=names, use_threads=False):
                arrays = {i: batch.column(name) for i, name in zip(self._wanted, names)}
                yield np.arange(done + 1, (done := done + len(batch)) + 1), arrays
        except (pa.ArrowException, OSError) as problem:
            where = f"{self._file.name} is a Parquet file that cannot be read after row {done}"
            raise DataLossError(f"{where}: {problem}") from None
