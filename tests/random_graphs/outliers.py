"""Products and convolutions, with a scale and a bias, on data that hold extreme values.

One bound for a whole tensor would be as large as its outliers. So each element has its own, from
the terms that it depends on, and no further op takes the result.
"""

import math

import numpy as np
import tensorflow as tf

from random_graphs.drawing import family
from random_graphs.maths import raw

_ERROR = 256 * 2.0**-23  # of an element's terms; Winograd's transforms round even whole numbers
_HUGE = 2.0**127  # twice this overflows, so an input holds only one, and then in any order
_NOT_FINITE = math.nan, math.inf, -math.inf
_IN_INPUTS = -9999, 1e9, _HUGE, *_NOT_FINITE
_IN_WEIGHTS = 2.0**-100, 1e9, *_NOT_FINITE
_IN_SCALES = 0, 2.0**-100, 0.125, 2.0**20, math.nan


def _data(g, shape, outlier, kind):
    is_rectified = kind == "fed" and g.chance(0.5)

    def make():
        values = g.data.integers(-3, 5, shape()).astype(np.float32)
        values = np.maximum(values, 0) if is_rectified else values
        for _ in range(0 if outlier is None else 1 if outlier == _HUGE else g.between(1, 3)):
            place = tuple(g.data.integers(values.shape))
            is_whole_row = outlier != _HUGE and g.chance(0.5)
            values[place[:-1] if is_whole_row else place] = outlier
        return values

    return g.source(make, kind)


def _product(g, inputs, outputs):
    """A function of an input and weights, the weights' shape, and the result's channels."""
    taps = g.choice(((3, 3), (3, 3), (3, 3), (5, 5), (1, 3), (2, 2)))
    attrs = {"strides": [1] * 4, "padding": g.choice(("SAME", "VALID"))}
    kind = g.choice((*["plain"] * 5, "depthwise", "transposed", "dense"))
    if kind == "dense":
        return raw("BatchMatMulV2"), (inputs, outputs), outputs
    if kind == "depthwise":
        return raw("DepthwiseConv2dNative", **attrs), (*taps, inputs, 1), inputs
    if kind == "plain":
        return raw("Conv2D", **attrs), (*taps, inputs, outputs), outputs
    stride = g.choice((1, 2))

    def transposed(x, w):
        sizes = tf.shape(x) * [1, stride, stride, 0] + [0, 0, 0, outputs]
        gradient = raw("Conv2DBackpropInput", strides=[1, stride, stride, 1], padding="SAME")
        return gradient(sizes, w, x)

    return transposed, (*taps, outputs, inputs), outputs


@family(4)
def outliers(g):
    inputs, outputs = (g.choice((3, 17, 64, 64, 64, 65, 65, 80, 80)) for _ in range(2))
    product, filters, channels = _product(g, inputs, outputs)
    sizes = [g.varying(g.between(1, 2), 1), *(g.varying(g.between(12, 18), 5) for _ in range(2))]
    outlier, kept = g.choice(_IN_INPUTS), g.choice(("constant", "variable"))
    in_weights = g.choice(_IN_WEIGHTS) if outlier != _HUGE and g.chance(0.4) else None
    x = _data(g, lambda: [*(n() for n in sizes), inputs], outlier, "fed")
    w = _data(g, lambda: filters, in_weights, kept)
    scale = _data(g, lambda: [channels], g.choice(_IN_SCALES), kept)
    bias = _data(g, lambda: [channels], None, kept)

    def rule(y, *operands):
        x, w, scale, bias = (
            np.nan_to_num(abs(t.value), False, 0, 0).astype(float) for t in operands
        )
        reach = product(tf.constant(x), tf.constant(w + 1)).numpy()
        return _ERROR * (reach * scale + bias)

    g.last_op(lambda x, w, scale, bias: product(x, w) * scale + bias, [x, w, scale, bias], rule)
