"""Datasets that TensorFlow has written to a folder."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.dtypes import VARIANT, Array, DType
from headrace.errors import DataLossError, NotFoundError, PermissionDeniedError
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.records import snapshots
from headrace.formats.records.tfrecord import read_records
from headrace.graph.model import FunctionRef
from headrace.ops.context import Context
from headrace.ops.datasets import chunks
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.reader import Dataset, Listed, Reader, dataset_of
from headrace.ops.datasets.sources import of_chunk
from headrace.ops.flow.variants import tensor_of
from headrace.ops.host_arrays import scalar
from headrace.ops.ragged.packing import Ragged
from headrace.ops.registry import host_kernel
from headrace.ops.sparse.packing import Packed


def _variant(kind: str, tensors: list[Array]) -> Any:
    if kind == "RaggedTensorVariant" and tensors:
        return Ragged(tensors[:-1], tensors[-1])
    if kind == "tensorflow::Tensor" and len(tensors) == 1:
        return Packed(tensors[0])
    raise DataLossError(f"a saved element holds a {kind[:80]!r}, which headrace cannot read")


def _component(record: bytes, dtype: DType) -> Any:
    if isinstance(found := snapshots.tensor_in(record), np.ndarray):
        if found.dtype == dtype:
            return found
    elif len(found.items) == math.prod(found.shape):
        return tensor_of(itertools.starmap(_variant, found.items), found.shape)
    raise DataLossError("a saved tensor is not of the dataset's type")


@host_kernel("_StoredVariants", harmless=True)
def stored_variants(*, serialized: bytes) -> Any:
    return _component(serialized, VARIANT)


class _Saved:
    def __init__(
        self, context: Context, folder: bytes, compression: str, types: list[DType]
    ) -> None:
        self._context, self._compression, self._types = context, compression, types
        file = context.readable(b"%s/%s" % (folder, snapshots.METADATA.encode()))
        with translate_os_errors(file):
            self.run = snapshots.run_of(file.read_bytes())
        self._folder = b"%s/%s" % (folder, self.run.folder.encode())

    def open(self, reader_func: FunctionRef, captured: list[Any]) -> Reader:
        """The function makes one dataset of a dataset of the shards."""
        folder = self._context.readable(self._folder)
        names = sorted(os.fsencode(each.name) for each in folder.glob("*.shard"))
        shards = [Dataset(lambda name=name: Listed(self._elements(name))) for name in names]  # type: ignore[misc]
        nested = of_chunk([tensor_of(shards, (len(shards),))])
        return dataset_of(self._context.call(reader_func, [nested, *captured])[0]).open()

    def _elements(self, shard: bytes) -> Iterator[Chunk]:
        run, width = self._context.host.run_routine, len(self._types)
        for name in snapshots.file_names():
            path = self._context.readable(b"/".join([self._folder, shard, name.encode()]))
            if not path.exists():
                return
            records = itertools.chain.from_iterable(read_records(path, run, self._compression))
            while element := list(itertools.islice(records, width)):
                if len(element) < width:
                    raise DataLossError(f"{path} ends in the middle of an element")
                yield chunks.of_element([*map(_component, element, self._types)])


@host_kernel("LoadDataset")
def load(
    context: Context,
    path: Array,
    captured: list[Any],
    *,
    compression: str,
    reader_func: FunctionRef,
    output_types: list[DType],
) -> Dataset:
    kind = "" if compression == "NONE" else compression
    saved = _Saved(context, scalar(path, "path"), kind, output_types)
    return Dataset(lambda: saved.open(reader_func, captured), saved.run.length)


@host_kernel("SnapshotDatasetV2")
def snapshot(
    context: Context,
    source: Any,
    path: Array,
    captured: list[Any],
    _: list[Any],
    *,
    compression: str,
    reader_prefix: bytes,
    hash_valid: bool,
    hash: int,
    reader_func: FunctionRef,
    output_types: list[DType],
) -> Dataset:
    """It reads one that TensorFlow has finished. Otherwise it only passes its input on."""
    inner, kind = dataset_of(source), "SNAPPY" if compression == "AUTO" else compression
    folder = b"%s%s/%d" % (reader_prefix, scalar(path, "path"), hash % 2**64)

    def open_() -> Reader:
        try:
            saved = _Saved(context, folder, kind, output_types) if hash_valid else None
        except (NotFoundError, PermissionDeniedError):
            saved = None
        return (
            saved.open(reader_func, captured) if saved and saved.run.is_finished else inner.open()
        )

    return Dataset(open_, inner.cardinality)
