"""The checkpoints of TensorFlow before 0.12: tables whose values hold the tensors themselves."""

from __future__ import annotations

import glob
import math
import re
from collections.abc import Iterable, Mapping
from functools import partial

from headrace.dtypes import Array, DType
from headrace.errors import DataLossError
from headrace.formats import tensor_proto
from headrace.formats.checkpoints.slices import TensorSlice
from headrace.formats.checkpoints.stored_tensor import Piece, StoredTensor, encode_key
from headrace.formats.checkpoints.table import read_table
from headrace.formats.filesystem.snapshot import Readable
from headrace.formats.messages import parse_binary
from headrace.formats.schema import Message

_LISTING_KEY = b""


def shard_paths(prefix: Readable) -> list[Readable]:
    if prefix.is_file():
        return [prefix]
    # A sharded saver hands out this pattern in place of a prefix.
    stem = re.sub(r"-\?{5}-of-[\d?]{5}$", "", prefix.name)
    return sorted(prefix.parent.glob(f"{glob.escape(stem)}-?????-of-?????"), key=str)


class V1Reader:
    def __init__(self, paths: Iterable[Readable]) -> None:
        self._listings: dict[str, list[tuple[Message, Mapping[bytes, memoryview]]]] = {}
        for path in paths:
            table = read_table(path)
            if _LISTING_KEY not in table:
                raise DataLossError(f"the checkpoint file {path} has no list of tensors")
            record = parse_binary("V1Record", bytes(table[_LISTING_KEY]), str(path))
            for listing in record.meta.tensor:
                self._listings.setdefault(listing.name, []).append((listing, table))

    def keys(self) -> list[str]:
        return sorted(self._listings)

    def find(self, key: str) -> StoredTensor | None:
        if key not in self._listings:
            return None
        first, _ = self._listings[key][0]
        dtype = tensor_proto.decode_array_dtype(first.type)
        shape = tensor_proto.decode_full_shape(first.shape)
        pieces = {}
        for listing, table in self._listings[key]:
            if (listing.type, listing.shape) != (first.type, first.shape):
                raise DataLossError("the shards disagree on its type or shape")
            for message in listing.slice:
                part = TensorSlice.decode(message, shape)
                record = table.get(part.key(encode_key(key)))
                pieces[part] = Piece(part, partial(_values, record, dtype, part.shape))
        return StoredTensor(dtype, shape, list(pieces.values()))


def _values(record: memoryview | None, dtype: DType, shape: tuple[int, ...]) -> Array:
    if record is None:
        raise DataLossError("one of its slices is missing")
    tensor = parse_binary("V1Record", bytes(record), "one of its slices").data.data
    values = tensor_proto.listed_values(tensor, dtype)
    if values.size != math.prod(shape):
        raise DataLossError(f"a slice of shape {list(shape)} holds {values.size} values")
    return tensor_proto.read_only(values.reshape(shape))
