"""GIF files. giflib unpacks each frame, and they are put together here, in TensorFlow's way.

That is not a browser's way. The canvas is as large as the largest frame, whatever the file says of
its screen, and starts black. Each frame is drawn over the last, whatever its disposal.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.formats.filesystem.streams import require_inflatable
from headrace.ops.images.libraries import decoding, library, require_room

_IMAGE, _EXTENSION, _TRAILER, _GRAPHIC_CONTROL = b",", b"!", b";", b"\xf9"
_HAS_PALETTE, _INTERLACED = 0x80, 0x40
_PIXEL = np.dtype("V3")  # NumPy masks whole pixels several times quicker than their bytes


class _Frame(NamedTuple):
    left: int
    top: int
    width: int
    height: int
    flags: int
    palette: bytes
    transparent: int | None
    packed: bytes


def _read(file: io.BytesIO, count: int) -> bytes:
    if len(data := file.read(count)) < count:
        raise InvalidArgumentError("invalid GIF data: the file is cut short")
    return data


def _palette(file: io.BytesIO, flags: int) -> bytes:
    return _read(file, 6 << (flags & 7)) if flags & _HAS_PALETTE else b""


def _blocks(file: io.BytesIO) -> bytes:
    """Each with its length, up to and with the empty one."""
    parts = []
    while (length := _read(file, 1)) != b"\0":
        parts += [length, _read(file, length[0])]
    return b"".join(parts) + length


def _frames(data: bytes) -> Iterator[_Frame]:
    file, control = io.BytesIO(data), b""
    shared_palette = _palette(file, _read(file, 13)[10])
    while (kind := _read(file, 1)) != _TRAILER:
        if kind == _EXTENSION:
            label, blocks = _read(file, 1), _blocks(file)
            control = control or (blocks if label == _GRAPHIC_CONTROL else b"")
        elif kind == _IMAGE:
            left, top, width, height, flags = struct.unpack("<4HB", _read(file, 9))
            palette = _palette(file, flags) or shared_palette
            transparent = control[4] if control[:1] == b"\4" and control[1] & 1 else None
            packed, control = _read(file, 1) + _blocks(file), b""
            yield _Frame(left, top, width, height, flags, palette, transparent, packed)
        else:
            raise InvalidArgumentError(f"invalid GIF data: a block starts with {kind!r}")


def _indices(frame: _Frame) -> Array:
    """From a file of this frame alone, since imagecodecs would put several together its own way."""
    size = struct.pack("<HH", frame.width, frame.height)
    screen = size + bytes([_HAS_PALETTE | 7, 0, 0]) + bytes(3 * 256)
    image = _IMAGE + bytes(4) + size + bytes([frame.flags & _INTERLACED]) + frame.packed
    with decoding("GIF"):
        data = b"GIF89a" + screen + image + _TRAILER
        indices: Array = library("imagecodecs").gif_decode(data, asrgb=False)
    return indices.reshape(frame.height, frame.width)


def _sound_frames(data: bytes) -> list[tuple[_Frame, Array]]:
    """A damaged frame ends the animation."""
    frames: list[tuple[_Frame, Array]] = []
    pixels = 0
    try:
        for frame in _frames(data):
            require_room(frame.height, frame.width, 3)
            require_inflatable(pixels := pixels + frame.height * frame.width, "the animation")
            frames.append((frame, _indices(frame)))
    except InvalidArgumentError:
        if not frames:
            raise
    if not frames:
        raise InvalidArgumentError("invalid GIF data: there is no frame")
    return frames


def decode(data: bytes, channels: int, first_only: bool) -> Array:
    """[frames, height, width, 3]."""
    if channels not in (0, 3):
        raise InvalidArgumentError(f"a GIF has 3 channels, not {channels}")
    frames = _sound_frames(data)
    height, width = (max(sizes) for sizes in zip(*(indices.shape for _, indices in frames)))
    frames = frames[:1] if first_only else frames
    require_room(height, width, 3 * len(frames))
    result = np.zeros((len(frames), height, width, 3), np.uint8)
    for number, (frame, indices) in enumerate(frames):
        if number:
            result[number] = result[number - 1]
        area = result[number, frame.top :, frame.left :][: frame.height, : frame.width]
        indices = indices[: area.shape[0], : area.shape[1]]
        palette = np.frombuffer(frame.palette, np.uint8).reshape(-1, 3)
        is_drawn = True if frame.transparent is None else indices != frame.transparent
        if not len(palette) or indices.max(initial=0, where=is_drawn) >= len(palette):
            raise InvalidArgumentError("invalid GIF data: a colour is not in the palette")
        colours = palette.take(indices, 0, mode="clip")
        np.copyto(area.view(_PIXEL)[..., 0], colours.view(_PIXEL)[..., 0], where=is_drawn)
    return result
