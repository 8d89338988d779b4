"""Cuts input files into chunks of rows. Parsing them is left to whoever runs the model."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from headrace.artifact.cache.folder import configured_folder
from headrace.backends.cpu.routines.direct import run_compiled
from headrace.batch import array_files
from headrace.batch.columns import Columns
from headrace.batch.files import ARRAYS, CSV, PARQUET, RECORDS, Chunk, InputFile
from headrace.errors import DataLossError
from headrace.formats.filesystem.streams import read_lines
from headrace.formats.records.tfrecord import read_records

# Rows of one shape are gathered from a whole chunk, so a longer one makes fewer calls.
_MAX_BATCHES = 32
_MAX_BYTES = 1 << 19  # parsing makes them many times larger
_MAX_TABLE_BYTES = 1 << 22


def chunks(file: InputFile, columns: Columns, batch_size: int) -> Iterator[Chunk]:
    """All but the last have whole batches."""
    limit = _MAX_TABLE_BYTES if file.form in (CSV, PARQUET) else _MAX_BYTES

    def length_for(row_bytes: float) -> int:
        return batch_size * min(max(int(limit / (batch_size * row_bytes + 1)), 1), _MAX_BATCHES)

    if file.form == ARRAYS:
        return array_files.read(file, columns, length_for)
    if file.form in (CSV, PARQUET):
        from headrace.batch.tables import reading

        return reading.read(file, columns, length_for)
    return _gathered(file, records(file) if file.form == RECORDS else _lines(file), batch_size)


def _gathered(
    file: InputFile, numbered: Iterator[tuple[int, bytes]], batch_size: int
) -> Iterator[Chunk]:
    while True:
        pairs, size = list[tuple[int, bytes]](), 0
        while size < _MAX_BYTES and len(pairs) < _MAX_BATCHES * batch_size:
            if not (batch := list(itertools.islice(numbered, batch_size))):
                break
            pairs += batch
            size += sum(len(row) for _, row in batch)
        if not pairs:
            return
        yield Chunk(file, [number for number, _ in pairs], [row for _, row in pairs], size)


def records(file: InputFile) -> Iterator[tuple[int, bytes]]:
    number, run = 0, functools.partial(run_compiled, folder=configured_folder())
    try:
        for record in itertools.chain.from_iterable(read_records(file.path, run, file.compression)):
            yield (number := number + 1), record
    except DataLossError as error:
        problem = str(error).removeprefix(f"{file.path}: ")
        raise DataLossError(f"{file.place(number + 1)}: {problem}") from None


def _lines(file: InputFile) -> Iterator[tuple[int, bytes]]:
    lines = itertools.chain.from_iterable(read_lines(file.path, file.compression))
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())
