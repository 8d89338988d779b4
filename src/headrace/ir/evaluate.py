"""What each pure primitive computes, in NumPy: for constant folding and the reference back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.ir import primitives

Ints = tuple[int, ...]

_BLOCK = 1024  # terms of a product; some BLAS kernels add all that they get in one long chain


def evaluate(op: str, operands: Sequence[Array], attrs: dict[str, Any]) -> Array:
    """The caller flushes subnormals and silences NumPy's warnings. The result may be a view."""
    if op in primitives.FLUSHED_FIRST:
        operands = [x * 1 for x in operands]
    result = _RULES[op](*operands, **attrs)
    if isinstance(result, np.ndarray):
        return result
    return np.asarray(result, None if isinstance(result, np.generic) else object)


def identity(kind: str, dtype: DType) -> Any:
    """The result of reducing nothing."""
    if kind in ("max", "max_number", "argmax"):
        return dtypes.lowest(dtype)
    if kind in ("min", "argmin"):
        return dtypes.highest(dtype)
    if kind == "and":
        return np.invert(np.zeros((), dtype)).item()
    return kind == "mul"


def _guarded(divide: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
    return lambda a, b: np.where(b == 0, a.dtype.type(0), divide(a, np.where(b == 0, 1, b)))


def _div(a: Array, b: Array) -> Any:
    if dtypes.is_integer(a.dtype):
        return _guarded(lambda a, b: (a - np.fmod(a, b)) // b)(a, b)
    return a / b


def _through_libm(function: Callable[[float], float]) -> Callable[[Array], Array]:
    each = np.frompyfunc(function, 1, 1)
    return lambda x: np.asarray(each(x), x.dtype)


def _logistic(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _convert(x: Array, *, dtype: DType) -> Array:
    if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype):
        # As x86 does it, through a signed integer whose lowest value stands for "out of range".
        wide = dtypes.INT64 if dtype.itemsize == 8 or dtype == dtypes.UINT32 else dtypes.INT32
        limit = 2.0 ** (8 * wide.itemsize - 1)
        result = np.where(np.abs(x) < limit, x, -limit).astype(wide).astype(dtype)
        if dtype == dtypes.UINT64:
            return np.where((x >= limit) & (x < 2 * limit), x.astype(dtype), result)
        return result
    return x.astype(dtype)


def _complex(real: Array, imaginary: Array) -> Array:
    result = np.empty(real.shape, np.result_type(real.dtype, np.complex64))
    result.real, result.imag = real, imaginary
    return result


def _shift_count(count: Array) -> Any:
    return count & (8 * count.dtype.itemsize - 1)


def _popcount(x: Array) -> Any:
    return np.bitwise_count(x.view(f"u{x.dtype.itemsize}")).astype(x.dtype)


def _broadcast(x: Array, *, shape: Ints, axes: Ints) -> Array:
    aligned = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    return np.broadcast_to(x.reshape(aligned), shape)


def _at(x: Array, key: Iterable[Any]) -> Array:
    """Indexing that gives an array, also of rank 0."""
    whole: Any = (*key, ...)
    part: Array = x[whole]
    return part


def _slice(x: Array, *, starts: Ints, shape: Ints, steps: Ints) -> Array:
    tails = _at(x, (slice(start, None, step) for start, step in zip(starts, steps)))
    return _at(tails, map(slice, shape))


def _windows(x: Array, *, window: Ints, strides: Ints, dilations: Ints) -> Array:
    counts: Any = primitives.window_counts(x.shape[1:], window, strides, dilations)
    rest, spatial = 1 + len(window), x.strides[1:]
    between = (a * b for a, b in zip(spatial, strides))
    within = (a * b for a, b in zip(spatial, dilations))
    return np.lib.stride_tricks.as_strided(
        x,
        (x.shape[0], *counts, *window, *x.shape[rest:]),
        (x.strides[0], *between, *within, *x.strides[rest:]),
        writeable=False,
    )


def _pad(x: Array, fill: Array, *, low: Ints, high: Ints, interior: Ints) -> Array:
    shape: Any = tuple(map(primitives.padded_size, x.shape, low, high, interior))
    result = np.full(shape, fill, x.dtype)
    inside = (slice(a, n - b, gap + 1) for a, n, b, gap in zip(low, shape, high, interior))
    _at(result, inside)[...] = x
    return result


def _region(whole: Ints, part: Ints, starts: Sequence[Array]) -> tuple[Any, ...]:
    clamped = (max(0, min(int(at), n - size)) for at, n, size in zip(starts, whole, part))
    return (*(slice(at, at + size) for at, size in zip(clamped, part)), ...)


def update_slice_in_place(x: Array, update: Array, *starts: Array) -> Array:
    x[_region(x.shape, update.shape, starts)] = update
    return x


def _gather(x: Array, *indices: Array) -> Array:
    if 0 in x.shape[: len(indices)]:
        return dtypes.zeros(indices[0].shape + x.shape[len(indices) :], x.dtype)
    if len(indices) == 1 and indices[0].ndim and x.flags.c_contiguous:
        return x.take(indices[0].astype(np.intp, copy=False), 0, mode="clip")
    clamped = (np.clip(at.astype(np.int64), 0, n - 1) for at, n in zip(indices, x.shape))
    return _at(x, clamped)


_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "max_number": np.fmax,
    "div": np.divide,
}


def scatter_in_place(x: Array, updates: Array, *indices: Array, kind: str) -> Array:
    flat = [at.astype(np.int64).ravel() for at in indices]
    valid = np.logical_and.reduce([(at >= 0) & (at < n) for at, n in zip(flat, x.shape)])
    where = tuple(at[valid] for at in flat)
    rows = updates.reshape(len(valid), *x.shape[len(indices) :])[valid]
    if kind == "set":
        x[where] = rows
    else:
        _COMBINE[kind].at(x, where, rows)
    return x


def _for_sums(dtype: DType) -> DType:
    return dtypes.FLOAT64 if dtypes.is_float(dtype) else dtype


def _reduce(x: Array, *, kind: str, axes: Ints) -> Any:
    start = identity(kind, x.dtype)
    if kind in primitives.ARG_REDUCTIONS:
        if x.shape[axes[0]] == 0:
            return np.zeros(x.shape[: axes[0]] + x.shape[axes[0] + 1 :], np.int32)
        numbers = np.where(np.isnan(x), start, x) if dtypes.is_float(x.dtype) else x
        return getattr(numbers, kind)(axes[0]).astype(np.int32)
    # NumPy sums pairwise only along the innermost axis; float64 is accurate along any.
    wide = _for_sums(x.dtype) if kind == "add" else x.dtype
    return _COMBINE[kind].reduce(x, axes, wide, initial=start).astype(x.dtype)


def _argsort(x: Array, *, count: int) -> Array:
    return np.argsort(x, kind="stable")[..., :count].astype(np.int32)


def _nonzero(x: Array) -> Array:
    found, positions = np.flatnonzero(x), np.zeros(x.shape, np.int32)
    positions[: len(found)] = found
    return positions


def _mix(x: Array, *, axes: Ints, matrices: Sequence[Sequence[Sequence[float]]]) -> Array:
    for axis, matrix in zip(axes, matrices):
        parts = np.moveaxis(x, axis, 0)
        mixed = np.zeros((len(matrix), *parts.shape[1:]), x.dtype)
        for i, j in zip(*np.array(matrix).nonzero()):
            mixed[i] += parts[j] if matrix[i][j] == 1 else parts[j] * matrix[i][j]
        x = np.moveaxis(mixed, 0, axis)
    return x


def _fourier(x: Array, *, kind: str, axes: Ints, length: int) -> Array:
    if kind == "from_real":
        return np.fft.rfftn(x, axes=axes)
    if kind == "to_real":
        return np.fft.irfftn(x, [*(x.shape[axis] for axis in axes[:-1]), length], axes)
    return np.fft.fftn(x, axes=axes) if kind == "forward" else np.fft.ifftn(x, axes=axes)


def _dot(a: Array, b: Array, *, batch: int, contract: int) -> Array:
    leading, rows = a.shape[:batch], a.shape[batch : a.ndim - contract]
    depth, columns = math.prod(b.shape[batch : batch + contract]), b.shape[batch + contract :]
    left = a.reshape(*leading, math.prod(rows), depth)
    right = b.reshape(*leading, depth, math.prod(columns))
    product = _matmul(left[..., :_BLOCK], right[..., :_BLOCK, :])
    if depth > _BLOCK:
        total = product.astype(_for_sums(a.dtype))
        for start in range(_BLOCK, depth, _BLOCK):
            total += _matmul(
                left[..., start : start + _BLOCK], right[..., start : start + _BLOCK, :]
            )
        product = total.astype(a.dtype)
    return product.reshape(leading + rows + columns)


def _matmul(left: Array, right: Array) -> Array:
    """BLAS has threads of its own, which keep subnormals. Times one, they are flushed here."""
    product: Array = np.multiply(left, 1, order="C") @ np.multiply(right, 1, order="C")
    product *= 1
    return product


def _conv(x: Array, filters: Array, *, strides: Ints, dilations: Ints, groups: int) -> Array:
    window, (inputs, outputs) = filters.shape[:-2], filters.shape[-2:]
    patches = _windows(x, window=window, strides=strides, dilations=dilations)
    leading = patches.shape[: 1 + len(window)]
    if groups == 1:
        return _dot(patches, filters, batch=0, contract=len(window) + 1)
    result = np.zeros((*leading, groups, outputs // groups), _for_sums(x.dtype))
    for tap in np.ndindex(window):
        pixels = patches[(..., *tap, slice(None))].reshape(*leading, groups, inputs)
        weights = filters[tap].reshape(inputs, groups, outputs // groups)
        result += np.einsum("...gi,igo->...go", pixels, weights)
    return result.astype(x.dtype).reshape(*leading, outputs)


def _summed_in(product: Callable[..., Array]) -> Callable[..., Array]:
    def rule(*operands: Array, dtype: DType | None = None, **attrs: Any) -> Array:
        return product(*(x if dtype is None else x.astype(dtype) for x in operands), **attrs)

    return rule


_RULES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _div,
    "rem": np.fmod,
    "floordiv": _guarded(np.floor_divide),
    "mod": _guarded(np.mod),
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": _logistic,
    "tanh": np.tanh,
    "erf": _through_libm(math.erf),
    "erfc": _through_libm(math.erfc),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "atan2": np.arctan2,
    # NumPy takes a square root for a broadcast exponent of 0.5, which is wrong at -0 and -inf.
    "pow": lambda x, y: np.power(x.ravel(), y.flatten()).reshape(x.shape),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": lambda x, count: x << _shift_count(count),
    "shift_right": lambda x, count: x >> _shift_count(count),
    "popcount": _popcount,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": np.where,
    "convert": _convert,
    "bitcast": lambda x, *, dtype: x.view(dtype),
    "complex": _complex,
    "real": np.real,
    "imag": np.imag,
    "constant": lambda *, value: value,
    "size": lambda *, size, dtype: np.array(size, np.int64).astype(dtype),
    "iota": lambda *, size, dtype: np.arange(size).astype(dtype),
    "broadcast": _broadcast,
    "stretch": lambda x, *, shape: np.broadcast_to(x, shape),
    "reshape": lambda x, *, shape: x.reshape(shape),
    "transpose": lambda x, *, order: x.transpose(order),
    "slice": _slice,
    "windows": _windows,
    "pad": _pad,
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "dynamic_slice": lambda x, *starts, shape: x[_region(x.shape, shape, starts)].copy(),
    "dynamic_update_slice": lambda x, *rest: update_slice_in_place(x.copy(), *rest),
    "gather": _gather,
    "scatter": lambda x, *rest, kind: scatter_in_place(x.copy(), *rest, kind=kind),
    "reduce": _reduce,
    "cumulative": lambda x, *, kind, axis: _COMBINE[kind].accumulate(x, axis, x.dtype),
    "argsort": _argsort,
    "nonzero": _nonzero,
    "dot": _summed_in(_dot),
    "conv": _summed_in(_conv),
    "fourier": _fourier,
    "mix": _mix,
    "copy": lambda x: np.array(x, order="C"),
    "with_gradient": lambda x, *sources, refusal: x,
}
