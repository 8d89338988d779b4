"""The small encodings that several formats share: varints and masked checksums."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from headrace.errors import DataLossError

Buffer: TypeAlias = bytes | memoryview


def read_varint(data: Buffer, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    number = 0
    for index, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return number, position + index + 1
    raise DataLossError("a number is cut short or too long")


def read_varints(data: Buffer, position: int, count: int) -> tuple[list[int], int]:
    numbers = []
    for _ in range(count):
        number, position = read_varint(data, position)
        numbers.append(number)
    return numbers, position


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def masked_crc(*parts: Any) -> int:
    """The CRC-32C of some buffers in turn, scrambled as TensorFlow stores it."""
    import google_crc32c

    crc = 0
    for part in parts:
        # The binding takes arrays in all its versions, but memoryviews only in some.
        crc = google_crc32c.extend(crc, np.frombuffer(part, np.uint8))
    return int(mask_crc(crc))


def mask_crc(crc: Any) -> Any:
    """Of one checksum, or an array of them."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
