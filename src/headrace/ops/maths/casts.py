"""From one element type to another: by value, by bits, and between real and complex."""

from __future__ import annotations

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.ir.core import Value
from headrace.ir.real_math import signed_bits
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering

_DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def _drop_digits(b: OpBuilder, x: Value, count: int) -> Value:
    if dtypes.is_complex(x.dtype):
        return b.complex(_drop_digits(b, b.real(x), count), _drop_digits(b, b.imag(x), count))
    return b.select(b.is_nan(x), x, b.bitcast(signed_bits(b, x) & (-1 << count), x.dtype))


def _digits_truncated(source: DType, target: DType) -> int:
    have, keep = (_DIGITS.get(dtypes.real_part(dtype).name, 0) for dtype in (source, target))
    if target.name == "bfloat16" and source != dtypes.FLOAT32:
        return 0  # TensorFlow rounds these whatever the attr says
    return max(have - keep, 0) if keep else 0


@lowering("Cast")
def cast(b: OpBuilder, x: Value, *, SrcT: DType, DstT: DType, Truncate: bool) -> Value:
    if SrcT == DstT:
        return x
    if {SrcT, DstT} & {dtypes.STRING, dtypes.RESOURCE, dtypes.VARIANT}:
        raise UnimplementedError(f"cannot cast {dtypes.name(SrcT)} to {dtypes.name(DstT)}")
    if Truncate and (count := _digits_truncated(SrcT, DstT)):
        x = _drop_digits(b, x, count)
    return b.convert(b.real(x) if DstT == dtypes.BOOL else x, DstT)  # to TensorFlow, 1j is false


def _unsigned(width: int) -> DType:
    return np.dtype(f"u{width}")


def _split_words(b: OpBuilder, words: Value, width: int) -> Value:
    """Each word as narrower ones along a new last axis, the lowest first."""
    shifts = b.const(np.arange(0, 8 * words.dtype.itemsize, 8 * width), words.dtype)
    return b.convert(words[..., None] >> shifts, _unsigned(width))


def _join_words(b: OpBuilder, words: Value, width: int) -> Value:
    shifts = b.const(np.arange(0, 8 * width, 8 * words.dtype.itemsize), _unsigned(width))
    return b.sum(b.convert(words, _unsigned(width)) << shifts, [-1])


@lowering("Bitcast")
def bitcast(b: OpBuilder, x: Value, *, type: DType) -> Value:
    have, want = x.dtype.itemsize, type.itemsize
    shape = (*x.shape, have // want) if have > want else x.shape
    if have < want:
        if not x.rank or x.shape[-1] != want // have:
            needs = f"a last axis of size {want // have}, not shape {list(x.shape)}"
            raise InvalidArgumentError(f"a bitcast to {dtypes.name(type)} needs {needs}")
        shape = x.shape[:-1]
    if dtypes.is_complex(x.dtype):
        x = b.stack([b.real(x), b.imag(x)], -1)
    part = dtypes.real_part(type)
    parts_shape = (*shape, 2) if dtypes.is_complex(type) else shape
    if x.dtype.itemsize > part.itemsize:
        x = _split_words(b, b.bitcast(x, _unsigned(x.dtype.itemsize)), part.itemsize)
    elif x.dtype.itemsize < part.itemsize:
        words = b.bitcast(x, _unsigned(x.dtype.itemsize))
        grouped = b.reshape(words, (*parts_shape, part.itemsize // x.dtype.itemsize))
        x = _join_words(b, grouped, part.itemsize)
    parts = b.reshape(b.bitcast(x, part), parts_shape)
    return b.complex(parts[..., 0], parts[..., 1]) if dtypes.is_complex(type) else parts


@lowering("Complex")
def make_complex(b: OpBuilder, real: Value, imag: Value, *, Tout: DType) -> Value:
    return b.convert(b.complex(real, imag), Tout)


@lowering("Real")
def real_part(b: OpBuilder, x: Value, *, Tout: DType) -> Value:
    return b.convert(b.real(x), Tout)


@lowering("Imag")
def imaginary_part(b: OpBuilder, x: Value, *, Tout: DType) -> Value:
    return b.convert(b.imag(x), Tout)


@lowering("ComplexAbs")
def complex_abs(b: OpBuilder, x: Value, *, Tout: DType) -> Value:
    return b.convert(b.abs(x), Tout)


@lowering("Angle")
def angle(b: OpBuilder, x: Value, *, Tout: DType) -> Value:
    return b.convert(b.atan2(b.imag(x), b.real(x)), Tout)


@lowering("Conj", types={"T": dtypes.is_complex})
def conjugate(b: OpBuilder, x: Value) -> Value:
    return b.conj(x)
