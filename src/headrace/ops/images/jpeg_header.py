"""The segments of a JPEG file that come before its first scan."""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass

from headrace.errors import InvalidArgumentError

START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_JFIF, _ADOBE, _START_OF_SCAN = 0xE0, 0xEE, 0xDA
_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_METADATA = {*range(0xE0, 0xF0), 0xFE}
# Restart markers have no content, and libjpeg passes over them as it does over stray bytes.
_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd7\xff])")


@dataclass(frozen=True)
class Header:
    height: int
    width: int
    sampling: tuple[tuple[int, int], ...]
    """Each component's blocks in a coding unit, down and across."""
    is_ycc: bool
    """The first three components are luma and chroma."""
    is_adobe: bool
    tables: bytes
    """Every segment but the frame's and the metadata."""
    frame: bytes
    scans_at: int

    def rewritten(self, is_ycc: bool, height: int) -> bytes:
        """A header with nothing for libjpeg to warn of, since simplejpeg would give up on it."""
        transform = (2 if len(self.sampling) == 4 else 1) if is_ycc else 0
        adobe = struct.pack(">BBH5sH4xB", 0xFF, _ADOBE, 14, b"Adobe", 100, transform)
        frame = self.frame[:5] + struct.pack(">H", height) + self.frame[7:]
        return START_OF_IMAGE + adobe + self.tables + frame


def read_header(data: bytes) -> Header:
    if not data.startswith(START_OF_IMAGE):
        raise InvalidArgumentError("the file is not a JPEG")
    tables: list[bytes] = []
    frames: list[bytes] = []
    is_jfif, transform, position = False, None, len(START_OF_IMAGE)
    while (found := _MARKER.search(data, position)) and (marker := found[1][0]) != _START_OF_SCAN:
        position = found.end() + max(int.from_bytes(data[found.end() : found.end() + 2]), 2)
        if marker not in _METADATA:
            (frames if marker in _FRAMES else tables).append(data[found.start() : position])
        body = data[found.end() + 2 : min(position, found.end() + 16)]
        if marker == _JFIF and body.startswith(b"JFIF\0") and len(body) == 14:
            is_jfif = True
        elif marker == _ADOBE and body.startswith(b"Adobe") and len(body) >= 12:
            transform = body[11]
    if not found or len(frames) != 1:
        raise InvalidArgumentError("invalid JPEG data: it needs one frame header and then a scan")
    (frame,) = frames
    names, factors = frame[10::3], frame[11::3]
    sampling = tuple((factor & 15, factor >> 4) for factor in factors)
    is_whole = sampling and len(frame) == 10 + 3 * frame[9]
    if not is_whole or not all(1 <= n <= 4 for pair in sampling for n in pair):
        raise InvalidArgumentError("invalid JPEG data: the frame header is damaged")
    if len(sampling) == 3:
        is_ycc = is_jfif or (names != b"RGB" if transform is None else transform > 0)
    else:
        is_ycc = len(sampling) == 4 and bool(transform)
    height, width = struct.unpack_from(">HH", frame, 5)
    is_adobe = transform is not None
    return Header(height, width, sampling, is_ycc, is_adobe, b"".join(tables), frame, found.start())
