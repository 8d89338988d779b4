"""How far a right result may lie from TensorFlow's.

Each tensor has a bound on that distance. It is zero for as long as the data are short binary
fractions, whose sums and products are exact in any order. A *rule* takes an op's result and its
operands and gives the result's bound. It raises `Unsound` where there is no useful one, as for a
comparison of rounded values, and then the op is not used on those data.
"""

import math

import ml_dtypes
import numpy as np

_FINEST_GRAIN = 12  # bits after the binary point
_LOOSEST = 1e-2  # of a result's magnitude: a wider bound would let faults through


class Unsound(Exception):
    pass


def require(condition):
    if not condition:
        raise Unsound


def is_rounded(dtype):
    return dtype.kind not in "iub"


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps) if is_rounded(dtype) else 0.0


def widened(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


class Tensor:
    """An edge of the graph, with what is known about its value in the call at hand."""

    def hold(self, value):
        self.value, self.dtype, self.shape = value, value.dtype, value.shape
        self.rank, self.size = value.ndim, value.size
        self.magnitude = float(np.abs(widened(value)).max(initial=0))
        self.error = 0.0
        self.reach = self.magnitude
        """The magnitude if no terms cancelled."""

    @property
    def grain(self):
        """How many bits after the point the values take. Infinite unless they are exact."""
        if self.error or not math.isfinite(self.magnitude):
            return math.inf
        wide = widened(self.value)
        fitting = (k for k in range(_FINEST_GRAIN) if np.array_equal(y := wide * 2**k, y.round()))
        return next(fitting, math.inf)


def check_bound(y):
    if np.ndim(y.error) == 0 and y.error:
        require(y.error <= max(_LOOSEST, 16 * epsilon(y.dtype)) * max(y.magnitude, 1))


def moved(y, *operands):
    """Elements are only copied or negated."""
    y.reach = max(y.reach, *(x.reach for x in operands if is_rounded(x.dtype)), 0)
    return max(x.error for x in operands) if is_rounded(y.dtype) else 0.0


def ordered(y, *operands):
    """The largest or the k-th value moves no further than any operand. NaN has no order."""
    require(not any(math.isnan(x.magnitude) for x in operands))
    return moved(y, *operands)


def exact(y, *operands):
    """For a function with jumps."""
    require(not any(x.error for x in operands))
    return 0.0


def ranked(y, *operands):
    return ordered(y, *operands) + exact(y, *operands)


def whole(y, *operands):
    """For a quotient that is rounded to a whole number, and its remainder."""
    if is_rounded(y.dtype):
        require(all(x.grain == 0 and x.magnitude < 0.1 / epsilon(y.dtype) for x in operands))
        require(math.isfinite(y.magnitude))
    return 0.0


def _rounding(y, reach, grain, roundings):
    """Of operations whose intermediate results stay within `reach`."""
    limits = ml_dtypes.finfo(y.dtype)
    require(reach < min(float(limits.max) / 4, 1e12))
    if grain <= _FINEST_GRAIN and reach * 2**grain * epsilon(y.dtype) <= 1:
        return 0.0
    return roundings * reach * epsilon(y.dtype) + float(limits.tiny)


def summed(terms=lambda: 1, scale=None):
    """Sums of up to `terms()` elements of each operand. `scale()` is an inexact factor."""

    def rule(y, *operands):
        if not is_rounded(y.dtype):
            return 0.0
        xs, count = [x for x in operands if is_rounded(x.dtype)], max(terms(), 1)
        reach = count * sum(x.reach + x.error for x in xs)
        error = count * sum(x.error for x in xs)
        error += _rounding(y, reach, max(x.grain for x in xs), count * len(xs))
        if scale:
            require(math.isfinite(y.magnitude) and count * epsilon(y.dtype) <= 1)
            return scale() * (error + _rounding(y, reach, math.inf, 3))
        y.reach = reach
        return error

    return rule


def multiplied(terms=None, roundings=None):
    """Products, or sums of `terms()` products. With `roundings` they are never exact."""

    def rule(y, *operands):
        if not is_rounded(y.dtype):
            return 0.0
        count = max(terms(), 1) if terms else 1
        sizes = [x.magnitude if terms else x.reach for x in operands]
        y.reach = count * math.prod(size + x.error for size, x in zip(sizes, operands))
        grain = math.inf if roundings else sum(x.grain for x in operands)
        rounding = _rounding(y, y.reach, grain, roundings or count + 3)
        return y.reach - count * math.prod(sizes) + rounding

    return rule


def divided(y, x, divisor):
    least = float(np.abs(widened(divisor.value)).min(initial=1)) - divisor.error
    require(least > 0.01 and math.isfinite(divisor.magnitude))
    y.reach = (x.reach + x.error) / least
    return (x.error + y.reach * divisor.error) / least + _rounding(y, y.reach, math.inf, 4)


def smooth(slope, domain=math.inf, roundings=lambda: 0):
    """For a function whose derivative is at most `slope(y)` wherever |x| < `domain`."""

    def rule(y, x, *_):
        require(x.magnitude < min(domain, 1e6) and x.error < 0.1)
        ulps = (4 if y.dtype.itemsize == 2 else 16) + roundings()
        return slope(y) * x.error + _rounding(y, max(y.magnitude, 1), math.inf, ulps)

    return rule


def converted(y, x):
    if not is_rounded(y.dtype):
        if is_rounded(x.dtype) and y.dtype.kind != "b":  # out of range, C leaves it undefined
            limits, real = np.iinfo(y.dtype), widened(x.value).real
            require(x.magnitude < limits.max and real.min(initial=0) >= limits.min)
        return exact(y, x)
    if not x.error and np.array_equal(widened(y.value), widened(x.value), equal_nan=True):
        return 0.0
    return x.error + _rounding(y, x.magnitude + x.error, math.inf, 1)
