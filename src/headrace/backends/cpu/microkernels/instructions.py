"""Chooses a matrix multiplication's multiply-add instruction, by dtypes and processor."""

from __future__ import annotations

from dataclasses import dataclass

from headrace import dtypes
from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.codegen.conversions import convert, memory_kind
from headrace.backends.cpu.target import Target
from headrace.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType


@dataclass(frozen=True)
class MultiplyAdd:
    """Any processor's: it widens the right operand as it loads it."""

    left: DType
    right: DType
    sums: DType
    group: int = 1
    """The terms that it adds to each lane. They lie next to each other in both operands."""
    intrinsic: str = ""
    temporaries: int = 0
    """The vector registers that it needs beside its operands."""

    def row(self, pointer: Reg, lanes: int) -> Reg:
        """One group of the left operand, in every lane."""
        return pointer.f.splat(pointer.f.load(pointer, memory_kind(self.sums)), lanes)

    def columns(self, pointer: Reg, lanes: int) -> Reg:
        x = self._load(pointer, lanes)
        return x if self.right == self.sums else convert(x, self.right, self.sums)

    def apply(self, row: Reg, columns: Reg, sums: Reg) -> Reg:
        return row.f.fma(row, columns, sums) if sums.is_float else sums + row * columns

    def _load(self, pointer: Reg, lanes: int) -> Reg:
        f = pointer.f
        return f.load(
            pointer, memory_kind(self.right), lanes * self.group, in_order=f.target.is_x86
        )


class _DotProduct(MultiplyAdd):
    """One instruction multiplies a group in each lane, and adds it to the lane's sum."""

    def columns(self, pointer: Reg, lanes: int) -> Reg:
        return self._load(pointer, lanes)

    def apply(self, row: Reg, columns: Reg, sums: Reg) -> Reg:
        kind = "bfloat" if sums.is_float else columns.kind
        factors = (_viewed(x, kind, columns.lanes) for x in (row, columns))
        return row.f.call(self.intrinsic, sums.kind, [sums, *factors], sums.lanes)


class _Pairs(MultiplyAdd):
    """In 16 bits. The instruction for pairs of bytes would be quicker, but it saturates."""

    def columns(self, pointer: Reg, lanes: int) -> Reg:
        return convert(self._load(pointer, lanes), self.right, INT16)

    def apply(self, row: Reg, columns: Reg, sums: Reg) -> Reg:
        factors = _viewed(row, "i16", columns.lanes), columns
        return sums + row.f.call(self.intrinsic, "i32", factors, sums.lanes)


def _viewed(x: Reg, kind: str, lanes: int) -> Reg:
    return x if x.kind == kind else x.f.pure(f"bitcast {x} to <{lanes} x {kind}>", kind, lanes)


def for_bytes(target: Target) -> MultiplyAdd:
    """The quickest for two operands of 8 bits. None of them saturates."""
    bits = 8 * target.vector_bytes
    if target.has("avx512vnni" if bits == 512 else "avxvnni"):
        return _DotProduct(UINT8, INT8, INT32, 4, f"llvm.x86.avx512.vpdpbusd.{bits}")
    if target.is_arm and target.has("dotprod"):
        return _DotProduct(INT8, INT8, INT32, 4, "llvm.aarch64.neon.sdot.v4i32.v16i8")
    if target.is_x86 and (bits < 512 or target.has("avx512bw")):
        name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
        return _Pairs(INT16, INT8, INT32, 2, f"llvm.x86.{name}", temporaries=1)
    return MultiplyAdd(INT32, INT8, INT32, temporaries=1)


def for_bfloat16(target: Target) -> MultiplyAdd | None:
    """Intel's processors have it too, but there it is no quicker than two in float32."""
    if target.has("avx512bf16") and target.cpu.startswith("znver"):
        half = dtypes.bfloat16()
        return _DotProduct(half, half, FLOAT32, 2, "llvm.x86.avx512bf16.dpbf16ps.512")
    return None


def multiply_add(left: DType, right: DType, sums: DType, target: Target) -> MultiplyAdd:
    """For operands of the types that one of the functions above has asked for."""
    if left == sums:
        return MultiplyAdd(left, right, sums, temporaries=int(sums == INT32))
    found = for_bytes(target) if sums == INT32 else for_bfloat16(target)
    assert found and (found.left, found.right) == (left, right)
    return found
