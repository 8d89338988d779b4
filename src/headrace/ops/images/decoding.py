"""The ops that decode image files. Most take any format, which they tell from the first bytes."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.formats.streams import require_inflatable
from headrace.ops.images import jpeg, png
from headrace.ops.images.pillow import opened
from headrace.ops.registry import host_kernel

_SIGNATURES = {"JPEG": b"\xff\xd8\xff", "PNG": png.SIGNATURE, "GIF": b"GIF8", "BMP": b"BM"}
_JPEG_XL = b"\xff\x0a", b"\0\0\0\x0cJXL "
_INTERCHANGEABLE = "JPEG", "PNG", "GIF", "WEBP"


def _check_attrs(*, channels: int = 0, ratio: int = 1, dct_method: str = "") -> None:
    if channels not in (0, 1, 3, 4):
        raise InvalidArgumentError(f"channels must be 0, 1, 3 or 4, not {channels}")
    jpeg.check_options(ratio=ratio, dct_method=dct_method)


def _identify(contents: Array, *accepted: str) -> tuple[bytes, str]:
    data = jpeg.file_contents(contents)
    if data.startswith(_JPEG_XL):
        raise UnimplementedError("headrace does not decode JPEG XL")
    is_webp = data.startswith(b"RIFF") and data[8:12] == b"WEBP"
    found = (kind for kind, signature in _SIGNATURES.items() if data.startswith(signature))
    kind = "WEBP" if is_webp else next(found, "unknown")
    if kind not in accepted:
        raise InvalidArgumentError(f"the format is {kind}, not one of {', '.join(accepted)}")
    return data, kind


def _bmp(data: bytes, channels: int) -> Array:
    """As TensorFlow reads it: uncompressed, and with no regard for a palette."""
    if len(data) < 32 or channels == 1:
        raise InvalidArgumentError("a BMP needs a whole header, and 0, 3 or 4 channels")
    start, width, height, bits = struct.unpack_from("<i4xii2xh", data, 10)
    have, rows = bits // 8, abs(height)
    stride = (have * width + 3) // 4 * 4
    if (
        have not in (1, 3, 4)
        or min(width, rows, start + 1) < 1
        or len(data) != start + stride * rows
    ):
        raise InvalidArgumentError("the BMP's header does not fit its data")
    pixels = np.frombuffer(data, np.uint8, offset=start).reshape(rows, stride)[:, : have * width]
    pixels = pixels.reshape(rows, width, have)[:: 1 if height < 0 else -1]
    result = np.full((rows, width, channels or have), 255, np.uint8)
    shared = min(result.shape[2], max(have, 3))
    result[..., :shared] = pixels if have == 1 else pixels[..., [2, 1, 0, 3][:shared]]
    return result


def _each_frame(image: Any, first_only: bool) -> Iterator[None]:
    """A frame of a few bytes is as large as the canvas."""
    count = 1 if first_only else image.n_frames
    for index in range(count):
        require_inflatable(4 * count * image.width * image.height, "the animation")
        image.seek(index)
        yield


def _gif(data: bytes, channels: int, first_only: bool) -> Array:
    if channels not in (0, 3):
        raise InvalidArgumentError(f"a GIF has 3 channels, not {channels}")
    with opened(data, "GIF") as image:
        frames = [np.zeros((image.height, image.width, 3), np.uint8)]
        for _ in _each_frame(image, first_only):
            image.dispose = None  # TensorFlow draws each frame over the last, whatever it asks
            frame = np.asarray(image.convert("RGBA"))
            frames.append(np.where(frame[..., 3:] > 0, frame[..., :3], frames[-1]))
        return np.stack(frames[1:])


def _webp(data: bytes, channels: int, first_only: bool) -> Array:
    with opened(data, "WEBP") as image:
        mode = "RGBA" if image.is_animated else image.mode
        if channels not in (0, len(mode)):
            raise InvalidArgumentError(f"the WebP has {len(mode)} channels, not {channels}")
        frames = []
        for _ in _each_frame(image, first_only):
            frames.append(np.asarray(image.convert(mode)))
        return np.stack(frames)


def _pixels(
    data: bytes,
    kind: str,
    channels: int,
    dtype: DType = dtypes.UINT8,
    options: jpeg.Options | None = None,
    first_only: bool = False,
) -> Array:
    """GIF and WebP have a first axis for the frames."""
    if kind == "PNG":
        pixels = png.decode(data, channels, dtype != dtypes.UINT8)
    elif kind == "JPEG":
        pixels = jpeg.decode(data, channels, options or jpeg.Options())
    elif kind == "BMP":
        pixels = _bmp(data, channels)
    elif kind == "GIF":
        pixels = _gif(data, channels, first_only)
    elif dtype == dtypes.UINT8:
        pixels = _webp(data, channels, first_only)
    else:
        raise InvalidArgumentError("a WebP can be decoded only to uint8")
    if dtype == dtypes.FLOAT32:
        return pixels * np.float32(1 / np.iinfo(pixels.dtype).max)
    return pixels if pixels.dtype == dtype else pixels * np.uint16(256)


@host_kernel("DecodeImage", validate=_check_attrs)
def decode_image(contents: Array, *, channels: int, dtype: DType, expand_animations: bool) -> Array:
    data, kind = _identify(contents, *_INTERCHANGEABLE, "BMP")
    pixels = _pixels(data, kind, channels, dtype, first_only=not expand_animations)
    return pixels if expand_animations else pixels.reshape(pixels.shape[-3:])


@host_kernel("DecodeJpeg", "DecodePng", "DecodeAndCropJpeg", validate=_check_attrs)
def decode_still(
    contents: Array,
    crop_window: Array | None = None,
    *,
    channels: int,
    dtype: DType = dtypes.UINT8,
    ratio: int = 1,
    fancy_upscaling: bool = True,
    try_recover_truncated: bool = False,
    dct_method: str = "",
) -> Array:
    data, kind = _identify(contents, *(_INTERCHANGEABLE if crop_window is None else ["JPEG"]))
    if crop_window is not None and crop_window.shape != (4,):
        raise InvalidArgumentError(f"crop_window must have shape [4]: {list(crop_window.shape)}")
    window = None if crop_window is None else crop_window.tolist()
    options = jpeg.Options(ratio, fancy_upscaling, try_recover_truncated, dct_method, window)
    pixels = _pixels(data, kind, channels, dtype, options)
    if kind == "GIF" and len(pixels) != 1:
        raise InvalidArgumentError("an animated GIF needs DecodeGif or DecodeImage")
    return pixels.squeeze(0) if kind == "GIF" else pixels


@host_kernel("DecodeGif")
def decode_gif(contents: Array) -> Array:
    pixels = _pixels(*_identify(contents, *_INTERCHANGEABLE), 3)
    return pixels if pixels.ndim == 4 else pixels[None]


@host_kernel("DecodeWebP", validate=_check_attrs)
def decode_webp(contents: Array, *, channels: int) -> Array:
    return _pixels(*_identify(contents, "JPEG", "PNG", "WEBP"), channels)


@host_kernel("DecodeBmp", validate=_check_attrs)
def decode_bmp(contents: Array, *, channels: int) -> Array:
    return _pixels(*_identify(contents, "BMP"), channels)
