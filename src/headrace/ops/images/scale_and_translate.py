"""ScaleAndTranslate, which is behind `tf.image.resize` with antialiasing or a Lanczos kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.images.resampling import (
    Taps,
    as_float,
    as_index,
    require_gradient_of,
    require_pixels,
    resample,
    resample_gradient,
    target_size,
)
from headrace.ops.images.resize import cubic
from headrace.ops.registry import lowering

_NEGLIGIBLE = 1000 * 2.0**-126


def _lanczos(radius: int, b: OpBuilder, x: Value) -> Value:
    angle = x * math.pi
    lobes = b.sin(angle) * b.sin(angle / radius) * radius / (angle * angle)
    return b.select(x > radius, 0, b.select(x <= 1e-3, 1, lobes))


def _mitchell(b: OpBuilder, x: Value) -> Value:
    near = (x * (7 / 6) - 2) * x * x + 8 / 9
    far = ((x * (-7 / 18) + 2) * x - 10 / 3) * x + 16 / 9
    return b.select(x < 1, near, b.select(x < 2, far, 0))


# Each kernel's radius, and its weight at a distance.
_KERNELS: dict[str, tuple[float, Callable[[OpBuilder, Value], Value]]] = {
    **{f"lanczos{radius}": (radius, functools.partial(_lanczos, radius)) for radius in (1, 3, 5)},
    "gaussian": (1.5, lambda b, x: b.select(x < 1.5, b.exp(x * x * -2), 0)),
    "box": (1, lambda b, x: (as_float(b, x < 0.5) + as_float(b, x <= 0.5)) * 0.5),
    "triangle": (1, lambda b, x: b.maximum(1 - x, 0)),
    "keyscubic": (2, lambda b, x: b.select(x < 2, cubic(b, x, -0.5), 0)),
    "mitchellcubic": (2, _mitchell),
}


def _check_kernel(*, kernel_type: str) -> None:
    if kernel_type.lower() not in _KERNELS:
        raise InvalidArgumentError(f"kernel_type must be one of {', '.join(_KERNELS)}")


def _taps(
    b: OpBuilder,
    source: Size,
    target: Size,
    scale: Value,
    shift: Value,
    kernel_type: str,
    antialias: bool,
) -> Taps:
    b.check(scale > 0, "the scale must be positive, but is {}", scale)
    (radius, kernel), step = _KERNELS[kernel_type.lower()], 1 / scale
    stretch = b.maximum(step, 1) if antialias else as_float(b, 1)
    reach, last = stretch * radius, as_float(b, source - 1)
    count = as_index(b, b.minimum(b.ceil(reach), last) * 2 + 1)
    known = b.peek(b.ceil(reach))
    is_known = known is not None and math.isfinite(known)
    most = sizes.minimum(2 * int(known) + 1, source) if is_known else source  # type: ignore[arg-type]

    centre = (b.iota(target, dtypes.FLOAT32) + 0.5) * step - step * shift
    cells = b.clip(b.ceil(centre - reach - 0.5), 0, last) + b.iota(most, dtypes.FLOAT32)[:, None]
    end = b.clip(b.floor(centre + reach - 0.5), 0, last)
    used = (cells <= end) & (centre >= 0) & (centre <= source)
    weights = b.select(used, kernel(b, b.abs((cells + 0.5 - centre) * (1 / stretch))), 0)
    total = b.sum(weights, [0])
    weights = b.select(b.abs(total) >= _NEGLIGIBLE, weights / total, 0)
    return Taps(as_index(b, cells), weights, used, None if is_known else b.minimum(count, source))


@lowering("ScaleAndTranslate", validate=_check_kernel)
def scale_and_translate(
    b: OpBuilder,
    images: Value,
    size: Value,
    scale: Value,
    translation: Value,
    *,
    kernel_type: str,
    antialias: bool,
) -> Value:
    require_pixels(images)
    require_shape(scale.shape, [2], "the scale")
    require_shape(translation.shape, [2], "the translation")
    target = target_size(b, size)

    def taps(axis: int) -> Taps:
        lengths = images.shape[axis], target[axis - 1]
        return _taps(b, *lengths, scale[axis - 1], translation[axis - 1], kernel_type, antialias)

    return resample(b, images, taps)


@lowering("ScaleAndTranslateGrad", validate=_check_kernel)
def scale_and_translate_grad(
    b: OpBuilder,
    gradient: Value,
    original: Value,
    scale: Value,
    translation: Value,
    *,
    kernel_type: str,
    antialias: bool,
) -> Value:
    require_gradient_of(gradient, original)
    require_shape(scale.shape, [2], "the scale")
    require_shape(translation.shape, [2], "the translation")

    def taps(axis: int) -> Taps:
        lengths = original.shape[axis], gradient.shape[axis]
        return _taps(b, *lengths, scale[axis - 1], translation[axis - 1], kernel_type, antialias)

    return resample_gradient(b, gradient, original, taps)
