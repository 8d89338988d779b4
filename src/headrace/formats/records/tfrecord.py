"""TFRecord files. A record is its length, the length's checksum, its data and their checksum."""

from __future__ import annotations

import struct
from collections.abc import Iterator

import numpy as np

from headrace.errors import DataLossError
from headrace.formats.encoding import mask_crc, masked_crc
from headrace.formats.filesystem.snapshot import Readable
from headrace.formats.filesystem.streams import read_blocks, require_inflatable

_HEADER = struct.Struct("<QI")
_CHECKSUM_SIZE = 4
_FRAME_SIZE = _HEADER.size + _CHECKSUM_SIZE
_MAX_KNOWN_HEADERS = 4096


def read_records(path: Readable, compression: str = "", start: int = 0) -> Iterator[list[bytes]]:
    """Several at a time, from offset `start`. All that come before a damaged one are given."""
    lengths: dict[bytes, int] = {}
    pieces: list[bytes] = []
    offset, held, needed = start, -start, _HEADER.size
    for block in read_blocks(path, compression):
        held += len(block)
        if held > 0:
            pieces.append(block[-held:])
        if held < needed:
            continue
        data = b"".join(pieces)
        records, needed = _intact_records(data, lengths)
        if records:
            yield records
        used = sum(map(len, records)) + _FRAME_SIZE * len(records)
        pieces, offset, held = [data[used:]], offset + used, held - used
        if not needed:
            is_gzip = not offset and data.startswith(b"\x1f\x8b")
            hint = "; the file looks compressed, so try compression_type='GZIP'" * is_gzip
            raise DataLossError(f"{path}: the record at offset {offset} is corrupt{hint}")
        if compression:
            require_inflatable(needed, f"{path}: the record at offset {offset}")
        if len(lengths) > _MAX_KNOWN_HEADERS:
            lengths.clear()
    if held > 0:
        raise DataLossError(f"{path}: the record at offset {offset} is cut short")


def _intact_records(data: bytes, lengths: dict[bytes, int]) -> tuple[list[bytes], int]:
    """The records at the start, and how many bytes the next one needs, or 0 if it is corrupt.

    `lengths` remembers the headers that have passed their check.
    """
    import google_crc32c

    records, checksums = [], []
    position, size, header_size = 0, len(data), _HEADER.size
    needed = header_size
    while (begin := position + header_size) <= size:
        header = data[position:begin]
        if (length := lengths.get(header)) is None:
            length, checksum = _HEADER.unpack(header)
            if masked_crc(header[:8]) != checksum:
                needed = 0
                break
            lengths[header] = length
        end = begin + length
        if (position := end + _CHECKSUM_SIZE) > size:
            needed = length + _FRAME_SIZE
            break
        records.append(data[begin:end])
        checksums.append(data[end:position])
    found = mask_crc(np.fromiter(map(google_crc32c.value, records), np.uint32, len(records)))
    wrong = np.flatnonzero(found != np.frombuffer(b"".join(checksums), "<u4"))
    return (records[: wrong[0]], 0) if wrong.size else (records, needed)
