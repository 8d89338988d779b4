"""PNG files. libpng decodes the samples, and the channels that were asked for are made here."""

from __future__ import annotations

import contextlib
import logging
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ops.images import png_grey
from headrace.ops.images.libraries import decoding, library, require_room

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PALETTE = 3
_CHANNELS = {0: 1, 2: 3, _PALETTE: 3, 4: 2, 6: 4}  # by the colour type
_CRITICAL = b"IHDR", b"PLTE", b"IDAT", b"IEND"
# The lengths and CRCs of the ICC profiles that libpng knows to be sRGB.
_SRGB_PROFILES = {
    (3024, 0x5D5129CE),
    (3048, 0x3B8772B9),
    (3052, 0x427EBB21),
    (3144, 0x182EA552),
    (3144, 0xF29E526D),
    (60960, 0xBBEF7812),
    (60988, 0x306FD8AE),
}

# The imagecodecs of Python 3.11 logs this for every interlaced file, and then decodes it properly.
logging.getLogger("imagecodecs").addFilter(lambda log: "Interlace handling" not in log.getMessage())


class _Chunk(NamedTuple):
    kind: bytes
    whole: memoryview

    @property
    def body(self) -> bytes:
        return bytes(self.whole[8:-4])

    @property
    def is_sound(self) -> bool:
        return zlib.crc32(self.whole[4:-4]) == int.from_bytes(self.whole[-4:])


def _chunks(data: bytes) -> Iterator[_Chunk]:
    start, view = len(SIGNATURE), memoryview(data)
    while (end := start + 12 + int.from_bytes(view[start : start + 4])) <= len(data):
        chunk = _Chunk(data[start + 4 : start + 8], view[start:end])
        if not chunk.kind.isalpha() or (chunk.kind[:1].isupper() and chunk.kind not in _CRITICAL):
            raise InvalidArgumentError(f"invalid PNG data: there is a chunk {chunk.kind!r}")
        yield chunk
        if chunk.kind == b"IEND":
            if not chunk.is_sound:
                raise InvalidArgumentError("invalid PNG data: the last chunk is damaged")
            return
        start = end
    raise InvalidArgumentError("invalid PNG data: the file is cut short")


def _is_srgb_profile(body: bytes) -> bool:
    with contextlib.suppress(zlib.error):
        profile = zlib.decompressobj().decompress(body.partition(b"\0")[2][1:], 1 << 16)
        return (len(profile), zlib.crc32(profile)) in _SRGB_PROFILES
    return False


def _tone(chunks: list[_Chunk], channels: int) -> tuple[int, int]:
    """The gamma in hundred-thousandths, and how many bits of a colour are significant."""
    gamma, bits = 0, 16
    for chunk in chunks:
        if chunk.kind in (b"PLTE", b"IDAT"):
            break
        if not chunk.is_sound:
            continue
        body = chunk.body
        if chunk.kind == b"gAMA" and len(body) == 4 and 16 <= int.from_bytes(body) <= 625_000_000:
            if not gamma or png_grey.is_linear(gamma * png_grey.ONE / int.from_bytes(body)):
                gamma = int.from_bytes(body)
        elif chunk.kind == b"sRGB" or (chunk.kind == b"iCCP" and _is_srgb_profile(body)):
            gamma = png_grey.SRGB
        elif chunk.kind == b"sBIT" and len(body) == channels and 0 < min(body) <= max(body) <= 16:
            bits = max(body[:3])
    return gamma or png_grey.ONE, bits


def decode(data: bytes, channels: int, is_deep: bool) -> Array:
    """uint16 if `is_deep`, or else uint8."""
    chunks = list(_chunks(data))
    if chunks[0].kind != b"IHDR" or len(header := chunks[0].body) != 13:
        raise InvalidArgumentError("invalid PNG data: it has no header")
    width, height, depth, colour_type = struct.unpack_from(">IIBB", header)
    require_room(height, width, 8 if is_deep or depth == 16 else 4)
    # Metadata changes no sample, and libpng would unpack it and log its faults.
    needed = [chunk.whole for chunk in chunks if chunk.kind in (*_CRITICAL, b"tRNS")]
    with decoding("PNG"):
        samples = library("imagecodecs").png_decode(b"".join([SIGNATURE, *needed]))
    pixels: Array = np.atleast_3d(samples)
    have = pixels.shape[2]  # with an alpha channel for a transparent colour
    channels = channels or (have if colour_type == _PALETTE else _CHANNELS[colour_type])
    if channels != have:
        colour = pixels[..., : 3 if have > 2 else 1]
        if channels == 1 and have > 2:
            gamma, bits = _tone(chunks, _CHANNELS[colour_type])
            colour = png_grey.from_colour(colour, gamma, bits, is_deep)[..., None]
        elif channels > 1 and have <= 2:
            colour = colour.repeat(3, 2)
        if channels == 4:
            # Opaque is the file's largest sample, as in TensorFlow, even if that has under 8 bits.
            alpha = pixels[..., 1:] if have == 2 else np.full_like(pixels[..., :1], 2**depth - 1)
            colour = np.concatenate([colour, alpha], 2)
        pixels = np.ascontiguousarray(colour)
    if is_deep == (pixels.itemsize == 2):
        return pixels
    return pixels * np.uint16(257) if is_deep else (pixels >> 8).astype(np.uint8)
