"""libjpeg's last two steps, bit for bit: smooth upsampling and the conversion of colours."""

from __future__ import annotations

import numpy as np

from headrace.dtypes import Array

_LUMA_WEIGHTS = np.array([19595, 38470, 7471], np.int32)  # JFIF's, with 16 bits after the point


def _doubled(plane: Array, biases: tuple[int, int], shift: int) -> Array:
    """Twice the rows, each three parts its own and one part its nearer neighbour."""
    result = np.empty_like(plane, shape=(2 * len(plane), plane.shape[1]))
    own = plane * 3
    result[0], result[-1] = plane[0] * 4 + biases[0], plane[-1] * 4 + biases[1]
    result[2::2] = own[1:] + plane[:-1] + biases[0]
    result[1:-1:2] = own[:-1] + plane[1:] + biases[1]
    result >>= shift
    return result


def smoothed(blocky: Array, down: int, across: int) -> Array:
    """Of a plane in which each sample is repeated so many times, once or twice."""
    plane = blocky[::down, ::across].astype(np.int16)
    if down == across == 2:
        plane = _doubled(_doubled(plane, (0, 0), 0).T, (8, 7), 4).T
    elif down != across:
        plane = _doubled(plane, (1, 2), 2) if down == 2 else _doubled(plane.T, (1, 2), 2).T
    return plane[: blocky.shape[0], : blocky.shape[1]]


def from_ycc(planes: Array) -> Array:
    """RGB from YCbCr, or CMYK from YCCK."""
    luma = (planes[..., 0].astype(np.int32) << 16) + (1 << 15)
    blue, red = (planes[..., channel].astype(np.int32) - 128 for channel in (1, 2))
    result = planes.copy()
    for channel, tint in enumerate((91881 * red, -22554 * blue - 46802 * red, 116130 * blue)):
        light = ((luma + tint) >> 16).clip(0, 255)
        result[..., channel] = light if planes.shape[2] == 3 else 255 - light
    return result


def grey_from_rgb(pixels: Array) -> Array:
    luma: Array = (pixels @ _LUMA_WEIGHTS + (1 << 15)) >> 16
    return luma.astype(np.uint8)[..., None]
