"""Convolutions, pooling and resizing."""

import math

import numpy as np
import tensorflow as tf

from random_graphs import bounds
from random_graphs.bounds import require
from random_graphs.drawing import FLOATS, REALS, family
from random_graphs.maths import epilogue, raw

_WINOGRAD_ERROR = 64 * 2.0**-23  # its transforms round even whole numbers


def _image(g, dtypes=FLOATS, axes=2):
    if g.chance(0.5):
        return g.pick(dtypes, [axes + 2])
    widest = (60 if g.is_large else 13) if axes == 2 else 6
    sizes = [g.choice((1, 1, 2, 3)), *(g.between(1, widest) for _ in range(axes))]
    varying, channels = [g.varying(n) for n in sizes], min(g.size(), 65)
    return g.fresh(g.choice(dtypes), lambda: [*(n() for n in varying), channels])


def _window(g, x, dilates=True):
    """Its sizes, and attrs that suit it."""
    padding, axes = g.choice(("SAME", "VALID")), x.rank - 2
    strides = [g.choice((1, 1, 1, 2, 2, 3))] * axes
    rates = [g.choice((1, 1, 1, 2)) if dilates and strides[0] == 1 else 1 for _ in range(axes)]
    taps = [g.choice((1, 2, 3, 3, 4, 5) if axes == 2 else (1, 2, 3)) for _ in range(axes)]
    if g.chance(0.4):
        taps = [g.choice((1, 3, 3))] * axes
    if padding == "VALID":
        taps = [max(min(k, (n - 1) // r + 1), 1) for k, n, r in zip(taps, x.shape[1:], rates)]
    # In three dimensions Eigen would pad by a negative amount, unlike TensorFlow's other kernels.
    require(axes == 2 or padding == "VALID" or strides[0] < min(taps) + 2)
    attrs = {"strides": [1, *strides, 1], "padding": padding}
    return taps, attrs | ({"dilations": [1, *rates, 1]} if dilates else {})


def _convolve(g, function, operands, terms):
    def rule(y, *operands):
        error = bounds.multiplied(lambda: terms)(y, *operands)
        is_direct = g.is_exact or y.dtype == np.float64
        return error if is_direct else error + _WINOGRAD_ERROR * y.reach

    epilogue(g, g.op(function, operands, rule))


@family(5)
def convolution(g):
    axes = 3 if g.chance(0.1) else 2
    x = _image(g, axes=axes)
    taps, attrs = _window(g, x, dilates=axes == 2)
    groups = (
        g.choice([n for n in (1, 1, 1, 1, 1, 2, 3) if x.shape[-1] % n == 0]) if axes == 2 else 1
    )
    shape = [*taps, x.shape[-1] // groups, groups * min(g.size(), 65)]
    require(all(shape) and x.size * shape[-1] * math.prod(taps) < 10**8)
    if axes == 2 and g.chance(0.15):
        amounts = [0, 0, *(g.between(0, 3) for _ in range(4)), 0, 0]
        attrs |= {"padding": "EXPLICIT", "explicit_paddings": amounts}
    if axes == 3:  # more channels would make groups, which headrace has and Eigen's kernel lacks
        g.only_if(lambda: x.shape[-1] <= shape[-2])
    # Where the result is empty, TensorFlow overlooks outputs that do not divide into the groups.
    g.only_if(lambda: shape[-1] % max(x.shape[-1] // shape[-2], 1) == 0)
    w = g.fresh(x.dtype, lambda: shape, fixed=0.8)
    _convolve(g, raw(f"Conv{axes}D", **attrs), [x, w], math.prod(shape[:-1]))


@family(3)
def depthwise_convolution(g):
    x = _image(g)
    taps, attrs = _window(g, x, dilates=False)
    multiplier = g.choice((1, 1, 2, 3))
    w = g.fresh(x.dtype, lambda: [*taps, x.shape[-1], multiplier], fixed=0.8)
    require(w.size)
    _convolve(g, raw("DepthwiseConv2dNative", **attrs), [x, w], math.prod(taps))


@family(2)
def transposed_convolution(g):
    x = _image(g)
    taps, attrs = _window(g, x, dilates=False)
    channels, stride = g.between(1, 17), attrs["strides"][1]
    w = g.fresh(x.dtype, lambda: [*taps, channels, x.shape[-1]], fixed=0.8)
    require(w.size and x.size * channels < 10**6)
    extra = [(k if attrs["padding"] == "VALID" else 1) - g.between(1, stride) for k in taps]

    def transposed(x, w):
        sizes = tf.shape(x) * [1, stride, stride, 0] + [0, *extra, channels]
        return raw("Conv2DBackpropInput", **attrs)(sizes, w, x)

    _convolve(g, transposed, [x, w], w.size // channels)


@family(3)
def pooling(g):
    name, axes = g.choice(("MaxPool", "AvgPool")), 3 if g.chance(0.15) else 2
    x = _image(g, REALS if name == "MaxPool" else FLOATS, axes)
    taps, attrs = _window(g, x, dilates=False)

    def largest(y, x):
        require(math.isfinite(x.magnitude))  # TensorFlow starts from the least finite value
        return bounds.ordered(y, x)

    rule = largest if name == "MaxPool" else bounds.summed(lambda: math.prod(taps), lambda: 1)
    g.op(raw(name + ("3D" if axes == 3 else ""), ksize=[1, *taps, 1], **attrs), [x], rule)


@family()
def patches(g):
    x = _image(g, REALS)
    taps, attrs = _window(g, x)
    attrs["rates"] = attrs.pop("dilations")
    g.op(raw("ExtractImagePatches", ksizes=[1, *taps, 1], **attrs), [x])


@family(2)
def resize(g):
    x = _image(g, REALS)
    size = np.array([g.choice((2 * n, g.between(1, 20))) for n in x.shape[1:3]], np.int32)
    attrs = g.choice(({}, {"align_corners": True}, {"half_pixel_centers": True}))
    name = g.choice(("ResizeBilinear", "ResizeNearestNeighbor"))

    def interpolated(y, x):
        require(x.magnitude < 1e6)  # a position is rounded, by more the further out it lies
        return x.error + (4 * max(x.shape[1:3]) + 16) * bounds.epsilon(y.dtype) * x.magnitude

    rule = interpolated if name == "ResizeBilinear" else bounds.moved
    g.op(lambda x: raw(name, **attrs)(x, size), [x], rule)
