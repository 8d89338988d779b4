"""Restoring from a checkpoint, and collecting the tensors for `Model.save` to write."""

from __future__ import annotations

import os

from headrace import dtypes as types
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.formats.checkpoints.checkpoint import open_checkpoint
from headrace.formats.checkpoints.raw_tensor import RawTensor
from headrace.ops.context import Context
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import host_kernel


@host_kernel("RestoreV2", harmless=True)
def restore_v2(
    context: Context, prefix: Array, names: Array, slices: Array, *, dtypes: list[DType]
) -> list[Array | RawTensor]:
    if not names.size == slices.size == len(dtypes):
        raise InvalidArgumentError(f"it needs {len(dtypes)} names and as many slices")
    checkpoint = open_checkpoint(context.readable(prefix.item(), is_checkpoint=True))
    tensors = []
    for name, spec, dtype in zip(_texts(names), _texts(slices), dtypes):
        tensors.append(checkpoint.restore(name, spec))
        if tensors[-1].dtype != dtype:
            found = f"{types.name(tensors[-1].dtype)}, not {types.name(dtype)}"
            raise InvalidArgumentError(f"{name!r} in the checkpoint is {found}")
    return tensors


@host_kernel("RestoreSlice", harmless=True)
def restore_slice(
    context: Context, pattern: Array, name: Array, spec: Array, *, dt: DType
) -> Array | RawTensor:
    return restore_v2(context, pattern, name, spec, dtypes=[dt])[0]


@host_kernel("Restore", harmless=True)
def restore(context: Context, pattern: Array, name: Array, *, dt: DType) -> Array | RawTensor:
    return restore_slice(context, pattern, name, types.zeros((), types.STRING), dt=dt)


@host_kernel("SaveV2", "SaveSlices")
def save_v2(
    context: Context, prefix: Array, names: Array, slices: Array, data: list[Array]
) -> None:
    if not names.size == slices.size == len(data):
        raise InvalidArgumentError(f"it needs {len(data)} names and as many slices")
    context.host.saved_tensors().extend(zip(_texts(names), _texts(slices), data))


@host_kernel("Save")
def save(context: Context, filename: Array, names: Array, data: list[Array]) -> None:
    save_v2(context, filename, names, types.zeros(names.shape, types.STRING), data)


@host_kernel("MergeV2Checkpoints")
def merge_checkpoints(context: Context, shards: Array, destination: Array) -> None:
    context.host.saved_tensors()  # raises outside a save; the shards are in one list already


@host_kernel("ShardedFilename")
def sharded_filename(basename: Array, shard: Array, num_shards: Array) -> bytes:
    require_rank(0, basename=basename, shard=shard, num_shards=num_shards)
    return b"%s-%05d-of-%05d" % (basename.item(), shard.item(), num_shards.item())


@host_kernel("ShardedFilespec")
def sharded_filespec(basename: Array, num_shards: Array) -> bytes:
    require_rank(0, basename=basename, num_shards=num_shards)
    return b"%s-?????-of-%05d" % (basename.item(), num_shards.item())


def _texts(strings: Array) -> list[str]:
    return [os.fsdecode(item) for item in strings.flat]
