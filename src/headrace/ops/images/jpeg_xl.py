"""JPEG XL files. imagecodecs does not tell their size or depth, so the header is read here."""

from __future__ import annotations

import struct

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ops.images.libraries import decoding, library, require_room

SIGNATURES = b"\xff\x0a", b"\0\0\0\x0cJXL "
"""Of a bare codestream, and of a container."""
_HEADER_BYTES = 64
_ASPECTS = None, (1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1)


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._rest = int.from_bytes(data, "little")

    def take(self, count: int) -> int:
        self._rest, value = divmod(self._rest, 1 << count)
        return value

    def number(self, *forms: tuple[int, int]) -> int:
        """Two bits choose among four forms: an offset, and how many bits to add to it."""
        offset, count = forms[self.take(2)]
        return offset + self.take(count)


def _codestream(data: bytes) -> bytes:
    """Its start, after the signature."""
    if data.startswith(SIGNATURES[0]):
        return data[2:_HEADER_BYTES]
    start, stream = 0, b""
    while start + 16 <= len(data) and len(stream) < _HEADER_BYTES:
        size, kind, long_size = struct.unpack_from(">I4sQ", data, start)
        body, size = (start + 16, long_size) if size == 1 else (start + 8, size or len(data))
        start += max(size, 8)
        if kind in (b"jxlc", b"jxlp"):  # the whole, or a numbered part
            stream += data[body + 4 * (kind == b"jxlp") : min(start, body + _HEADER_BYTES)]
    return stream[2:]


def _size(bits: _Bits, is_preview: bool = False) -> tuple[int, int]:
    is_in_blocks = bits.take(1)

    def side() -> int:
        if is_preview and is_in_blocks:
            return 8 * bits.number((16, 0), (32, 0), (1, 5), (33, 9))
        if is_preview:
            return bits.number((1, 6), (65, 8), (321, 10), (1345, 12))
        if is_in_blocks:
            return 8 * (bits.take(5) + 1)
        return bits.number((1, 9), (1, 13), (1, 18), (1, 30))

    height, aspect = side(), _ASPECTS[bits.take(3)]
    return height, height * aspect[0] // aspect[1] if aspect else side()


def _white(bits: _Bits) -> int:
    """The largest integer sample, from the metadata that follows the size."""
    if bits.take(1):  # all is default
        return 255
    if bits.take(1):
        bits.take(3)  # the orientation
        for is_preview in (False, True):
            if bits.take(1):
                _size(bits, is_preview)
        if bits.take(1):  # an animation's rate, loops and timecodes
            bits.number((100, 0), (1000, 0), (1, 10), (1, 30))
            bits.number((1, 0), (1001, 0), (1, 8), (1, 10))
            bits.number((0, 0), (0, 3), (0, 16), (0, 32))
            bits.take(1)
    bits.take(1)  # whether they are floats
    return (1 << bits.number((8, 0), (10, 0), (12, 0), (1, 6))) - 1


def decode(data: bytes, channels: int) -> Array:
    """The first frame, rounded to 8 bits."""
    bits = _Bits(_codestream(data))
    require_room(*_size(bits), 4)
    with decoding("JPEG XL"):
        pixels: Array = np.atleast_3d(library("imagecodecs").jpegxl_decode(data, 0))
    if channels not in (0, pixels.shape[2]):
        raise InvalidArgumentError(f"the JPEG XL has {pixels.shape[2]} channels, not {channels}")
    white = 1 if dtypes.is_float(pixels.dtype) else _white(bits)
    if white == 255:
        return pixels
    rounded: Array = np.rint(pixels.clip(0, white) * np.float32(255 / white))
    return rounded.astype(np.uint8)
