"""The elementwise primitives in `jax.lax`, with the corner cases that `ir.evaluate` defines."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from headrace import dtypes
from headrace.dtypes import DType


def _guarded(divide: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    # A constant divisor of zero kills XLA's compiler with a signal.
    return lambda a, b: jnp.where(b == 0, jnp.zeros_like(a), divide(a, jnp.where(b == 0, 1, b)))


def _div(a: Array, b: Array) -> Array:
    if dtypes.is_integer(a.dtype):
        return _guarded(lax.div)(a, b)
    # XLA would multiply by a reciprocal, and then floor(49 / 49) is 0.
    return lax.div(a, lax.optimization_barrier(b))


def _rem(a: Array, b: Array) -> Array:
    return _guarded(lax.rem)(a, b) if dtypes.is_integer(a.dtype) else lax.rem(a, b)


def _shift_count(count: Array) -> Array:
    return count & (8 * count.dtype.itemsize - 1)


def _convert(x: Array, *, dtype: DType) -> Array:
    if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype):
        # XLA saturates, where x86 gives the lowest value of a signed type.
        wide = dtypes.INT64 if dtype.itemsize == 8 or dtype == dtypes.UINT32 else dtypes.INT32
        limit = 2.0 ** (8 * wide.itemsize - 1)
        result = jnp.where(jnp.abs(x) < limit, x, -limit).astype(wide).astype(dtype)
        if dtype == dtypes.UINT64:
            return jnp.where((x >= limit) & (x < 2 * limit), x.astype(dtype), result)
        return result
    converted = lax.convert_element_type(x, dtype)
    # XLA would drop a rounding that a widening follows, and take infinity times False for 0.
    is_at_risk = dtypes.is_float(dtype) and (dtype.itemsize < x.dtype.itemsize or x.dtype == bool)
    return lax.optimization_barrier(converted) if is_at_risk else converted


def _bitcast(x: Array, *, dtype: DType) -> Array:
    if dtypes.is_complex(x.dtype):
        x = jnp.stack([lax.real(x), lax.imag(x)], -1)
    if dtypes.is_complex(dtype):
        parts = lax.bitcast_convert_type(x, dtypes.real_part(dtype))
        return lax.complex(parts[..., 0], parts[..., 1])
    return lax.bitcast_convert_type(x, dtype)


RULES: dict[str, Callable[..., Any]] = {
    "add": lax.add,
    "sub": lax.sub,
    "mul": lax.mul,
    "div": _div,
    "rem": _rem,
    "floordiv": _guarded(jnp.floor_divide),
    "mod": _guarded(jnp.mod),
    "neg": lax.neg,
    "abs": jnp.abs,
    "min": lax.min,
    "max": lax.max,
    "sqrt": lax.sqrt,
    "floor": lax.floor,
    "ceil": lax.ceil,
    "round": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "exp": lax.exp,
    "expm1": lax.expm1,
    "log": lax.log,
    "log1p": lax.log1p,
    "logistic": lax.logistic,
    "tanh": lax.tanh,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "sin": lax.sin,
    "cos": lax.cos,
    "tan": lax.tan,
    "atan2": lax.atan2,
    "pow": lax.pow,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
    "shift_left": lambda x, count: x << _shift_count(count),
    "shift_right": lambda x, count: x >> _shift_count(count),
    "popcount": lax.population_count,
    "eq": lax.eq,
    "ne": lax.ne,
    "lt": lax.lt,
    "le": lax.le,
    "select": lax.select,
    "convert": _convert,
    "bitcast": _bitcast,
    "complex": lax.complex,
    "real": lax.real,
    "imag": lax.imag,
}
