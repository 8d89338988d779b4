"""FFT, IFFT, RFFT and IRFFT, over the last one to three axes or over any."""

from __future__ import annotations

import math
from collections.abc import Sequence

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.shaping import normalize_axis
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.ops.fourier import dft
from headrace.ops.fourier.dft import BACKWARD, FORWARD, Parts
from headrace.ops.registry import lowering


def _forms(op: str) -> tuple[str, ...]:
    return op, f"{op}2D", f"{op}3D", f"{op}ND"


def _check_types(*, Treal: DType, Tcomplex: DType) -> None:
    if dtypes.real_part(Tcomplex) != Treal:
        raise InvalidArgumentError(f"{Treal} and {Tcomplex} differ in precision")


def _plan(b: OpBuilder, x: Value, lengths: Value | None, axes: Value | None) -> dict[int, int]:
    """The length of the transform along each of its axes. A real one halves the last of them."""
    if axes is None:
        count = {"2D": 2, "3D": 3}.get(b.node_op[-2:], 1)
        if x.rank < count:
            raise InvalidArgumentError(f"the input must have rank {count} or more, but is {x}")
        over = list(range(x.rank - count, x.rank))
    else:
        over = [normalize_axis(axis, x.rank) for axis in b.integers(axes)]
        if not over or len(set(over)) < len(over):
            raise InvalidArgumentError(f"the axes must be distinct, and not none, but are {over}")
    if lengths is None:
        return {axis: int(x.shape[axis]) for axis in over}
    wanted = b.integers(lengths)
    if lengths.shape != (len(over),) or min(wanted) < 0:
        raise InvalidArgumentError(f"fft_length must be {len(over)} sizes, but is {wanted}")
    return dict(zip(over, wanted))


def _fitted(b: OpBuilder, x: Value, lengths: dict[int, int]) -> Value:
    """`x` cut to these lengths. Only the forms with `axes` pad it, or else an empty axis."""
    high: list[Size] = [0] * x.rank
    for axis, length in lengths.items():
        if x.shape[axis] >= length:
            x = b.slice_axis(x, axis, 0, length)
        elif b.node_op.endswith("ND") or x.shape[axis] == 0:
            high[axis] = length - x.shape[axis]
        else:
            sizes = f"at least {length} elements, but has {x.shape[axis]}"
            raise InvalidArgumentError(f"axis {axis} of the input must have {sizes}")
    return b.pad(x, [0] * x.rank, high)


def _parts(b: OpBuilder, x: Value) -> Parts:
    return Parts(b.real(x), b.imag(x))


def _moved(b: OpBuilder, x: Parts, source: int, destination: int) -> Parts:
    return x.each(lambda part: b.move_axis(part, source, destination))


def _along(b: OpBuilder, x: Parts, axes: Sequence[int], sign: int) -> Parts:
    for axis in reversed(axes):
        x = _moved(b, dft.transform(b, _moved(b, x, axis, -1), sign), -1, axis)
    return x


@lowering(*_forms("FFT"), *_forms("IFFT"))
def fft(b: OpBuilder, x: Value, lengths: Value | None = None, axes: Value | None = None) -> Value:
    plan = _plan(b, x, lengths, axes)
    x, count = _fitted(b, x, plan), math.prod(plan.values())
    if not count:
        return x
    if b.node_op.startswith("FFT"):
        return b.complex(*_along(b, _parts(b, x), list(plan), FORWARD))
    result = _along(b, _parts(b, x), list(plan), BACKWARD)
    return b.complex(*result.each(lambda part: part * (1 / count)))


@lowering(*_forms("RFFT"), validate=_check_types)
def rfft(
    b: OpBuilder, x: Value, lengths: Value, axes: Value | None = None, *, Tcomplex: DType
) -> Value:
    plan = _plan(b, x, lengths, axes)
    x, (*others, last) = _fitted(b, x, plan), plan
    if not all(plan.values()):
        half = plan[last] and plan[last] // 2 + 1
        return b.zeros((*x.shape[:last], half, *x.shape[last + 1 :]), Tcomplex)
    terms = _moved(b, dft.from_real(b, b.move_axis(x, last, -1)), -1, last)
    return b.complex(*_along(b, terms, others, FORWARD))


@lowering(*_forms("IRFFT"), validate=_check_types)
def irfft(
    b: OpBuilder, x: Value, lengths: Value, axes: Value | None = None, *, Treal: DType
) -> Value:
    plan = _plan(b, x, lengths, axes)
    (*others, last), count = plan, math.prod(plan.values())
    x = _fitted(b, x, plan | {last: plan[last] // 2 + 1})
    if not count:
        return b.zeros([plan.get(axis, size) for axis, size in enumerate(x.shape)], Treal)
    terms = _moved(b, _along(b, _parts(b, x), others, BACKWARD), last, -1)
    return b.move_axis(dft.to_real(b, terms, plan[last]), -1, last) * (1 / count)
