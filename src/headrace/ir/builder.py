"""A NumPy-like way to write primitives: what op lowerings and passes use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir import complex_math, primitives, sizes
from headrace.ir.core import SIZE_LIMIT, Operand, Value
from headrace.ir.shaping import (
    ShapingBuilder,
    as_shape,
    has_empty_axis,
    normalize_axis,
    require_same_dtype,
)
from headrace.ir.sizes import Size

_ON_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def _unary(op: str) -> Callable[[Builder, Value], Value]:
    return lambda b, x: b.elementwise(op, x)


def _binary(op: str) -> Callable[[Builder, Operand, Operand], Value]:
    return lambda b, x, y: b.elementwise(op, x, y)


class Builder(ShapingBuilder):
    """Half types are computed in float32 and rounded back; complex ones by their parts."""

    abs, sqrt, popcount = _unary("abs"), _unary("sqrt"), _unary("popcount")
    floor, ceil, round = _unary("floor"), _unary("ceil"), _unary("round")
    exp, expm1, log, log1p = _unary("exp"), _unary("expm1"), _unary("log"), _unary("log1p")
    logistic, tanh, erf, erfc = _unary("logistic"), _unary("tanh"), _unary("erf"), _unary("erfc")
    sin, cos, tan, atan2 = _unary("sin"), _unary("cos"), _unary("tan"), _binary("atan2")
    maximum, minimum, pow, rem = _binary("max"), _binary("min"), _binary("pow"), _binary("rem")
    equal, not_equal = _binary("eq"), _binary("ne")

    def _unify(self, operands: Sequence[Operand]) -> list[Value]:
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        values = [self.operand(x, dtype) for x in operands]
        require_same_dtype(*values)
        return values

    def elementwise(self, op: str, *operands: Operand) -> Value:
        """One of the arithmetic primitives."""
        values = self._unify(operands)
        dtype = values[0].dtype
        if dtypes.is_complex(dtype) and op in complex_math.RULES:
            return complex_math.RULES[op](self, *values)
        if dtypes.is_half(dtype):
            result = self.elementwise(op, *map(self.widen, values))
            return result if op in primitives.COMPARISONS else self.convert(result, dtype)
        if dtype == dtypes.BOOL:
            op = _ON_BOOL.get(op, op)
        if not _is_defined(op, dtype):
            raise InvalidArgumentError(f"{op} is not defined for {dtypes.name(dtype)}")
        return self.emit(op, self.broadcast(*values))

    def select(self, condition: Value, x: Operand, y: Operand) -> Value:
        """At least one of `x` and `y` is a Value."""
        if condition.dtype != dtypes.BOOL:
            raise InvalidArgumentError(f"the condition is {dtypes.name(condition.dtype)}, not bool")
        return self.emit("select", self.broadcast(condition, *self._unify([x, y])))

    def clip(self, x: Value, low: Operand, high: Operand) -> Value:
        return self.minimum(self.maximum(x, low), high)

    def is_nan(self, x: Value) -> Value:
        return self.not_equal(x, x)

    def widen(self, x: Value) -> Value:
        """float32 for a half type, so that a formula is rounded only once."""
        return self.convert(x, dtypes.FLOAT32) if dtypes.is_half(x.dtype) else x

    def convert(self, x: Value, dtype: DType) -> Value:
        """C's conversion. A float beyond int32 or int64 gives that type's lowest value."""
        if x.dtype == dtype:
            return x
        if dtypes.STRING in (x.dtype, dtype):
            names = f"{dtypes.name(x.dtype)} to {dtypes.name(dtype)}"
            raise InvalidArgumentError(f"cannot convert {names}")
        if dtypes.is_complex(dtype):
            part = dtypes.real_part(dtype)
            return self.complex(*(self.convert(p, part) for p in (self.real(x), self.imag(x))))
        if dtype == dtypes.BOOL:
            return self.not_equal(x, 0)
        if dtypes.is_complex(x.dtype):
            return self.convert(self.real(x), dtype)
        if (dtypes.is_half(x.dtype) or dtypes.is_half(dtype)) and dtype != dtypes.FLOAT32:
            x = self.convert(x, dtypes.FLOAT32)
        return self.emit("convert", [x], dtype=dtype)

    def bitcast(self, x: Value, dtype: DType) -> Value:
        """The same bits, as a type of the same width."""
        if x.dtype.itemsize != dtype.itemsize or dtypes.BOOL in (x.dtype, dtype):
            names = f"{dtypes.name(x.dtype)} as {dtypes.name(dtype)}"
            raise InvalidArgumentError(f"cannot reinterpret {names}")
        return self.emit("bitcast", [x], dtype=dtype)

    def complex(self, real: Operand, imaginary: Operand) -> Value:
        return self.emit("complex", self.broadcast(*self._unify([real, imaginary])))

    def real(self, x: Value) -> Value:
        return self.emit("real", [x]) if dtypes.is_complex(x.dtype) else x

    def imag(self, x: Value) -> Value:
        return (
            self.emit("imag", [x]) if dtypes.is_complex(x.dtype) else self.zeros(x.shape, x.dtype)
        )

    def conj(self, x: Value) -> Value:
        return self.complex(self.real(x), -self.imag(x)) if dtypes.is_complex(x.dtype) else x

    def _linear(self, x: Value, kind: str, build: Callable[[Value], Value]) -> Value:
        """Apply a combining primitive to a type that it does not take itself."""
        if dtypes.is_complex(x.dtype) and kind == "add":
            return self.complex(build(self.real(x)), build(self.imag(x)))
        if dtypes.is_complex(x.dtype) or x.dtype == dtypes.STRING:
            raise InvalidArgumentError(f"cannot combine {dtypes.name(x.dtype)} by {kind}")
        result = build(self.widen(x))
        return result if kind in primitives.ARG_REDUCTIONS else self.convert(result, x.dtype)

    def reduce(
        self, kind: str, x: Value, axes: Iterable[Size] | None = None, keep_dims: bool = False
    ) -> Value:
        """One of `primitives.REDUCTIONS`, by default over all axes.

        `max` and `min` pass a NaN on. `max_number` skips it, as do `argmax` and `argmin`, which
        take one axis and give the first best index as an int32.
        """
        chosen = range(x.rank) if axes is None else {normalize_axis(a, x.rank) for a in axes}
        over = tuple(sorted(chosen))
        if x.dtype == dtypes.BOOL and kind in primitives.ARG_REDUCTIONS:
            x = self.convert(x, dtypes.UINT8)
        kind = _ON_BOOL.get(kind, kind) if x.dtype == dtypes.BOOL else kind
        result = self._linear(x, kind, lambda x: self.emit("reduce", [x], kind=kind, axes=over))
        if keep_dims:
            shape = tuple(1 if axis in over else size for axis, size in enumerate(x.shape))
            return self.emit("reshape", [result], shape=shape)
        return result

    def sum(self, x: Value, axes: Iterable[Size] | None = None, keep_dims: bool = False) -> Value:
        return self.reduce("add", x, axes, keep_dims)

    def all(self, x: Value) -> Value:
        return self.reduce("and", x)

    def cumulative(self, kind: str, x: Value, axis: int) -> Value:
        """The running `add`, `mul`, `max` or `min`, each element included."""
        axis = normalize_axis(axis, x.rank)
        return self._linear(x, kind, lambda x: self.emit("cumulative", [x], kind=kind, axis=axis))

    def argsort(self, x: Value, count: Size | None = None) -> Value:
        """Where the `count` least elements of each row are, in order: stable, NaN last, int32."""
        count = x.shape[-1] if count is None else as_shape([count])[0]
        if not 0 <= count <= x.shape[-1]:
            raise InvalidArgumentError(f"cannot take {count} of {x.shape[-1]} elements")
        keys = self.convert(x, dtypes.UINT8) if x.dtype == dtypes.BOOL else self.widen(x)
        return self.emit("argsort", [keys], count=count)

    def nonzero(self, mask: Value) -> Value:
        """The int32 positions of the true elements in the flattened mask."""
        flat = self.emit("reshape", [mask], shape=(mask.size,))
        most = min(sizes.high(mask.size), SIZE_LIMIT - 1)
        found = self.sum(self.convert(flat, dtypes.INT32))
        count = self.as_size(found, high=most, hint=-(-sizes.hint(mask.size) // 4))
        positions = self.emit("nonzero", [flat])
        return self.emit("slice", [positions], starts=(0,), shape=(count,), steps=(1,))

    def fourier(self, kind: str, x: Value, axes: Sequence[int], length: int = 0) -> Value:
        """The transform "forward", "backward" (scaled), "from_real" or "to_real", along axes of
        fixed sizes above 0. Real ones halve the last of `axes`; "to_real" makes it `length` long.
        """
        return self.emit("fourier", [x], kind=kind, axes=tuple(axes), length=length)

    def scatter(
        self, kind: str, x: Value, updates: Value, *indices: Value, in_range: bool = False
    ) -> Value:
        """`x` after `x[i, j, ...] = updates`, in order, where `kind` is "set"; or combined by
        `add`, `mul`, `max` or `min`. The updates broadcast. Indices out of range are dropped.
        `in_range` is as for `gather`.
        """
        require_same_dtype(x, updates)
        if len(indices) > x.rank:
            raise InvalidArgumentError(f"too many indices for shape {list(x.shape)}")
        at = self.broadcast(*indices)
        updates = self.broadcast_to(updates, (*at[0].shape, *x.shape[len(at) :]))
        if has_empty_axis(x, at, in_range):
            return x
        if kind == "add" and dtypes.is_complex(x.dtype):
            parts = (self.real, self.imag)
            return self.complex(
                *(self.scatter(kind, p(x), p(updates), *at, in_range=in_range) for p in parts)
            )
        if kind == "set":
            return self.emit("scatter", [x, updates, *at], kind=kind)
        kind = _ON_BOOL[kind] if x.dtype == dtypes.BOOL else kind
        wide = self.widen(updates)
        return self._linear(x, kind, lambda x: self.emit("scatter", [x, wide, *at], kind=kind))

    def _bilinear(self, x: Value, y: Value, build: Callable[[Value, Value], Value]) -> Value:
        require_same_dtype(x, y)
        if dtypes.is_complex(x.dtype):
            a, b, c, d = self.real(x), self.imag(x), self.real(y), self.imag(y)
            return self.complex(build(a, c) - build(b, d), build(a, d) + build(b, c))
        return self.convert(build(self.widen(x), self.widen(y)), x.dtype)

    def dot(self, a: Value, b: Value, batch: int = 0, contract: int = 1) -> Value:
        """[*batch, *rows, *contracted] by [*batch, *contracted, *columns]."""
        if (
            min(a.rank, b.rank) < batch + contract
            or a.shape[:batch] != b.shape[:batch]
            or a.shape[a.rank - contract :] != b.shape[batch : batch + contract]
        ):
            shapes = f"{list(a.shape)} and {list(b.shape)}"
            raise InvalidArgumentError(f"cannot multiply matrices of shapes {shapes}")
        return self._bilinear(
            a, b, lambda a, b: self.emit("dot", [a, b], batch=batch, contract=contract)
        )

    def matmul(self, a: Value, b: Value) -> Value:
        """NumPy's `matmul`, on operands of rank 2 or more."""
        if min(a.rank, b.rank) < 2:
            raise InvalidArgumentError(f"shapes {list(a.shape)}, {list(b.shape)} are not matrices")
        if all(sizes.same(size, 1) for size in b.shape[:-2]):
            a = self.emit("reshape", [a], shape=(1,) * (b.rank - a.rank) + a.shape)
            return self.dot(a, self.emit("reshape", [b], shape=b.shape[-2:]))
        batch = self.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (self.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
        return self.dot(a, b, batch=len(batch))

    def conv(
        self,
        x: Value,
        filters: Value,
        strides: Sequence[int],
        dilations: Sequence[int],
    ) -> Value:
        """[n, *spatial, channels] by [*window, channels / groups, outputs], with no padding."""
        problem = f"filters of shape {list(filters.shape)} do not fit input {list(x.shape)}"
        if not x.rank == filters.rank == len(strides) + 2 == len(dilations) + 2:
            raise InvalidArgumentError(problem)
        if min((*strides, *dilations), default=1) < 1:
            raise InvalidArgumentError("strides and dilations must be positive")
        channels, inputs = x.shape[-1], filters.shape[-2]
        groups = 1 if channels == inputs else int(channels // inputs) if inputs > 0 else 0
        if groups < 1 or groups * inputs != channels or filters.shape[-1] % groups != 0:
            raise InvalidArgumentError(problem)
        steps = {"strides": as_shape(strides), "dilations": as_shape(dilations)}
        return self._bilinear(
            x, filters, lambda x, w: self.emit("conv", [x, w], **steps, groups=groups)
        )


def _is_defined(op: str, dtype: DType) -> bool:
    if dtype == dtypes.STRING:
        return op in primitives.COMPARISONS or op == "add"
    if dtype == dtypes.BOOL:
        return op in primitives.BITWISE or op in ("eq", "ne")
    if dtypes.is_integer(dtype):
        return op not in primitives.FLOAT_ONLY
    return dtypes.is_float(dtype) and op not in primitives.INTEGER_ONLY | primitives.BITWISE
