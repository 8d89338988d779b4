"""PNG files. They are written here, since Pillow cannot write colour in 16 bits."""

from __future__ import annotations

import struct
import zlib
from typing import Any

import numpy as np

from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ops.images.pillow import opened
from headrace.ops.registry import host_kernel

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_DEPTH_AT, _COLOUR_TYPE_AT = 24, 25
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by the number of channels
_GREY_WEIGHTS = np.array([9797, 19234, 3737], np.uint32)  # 0.299, 0.587 and the rest, of 2**15


def _read_as(contents: bytes, raw_mode: str) -> Array:
    with opened(contents, "PNG") as image:
        image.tile = [image.tile[0]._replace(args=raw_mode)]
        return np.asarray(image)


def _samples(contents: bytes, image: Any) -> Array:
    """[height, width, channels] in 8 or 16 bits, with a palette looked up."""
    if image.mode == "P":
        return np.asarray(image.convert("RGBA" if "transparency" in image.info else "RGB"))
    if contents[_DEPTH_AT] < 16 or contents[_COLOUR_TYPE_AT] == _COLOUR_TYPES[1]:
        return np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))
    if contents[_COLOUR_TYPE_AT] == _COLOUR_TYPES[2]:
        return _read_as(contents, "RGBA").view(">u2").astype(np.uint16)
    # Pillow keeps one byte of each sample. Told the wrong byte order, it keeps the other.
    samples: Array = np.asarray(image).astype(np.uint16) << 8
    samples |= _read_as(contents, f"{image.mode};16L")
    return samples


def decode(contents: bytes, channels: int, is_deep: bool) -> Array:
    """uint16 if `is_deep`, or else uint8."""
    with opened(contents, "PNG") as image:
        pixels, clear = _samples(contents, image), image.info.get("transparency")
    have, opaque = pixels.shape[2], np.iinfo(pixels.dtype).max
    channels = channels or have
    if channels != have:
        colour = pixels[..., : 3 if have > 2 else 1]
        if have % 2 == 0:
            alpha = pixels[..., -1:]
        elif clear is not None:
            if contents[_DEPTH_AT] in (2, 4):
                clear *= 255 // (2 ** contents[_DEPTH_AT] - 1)
            alpha = (colour != clear).any(2, keepdims=True) * pixels.dtype.type(opaque)
        else:
            # The file's largest sample, as in TensorFlow, even where that has under 8 bits.
            alpha = np.full_like(pixels[..., :1], 2 ** contents[_DEPTH_AT] - 1)
        if channels == 1 and have > 2:
            rounding = 1 << 14 if pixels.itemsize == 2 else 0
            colour = ((colour @ _GREY_WEIGHTS + rounding) >> 15).astype(pixels.dtype)[..., None]
        elif channels > 1 and have <= 2:
            colour = colour.repeat(3, 2)
        pixels = np.concatenate([colour, alpha], 2) if channels == 4 else colour
    if is_deep == (pixels.itemsize == 2):
        return pixels
    return pixels * np.uint16(257) if is_deep else (pixels >> 8).astype(np.uint8)


def _filtered(rows: Array, pixel_bytes: int) -> bytes:
    """Each row under the one of PNG's five predictors that leaves the least."""
    around = np.pad(rows, ((1, 0), (pixel_bytes, 0))).astype(np.int16)
    left, up = around[1:, :-pixel_bytes], around[:-1, pixel_bytes:]
    neighbours = np.stack([left, up, around[:-1, :-pixel_bytes]])
    nearest = np.abs(left + up - neighbours[2] - neighbours).argmin(0)
    guesses = np.stack([0 * up, left, up, (left + up) // 2, nearest.choose(neighbours)])
    residues = (rows - guesses).astype(np.int8)
    best = np.abs(residues.astype(np.int16)).sum(2).argmin(0)
    return np.column_stack([best.astype(np.int8), residues[best, np.arange(len(rows))]]).tobytes()


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def _encode(image: Array, compression: int) -> bytes:
    height, width, channels = image.shape
    rows = image.astype(image.dtype.newbyteorder(">"), order="C").view(np.uint8).reshape(height, -1)
    header = struct.pack(">IIBB3x", width, height, 8 * image.itemsize, _COLOUR_TYPES[channels])
    data = zlib.compress(_filtered(rows, channels * image.itemsize), compression)
    return SIGNATURE + _chunk(b"IHDR", header) + _chunk(b"IDAT", data) + _chunk(b"IEND", b"")


@host_kernel("EncodePng")
def encode_png(images: Array, *, compression: int) -> Array:
    if images.ndim < 3 or images.shape[-1] not in _COLOUR_TYPES or not images.size:
        raise InvalidArgumentError(f"shape {list(images.shape)} is no image of 1 to 4 channels")
    if not -1 <= compression <= 9:
        raise InvalidArgumentError(f"compression must be from -1 to 9, not {compression}")
    files = np.empty(images.shape[:-3], object)
    for index in np.ndindex(files.shape):
        files[index] = _encode(images[index], compression)
    return files
