"""TFRecord files. A record is its length, the length's checksum, its data and their checksum."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from headrace.errors import DataLossError
from headrace.formats.encoding import mask_crc
from headrace.formats.filesystem.snapshot import Readable
from headrace.formats.filesystem.streams import read_blocks, require_inflatable
from headrace.ir.routine import RunRoutine, Span, Vector, load32, load64, routine, uint8

_HEADER_SIZE, _CHECKSUM_SIZE = 12, 4
_FRAME_SIZE = _HEADER_SIZE + _CHECKSUM_SIZE
_CASTAGNOLI, _MASK_DELTA, _WORD = 0x82F63B78, 0xA282EAD8, 0xFFFFFFFF
_LONGEST = 1 << 62


def read_records(
    path: Readable, run: RunRoutine, compression: str = "", start: int = 0
) -> Iterator[list[bytes]]:
    """Several at a time, from offset `start`. All that come before a damaged one are given."""
    pieces: list[bytes] = []
    offset, held, needed = start, -start, _HEADER_SIZE
    for block in read_blocks(path, compression):
        held += len(block)
        if held > 0:
            pieces.append(block[-held:])
        if held < needed:
            continue
        data = b"".join(pieces)
        records, used, needed = _intact_records(data, run)
        if records:
            yield records
        pieces, offset, held = [data[used:]], offset + used, held - used
        if not needed:
            is_gzip = not offset and data.startswith(b"\x1f\x8b")
            hint = "; the file looks compressed, so try compression_type='GZIP'" * is_gzip
            raise DataLossError(f"{path}: the record at offset {offset} is corrupt{hint}")
        if compression:
            require_inflatable(needed, f"{path}: the record at offset {offset}")
    if held > 0:
        raise DataLossError(f"{path}: the record at offset {offset} is cut short")


def _intact_records(data: bytes, run: RunRoutine) -> tuple[list[bytes], int, int]:
    """Those at the start, their bytes, and how many the next one needs, or 0 if it is corrupt."""
    import google_crc32c

    starts, ends, checksums, (needed,) = run(_find_frames, [np.frombuffer(data, np.uint8)])
    records = [data[start:end] for start, end in zip(starts.tolist(), ends.tolist())]
    found = mask_crc(np.fromiter(map(google_crc32c.value, records), np.uint32, len(records)))
    if (wrong := np.flatnonzero(found != checksums)).size:
        records, needed = records[: wrong[0]], 0
    return records, int(ends[len(records) - 1]) + _CHECKSUM_SIZE if records else 0, int(needed)


def _checksum_of(header: Span[uint8]) -> int:
    crc = _WORD
    for byte in header:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (_CASTAGNOLI & -(crc & 1))
    crc ^= _WORD
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & _WORD


@routine
def _find_frames(
    data: Span[uint8],
    starts: Vector[int],
    ends: Vector[int],
    checksums: Vector[int],
    needed: Vector[int],
) -> None:
    at, known_length, known_checksum = 0, 0, -1
    needed.append(_HEADER_SIZE)
    while at + _HEADER_SIZE <= len(data):
        length = int(load64(data, at))
        if length != known_length or known_checksum < 0:
            known_length, known_checksum = length, _checksum_of(data[at : at + 8])
        if int(load32(data, at + 8)) != known_checksum:
            needed[0] = 0
            return
        if length < 0 or length > len(data) - at - _FRAME_SIZE:
            needed[0] = length + _FRAME_SIZE if 0 <= length < _LONGEST else _LONGEST
            return
        starts.append(at + _HEADER_SIZE)
        ends.append(at + _HEADER_SIZE + length)
        at += length + _FRAME_SIZE
        checksums.append(int(load32(data, at - _CHECKSUM_SIZE)))
