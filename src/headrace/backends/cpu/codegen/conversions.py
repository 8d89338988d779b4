"""How each dtype is held in registers and in memory, and conversions between dtypes.

Half types are 16 raw bits, and a complex number is one integer of twice the width.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from headrace import dtypes
from headrace.backends.cpu.codegen.assembler import Function, Reg
from headrace.dtypes import DType

_FLOAT_KINDS = {dtypes.FLOAT32: "float", dtypes.FLOAT64: "double"}


def memory_kind(dtype: DType) -> str:
    return _FLOAT_KINDS.get(dtype) or f"i{8 * dtype.itemsize}"


def register_kind(dtype: DType) -> str:
    return "i1" if dtype == dtypes.BOOL else memory_kind(dtype)


def from_memory(x: Reg, dtype: DType) -> Reg:
    return x.f.compare("ne", x, 0) if dtype == dtypes.BOOL else x


def to_memory(x: Reg) -> Reg:
    return x.f.cast("zext", x, "i8") if x.kind == "i1" else x


def constant(f: Function, number: Any, dtype: DType) -> Reg:
    array = np.asarray(number, dtype)
    if dtype in _FLOAT_KINDS:
        return f.const(array.item(), _FLOAT_KINDS[dtype])
    return f.const(int.from_bytes(array.tobytes(), "little"), register_kind(dtype))


def resize(x: Reg, kind: str, *, signed: bool) -> Reg:
    is_narrowing = int(kind[1:]) < int(x.kind[1:])
    return x.f.cast("trunc" if is_narrowing else "sext" if signed else "zext", x, kind)


def convert(x: Reg, source: DType, dtype: DType) -> Reg:
    f, kind = x.f, register_kind(dtype)
    if dtypes.is_half(source):
        return (
            _from_float16(x)
            if source == dtypes.FLOAT16
            else _as_float(f.cast("zext", x, "i32") << 16)
        )
    if dtypes.is_half(dtype):
        return f.cast(
            "trunc", _to_float16(x) if dtype == dtypes.FLOAT16 else _to_bfloat16(x), "i16"
        )
    if x.is_float and dtype in _FLOAT_KINDS:
        return f.cast("fpext" if kind == "double" else "fptrunc", x, kind)
    if x.is_float:
        return _to_integer(x, dtype)
    if dtype in _FLOAT_KINDS:
        return f.cast("sitofp" if source.kind == "i" else "uitofp", x, kind)
    return resize(x, kind, signed=source.kind == "i")


def _to_integer(x: Reg, dtype: DType) -> Reg:
    f, bits = x.f, 64 if dtype.itemsize == 8 or dtype == dtypes.UINT32 else 32
    limit = 2.0 ** (bits - 1)
    wide = f.cast("fptosi", f.select(f.intrinsic("fabs", x) < limit, x, -limit), f"i{bits}")
    if dtype == dtypes.UINT64:
        is_high = (x >= limit) & (x < 2 * limit)
        return f.select(is_high, f.cast("fptoui", f.select(is_high, x, 0.0), "i64"), wide)
    return resize(wide, register_kind(dtype), signed=True)


# The half conversions are written out: without F16C, LLVM calls routines that a process may lack.


def _as_float(bits: Reg) -> Reg:
    return bits.f.cast("bitcast", bits, "float")


def _as_bits(x: Reg) -> Reg:
    return x.f.cast("bitcast", x, "i32")


def _from_float16(half: Reg) -> Reg:
    f = half.f
    if f.target.has_float16:
        return f.cast("fpext", f.cast("bitcast", half, "half"), "float")
    wide = f.cast("zext", half, "i32")
    magnitude = wide & 0x7FFF
    subnormal = _as_bits(f.cast("sitofp", magnitude, "float") * 2.0**-24)
    rebias = f.select(magnitude >= 0x7C00, f.const(255 - 31, "i32"), 127 - 15) << 23
    bits = f.select(magnitude < 0x400, subnormal, (magnitude << 13) + rebias)
    return _as_float(bits | ((wide & 0x8000) << 16))


def _to_float16(x: Reg) -> Reg:
    f = x.f
    magnitude = _as_bits(x) & 0x7FFFFFFF
    # Beside 0.5 a float32's last place is a float16's smallest step, so the addition rounds.
    subnormal = _as_bits(_as_float(magnitude) + 0.5) - 0x3F000000
    normal = (magnitude - ((127 - 15) << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    finite = f.select(magnitude < (113 << 23), subnormal, f.intrinsic("smin", normal, 0x7C00))
    return f.select(magnitude > 0x7F800000, 0x7E00, finite) | ((_as_bits(x) >> 16) & 0x8000)


def _to_bfloat16(x: Reg) -> Reg:
    bits = _as_bits(x)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.f.select(x.f.compare("ne", x, x), 0x7FC0, rounded)


def join_complex(real: Reg, imaginary: Reg) -> Reg:
    f, bits = real.f, 32 if real.kind == "float" else 64
    low, high = (
        f.cast("zext", f.cast("bitcast", part, f"i{bits}"), f"i{2 * bits}")
        for part in (real, imaginary)
    )
    return low | (high << bits)


def complex_part(x: Reg, position: int) -> Reg:
    bits = int(x.kind[1:]) // 2
    part = x.f.cast("trunc", x >> bits if position else x, f"i{bits}")
    return x.f.cast("bitcast", part, "float" if bits == 32 else "double")
