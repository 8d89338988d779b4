"""The primitives that move or combine elements, in `jax.lax`. No result here is empty."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from headrace import dtypes
from headrace.ir import primitives
from headrace.ir.evaluate import identity

Ints = tuple[int, ...]

_COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    "add": lax.add,
    "mul": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
}
_RUNNING: dict[str, Callable[[Array, int], Array]] = {
    "add": lax.cumsum,
    "mul": lax.cumprod,
    "max": lax.cummax,
    "min": lax.cummin,
}


def _broadcast(x: Array, *, shape: Ints, axes: Ints) -> Array:
    return lax.broadcast_in_dim(x.reshape([shape[axis] for axis in sorted(axes)]), shape, axes)


def _slice(x: Array, *, starts: Ints, shape: Ints, steps: Ints) -> Array:
    ends = [start + (size - 1) * step for start, size, step in zip(starts, shape, steps)]
    low, high = list(map(min, starts, ends)), [max(pair) + 1 for pair in zip(starts, ends)]
    part = lax.slice(x, low, high, [abs(step) for step in steps])
    backwards = [axis for axis, step in enumerate(steps) if step < 0]
    return lax.rev(part, backwards) if backwards else part


def _windows(x: Array, *, window: Ints, strides: Ints, dilations: Ints) -> Array:
    counts: Any = primitives.window_counts(x.shape[1:], window, strides, dilations)
    rank = len(window)
    for axis in reversed(range(rank)):
        firsts, taps = (lax.iota(np.int32, n) for n in (counts[axis], window[axis]))
        at = firsts[:, None] * strides[axis] + taps * dilations[axis]
        x = jnp.take(x, at, 1 + axis, mode="clip")
    pairs = range(1, 1 + 2 * rank)
    return x.transpose(0, *pairs[::2], *pairs[1::2], *range(1 + 2 * rank, x.ndim))


def _clamped(index: Array, last: int) -> Array:
    """As an int32, which every position in a value fits."""
    signed = index if index.dtype == dtypes.INT32 else index.astype(np.int64)
    return jnp.clip(signed, 0, last).astype(np.int32)


def _starts(whole: Ints, part: Ints, starts: Sequence[Array]) -> list[Array]:
    return [_clamped(at, n - size) for at, n, size in zip(starts, whole, part)]


def _dynamic_slice(x: Array, *starts: Array, shape: Ints) -> Array:
    at = _starts(x.shape, shape, starts)
    return lax.dynamic_slice(x, at, shape, allow_negative_indices=False)


def _dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    at = _starts(x.shape, update.shape, starts)
    return lax.dynamic_update_slice(x, update, at, allow_negative_indices=False)


def _gather(x: Array, *indices: Array) -> Array:
    if not x.size:
        return jnp.zeros(indices[0].shape + x.shape[len(indices) :], x.dtype)
    at = tuple(_clamped(index, n - 1) for index, n in zip(indices, x.shape))
    return x.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _scatter(x: Array, updates: Array, *indices: Array, kind: str) -> Array:
    if not updates.size:
        return x
    count, slots = indices[0].size, math.prod(x.shape[: len(indices)])
    slot, is_valid = jnp.zeros(count, np.int32), jnp.ones(count, bool)
    for index, n in zip(indices, x.shape):
        at = _clamped(index.ravel(), n - 1)
        slot, is_valid = slot * n + at, is_valid & (at.astype(np.int64) == index.ravel())
    slot = jnp.where(is_valid, slot, -1)
    options: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
    if kind == "set" and count > 1:
        # XLA leaves open which of two writes to one place wins. The last one must.
        arrival = lax.iota(np.int32, count)
        last = jnp.zeros(slots, np.int32).at[slot].max(arrival, **options)
        slot = jnp.where(last[slot] == arrival, slot, -1)
    rows = x.reshape(slots, *x.shape[len(indices) :]).at[slot]
    update = getattr(rows, {"mul": "multiply", "or": "max", "and": "min"}.get(kind, kind))
    result: Array = update(updates.reshape(count, *x.shape[len(indices) :]), **options)
    return result.reshape(x.shape)


def _reduce(x: Array, *, kind: str, axes: Ints) -> Any:
    start = np.array(identity(kind, x.dtype), x.dtype)
    if kind in _COMBINE:
        return lax.reduce(x, start, _COMBINE[kind], axes)
    numbers = jnp.where(jnp.isnan(x), start, x) if dtypes.is_float(x.dtype) else x
    if kind == "max_number":
        return lax.reduce(numbers, start, lax.max, axes)
    if not x.size:
        return jnp.zeros(x.shape[: axes[0]] + x.shape[axes[0] + 1 :], np.int32)
    return (lax.argmax if kind == "argmax" else lax.argmin)(numbers, axes[0], np.int32)


def pool(x: Array, *, kind: str, window: Ints, strides: Ints) -> Array:
    """A `reduce` over the taps of `windows`, which devices have kernels for."""
    if kind == "max_number":
        x, kind = jnp.where(x != x, np.array(identity(kind, x.dtype), x.dtype), x), "max"
    start, ones = np.array(identity(kind, x.dtype), x.dtype), (1,) * (x.ndim - 1 - len(window))
    extents, steps = (1, *window, *ones), (1, *strides, *ones)
    pooled: Array = lax.reduce_window(x, start, _COMBINE[kind], extents, steps, "VALID")
    return pooled


def _argsort(x: Array, *, count: int) -> Array:
    positions = lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1)
    return lax.sort((lax.stop_gradient(x), positions), is_stable=True, num_keys=1)[1][..., :count]


def _fourier(x: Array, *, kind: str, axes: Ints, length: int) -> Array:
    if kind == "from_real":
        x, axes = jnp.fft.rfft(x, axis=axes[-1]), axes[:-1]
    for axis in axes[:-1] if kind == "to_real" else axes:
        x = (jnp.fft.fft if kind in ("forward", "from_real") else jnp.fft.ifft)(x, axis=axis)
    return jnp.fft.irfft(x, length, axes[-1]) if kind == "to_real" else x


def _precision() -> lax.Precision | None:
    """Left alone, a GPU multiplies float32 with ten bits of mantissa."""
    options: Any = jax.config
    return None if options.jax_default_matmul_precision else lax.Precision.HIGHEST


def _dot(a: Array, b: Array, *, batch: int, contract: int) -> Array:
    contracted = range(a.ndim - contract, a.ndim), range(batch, batch + contract)
    return lax.dot_general(a, b, (contracted, (range(batch), range(batch))), _precision())


def _conv(x: Array, filters: Array, *, strides: Ints, dilations: Ints, groups: int) -> Array:
    rank, window = len(strides), filters.shape[:-2]
    if dtypes.is_float(x.dtype) and filters.size and 1 <= rank <= 3:
        layout = (0, rank + 1, *range(1, rank + 1))
        axes = lax.ConvDimensionNumbers(layout, (rank + 1, rank, *range(rank)), layout)
        return lax.conv_general_dilated(
            x, filters, strides, "VALID", None, dilations, axes, groups, precision=_precision()
        )
    # A GPU has no convolution for these.
    patches = _windows(x, window=window, strides=strides, dilations=dilations)
    leading, taps, inputs = patches.shape[: 1 + rank], math.prod(window), filters.shape[-2]
    pixels = patches.reshape(*leading, taps, groups, inputs)
    weights = filters.reshape(taps, inputs, groups, filters.shape[-1] // groups)
    grouped = jnp.einsum("...tgi,tigo->...go", pixels, weights, precision=_precision())
    return grouped.reshape(*leading, filters.shape[-1])


RULES: dict[str, Callable[..., Any]] = {
    "size": lambda *, size, dtype: jnp.asarray(np.array(size, np.int64).astype(dtype)),
    "iota": lambda *, size, dtype: lax.iota(np.int32, size).astype(dtype),
    "broadcast": _broadcast,
    "stretch": lambda x, *, shape: jnp.broadcast_to(x, shape),
    "reshape": lambda x, *, shape: lax.reshape(x, shape),
    "transpose": lambda x, *, order: lax.transpose(x, order),
    "slice": _slice,
    "windows": _windows,
    "pad": lambda x, fill, *, low, high, interior: lax.pad(x, fill, [*zip(low, high, interior)]),
    "concat": lambda *parts, axis: lax.concatenate(parts, axis),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": _scatter,
    "reduce": _reduce,
    "cumulative": lambda x, *, kind, axis: _RUNNING[kind](x, axis),
    "argsort": _argsort,
    "nonzero": lambda x: jnp.flatnonzero(x, size=x.size, fill_value=0).astype(jnp.int32),
    "fourier": _fourier,
    "dot": _dot,
    "conv": _conv,
}
