"""The sorted key-value file that indexes a checkpoint. Its layout is LevelDB's table format."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping

from headrace.errors import DataLossError
from headrace.formats.encoding import Buffer, masked_crc, read_varint, read_varints, varint
from headrace.formats.filesystem.files import read_content
from headrace.formats.filesystem.snapshot import Readable

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48
_BLOCK_TRAILER = struct.Struct("<BI")  # compression, then the checksum
_UNCOMPRESSED, _SNAPPY = 0, 1
_MAX_SNAPPY_RATIO = 32  # at best, three bytes stand for 64
_MAX_SHARED_BYTES = 1 << 12  # keys share prefixes, so a small file could hold many huge ones
_ENTRIES_PER_BLOCK = 1024


def read_table(path: Readable) -> dict[bytes, memoryview]:
    content = read_content(path)
    try:
        return dict(_table_entries(content))
    except DataLossError as error:
        raise DataLossError(f"the checkpoint file {path} is damaged: {error}") from None


def encode_table(table: Mapping[bytes, bytes]) -> bytes:
    content = bytearray()
    entries = sorted(table.items())
    index = []
    for start in range(0, len(entries), _ENTRIES_PER_BLOCK):
        block = entries[start : start + _ENTRIES_PER_BLOCK]
        last_key = block[-1][0]
        index.append((last_key, _append_block(content, block)))
    handles = _append_block(content, []) + _append_block(content, index)
    return bytes(content) + handles.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC


def _table_entries(content: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    if len(content) < _FOOTER_BYTES or content[-len(_MAGIC) :] != _MAGIC:
        raise DataLossError("it does not end as a checkpoint does, so it may be cut short")
    (_, _, index_offset, index_size), _ = read_varints(content[-_FOOTER_BYTES:], 0, 4)
    end_of_previous = 0
    for _, handle in _block_entries(_read_block(content, index_offset, index_size)):
        (offset, size), _ = read_varints(handle, 0, 2)
        if offset < end_of_previous:
            raise DataLossError("its blocks overlap")
        end_of_previous = offset + size
        yield from _block_entries(_read_block(content, offset, size))


def _read_block(content: memoryview, offset: int, size: int) -> memoryview:
    end = offset + size
    if end + _BLOCK_TRAILER.size > len(content):
        raise DataLossError("a block lies past its end")
    compression, checksum = _BLOCK_TRAILER.unpack_from(content, end)
    if masked_crc(content[offset : end + 1]) != checksum:
        raise DataLossError("a block's checksum does not match")
    if compression == _SNAPPY:
        return _decompress(content[offset:end])
    if compression != _UNCOMPRESSED:
        raise DataLossError(f"a block has the unknown compression {compression}")
    return content[offset:end]


def _decompress(block: Buffer) -> memoryview:
    import cramjam

    if read_varint(block, 0)[0] > _MAX_SNAPPY_RATIO * len(block):
        raise DataLossError("a compressed block declares an impossible size")
    try:
        return memoryview(bytes(cramjam.snappy.decompress_raw(bytes(block))))
    except cramjam.DecompressionError:
        raise DataLossError("a block does not decompress") from None


def _block_entries(block: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    restart_count = int.from_bytes(block[-4:], "little")
    end = len(block) - 4 * (restart_count + 1)
    if end < 0:
        raise DataLossError("a block is cut short")
    key = b""
    position = 0
    while position < end:
        (shared, fresh, value_size), key_start = read_varints(block, position, 3)
        value_start = key_start + fresh
        position = value_start + value_size
        if shared > min(len(key), _MAX_SHARED_BYTES) or position > end:
            raise DataLossError("an entry does not fit its block")
        key = key[:shared] + block[key_start:value_start]
        yield key, block[value_start:position]


def _append_block(content: bytearray, entries: list[tuple[bytes, bytes]]) -> bytes:
    """Returns the block's handle. Keys share no prefix, so a search can restart at any entry."""
    block = bytearray()
    restarts = []
    for key, value in entries:
        restarts.append(len(block))
        block += varint(0) + varint(len(key)) + varint(len(value)) + key + value
    restarts = restarts or [0]
    block += struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
    handle = varint(len(content)) + varint(len(block))
    checksum = masked_crc(bytes(block), bytes([_UNCOMPRESSED]))
    content += block + _BLOCK_TRAILER.pack(_UNCOMPRESSED, checksum)
    return handle
