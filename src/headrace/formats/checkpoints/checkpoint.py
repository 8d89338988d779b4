"""Read checkpoints of both formats, and write the current one."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.dtypes import Array, DType
from headrace.errors import DataLossError, Error, InvalidArgumentError, NotFoundError
from headrace.formats.checkpoints.bundle import BundleReader, Entry, index_path, write_bundle
from headrace.formats.checkpoints.raw_tensor import RawTensor
from headrace.formats.checkpoints.slices import TensorSlice
from headrace.formats.checkpoints.stored_tensor import StoredTensor
from headrace.formats.checkpoints.v1 import V1Reader, shard_paths
from headrace.formats.filesystem.drafts import replacing_in
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.filesystem.snapshot import Readable, SnapshotPath

__all__ = ["Checkpoint", "Entry", "checkpoint_exists", "open_checkpoint", "write_checkpoint"]


class Checkpoint:
    def __init__(self, prefix: Readable, reader: BundleReader | V1Reader) -> None:
        self.prefix = prefix
        self._reader = reader

    def keys(self) -> list[str]:
        return self._reader.keys()

    def __contains__(self, key: str) -> bool:
        with self._reading(key):
            return self._reader.find(key) is not None

    def dtype(self, key: str) -> DType:
        return self._find(key)[0].dtype

    def read(self, key: str, slice_spec: str = "") -> Array:
        """A tensor, or a slice such as `4 2 1,2:-` of it, with its checksums verified.

        The array is read-only. Where it can, it is a view of a snapshot, and may be unaligned.
        """
        tensor, wanted = self._find(key, slice_spec)
        with self._reading(key):
            return tensor.read(wanted)

    def restore(self, key: str, slice_spec: str = "") -> Array | RawTensor:
        """Like `read`, but also for a type that headrace cannot decode."""
        tensor, wanted = self._find(key, slice_spec)
        with self._reading(key):
            return tensor.restore(wanted)

    def updated(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """The entries, and all that they leave out of this checkpoint: other graphs may need it."""
        by_key: dict[str, list[Entry]] = {key: [] for key in self.keys()}
        for entry in entries:
            by_key.setdefault(entry[0], []).append(entry)
        for key, new in by_key.items():
            if _are_whole(new) or key not in self:
                yield from new
                continue
            for piece in self._find(key)[0].pieces:
                values = self.restore(key, piece.part.spec)
                for _, spec, part in new:
                    values = _overlaid(values, piece.part, part, TensorSlice.parse(spec))
                yield key, piece.part.spec, values

    def _find(self, key: str, slice_spec: str = "") -> tuple[StoredTensor, TensorSlice]:
        requested = TensorSlice.parse(slice_spec) if slice_spec else None
        with self._reading(key):
            tensor = self._reader.find(key)
        if tensor is None:
            raise NotFoundError(f"the checkpoint {self.prefix} has no key {key!r}")
        if requested and requested.full_shape != tensor.shape:
            raise InvalidArgumentError(
                f"{key!r} has shape {list(tensor.shape)} in the checkpoint {self.prefix}, "
                f"which the slice {slice_spec!r} contradicts"
            )
        return tensor, requested or TensorSlice.whole(tensor.shape)

    @contextmanager
    def _reading(self, key: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            # The request was sound, so whatever is invalid is in the file.
            error_class = DataLossError if isinstance(error, InvalidArgumentError) else type(error)
            raise error_class(f"cannot read {key!r} from {self.prefix}: {error}") from None


def _are_whole(entries: list[Entry]) -> bool:
    """Whether these, which have one key, hold every element of its tensor."""
    if not entries or not all(spec for _, spec, _ in entries):
        return bool(entries)
    size = math.prod(TensorSlice.parse(entries[0][1]).full_shape)
    return sum(math.prod(values.shape) for _, _, values in entries) >= size


def _overlaid(
    old: Array | RawTensor, old_part: TensorSlice, new: Array | RawTensor, new_part: TensorSlice
) -> Array | RawTensor:
    if isinstance(old, RawTensor) or isinstance(new, RawTensor):  # nothing can have changed it
        return old
    if (index := old_part.overlap(new_part)) and old[index].size:
        old = old if old.flags.writeable else old.copy()
        old[index] = new[new_part.overlap(old_part)]
    return old


def checkpoint_exists(prefix: Readable) -> bool:
    with translate_os_errors(prefix):
        return index_path(prefix).exists() or bool(shard_paths(prefix))


def open_checkpoint(prefix: str | os.PathLike[str] | SnapshotPath) -> Checkpoint:
    path = prefix if isinstance(prefix, SnapshotPath) else Path(prefix)
    if not checkpoint_exists(path):
        raise NotFoundError(f"there is no checkpoint at {path}: {index_path(path)} does not exist")
    is_bundle = index_path(path).exists()
    return Checkpoint(path, BundleReader(path) if is_bundle else V1Reader(shard_paths(path)))


def write_checkpoint(prefix: Path, entries: Iterable[Entry]) -> None:
    """Write a bundle of one shard."""
    with replacing_in(prefix.parent) as draft:
        write_bundle(draft / prefix.name, entries)
