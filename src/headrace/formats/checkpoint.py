"""Read checkpoints of both formats, and write the current one."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from headrace.dtypes import Array
from headrace.errors import DataLossError, Error, InvalidArgumentError, NotFoundError
from headrace.formats.bundle import BundleReader, Entry, index_path, write_bundle
from headrace.formats.checkpoint_v1 import V1Reader, shard_paths
from headrace.formats.files import translate_os_errors
from headrace.formats.slices import TensorSlice
from headrace.formats.snapshot import Readable, SnapshotPath

__all__ = ["Checkpoint", "Entry", "checkpoint_exists", "open_checkpoint", "write_checkpoint"]


class Checkpoint:
    def __init__(self, prefix: Readable, reader: BundleReader | V1Reader) -> None:
        self.prefix = prefix
        self._reader = reader

    def keys(self) -> list[str]:
        return self._reader.keys()

    def read(self, key: str, slice_spec: str = "") -> Array:
        """A tensor, or a slice such as `4 2 1,2:-` of it, with its checksums verified.

        The array is read-only. Where it can, it is a view of a snapshot, and may be unaligned.
        """
        requested = TensorSlice.parse(slice_spec) if slice_spec else None
        try:
            tensor = self._reader.find(key)
            if tensor and (requested is None or requested.full_shape == tensor.shape):
                return tensor.read(requested or TensorSlice.whole(tensor.shape))
        except Error as error:
            # The request was sound, so whatever is invalid is in the file.
            error_class = DataLossError if isinstance(error, InvalidArgumentError) else type(error)
            raise error_class(f"cannot read {key!r} from {self.prefix}: {error}") from None
        if tensor is None:
            raise NotFoundError(f"the checkpoint {self.prefix} has no key {key!r}")
        raise InvalidArgumentError(
            f"{key!r} has shape {list(tensor.shape)} in the checkpoint {self.prefix}, "
            f"which the slice {slice_spec!r} contradicts"
        )


def checkpoint_exists(prefix: Readable) -> bool:
    with translate_os_errors(prefix):
        return index_path(prefix).exists() or bool(shard_paths(prefix))


def open_checkpoint(prefix: str | os.PathLike[str] | SnapshotPath) -> Checkpoint:
    path = prefix if isinstance(prefix, SnapshotPath) else Path(prefix)
    if not checkpoint_exists(path):
        raise NotFoundError(f"there is no checkpoint at {path}: {index_path(path)} does not exist")
    is_bundle = index_path(path).exists()
    return Checkpoint(path, BundleReader(path) if is_bundle else V1Reader(shard_paths(path)))


def write_checkpoint(prefix: str | os.PathLike[str], entries: Iterable[Entry]) -> None:
    """Write a bundle of one shard."""
    write_bundle(Path(prefix), entries)
