"""The ops that decode image files. Most take any format, which they tell from the first bytes."""

from __future__ import annotations

import io
import struct
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.images import gif, jpeg, jpeg_xl, png
from headrace.ops.images.jpeg_header import read_header
from headrace.ops.images.libraries import decoding, library, require_room
from headrace.ops.registry import host_kernel

_SIGNATURES: dict[str, bytes | tuple[bytes, ...]] = {
    "JPEG": b"\xff\xd8\xff",
    "PNG": png.SIGNATURE,
    "GIF": b"GIF8",
    "BMP": b"BM",
    "JXL": jpeg_xl.SIGNATURES,
}
_HEAVY = 1 << 13  # bytes of a file, which take about 100 microseconds to decode
_INTERCHANGEABLE = "JPEG", "PNG", "GIF", "WEBP", "JXL"


def _check_attrs(*, channels: int = 0, ratio: int = 1, dct_method: str = "") -> None:
    if channels not in (0, 1, 3, 4):
        raise InvalidArgumentError(f"channels must be 0, 1, 3 or 4, not {channels}")
    jpeg.check_options(ratio=ratio, dct_method=dct_method)


def _identify(contents: Array, *accepted: str) -> tuple[bytes, str]:
    if contents.shape:
        raise InvalidArgumentError(f"the contents must be a scalar, not {list(contents.shape)}")
    data: bytes = contents.item()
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


def _webp(data: bytes, channels: int, first_only: bool) -> Array:
    with decoding("WebP", library("PIL.Image").DecompressionBombError):
        image = library("PIL.WebPImagePlugin").WebPImageFile(io.BytesIO(data))
    is_animation = data[12:16] == b"VP8X" and data[20] & 2  # even of one frame
    mode, count = "RGBA" if is_animation else image.mode, 1 if first_only else image.n_frames
    if channels not in (0, len(mode)):
        raise InvalidArgumentError(f"the WebP has {len(mode)} channels, not {channels}")
    require_room(image.height, image.width, count * len(mode))
    frames = np.empty((count, image.height, image.width, len(mode)), np.uint8)
    with decoding("WebP"):
        for index in range(count):
            image.seek(index)
            frames[index] = image.convert(mode)
    return frames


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
        pixels = gif.decode(data, channels, first_only)
    elif dtype != dtypes.UINT8:
        raise InvalidArgumentError(f"a {kind} file can be decoded only to uint8")
    else:
        pixels = (
            _webp(data, channels, first_only) if kind == "WEBP" else jpeg_xl.decode(data, channels)
        )
    if dtype == dtypes.FLOAT32:
        return pixels * np.float32(1 / np.iinfo(pixels.dtype).max)
    return pixels if pixels.dtype == dtype else pixels * np.uint16(256)


def _image(b: OpBuilder, *_: Value, channels: int) -> Any:
    return None, None, channels or None


def _unless_animated(
    b: OpBuilder, _: Value, *, channels: int, expand_animations: bool, _rank: int | None = None
) -> Any:
    rank = _rank if expand_animations else 3
    return rank and (*[None] * (rank - 1), channels or None)


@host_kernel("DecodeImage", validate=_check_attrs, shapes=_unless_animated, heavy_from=_HEAVY)
def decode_image(
    contents: Array,
    *,
    channels: int,
    dtype: DType,
    expand_animations: bool,
    _rank: int | None = None,
    _needed_by: str = "",
) -> Array:
    """The last two attrs are from `optimize/image_ranks.py`."""
    data, kind = _identify(contents, *_INTERCHANGEABLE, "BMP")
    pixels = _pixels(data, kind, channels, dtype, first_only=not expand_animations)
    if not expand_animations:
        return pixels.reshape(pixels.shape[-3:])
    if _rank not in (None, pixels.ndim):
        found = f"the {kind} file gives shape {list(pixels.shape)}"
        raise InvalidArgumentError(f"{found}, but node {_needed_by!r} needs it of rank {_rank}")
    return pixels


@host_kernel(
    "DecodeJpeg",
    "DecodePng",
    "DecodeAndCropJpeg",
    validate=_check_attrs,
    shapes=_image,
    heavy_from=_HEAVY,
)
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


@host_kernel("DecodeGif", shapes=lambda b, _: (None, None, None, 3), heavy_from=_HEAVY)
def decode_gif(contents: Array) -> Array:
    pixels = _pixels(*_identify(contents, *_INTERCHANGEABLE), 3)
    return pixels if pixels.ndim == 4 else pixels[None]


@host_kernel("DecodeWebP", "DecodeJxl", validate=_check_attrs, heavy_from=_HEAVY)
def decode_webp_or_jpeg_xl(contents: Array, *, channels: int) -> Array:
    return _pixels(*_identify(contents, "JPEG", "PNG", "WEBP", "JXL"), channels)


@host_kernel("DecodeBmp", validate=_check_attrs, shapes=_image)
def decode_bmp(contents: Array, *, channels: int) -> Array:
    return _pixels(*_identify(contents, "BMP"), channels)


@host_kernel("ExtractJpegShape", shapes=lambda b, _: (3,))
def extract_jpeg_shape(contents: Array, *, output_type: DType) -> Array:
    header = read_header(_identify(contents, "JPEG")[0])
    return np.array([header.height, header.width, len(header.sampling)], output_type)
