"""Writing PNG files, with the choices that libpng makes for TensorFlow. It needs no extra."""

from __future__ import annotations

import struct
import zlib

import numpy as np

from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ops.images.png import SIGNATURE
from headrace.ops.registry import host_kernel

_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by the number of channels
_CHUNK_BYTES = 8192
_LOOKAHEAD = 262  # what zlib keeps free in its window


def _filtered(rows: Array, pixel_bytes: int) -> bytes:
    """Each row under the one of PNG's five predictors that leaves the least."""
    around = np.pad(rows, ((1, 0), (pixel_bytes, 0))).astype(np.int16)
    left, up = around[1:, :-pixel_bytes], around[:-1, pixel_bytes:]
    neighbours = np.stack([left, up, around[:-1, :-pixel_bytes]])
    nearest = np.abs(left + up - neighbours[2] - neighbours).argmin(0)
    guesses = np.stack([0 * up, left, up, (left + up) // 2, nearest.choose(neighbours)])
    residues = (rows - guesses).astype(np.int8)
    costs = np.abs(residues.astype(np.int16)).sum(2)
    is_line = len(rows) == 1 or rows.shape[1] == pixel_bytes
    best = costs[: 3 if is_line else 5].argmin(0)
    return np.column_stack([best.astype(np.int8), residues[best, np.arange(len(rows))]]).tobytes()


def _deflated(data: bytes, level: int) -> bytes:
    """A small image gets a smaller window, and declares the smallest that holds it."""
    bits = min((len(data) + _LOOKAHEAD - 1).bit_length(), zlib.MAX_WBITS)
    stream = zlib.compressobj(level, zlib.DEFLATED, bits, 9, zlib.Z_FILTERED)
    packed = stream.compress(data) + stream.flush()
    declared = min(max((len(data) - 1).bit_length(), 8), bits)
    header = (declared - 8) << 12 | zlib.DEFLATED << 8 | packed[1] & 0xE0
    return struct.pack(">H", header + 31 - header % 31) + packed[2:]


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def _encode(image: Array, compression: int) -> bytes:
    height, width, channels = image.shape
    rows = image.astype(image.dtype.newbyteorder(">"), order="C").view(np.uint8).reshape(height, -1)
    header = struct.pack(">IIBB3x", width, height, 8 * image.itemsize, _COLOUR_TYPES[channels])
    data = _deflated(_filtered(rows, channels * image.itemsize), compression)
    pixels = (
        _chunk(b"IDAT", data[at : at + _CHUNK_BYTES]) for at in range(0, len(data), _CHUNK_BYTES)
    )
    return b"".join([SIGNATURE, _chunk(b"IHDR", header), *pixels, _chunk(b"IEND", b"")])


@host_kernel("EncodePng", shapes=lambda b, images: images.shape[:-3], heavy_from=1 << 13)
def encode_png(images: Array, *, compression: int) -> Array:
    if images.ndim < 3 or images.shape[-1] not in _COLOUR_TYPES or not images.size:
        raise InvalidArgumentError(f"shape {list(images.shape)} is no image of 1 to 4 channels")
    if not -1 <= compression <= 9:
        raise InvalidArgumentError(f"compression must be from -1 to 9, not {compression}")
    files = np.empty(images.shape[:-3], object)
    for index in np.ndindex(files.shape):
        files[index] = _encode(images[index], compression)
    return files
