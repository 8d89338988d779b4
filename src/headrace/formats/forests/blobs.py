"""YDF's "blob sequence": a header, and then records that each start with their length."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator

from headrace.errors import DataLossError, ResourceExhaustedError, UnimplementedError

_HEADER = struct.Struct("<2sHB3x")  # "BS", the version, and whether gzip follows
_LENGTH = struct.Struct("<I")
_NEWEST = 1
_MOST_GROWTH, _ALWAYS_SMALL = 100, 1 << 24  # real forests shrink about fourfold


def records(content: memoryview, name: str) -> Iterator[bytes]:
    if len(content) < _HEADER.size or bytes(content[:2]) != b"BS":
        raise DataLossError(f"{name} is not a file of tree nodes")
    _, version, compression = _HEADER.unpack_from(content)
    if version > _NEWEST or (version and compression > 1):
        raise UnimplementedError(f"{name} is in a newer format than headrace reads")
    body = content[_HEADER.size :]
    data = _inflated(body, name) if version and compression else bytes(body)
    end = 0
    while (start := end + _LENGTH.size) <= len(data):
        if (end := start + _LENGTH.unpack_from(data, end)[0]) <= len(data):
            yield data[start:end]
    if end != len(data):
        raise DataLossError(f"{name} is cut short or damaged")


def _inflated(body: memoryview, name: str) -> bytes:
    stream, limit = (
        zlib.decompressobj(16 + zlib.MAX_WBITS),
        _MOST_GROWTH * len(body) + _ALWAYS_SMALL,
    )
    try:
        data = stream.decompress(body, limit)
    except zlib.error:
        raise DataLossError(f"{name} is cut short or damaged") from None
    if len(data) == limit:
        raise ResourceExhaustedError(f"{name} unpacks to over {_MOST_GROWTH} times its size")
    if not stream.eof:
        raise DataLossError(f"{name} is cut short or damaged")
    return data
