"""What `Dataset.save` and `snapshot` write: shards of TFRecords, with a record for each tensor."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from headrace.dtypes import STRING, VARIANT, Array, to_number
from headrace.errors import DataLossError, UnimplementedError
from headrace.formats.messages import parse_binary
from headrace.formats.tensor_proto import decode_dtype, decode_full_shape, decode_tensor

METADATA = "snapshot.metadata"

_VERSION = 2
_WHAT = "a saved tensor"


class Run(NamedTuple):
    folder: str
    length: int
    is_finished: bool


class Variants(NamedTuple):
    """A tensor of variants, which is how a sparse or a ragged tensor is stored."""

    shape: tuple[int, ...]
    items: list[tuple[str, list[Array]]]
    """The name of each one's type, and the tensors in it."""


def run_of(metadata: bytes) -> Run:
    message = parse_binary("SnapshotMetadata", metadata, METADATA)
    if message.version != _VERSION:
        raise UnimplementedError(f"the saved dataset has version {message.version}, not {_VERSION}")
    if not message.run_id.isalnum():
        raise DataLossError(f"{METADATA} names no run")
    return Run(message.run_id, message.num_elements, message.finalized)


def file_names() -> Iterator[str]:
    """In a shard. The first that is missing ends it."""
    return (f"{number:08}.snapshot" for number in range(10**8))


def tensor_in(record: bytes) -> Array | Variants:
    message = parse_binary("Tensor", record, _WHAT)
    if decode_dtype(message.dtype) != VARIANT:
        return decode_tensor(message)
    message.dtype = to_number(STRING)  # its content is laid out alike
    listed = parse_binary("VariantTensor", record, _WHAT).variant_val
    items = decode_tensor(message).flat if message.tensor_content else listed
    return Variants(decode_full_shape(message.tensor_shape), [*map(_variant, items)])


def _variant(serialized: bytes) -> tuple[str, list[Array]]:
    message = parse_binary("Variant", serialized, _WHAT)
    return message.type_name, [*map(decode_tensor, message.tensors)]
