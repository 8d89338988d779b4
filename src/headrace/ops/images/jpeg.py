"""JPEG files, decoded to the same pixels as by TensorFlow.

simplejpeg does the whole of a usual file. It lacks two things that libjpeg has: crops, whose edges
are smoothed as if the image ended there, and unusual subsampling. For those the components are
decoded as they are stored, and finished in `jpeg_planes`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.ops.images import jpeg_planes
from headrace.ops.images.jpeg_header import END_OF_IMAGE, Header, read_header
from headrace.ops.images.libraries import decoding, library, require_room

_BLOCK = 8
_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}
# What simplejpeg takes, as blocks down and across: of the first component, and of the next two.
_USUAL_SAMPLING = {
    *((first, (1, 1)) for first in [(1, 1), (1, 2), (2, 1), (2, 2), (1, 4)]),
    *((first, chroma) for chroma in [(1, 2), (2, 1)] for first in [chroma, (2, 2)]),
}
# How libjpeg's warnings start. TensorFlow decodes such files as far as they go.
_WARNINGS = "Corrupt JPEG", "Premature end", "Invalid SOS", "Inconsistent progression"


@dataclass(frozen=True)
class Options:
    ratio: int = 1
    fancy_upscaling: bool = True
    try_recover_truncated: bool = False
    dct_method: str = ""
    window: Sequence[int] | None = None
    """The top, left, height and width of a crop."""


def check_options(*, ratio: int = 1, dct_method: str = "") -> None:
    if ratio not in (1, 2, 4, 8):
        raise InvalidArgumentError(f"ratio must be 1, 2, 4 or 8, not {ratio}")
    if dct_method not in ("", "INTEGER_FAST", "INTEGER_ACCURATE"):
        raise InvalidArgumentError(f"dct_method {dct_method!r} is unknown")


def decode(data: bytes, channels: int, options: Options) -> Array:
    header = read_header(data)
    components = len(header.sampling)
    channels = channels or min(components, 3)
    if components not in _SPACES or channels == 4 or (components, channels) == (4, 1):
        raise InvalidArgumentError(f"a JPEG of {components} components has no {channels} channels")
    scans = memoryview(data)[header.scans_at :]
    if data.rfind(END_OF_IMAGE, header.scans_at) < 0:
        if not options.try_recover_truncated:
            raise InvalidArgumentError("invalid JPEG data: the file is cut short")
        scans = memoryview(bytes(scans) + END_OF_IMAGE)
    size = _scaled(header.height, options), _scaled(header.width, options)
    require_room(*size, max(components, channels))
    top, left, height, width = options.window or (0, 0, *size)
    rows, columns = slice(top, top + height), slice(left, left + width)
    if not (0 <= top < rows.stop <= size[0] and 0 <= left < columns.stop <= size[1]):
        raise InvalidArgumentError(f"crop_window {options.window} is not inside the image")
    if _needs_planes(header, options, columns):
        pixels = _from_planes(header, scans, options, rows, columns, channels)
    else:
        data = header.rewritten(header.is_ycc, header.height) + scans
        pixels = _with_simplejpeg(data, (*size, 4 if components == 4 else channels), options)
        pixels = np.ascontiguousarray(pixels[rows, columns])
    if components < 4:
        return pixels
    light = (pixels if header.is_adobe else 255 - pixels).astype(np.uint16)
    return (light[..., :3] * light[..., 3:] // 255).astype(np.uint8)


def _scaled(length: int, options: Options) -> int:
    return -(-length // options.ratio)


def _with_simplejpeg(data: bytes, shape: tuple[int, int, int], options: Options) -> Array:
    settings = {
        "colorspace": _SPACES[shape[2]],
        "fastdct": options.dct_method != "INTEGER_ACCURATE",
        "fastupsample": not options.fancy_upscaling,
    }
    if options.ratio > 1:
        settings |= {"min_height": shape[0], "min_width": shape[1]}
    decode_jpeg = library("simplejpeg").decode_jpeg
    with decoding("JPEG"):
        try:
            return np.asarray(decode_jpeg(data, **settings))
        except ValueError as error:
            # Without `strict`, an error that follows a warning would leave pixels unwritten.
            if not str(error).startswith(_WARNINGS):
                raise
        return np.asarray(decode_jpeg(data, strict=False, **settings))


def _is_usual(header: Header) -> bool:
    first, *others = header.sampling
    if not others:
        return True
    blue, red, *black = others
    return (first, blue) in _USUAL_SAMPLING and blue == red and black in ([], [first])


def _unit(header: Header) -> tuple[int, int]:
    """The size of a coding unit in blocks, down and across."""
    downs, acrosses = zip(*header.sampling)
    return max(downs), max(acrosses)


def _stretches(header: Header, options: Options) -> list[tuple[int, int]]:
    """By how much libjpeg smoothly upsamples each component, down and across."""
    stretches = []
    for sampling in header.sampling:
        down, across = (whole // own for whole, own in zip(_unit(header), sampling))
        ratio = options.ratio
        while ratio > 1 and down % 2 == across % 2 == 0:  # a larger inverse DCT does it
            ratio, down, across = ratio // 2, down // 2, across // 2
        is_narrow = across == 2 and _scaled(header.width, options) <= 4
        is_smooth = options.fancy_upscaling and options.ratio < _BLOCK and max(down, across) <= 2
        stretches.append((down, across) if is_smooth and not is_narrow else (1, 1))
    return stretches


def _first_decoded(header: Header, options: Options, columns: slice) -> int:
    """libjpeg widens a crop to the left, to the start of a coding unit."""
    return int(columns.start - columns.start % (_unit(header)[1] * _BLOCK // options.ratio))


def _cuts_smoothing(header: Header, options: Options, columns: slice) -> bool:
    """Whether a pixel at the crop's edge would have been mixed with one that is not decoded."""
    if not options.window or all(across == 1 for _, across in _stretches(header, options)):
        return False
    first, width = _first_decoded(header, options, columns), _scaled(header.width, options)
    is_cut_right = columns.stop < width and columns.stop % 2 == 0
    return bool(0 < first == columns.start or is_cut_right or columns.stop - first <= 2)


def _needs_planes(header: Header, options: Options, columns: slice) -> bool:
    # simplejpeg works the ratio out from the size wanted, which a tiny image leaves open.
    is_tiny = options.ratio > 1 and max(header.height, header.width) < _BLOCK
    return is_tiny or not _is_usual(header) or _cuts_smoothing(header, options, columns)


def _planes(header: Header, scans: memoryview, options: Options) -> Array:
    """The components in their own colours. A tiny image may come with more rows."""
    height = max(header.height, _BLOCK) if _is_usual(header) else header.height
    components = len(header.sampling)
    data = header.rewritten(False, height) + scans
    shape = _scaled(height, options), _scaled(header.width, options), components
    if _is_usual(header):
        return _with_simplejpeg(data, shape, options)
    is_fast, mode = options.dct_method != "INTEGER_ACCURATE", _SPACES[components]
    with decoding("JPEG"):
        return np.asarray(
            library("PIL.Image").frombytes(
                mode, (shape[1], shape[0]), data, "jpeg", mode, mode, options.ratio, is_fast
            )
        )


def _from_planes(
    header: Header, scans: memoryview, options: Options, rows: slice, columns: slice, channels: int
) -> Array:
    stretches = _stretches(header, options)
    if options.dct_method == "INTEGER_ACCURATE" and not _is_usual(header):
        # Pillow smooths exactly when its DCT is the accurate one.
        if not options.fancy_upscaling or _cuts_smoothing(header, options, columns):
            raise UnimplementedError(
                "a JPEG with unusual subsampling needs INTEGER_FAST for this crop, "
                "or for fancy_upscaling=False"
            )
        stretches = []
    planes = _planes(header, scans, replace(options, fancy_upscaling=False))
    planes = planes[: _scaled(header.height, options)]
    # A row is smoothed with the pair of rows above it or below it.
    top, left = max(rows.start // 2 * 2 - 2, 0), _first_decoded(header, options, columns)
    planes = planes[top : rows.stop + 2, left : columns.stop].copy()
    for index, (down, across) in enumerate(stretches):
        if across == 1 or planes.shape[1] > 2:
            planes[..., index] = jpeg_planes.smoothed(planes[..., index], down, across)
    planes = planes[rows.start - top : rows.stop - top, columns.start - left :]
    if planes.shape[2] == 1:
        return planes.repeat(channels, 2)
    if channels == 1:
        return planes[..., :1].copy() if header.is_ycc else jpeg_planes.grey_from_rgb(planes)
    return jpeg_planes.from_ycc(planes) if header.is_ycc else planes.copy()
