"""A routine's scalars are `bool`, `int` (64 bits), `uint64`, `float32` and `float`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType

uint64: TypeAlias = np.uint64
float32: TypeAlias = np.float32

# Types of elements only. Reading one gives an `int`, and writing one keeps the low bits.
int8: TypeAlias = Annotated[int, dtypes.INT8]
int16: TypeAlias = Annotated[int, dtypes.INT16]
int32: TypeAlias = Annotated[int, dtypes.INT32]
uint8: TypeAlias = Annotated[int, dtypes.UINT8]
uint16: TypeAlias = Annotated[int, dtypes.UINT16]
uint32: TypeAlias = Annotated[int, dtypes.UINT32]

DTYPES: dict[type, DType] = {
    bool: dtypes.BOOL,
    int: dtypes.INT64,
    uint64: dtypes.UINT64,
    float32: dtypes.FLOAT32,
    float: dtypes.FLOAT64,
}
_TYPES = {dtype: kind for kind, dtype in DTYPES.items()}

LOWEST, HIGHEST = -(1 << 63), (1 << 63) - 1


def scalar_type(dtype: DType) -> type | None:
    """What an element is read as. None if routines cannot hold the dtype."""
    return _TYPES.get(dtype, int if dtypes.is_integer(dtype) else None)


def wrapped(x: Any) -> Any:
    """Only Python's integers need it: NumPy's wrap by themselves."""
    if type(x) is int and not LOWEST <= x <= HIGHEST:
        return (x - LOWEST) % (1 << 64) + LOWEST
    return x


def _integer(x: Any, lowest: int, highest: int) -> int:
    """Integers wrap. Floats are truncated and clamped, and NaN gives 0."""
    if isinstance(x, float | np.float32):
        return 0 if math.isnan(x) else int(min(max(float(x), lowest), highest))
    return (int(x) - lowest) % (1 << 64) + lowest


CONVERSIONS: dict[type, Callable[[Any], Any]] = {
    bool: bool,
    int: lambda x: _integer(x, LOWEST, HIGHEST),
    uint64: lambda x: uint64(_integer(x, 0, (1 << 64) - 1)),
    float32: lambda x: x if type(x) is float32 else float32(float(x)),
    float: float,
}


def bits(x: float | float32 | uint64) -> int:
    """How any scalar is stored. Those of a float32 are the low 32."""
    if isinstance(x, np.float32):
        return int(x.view(np.uint32))
    return int(np.float64(x).view(np.int64)) if isinstance(x, float) else int(wrapped(int(x)))


def float32_from_bits(x: int) -> float32:
    return np.uint32(x & 0xFFFFFFFF).view(float32)


def float_from_bits(x: int) -> float:
    return float(np.int64(x).view(np.float64))


def load64(data: Any, at: int) -> uint64:
    """Eight bytes of a `Span[uint8]`, the lowest first."""
    return uint64(int.from_bytes(bytes(data[at : at + 8]), "little"))


def load32(data: Any, at: int) -> uint64:
    return uint64(int.from_bytes(bytes(data[at : at + 4]), "little"))


# These three are the C library's in both forms. NumPy's own may differ in the last place.


def exp(x: float) -> float:
    try:
        return math.exp(x)
    except OverflowError:
        return math.inf


def log(x: float) -> float:
    return math.log(x) if x > 0 else -math.inf if x == 0 else math.nan


def sqrt(x: float) -> float:
    return math.sqrt(x) if x >= 0 else math.nan
