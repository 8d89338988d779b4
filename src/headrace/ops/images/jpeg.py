"""JPEG files, decoded to the same pixels as by TensorFlow.

TensorFlow's default is libjpeg's fast inverse DCT with smooth upsampling of the chroma. Pillow
offers the fast DCT only together with blocky upsampling. So a subsampled image is decoded to YCbCr
that way, and the smoothing and the conversion to RGB are done here.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.ops.images.pillow import image_module, opened
from headrace.ops.registry import host_kernel

_END_OF_IMAGE = b"\xff\xd9"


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


def decode(contents: bytes, channels: int, options: Options) -> Array:
    if channels == 4:
        raise InvalidArgumentError("a JPEG has no fourth channel")
    try:
        return _decode(contents, channels, options)
    except InvalidArgumentError:
        if options.try_recover_truncated and not contents.endswith(_END_OF_IMAGE):
            raise UnimplementedError("headrace does not recover truncated JPEGs") from None
        raise


def _decode(contents: bytes, channels: int, options: Options) -> Array:
    with opened(contents, "JPEG") as image:
        is_fast, mode = options.dct_method != "INTEGER_ACCURATE", image.mode
        if mode == "RGB" and channels == 1:
            mode = "L"
        stretch = _stretch(image, options.ratio) if mode == "RGB" else (1, 1)
        if stretch != (1, 1) and not is_fast and not options.fancy_upscaling:
            raise UnimplementedError("INTEGER_ACCURATE needs fancy_upscaling for this image")
        smooth = stretch != (1, 1) and is_fast and options.fancy_upscaling
        _configure(image, "YCbCr" if smooth else mode, options.ratio, is_fast)
        pixels = np.atleast_3d(np.asarray(image))
        top, left, height, width = options.window or (0, 0, *pixels.shape[:2])
        bottom, right = top + height, left + width
        if not (0 <= top < bottom <= image.height and 0 <= left < right <= image.width):
            raise InvalidArgumentError(f"crop_window {options.window} is not inside the image")
        if smooth:
            # libjpeg smooths only the columns from the crop's first block to its right edge.
            first = left - left % (8 * stretch[1] // options.ratio)
            if stretch[1] == 2 and right - first <= 2:
                stretch = 1, 1
            return _to_rgb(pixels[:, first:right], *stretch)[top:bottom, left - first :]
        pixels = pixels[top:bottom, left:right]
        if mode == "CMYK":
            return _from_ink(pixels, "adobe" in image.info, channels)
        return pixels.repeat(3, 2) if mode == "L" and channels == 3 else pixels


def _stretch(image: Any, ratio: int) -> tuple[int, int]:
    """By how much libjpeg smoothly upsamples the chroma, down and across."""
    luma, *chroma = ((down, across) for _, across, down, _ in image.layer)
    down, across = luma[0] // chroma[0][0], luma[1] // chroma[0][1]
    if ratio > 1 and (down, across) == (2, 2):
        return 1, 1  # a larger inverse DCT does it
    is_narrow = across == 2 and -(-image.width // (2 * ratio)) <= 2
    is_plain = chroma[0] == chroma[1] and {down, across} <= {1, 2}
    return (down, across) if is_plain and ratio < 8 and not is_narrow else (1, 1)


def _configure(image: Any, mode: str, ratio: int, is_fast: bool) -> None:
    """What `draft` does, which cannot be asked for an exact ratio or for the fast DCT."""
    image.draft(mode, None)
    image._size = size = tuple(-(-n // ratio) for n in image.size)
    image.tile = [image.tile[0]._replace(extents=(0, 0, *size))]
    image.decoderconfig = ratio, int(is_fast)


def _doubled(plane: Array, biases: tuple[int, int], shift: int) -> Array:
    """Twice the rows, each three parts its own and one part its nearer neighbour."""
    result = np.empty_like(plane, shape=(2 * len(plane), plane.shape[1]))
    own = plane * 3
    result[0], result[-1] = plane[0] * 4 + biases[0], plane[-1] * 4 + biases[1]
    result[2::2] = own[1:] + plane[:-1] + biases[0]
    result[1:-1:2] = own[:-1] + plane[1:] + biases[1]
    result >>= shift
    return result


def _smoothed(blocky: Array, down: int, across: int) -> Array:
    plane = blocky[::down, ::across].astype(np.int16)
    if down == across == 2:
        plane = _doubled(_doubled(plane, (0, 0), 0).T, (8, 7), 4).T
    elif down != across:
        plane = _doubled(plane, (1, 2), 2) if down == 2 else _doubled(plane.T, (1, 2), 2).T
    return np.subtract(plane[: blocky.shape[0], : blocky.shape[1]], 128, dtype=np.int32)


def _to_rgb(pixels: Array, down: int, across: int) -> Array:
    """JFIF's equations, with 16 bits after the point."""
    blue, red = (_smoothed(pixels[..., channel], down, across) for channel in (1, 2))
    luma = (pixels[..., 0].astype(np.int32) << 16) + (1 << 15)
    result = np.empty_like(pixels)
    for channel, tint in enumerate((91881 * red, -22554 * blue - 46802 * red, 116130 * blue)):
        tint += luma
        tint >>= 16
        result[..., channel] = tint.clip(0, 255, out=tint)
    return result


def _from_ink(pixels: Array, is_adobe: bool, channels: int) -> Array:
    if channels == 1:
        raise InvalidArgumentError("a CMYK JPEG cannot be decoded to one channel")
    light = (255 - pixels if is_adobe else pixels).astype(np.uint16)  # Pillow inverts them all
    return (light[..., :3] * light[..., 3:] // 255).astype(np.uint8)


def file_contents(contents: Array) -> bytes:
    if contents.shape:
        raise InvalidArgumentError(f"the contents must be a scalar, not {list(contents.shape)}")
    data: bytes = contents.item()
    return data


@host_kernel("ExtractJpegShape")
def extract_jpeg_shape(contents: Array, *, output_type: DType) -> Array:
    with opened(file_contents(contents), "JPEG") as image:
        return np.array([image.height, image.width, image.layers], output_type)


def _encode(image: Array, quality: int, **settings: Any) -> bytes:
    if image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size:
        raise InvalidArgumentError(f"shape {list(image.shape)} is no image of 1 or 3 channels")
    if not 0 <= quality <= 100:
        raise InvalidArgumentError(f"the quality must be from 0 to 100, not {quality}")
    if image.shape[2] == 1:
        image, settings = image[..., 0], {**settings, "subsampling": -1}
    file = io.BytesIO()
    image_module().fromarray(image).save(file, "JPEG", quality=max(quality, 1), **settings)
    return file.getvalue()


@host_kernel("EncodeJpeg")
def encode_jpeg(
    image: Array,
    *,
    format: str,
    quality: int,
    progressive: bool,
    optimize_size: bool,
    chroma_downsampling: bool,
    density_unit: str,
    x_density: int,
    y_density: int,
    xmp_metadata: bytes,
) -> bytes:
    if format and image.shape[2:] != ((3,) if format == "rgb" else (1,)):
        raise InvalidArgumentError(f"shape {list(image.shape)} is not in the format {format}")
    data = _encode(
        image,
        quality,
        progressive=progressive,
        optimize=optimize_size,
        subsampling="4:2:0" if chroma_downsampling else "4:4:4",
        dpi=(x_density, y_density),
        xmp=xmp_metadata,
    )
    unit_at = 13  # in the JFIF header, where Pillow always says inches
    return data[:unit_at] + b"\x02" + data[unit_at + 1 :] if density_unit == "cm" else data


@host_kernel("EncodeJpegVariableQuality")
def encode_jpeg_variable_quality(image: Array, quality: Array) -> bytes:
    if quality.shape:
        raise InvalidArgumentError(f"the quality must be a scalar, not {list(quality.shape)}")
    return _encode(image, int(quality), subsampling="4:2:0", dpi=(300, 300))
