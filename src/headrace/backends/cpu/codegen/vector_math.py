"""float32 transcendentals as straight-line vector code. LLVM's own call libm once for each lane.

scripts/fit_polynomials.py gives the coefficients, and tests/cpu/test_vector_math.py the errors.
Results below the normal range are zero, as in TensorFlow, which flushes them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from headrace.backends.cpu.codegen.assembler import Reg

_EXP = (0.49999997, 0.16666543, 0.0416672, 0.008366514, 0.0013882522)
_QUICK_EXP = (0.9999997, 0.4999915, 0.16667636, 0.04189793, 0.008290315)
_LOG = (
    *(-0.49999988, 0.33333325, -0.25001583, 0.20001975, -0.16609082),
    *(0.14181812, -0.13242988, 0.12904504, -0.07621862),
)
_ERF = (1.1283791, 0.1904054, 0.05274857, 0.0037655684, 0.00028488124, 2.05009e-06)
_ERF_DENOMINATOR = (1.0, 0.50207514, 0.11410866, 0.014969118, 0.0011625232, 3.8091668e-05)
_ERFC = (
    *(0.51079136, 0.6871609, 0.5589436, 0.1457459, -0.17204997),
    *(-0.10299493, 0.09779861, 0.046353403, -0.06984284, 0.01450762),
)
_ATAN = (
    *(-0.33333153, 0.19993773, -0.14211056, 0.10666003),
    *(-0.07552211, 0.043211814, -0.016367896, 0.0029206837),
)
_SIN = (-0.16666667, 0.008333331, -0.00019840868, 2.7525384e-06, -2.3888907e-08)

_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_SQRT_HALF_BITS = 0x3F3504F3
_TWO_OVER_PI = 0xA2F983_6E4E44_1529FC_2757D1_F534DD_C0DB62_95993C_439041  # after the point
_WIDE_ROUNDER = 1.5 * 2**52
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_SMALLEST_EXP, _LARGEST_EXP = -87.33654, 88.72283


def polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    result = x.f.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = x.f.fma(result, x, coefficient)
    return result


def _bits(x: Reg) -> Reg:
    return x.f.cast("bitcast", x, "i32")


def _float(bits: Reg) -> Reg:
    return bits.f.cast("bitcast", bits, "float")


def at_most(x: Reg, limit: float) -> Reg:
    """Keeps a NaN, and is one instruction."""
    return x.f.select(x > limit, limit, x)


def at_least(x: Reg, limit: float) -> Reg:
    return x.f.select(x < limit, limit, x)


def _reduced(x: Reg, bias: int) -> tuple[Reg, Reg]:
    """`r` and `(n + bias) << 23`, where `x = n ln 2 + r` and `r` is small."""
    f = x.f
    shifted = f.fma(x, 1 / math.log(2), _ROUNDER + bias)
    n = shifted - (_ROUNDER + bias)
    return f.fma(n, -_LN2_LOW, f.fma(n, -_LN2_HIGH, x)), _bits(shifted) << 23


def _small_expm1(r: Reg) -> Reg:
    return r.f.fma(polynomial(r, _EXP), r * r, r)


def exp(x: Reg) -> Reg:
    f = x.f
    r, exponent = _reduced(x, 0)
    result = _float(_bits(_small_expm1(r) + 1.0) + exponent)
    return f.select(x < _SMALLEST_EXP, 0.0, f.select(x <= _LARGEST_EXP, result, x + math.inf))


def _bounded_expm1(x: Reg) -> Reg:
    r, exponent = _reduced(x, 127)
    scale = _float(exponent)
    return x.f.fma(_small_expm1(r), scale, scale - 1.0)


def expm1(x: Reg) -> Reg:
    f = x.f
    result = f.select(x > 80.0, exp(x), _bounded_expm1(at_least(x, -20.0)))
    return f.select(f.compare("eq", x, 0.0), x, result)


def tanh(x: Reg) -> Reg:
    f = x.f
    magnitude = at_most(f.intrinsic("fabs", x), 10.0)
    grown = _bounded_expm1(magnitude + magnitude)
    return f.intrinsic("copysign", grown / (grown + 2.0), x)


def logistic(x: Reg) -> Reg:
    # At the upper limit the quotient is below the normal range, so it becomes exactly zero.
    r, exponent = _reduced(at_least(at_most(-x, 88.3), -80.0), 127)
    near_one = x.f.fma(polynomial(r, _QUICK_EXP), r, 1.0)
    return 1.0 / x.f.fma(near_one, _float(exponent), 1.0)


def _positive_log(x: Reg) -> Reg:
    f = x.f
    exponent = (
        _bits(x) - _SQRT_HALF_BITS
    ) >> 23  # so that the rest is between sqrt(1/2) and sqrt(2)
    m = _float(_bits(x) - (exponent << 23)) - 1.0
    n = f.cast("sitofp", exponent, "float")
    small = f.fma(polynomial(m, _LOG), m * m, n * _LN2_LOW)
    return f.fma(n, _LN2_HIGH, small + m)


def with_log_limits(x: Reg, result: Reg) -> Reg:
    f = x.f
    not_positive = f.select(f.compare("eq", x, 0.0), f.const(-math.inf, x.kind), math.nan)
    return f.select(x > 0.0, f.select(x < math.inf, result, x), not_positive)


def log(x: Reg) -> Reg:
    return with_log_limits(x, _positive_log(x))


def log1p(x: Reg) -> Reg:
    rounded = x + 1.0
    lost = (x - (rounded - 1.0)) / rounded
    result = with_log_limits(rounded, _positive_log(rounded) + lost)
    return x.f.select(x.f.compare("eq", rounded, 1.0), x, result)


def erf(x: Reg) -> Reg:
    f = x.f
    square, magnitude = x * x, f.intrinsic("fabs", x)
    ratio = magnitude * polynomial(square, _ERF) / polynomial(square, _ERF_DENOMINATOR)
    return f.intrinsic("copysign", f.select(magnitude > 3.92, 1.0, at_most(ratio, 1.0)), x)


def erfc(x: Reg) -> Reg:
    f = x.f
    magnitude = at_most(f.intrinsic("fabs", x), 9.3)
    t = 2.0 / (magnitude + 2.0)
    # exp would magnify the rounding of x * x, so the square is split into an exact part and a rest.
    head = _float(_bits(magnitude) & -(1 << 12))
    r, exponent = _reduced(-head * head, 127)
    r = f.fma(head - magnitude, head + magnitude, r)
    tail = polynomial(t - 0.5, _ERFC) * t * (_small_expm1(r) + 1.0) * _float(exponent)
    return f.select(x < 0.0, 2.0 - tail, tail)


def _sine(x: Reg, quarter_turns: int) -> Reg:
    """sin(x + quarter_turns * pi / 2), reduced by pi in float64."""
    f, wide = x.f, x.f.cast("fpext", x, "double")
    shifted = f.fma(wide, 1 / math.pi, quarter_turns / 2) + _WIDE_ROUNDER
    n = shifted - _WIDE_ROUNDER - quarter_turns / 2
    pi_high = 3.1415926553308964  # 30 bits of pi
    r = f.fma(n, 1.7411031391008332e-09, f.fma(n, -pi_high, wide))
    quick = _reduced_sine(r, f.cast("bitcast", shifted, "i64"))
    if not quarter_turns:
        quick = f.select(f.compare("eq", x, 0.0), x, quick)
    is_huge = f.intrinsic("fabs", x) > 1e6
    return _with_exceptions(quick, is_huge, lambda: _huge_sine(wide, quarter_turns))


def _reduced_sine(wide: Reg, half_turns: Reg) -> Reg:
    f, r = wide.f, wide.f.cast("fptrunc", wide, "float")
    sign = f.cast("trunc", half_turns, "i32") << 31
    return _float(_bits(f.fma(polynomial(r * r, _SIN) * (r * r), r, r)) ^ sign)


def _huge_sine(wide: Reg, quarter_turns: int) -> Reg:
    """Payne and Hanek's reduction, since some C libraries, as MinGW's, are far off here.

    Each 24 bits of 1 / pi give an exact product, and one of 2^50 or more is an even integer.
    """
    f, rest = wide.f, wide - wide + quarter_turns / 2  # NaN for an infinity
    half_turns = f.const(0, "i64", wide.lanes)
    for position in range(1, _TWO_OVER_PI.bit_length() // 24 + 1):
        digits = _TWO_OVER_PI >> (_TWO_OVER_PI.bit_length() - 24 * position) & 0xFFFFFF
        term = wide * math.ldexp(digits, -24 * position - 1)
        term = f.select(f.intrinsic("fabs", term) < 2.0**50, term, 0.0)
        shifted = rest + term + _WIDE_ROUNDER
        rest = term - (shifted - _WIDE_ROUNDER) + rest
        half_turns ^= f.cast("bitcast", shifted, "i64")
    return _reduced_sine(rest * math.pi, half_turns)


def _with_exceptions(quick: Reg, is_rare: Reg, slow: Callable[[], Reg]) -> Reg:
    """`quick`, except in the rare lanes. Only if there are any does `slow` run."""
    f, has_rare = quick.f, is_rare
    if is_rare.lanes > 1:
        has_rare = f.call(f"llvm.vector.reduce.or.{is_rare.mangled}", "i1", [is_rare])
    slot = f.alloca("float", quick.lanes)
    f.store(quick, slot)
    with f.when(has_rare):
        f.store(f.select(is_rare, slow(), quick), slot)
    return f.load(slot, "float", quick.lanes)


def power(x: Reg, y: Reg) -> Reg:
    """`y log x` is kept in float64, since exp magnifies its rounding."""
    f = x.f
    exponent = (_bits(x) - _SQRT_HALF_BITS) >> 23
    m = f.cast("fpext", _float(_bits(x) - (exponent << 23)), "double")
    s = (m - 1.0) / (m + 1.0)
    atanh = s * polynomial(s * s, [2 / k for k in range(1, 12, 2)])
    wide = f.fma(f.cast("sitofp", exponent, "double"), math.log(2), atanh) * f.cast(
        "fpext", y, "double"
    )
    head = f.cast("fptrunc", wide, "float")
    tail = f.cast("fptrunc", wide - f.cast("fpext", head, "double"), "float")
    rough = exp(head)
    quick = f.select(f.intrinsic("fabs", head) < _LARGEST_EXP, f.fma(rough, tail, rough), rough)
    is_zero = f.compare("eq", _bits(x), 0) & (y > 0.0)
    is_plain = (x > 0.0) & (x < math.inf) & (f.intrinsic("fabs", y) < math.inf)
    quick = f.select(is_zero, 0.0, quick)
    return _with_exceptions(quick, ~(is_plain | is_zero), lambda: through_libm("pow", x, y))


def atan2(y: Reg, x: Reg) -> Reg:
    f = x.f
    a, b = f.intrinsic("fabs", y), f.intrinsic("fabs", x)
    is_steep = a > b
    ratio = f.select(is_steep, b, a) / f.select(is_steep, a, b)
    ratio = f.select(f.compare("eq", a, b), f.select(a > 0.0, f.const(1, "float"), 0.0), ratio)
    square = ratio * ratio
    angle = f.fma(polynomial(square, _ATAN) * square, ratio, ratio)
    angle = f.select(is_steep, math.pi / 2 - angle, angle)
    return f.intrinsic("copysign", f.select(_bits(x) < 0, math.pi - angle, angle), y)


def through_libm(name: str, *operands: Reg) -> Reg:
    f = operands[0].f
    alike = f.alike(*operands)
    kind, lanes = alike[0].kind, alike[0].lanes
    symbol = f"{name}f" if kind == "float" else name
    if lanes == 1:
        return f.call(symbol, kind, alike)
    slots = [f.alloca(kind, lanes) for _ in alike]
    for x, slot in zip(alike, slots):
        f.store(x, slot)
    with f.loop(0, lanes) as lane:
        arguments = [f.load(f.at(slot, kind, lane.index), kind) for slot in slots]
        f.store(f.call(symbol, kind, arguments), f.at(slots[0], kind, lane.index))
    return f.load(slots[0], kind, lanes)


FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "logistic": logistic,
    "log": log,
    "log1p": log1p,
    "erf": erf,
    "erfc": erfc,
    "pow": power,
    "atan2": atan2,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
}
