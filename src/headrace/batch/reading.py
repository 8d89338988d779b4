"""Cuts input files into batches of rows. Parsing them is left to whoever runs the model."""

from __future__ import annotations

import glob
import itertools
import math
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from headrace.dtypes import Array
from headrace.errors import DataLossError, InvalidArgumentError, NotFoundError
from headrace.formats.encoding import masked_crc
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.filesystem.streams import read_blocks, read_lines
from headrace.formats.records.tfrecord import read_records
from headrace.invocation.json_tensors import UNNAMED

JSON_LINES, RECORDS, ARRAYS = "JSON Lines", "TFRecord", "NumPy"

_NPY, _ZIP, _GZIP = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06"), b"\x1f\x8b"
_ZLIB = (b"x\x01", b"x^", b"x\x9c", b"x\xda")


@dataclass(frozen=True)
class InputFile:
    name: str
    """As the user wrote it."""
    path: Path
    size: int
    form: str
    compression: str = ""

    def place(self, first: int, last: int | None = None) -> str:
        noun = {JSON_LINES: "line", RECORDS: "record", ARRAYS: "row"}[self.form]
        where = f"{noun} {first}" if last in (None, first) else f"{noun}s {first} to {last}"
        return f"{self.name}, {where}"


@dataclass(frozen=True)
class Batch:
    file: InputFile
    numbers: Sequence[int]
    """Where each row is in the file, counting from 1."""
    rows: list[bytes] | dict[str, Array]

    @property
    def place(self) -> str:
        return self.file.place(self.numbers[0], self.numbers[-1])

    @property
    def size(self) -> int:
        """In bytes."""
        if isinstance(self.rows, dict):
            return sum(column.nbytes for column in self.rows.values())
        return sum(map(len, self.rows))

    def taking(self, positions: Sequence[int]) -> Batch:
        numbers, rows = [self.numbers[i] for i in positions], self.rows
        if isinstance(rows, dict):
            return replace(self, numbers=numbers, rows={k: x[positions] for k, x in rows.items()})
        return replace(self, numbers=numbers, rows=[rows[i] for i in positions])

    def halves(self) -> tuple[Batch, Batch]:
        count = len(self.numbers)
        return self.taking(range(count // 2)), self.taking(range(count // 2, count))


def find_files(patterns: Sequence[str]) -> list[InputFile]:
    """A pattern that the shell left alone is expanded here, in the order of the names."""
    names: list[str] = []
    for pattern in patterns:
        found = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))  # noqa: PTH207
        if not found:
            raise NotFoundError(f"the file {pattern} does not exist")
        names += found
    return list(map(_identified, names))


def _identified(name: str) -> InputFile:
    path = Path(name).absolute()
    if not path.is_file():  # it is read more than once, and perhaps on another machine
        raise InvalidArgumentError(f"{name} is not a regular file")
    head, compression = next(read_blocks(path), b""), ""
    size = path.stat().st_size
    if not _is_record(head):
        if head.startswith((_NPY, *_ZIP)):
            return InputFile(name, path, size, ARRAYS)
        if head.startswith((_GZIP, *_ZLIB)):
            compression = "GZIP" if head.startswith(_GZIP) else "ZLIB"
            head = next(read_blocks(path, compression), b"")
    is_binary = b"\0" in head[:8]  # a length, even if its checksum is damaged
    return InputFile(name, path, size, RECORDS if is_binary else JSON_LINES, compression)


def _is_record(head: bytes) -> bool:
    return len(head) >= 12 and masked_crc(head[:8]) == int.from_bytes(head[8:12], "little")


def batches(
    file: InputFile, size: int, inputs: Collection[str], ranks: Mapping[str, int | None]
) -> Iterator[Batch]:
    """An array that has the rank in `ranks` is not cut: each row gets all of it."""
    if file.form == ARRAYS:
        yield from _array_batches(file, size, inputs, ranks)
        return
    rows = _records(file) if file.form == RECORDS else _lines(file)
    while numbered := list(itertools.islice(rows, size)):
        yield Batch(file, [number for number, _ in numbered], [row for _, row in numbered])


def _records(file: InputFile) -> Iterator[tuple[int, bytes]]:
    number = 0
    try:
        for record in itertools.chain.from_iterable(read_records(file.path, file.compression)):
            yield (number := number + 1), record
    except DataLossError as error:
        problem = str(error).removeprefix(f"{file.path}: ")
        raise DataLossError(f"{file.place(number + 1)}: {problem}") from None


def _lines(file: InputFile) -> Iterator[tuple[int, bytes]]:
    lines = itertools.chain.from_iterable(read_lines(file.path, file.compression))
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _array_batches(
    file: InputFile, size: int, inputs: Collection[str], ranks: Mapping[str, int | None]
) -> Iterator[Batch]:
    try:
        with translate_os_errors(file.path), ExitStack() as stack:
            members = _members(file, inputs, stack).items()
            columns = {key: _Column(x, ranks.get(key)) for key, x in members}
            counts = {key: x.count for key, x in columns.items() if x.count is not None}
            if not counts:
                raise ValueError(f"{list(columns)} are the same for all rows, and it has no rows")
            if len(set(counts.values())) > 1:
                raise ValueError(f"its arrays differ in their numbers of rows: {counts}")
            for start in range(0, count := max(counts.values()), size):
                numbers = range(start + 1, min(start + size, count) + 1)
                yield Batch(file, numbers, {k: x.read(len(numbers)) for k, x in columns.items()})
    except (EOFError, zipfile.BadZipFile, zlib.error) as problem:
        raise DataLossError(f"{file.name} is damaged: {problem}") from None
    except ValueError as problem:
        raise InvalidArgumentError(f"{file.name} cannot be read as rows: {problem}") from None


def _members(file: InputFile, inputs: Collection[str], stack: ExitStack) -> dict[str, IO[bytes]]:
    stream = stack.enter_context(file.path.open("rb"))
    if stream.peek(len(_NPY)).startswith(_NPY):
        return {UNNAMED: stream}
    archive = stack.enter_context(zipfile.ZipFile(stream))
    names = {name.removesuffix(".npy"): name for name in archive.namelist()}
    wanted = {key: names[key] for key in inputs if key in names}
    if not wanted and len(names) == 1:
        wanted = {UNNAMED: archive.namelist()[0]}
    if not wanted:
        raise ValueError(f"it has {list(names)}, but the inputs are {list(inputs)}")
    return {key: stack.enter_context(archive.open(name)) for key, name in wanted.items()}


class _Column:
    """An array in NumPy's format, read some rows at a time."""

    def __init__(self, stream: IO[bytes], whole_rank: int | None) -> None:
        formats: Any = np.lib.format
        is_first = formats.read_magic(stream) == (1, 0)
        read_header = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, is_fortran, self._dtype = read_header(stream)
        if self._dtype.hasobject:
            raise ValueError("it holds pickled objects. Save strings as dtype 'S' or 'U'")
        if not shape and whole_rank != 0:
            raise ValueError("it holds a scalar. Give what all rows share with --input")
        self.count: int | None = None if len(shape) == whole_rank else shape[0]
        self._stream, self._row = stream, shape[1:]
        # Its rows are scattered over the file, so it has to be read whole.
        self._rest = self._next(shape[::-1]).T if is_fortran else None
        if self.count is None and self._rest is None:
            self._rest = self._next(shape)

    def read(self, count: int) -> Array:
        if self._rest is None:
            return self._next((count, *self._row))
        if self.count is None:
            return np.broadcast_to(self._rest, (count, *self._rest.shape))
        rows, self._rest = self._rest[:count], self._rest[count:]
        return rows

    def _next(self, shape: tuple[int, ...]) -> Array:
        length = math.prod(shape) * self._dtype.itemsize
        if len(data := self._stream.read(length)) < length:
            raise EOFError("an array is cut short")
        return np.ndarray(shape, self._dtype, data)
