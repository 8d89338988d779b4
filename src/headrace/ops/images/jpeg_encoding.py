"""Writing JPEG files."""

from __future__ import annotations

import io
from typing import Any

from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ops import host_shapes
from headrace.ops.images.libraries import library
from headrace.ops.registry import host_kernel

_LONGEST_SIDE = 65500


def _encode(image: Array, quality: int, **settings: Any) -> bytes:
    if image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size:
        raise InvalidArgumentError(f"shape {list(image.shape)} is no image of 1 or 3 channels")
    if max(image.shape) > _LONGEST_SIDE:
        raise InvalidArgumentError(f"a JPEG has at most {_LONGEST_SIDE} pixels on a side")
    if not 0 <= quality <= 100:
        raise InvalidArgumentError(f"the quality must be from 0 to 100, not {quality}")
    if image.shape[2] == 1:
        image, settings = image[..., 0], {**settings, "subsampling": -1}
    file = io.BytesIO()
    library("PIL.Image").fromarray(image).save(file, "JPEG", quality=max(quality, 1), **settings)
    return file.getvalue()


@host_kernel("EncodeJpeg", shapes=host_shapes.scalar)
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


@host_kernel("EncodeJpegVariableQuality", shapes=host_shapes.scalar)
def encode_jpeg_variable_quality(image: Array, quality: Array) -> bytes:
    if quality.shape:
        raise InvalidArgumentError(f"the quality must be a scalar, not {list(quality.shape)}")
    return _encode(image, int(quality), subsampling="4:2:0", dpi=(300, 300))
