"""The closed set of primitives, and the type that each one gives.

No primitive but `check` can fail: indices are clamped or dropped, and integer division by zero
gives zero. So a pure primitive may run early or needlessly, and never leaves its buffers. The
exception is one on run-time sizes, which stays behind the checks that make its shapes fit.
Arithmetic is on float32, float64, integers and bool; the builder expresses half and complex
arithmetic in those. docs/architecture.md describes each primitive.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from headrace import dtypes
from headrace.dtypes import DType
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size

FLUSHED_FIRST = frozenset({"expm1", "log1p", "sin", "tan", "pow", "atan2"})
"""Their algorithms test a number's bits or hand it back, so a subnormal is first made a zero."""
TRANSCENDENTAL = frozenset(
    {"exp", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc"}
    | {"sin", "cos", "tan", "atan2", "pow"}
)
FLOAT_ONLY = TRANSCENDENTAL | {"sqrt", "floor", "ceil", "round"}
INTEGER_ONLY = frozenset({"floordiv", "mod", "shift_left", "shift_right", "popcount"})
BITWISE = frozenset({"and", "or", "xor", "not"})
COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
ARITHMETIC = (
    FLOAT_ONLY
    | INTEGER_ONLY
    | BITWISE
    | COMPARISONS
    | {"add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max"}
)
ELEMENTWISE = ARITHMETIC | {"select", "convert", "bitcast", "complex", "real", "imag"}

VIEWS = frozenset(
    {"broadcast", "stretch", "reshape", "transpose", "slice", "windows", "dynamic_slice"}
)
"""Each element of the result is an element of the first operand, found by index arithmetic."""

UPDATES = frozenset({"dynamic_update_slice", "scatter"})
"""The result is the first operand with a part changed, so they can work in place."""

ARG_REDUCTIONS = frozenset({"argmax", "argmin"})
REDUCTIONS = ARG_REDUCTIONS | {"add", "mul", "max", "min", "and", "or", "max_number"}

Type = tuple[DType, Shape]


def result_type(op: str, operands: Sequence[Value], attrs: dict[str, Any]) -> Type:
    """The dtype and shape that a pure primitive gives."""
    if op in ELEMENTWISE:
        return _elementwise_dtype(op, operands, attrs), operands[0].shape
    return _RULES[op](*operands, **attrs)


def _elementwise_dtype(op: str, operands: Sequence[Value], attrs: dict[str, Any]) -> DType:
    dtype = operands[-1].dtype
    if op in COMPARISONS:
        return dtypes.BOOL
    if op in ("real", "imag"):
        return dtypes.real_part(dtype)
    if op == "complex":
        return _complex_of(dtype)
    result: DType = attrs.get("dtype", dtype)
    return result


def window_counts(shape: Shape, window: Shape, strides: Shape, dilations: Shape) -> Shape:
    """How many windows fit along each axis."""
    return tuple(
        sizes.maximum(sizes.floordiv(size - (extent - 1) * dilation - 1, stride) + 1, 0)
        for size, extent, stride, dilation in zip(shape, window, strides, dilations)
    )


def padded_size(size: Size, low: Size, high: Size, interior: Size) -> Size:
    return low + size + high + (sizes.maximum(size - 1, 0) * interior if interior else 0)


def _windows(x: Value, *, window: Shape, strides: Shape, dilations: Shape) -> Type:
    counts = window_counts(x.shape[1:], window, strides, dilations)
    return x.dtype, (x.shape[0], *counts, *window, *x.shape[1 + len(window) :])


def _conv(x: Value, filters: Value, *, strides: Shape, dilations: Shape, **attrs: Any) -> Type:
    counts = window_counts(x.shape[1:-1], filters.shape[:-2], strides, dilations)
    return attrs.get("dtype", x.dtype), (x.shape[0], *counts, filters.shape[-1])


def _pad(x: Value, fill: Value, *, low: Shape, high: Shape, interior: tuple[int, ...]) -> Type:
    return x.dtype, tuple(map(padded_size, x.shape, low, high, interior))


def _concat(*parts: Value, axis: int) -> Type:
    shape, length = parts[0].shape, sizes.total(part.shape[axis] for part in parts)
    return parts[0].dtype, (*shape[:axis], length, *shape[axis + 1 :])


def _reduce(x: Value, *, kind: str, axes: tuple[int, ...]) -> Type:
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return dtypes.INT32 if kind in ARG_REDUCTIONS else x.dtype, shape


def _mix(x: Value, *, axes: tuple[int, ...], matrices: tuple[Any, ...]) -> Type:
    lengths = {axis: len(matrix) for axis, matrix in zip(axes, matrices)}
    return x.dtype, tuple(lengths.get(axis, size) for axis, size in enumerate(x.shape))


def _fourier(x: Value, *, kind: str, axes: tuple[int, ...], length: int) -> Type:
    before, (size, *after) = x.shape[: axes[-1]], x.shape[axes[-1] :]
    if kind == "from_real":
        return _complex_of(x.dtype), (*before, size // 2 + 1, *after)
    if kind == "to_real":
        return dtypes.real_part(x.dtype), (*before, length, *after)
    return x.dtype, x.shape


def _complex_of(part: DType) -> DType:
    return dtypes.COMPLEX64 if part == dtypes.FLOAT32 else dtypes.COMPLEX128


def _dot(a: Value, b: Value, *, batch: int, contract: int, dtype: DType | None = None) -> Type:
    """`dtype` is that of the sums, where the operands are narrower. A `conv` may have it too."""
    shape = (*a.shape[: a.rank - contract], *b.shape[batch + contract :])
    return a.dtype if dtype is None else dtype, shape


_RULES: dict[str, Callable[..., Type]] = {
    "constant": lambda *, value: (value.dtype, value.shape),
    "size": lambda *, size, dtype: (dtype, ()),
    "iota": lambda *, size, dtype: (dtype, (size,)),
    "broadcast": lambda x, *, shape, axes: (x.dtype, shape),
    "stretch": lambda x, *, shape: (x.dtype, shape),
    "reshape": lambda x, *, shape: (x.dtype, shape),
    "transpose": lambda x, *, order: (x.dtype, tuple(x.shape[axis] for axis in order)),
    "slice": lambda x, *, starts, shape, steps: (x.dtype, shape),
    "windows": _windows,
    "pad": _pad,
    "concat": _concat,
    "dynamic_slice": lambda x, *starts, shape: (x.dtype, shape),
    "dynamic_update_slice": lambda x, update, *starts: (x.dtype, x.shape),
    "gather": lambda x, *indices: (x.dtype, (*indices[0].shape, *x.shape[len(indices) :])),
    "scatter": lambda x, updates, *indices, kind: (x.dtype, x.shape),
    "reduce": _reduce,
    "cumulative": lambda x, *, kind, axis: (x.dtype, x.shape),
    "argsort": lambda x, *, count: (dtypes.INT32, (*x.shape[:-1], count)),
    "nonzero": lambda x: (dtypes.INT32, x.shape),
    "dot": _dot,
    "conv": _conv,
    "fourier": _fourier,
    "mix": _mix,
    "copy": lambda x: (x.dtype, x.shape),
    "with_gradient": lambda x, *sources, refusal: (x.dtype, x.shape),
}

PURE = ELEMENTWISE | _RULES.keys()
