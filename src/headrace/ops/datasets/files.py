"""Datasets of the records in files."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from headrace.dtypes import Array
from headrace.errors import DataLossError, Error, InvalidArgumentError
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.filesystem.snapshot import Readable
from headrace.formats.filesystem.streams import read_blocks, read_lines
from headrace.formats.records.tfrecord import read_records
from headrace.ops.context import Context
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.reader import Dataset, Reader, positive
from headrace.ops.host_arrays import elements, scalar, vector
from headrace.ops.registry import host_kernel

Items = Iterator[Chunk | Error]
"""An error that is given stands for one record. One that is raised ends the file."""


class _Files(Reader):
    def __init__(self, context: Context, files: Iterator[Items]) -> None:
        super().__init__()
        self._context, self._files = context, files
        self._file: Items | None = iter(())

    def produce(self, wanted: int) -> Chunk | None:
        while self._file is not None:
            self._context.host.check_deadline()
            if isinstance(item := next(self._file, None), Error):
                raise item
            if item:
                return item
            self._file = next(self._files, None)
        return None


def of_files(context: Context, filenames: Array, read: Callable[[int, Readable], Items]) -> Dataset:
    if filenames.ndim > 1:
        raise InvalidArgumentError("the file names must be a scalar or a vector")

    def items(position: int, name: bytes) -> Items:
        yield from read(position, context.readable(name))

    names = elements(filenames)
    return Dataset(lambda: _Files(context, itertools.starmap(items, enumerate(names))))


def compression_of(compression: Array | None) -> str:
    name = b"" if compression is None else scalar(compression, "compression_type")
    return bytes(name).decode(errors="replace")


def _strings(groups: Iterable[list[bytes]]) -> Items:
    return ([vector(strings)] for strings in groups if strings)


@host_kernel("TFRecordDataset", "TFRecordDatasetV2", harmless=True)
def tfrecords(
    context: Context, filenames: Array, compression: Array, _: Array, offsets: Array | None = None
) -> Dataset:
    starts = [0] * filenames.size if offsets is None else elements(offsets)
    if len(starts) != filenames.size or min(starts, default=0) < 0:
        raise InvalidArgumentError("each file needs one byte offset, which is not negative")
    run, kind = context.host.run_routine, compression_of(compression)
    return of_files(
        context, filenames, lambda i, path: _strings(read_records(path, run, kind, starts[i]))
    )


@host_kernel("TextLineDataset", harmless=True)
def text_lines(context: Context, filenames: Array, compression: Array, _: Array) -> Dataset:
    kind = compression_of(compression)
    return of_files(context, filenames, lambda _, path: _strings(read_lines(path, kind)))


@host_kernel("FixedLengthRecordDataset", "FixedLengthRecordDatasetV2", harmless=True)
def fixed_length(
    context: Context,
    filenames: Array,
    header_bytes: Array,
    record_bytes: Array,
    footer_bytes: Array,
    _: Array,
    compression: Array | None = None,
) -> Dataset:
    header, footer = scalar(header_bytes, "header_bytes"), scalar(footer_bytes, "footer_bytes")
    length, kind = positive(record_bytes, "record_bytes"), compression_of(compression)
    if min(header, footer) < 0:
        raise InvalidArgumentError("header_bytes and footer_bytes must not be negative")

    def records(path: Readable) -> Iterator[list[bytes]]:
        if not kind and (body := _size_of(path) - header - footer) % length:
            problem = f"{path} has {body} bytes between its header and its footer"
            raise InvalidArgumentError(f"{problem}, which is no multiple of {length}")
        held, to_skip = bytearray(), header
        for block in read_blocks(path, kind):
            held += block[to_skip:]
            to_skip = max(to_skip - len(block), 0)
            end = max(len(held) - footer, 0) // length * length
            whole = bytes(held[:end])
            del held[:end]
            yield [whole[at : at + length] for at in range(0, end, length)]
        if held and not footer:
            raise DataLossError(f"{path} ends in the middle of a record")

    return of_files(context, filenames, lambda _, path: _strings(records(path)))


def _size_of(path: Any) -> int:
    with translate_os_errors(path):
        return len(path.content()) if hasattr(path, "content") else int(path.stat().st_size)
