"""The tensor bundle: `prefix.index` and the `prefix.data-*` shards that it points into."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeAlias, TypeVar, cast

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import DataLossError, InvalidArgumentError, UnimplementedError
from headrace.formats import schema, tensor_proto
from headrace.formats.checkpoints.raw_tensor import RawTensor
from headrace.formats.checkpoints.slices import TensorSlice
from headrace.formats.checkpoints.stored_tensor import Piece, StoredTensor, decode_key, encode_key
from headrace.formats.checkpoints.table import encode_table, read_table
from headrace.formats.encoding import masked_crc, read_varints, varint
from headrace.formats.filesystem.files import read_content, translate_os_errors
from headrace.formats.filesystem.snapshot import Readable
from headrace.formats.messages import parse_binary
from headrace.formats.schema import Message
from headrace.mapping import release

Entry: TypeAlias = tuple[str, str, Array | RawTensor]
"""A key, a slice specification (empty for a whole tensor) and the values."""

_BUNDLE_VERSION = 1
_HEADER_KEY = b""
_ALIGNMENT = 64  # so that mapped weights suit any vector load


P = TypeVar("P", bound=Readable)


def index_path(prefix: P) -> P:
    return cast(P, prefix.parent / f"{prefix.name}.index")


def _shard_path(prefix: P, shard: int, shard_count: int) -> P:
    return cast(P, prefix.parent / f"{prefix.name}.data-{shard:05}-of-{shard_count:05}")


class BundleReader:
    def __init__(self, prefix: Readable) -> None:
        self._prefix = prefix
        self._table = read_table(index_path(prefix))
        if _HEADER_KEY not in self._table:
            raise DataLossError(f"{index_path(prefix)} has no header")
        header = parse_binary("BundleHeader", bytes(self._table.pop(_HEADER_KEY)), "the header")
        if header.endianness or header.version.min_consumer > _BUNDLE_VERSION:
            raise UnimplementedError(f"the checkpoint {prefix} is big-endian or of a later format")
        self._shard_count = header.num_shards

    def keys(self) -> list[str]:
        return [decode_key(key) for key in self._table if key[0]]  # slices start with a zero

    def find(self, key: str) -> StoredTensor | None:
        name = encode_key(key)
        if name not in self._table:
            return None
        entry = self._entry(name)
        shape = tensor_proto.decode_full_shape(entry.shape)
        parts = [TensorSlice.decode(part, shape) for part in entry.slices]
        keys = {part.key(name): part for part in parts} or {name: TensorSlice.whole(shape)}
        pieces = [Piece(part, partial(self._values, at)) for at, part in keys.items()]
        return StoredTensor(tensor_proto.decode_stored_dtype(entry.dtype), shape, pieces)

    def _entry(self, key: bytes) -> Message:
        if key not in self._table:
            raise DataLossError("one of its slices is missing")
        return parse_binary("BundleEntry", bytes(self._table[key]), "its entry")

    def _values(self, key: bytes) -> Array | RawTensor:
        entry = self._entry(key)
        dtype = tensor_proto.decode_stored_dtype(entry.dtype)
        shape = tensor_proto.decode_full_shape(entry.shape)
        content = self._content(entry)
        if dtype.names:  # the checksum goes along, so a copy shows any damage too
            return RawTensor(dtype, shape, np.frombuffer(content, np.uint8), entry.crc32c)
        if dtype == dtypes.STRING:
            return _decode_strings(content, shape, entry.crc32c)
        _verify(entry.crc32c, content)
        values = tensor_proto.array_from_bytes(content, dtype, shape)
        release(values)  # checking has brought in every page, and few may be needed again
        return values

    def _content(self, entry: Message) -> memoryview:
        if not 0 <= entry.shard_id < self._shard_count:
            raise DataLossError(f"it is in shard {entry.shard_id} of {self._shard_count}")
        path = _shard_path(self._prefix, entry.shard_id, self._shard_count)
        is_sound = min(entry.offset, entry.size) >= 0
        content = read_content(path, entry.offset, entry.size) if is_sound else None
        if content is None or len(content) != entry.size:
            raise DataLossError(f"it lies past the end of {path.name}, which may be cut short")
        return content


def _verify(checksum: int, *parts: bytes | memoryview) -> None:
    if masked_crc(*parts) != checksum:
        raise DataLossError("its checksum does not match, so the file is damaged")


def _checked_lengths(lengths: list[int]) -> bytes:
    """The lengths of strings as checksums see them: in 32 bits where they fit."""
    return b"".join(length.to_bytes(4 if length < 1 << 32 else 8, "little") for length in lengths)


def _decode_strings(content: memoryview, shape: tuple[int, ...], checksum: int) -> Array:
    """Varint lengths, a checksum of the lengths, then the bytes."""
    lengths, end_of_lengths = read_varints(content, 0, math.prod(shape))
    strings = bytes(content[end_of_lengths + 4 :])
    if sum(lengths) != len(strings):
        raise DataLossError("the lengths of its strings do not add up, so the file is damaged")
    _verify(checksum, _checked_lengths(lengths), content[end_of_lengths:])
    return tensor_proto.split_strings(strings, lengths, shape)


def write_bundle(prefix: Path, entries: Iterable[Entry]) -> None:
    """Into a draft: the two files do not appear at once."""
    with translate_os_errors(prefix):
        with _shard_path(prefix, 0, 1).open("xb") as shard:
            table = _write_entries(shard, entries)
        index_path(prefix).write_bytes(encode_table(table))


def _write_entries(shard: BinaryIO, entries: Iterable[Entry]) -> dict[bytes, bytes]:
    header = schema.new("BundleHeader", num_shards=1, version={"producer": _BUNDLE_VERSION})
    table = {_HEADER_KEY: header}
    for key, spec, values in entries:
        values = values if isinstance(values, RawTensor) else np.asarray(values)
        name = encode_key(key)
        part = TensorSlice.parse(spec) if spec else TensorSlice.whole(values.shape)
        if part.shape != values.shape:
            raise InvalidArgumentError(
                f"{key!r} has shape {list(values.shape)}, which is not that of the slice {spec!r}"
            )
        if part != TensorSlice.whole(values.shape):
            _list_slice(table, name, part, values)
            name = part.key(name)
        if name in table:
            raise InvalidArgumentError(f"the checkpoint key {key!r} is empty or used twice")
        table[name] = _write_values(shard, values)
    return {name: message.SerializeToString() for name, message in table.items()}


def _new_entry(values: Array | RawTensor, shape: tuple[int, ...]) -> Message:
    dtype = dtypes.to_number(values.dtype)
    return schema.new("BundleEntry", dtype=dtype, shape=tensor_proto.encode_shape(shape))


def _list_slice(
    table: dict[bytes, Message], name: bytes, part: TensorSlice, values: Array | RawTensor
) -> None:
    expected = _new_entry(values, part.full_shape)
    listing: Message = table.setdefault(name, expected)
    is_sliced = listing is expected or (name != _HEADER_KEY and listing.slices)
    if not is_sliced or (listing.dtype, listing.shape) != (expected.dtype, expected.shape):
        raise InvalidArgumentError(f"the entries for {decode_key(name)!r} contradict each other")
    listing.slices.append(part.encode())


def _write_values(shard: BinaryIO, values: Array | RawTensor) -> Message:
    entry = _new_entry(values, values.shape)
    shard.write(bytes(-shard.tell() % _ALIGNMENT))
    entry.offset = shard.tell()
    if isinstance(values, RawTensor):
        shard.write(values.content.data)
        entry.crc32c = values.checksum
    elif values.dtype == dtypes.STRING:
        strings = values.ravel().tolist()
        lengths = [len(string) for string in strings]
        checked_lengths = _checked_lengths(lengths)
        rest = struct.pack("<I", masked_crc(checked_lengths)) + b"".join(strings)
        shard.write(b"".join(map(varint, lengths)) + rest)
        entry.crc32c = masked_crc(checked_lengths, rest)
    else:
        content = tensor_proto.raw_bytes(values)
        shard.write(content.data)
        entry.crc32c = masked_crc(content)
    entry.size = shard.tell() - entry.offset
    return entry
