"""Reads rows from NumPy's .npy and .npz files."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from headrace.batch import rows
from headrace.batch.columns import Columns, has, listed
from headrace.batch.files import Chunk, InputFile
from headrace.dtypes import Array
from headrace.errors import DataLossError, InvalidArgumentError
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.saved_model.header import TensorInfo
from headrace.invocation import input_files
from headrace.invocation.json_tensors import UNNAMED
from headrace.signature import SparseArray


def read(file: InputFile, columns: Columns, length_for: Callable[[float], int]) -> Iterator[Chunk]:
    try:
        with translate_os_errors(file.path), ExitStack() as stack:
            found, kept, has_features = _opened(file, columns, stack)
            both = [*found.items(), *kept.items()]
            counts = {key: x.count for key, x in both if x.count is not None}
            if not counts:
                raise ValueError(f"{list(found)} are the same for all rows, and it has no rows")
            if len(set(counts.values())) > 1:
                raise ValueError(f"its arrays differ in their numbers of rows: {counts}")
            count, length = max(counts.values()), length_for(sum(x.row_bytes for _, x in both))
            for start in range(0, count, length):
                n = min(length, count - start)
                taken, copied = ({k: x.read(n) for k, x in each.items()} for each in (found, kept))
                numbers, size = range(start + 1, start + n + 1), file.size * n // count
                yield Chunk(file, numbers, taken, size, copied, has_features)
    except (EOFError, zipfile.BadZipFile, zlib.error) as problem:
        raise DataLossError(f"{file.name} is damaged: {problem}") from None
    except (ValueError, InvalidArgumentError) as problem:
        raise InvalidArgumentError(f"{file.name} cannot be read as rows: {problem}") from None


def _opened(
    file: InputFile, columns: Columns, stack: ExitStack
) -> tuple[dict[str, _Column | _Composite], dict[str, _Column], bool]:
    """The inputs or features, the kept arrays, and whether the first are features."""
    stream = stack.enter_context(file.path.open("rb"))
    if not stream.peek(2).startswith(b"PK"):
        columns.kept_among([])
        return {UNNAMED: _Column(stream, None)}, {}, False
    archive = stack.enter_context(zipfile.ZipFile(stream))
    members = {name.removesuffix(".npy"): name for name in archive.namelist()}

    def opened(name: str, whole_rank: int | None = None) -> _Column:
        return _Column(stack.enter_context(archive.open(members[name])), whole_rank)

    has_features = columns.records not in members and not members.keys().isdisjoint(
        columns.features.infos
    )
    infos, found = columns.wanted(has_features).infos, dict[str, _Column | _Composite]()
    for key, info in infos.items():
        parts = [name for name in members if info.components and name.startswith(f"{key}/")]
        if key in members:
            found[key] = opened(key, columns.uniform.get(key))
        elif parts:
            arrays = {x: np.load(archive.open(members[x]), allow_pickle=False) for x in parts}
            found[key] = _Composite(key, info, arrays)
    names = list(members)
    if not found and len(names) == 1:
        found[UNNAMED] = opened(names[0])
    if not found:
        raise ValueError(f"it has no array for {listed(list(infos))}{has(names)}")
    kept = {name: opened(names[i]) for name, i in columns.kept_among(names).items()}
    return found, kept, has_features


class _Composite:
    """A sparse or ragged input, which is read whole."""

    def __init__(self, key: str, info: TensorInfo, arrays: Mapping[str, Array]) -> None:
        value = input_files.as_input(key, info, input_files.nested(dict(arrays), {key: info})[key])
        self._rows = rows.of_sparse(value) if isinstance(value, SparseArray) else value
        while not isinstance(value, SparseArray) and rows.levels(value):
            value, splits = value
            is_whole = len(splits) and (splits[0], splits[-1]) == (0, rows.count(value))
            if not is_whole or (np.diff(splits) < 0).any():
                raise ValueError(f"the row_splits of {key!r} do not cut its values into rows")
        self.count, self._start = rows.count(self._rows), 0
        self.row_bytes = sum(x.nbytes for x in arrays.values()) // max(self.count, 1)

    def read(self, count: int) -> list[Any]:
        self._start += count
        taken = rows.take(self._rows, np.arange(self._start - count, self._start))
        return rows.as_json(taken, np.ndarray.tolist)


class _Column:
    """An array in NumPy's format, read some rows at a time.

    One that has `whole_rank` is not cut: each row gets all of it.
    """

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
        self.row_bytes = math.prod(self._row) * self._dtype.itemsize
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
