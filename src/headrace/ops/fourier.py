"""FFT, IFFT, RFFT and IRFFT, over the last one to three axes or over any."""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.shaping import normalize_axis
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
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
        size = x.shape[axis]
        if size >= length:
            continue
        if not b.node_op.endswith("ND") and size != 0:
            problem = f"at least {length} elements, but has {size}"
            raise InvalidArgumentError(f"axis {axis} of the input must have {problem}")
        high[axis] = length - size
    # The slice comes last, so that the lengths are ints whatever the sizes were.
    shape = tuple(lengths.get(axis, size) for axis, size in enumerate(x.shape))
    padded, zeros = b.pad(x, [0] * x.rank, high), (0,) * x.rank
    return b.emit("slice", [padded], starts=zeros, shape=shape, steps=(1,) * x.rank)


@lowering(*_forms("FFT"), *_forms("IFFT"))
def fft(b: OpBuilder, x: Value, lengths: Value | None = None, axes: Value | None = None) -> Value:
    plan = _plan(b, x, lengths, axes)
    x = _fitted(b, x, plan)
    if not all(plan.values()):
        return x
    return b.fourier("forward" if b.node_op.startswith("FFT") else "backward", x, list(plan))


@lowering(*_forms("RFFT"), validate=_check_types)
def rfft(
    b: OpBuilder, x: Value, lengths: Value, axes: Value | None = None, *, Tcomplex: DType
) -> Value:
    plan = _plan(b, x, lengths, axes)
    x, (*_, last) = _fitted(b, x, plan), plan
    if not all(plan.values()):
        half = plan[last] and plan[last] // 2 + 1
        return b.zeros((*x.shape[:last], half, *x.shape[last + 1 :]), Tcomplex)
    return b.fourier("from_real", x, list(plan))


@lowering(*_forms("IRFFT"), validate=_check_types)
def irfft(
    b: OpBuilder, x: Value, lengths: Value, axes: Value | None = None, *, Treal: DType
) -> Value:
    plan = _plan(b, x, lengths, axes)
    *_, last = plan
    x = _fitted(b, x, plan | {last: plan[last] // 2 + 1})
    if not all(plan.values()):
        return b.zeros([plan.get(axis, size) for axis, size in enumerate(x.shape)], Treal)
    return b.fourier("to_real", x, list(plan), plan[last])
