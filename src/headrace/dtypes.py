"""TensorFlow's element types, each as a NumPy dtype."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from headrace.errors import UnimplementedError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)
STRING: DType = np.dtype(object)

# No array has these two types: a resource or a variant is a Python object.
RESOURCE: DType = np.dtype([("resource", np.uint8)])
VARIANT: DType = np.dtype([("variant", np.uint8)])


def _quantized(label: str, storage: DType) -> DType:
    """Equal to its storage type; only `name` tells them apart."""
    return np.dtype(storage, metadata={"quantized": label})


_BY_NUMBER: dict[int, DType] = {
    1: FLOAT32,
    2: FLOAT64,
    3: INT32,
    4: UINT8,
    5: INT16,
    6: INT8,
    7: STRING,
    8: COMPLEX64,
    9: INT64,
    10: BOOL,
    11: _quantized("qint8", INT8),
    12: _quantized("quint8", UINT8),
    13: _quantized("qint32", INT32),
    15: _quantized("qint16", INT16),
    16: _quantized("quint16", UINT16),
    17: UINT16,
    18: COMPLEX128,
    19: FLOAT16,
    20: RESOURCE,
    21: VARIANT,
    22: UINT32,
    23: UINT64,
}
_BFLOAT16_NUMBER = 14
_REFERENCE_OFFSET = 100

_OPAQUE_NAMES = """float8_e5m2 float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz
    int4 uint4 int2 uint2 float4_e2m1fn"""
_OPAQUE: dict[int, DType] = {
    number: np.dtype([(label, np.uint8)]) for number, label in enumerate(_OPAQUE_NAMES.split(), 24)
}


def bfloat16() -> DType:
    import ml_dtypes  # slow to import, so only models that use the type pay for it

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def name(dtype: DType) -> str:
    """The name that TensorFlow's Python interface uses."""
    if dtype.metadata:
        return str(dtype.metadata["quantized"])
    if dtype.names:
        return dtype.names[0]
    return "string" if dtype.kind == "O" else dtype.name


_NUMBER_BY_NAME = {name(dtype): number for number, dtype in (_BY_NUMBER | _OPAQUE).items()}
_NUMBER_BY_NAME["bfloat16"] = _BFLOAT16_NUMBER


def from_number(number: int) -> DType:
    """The dtype for a value of the `DataType` enum. A reference type gives its base type."""
    number %= _REFERENCE_OFFSET
    if number == _BFLOAT16_NUMBER:
        return bfloat16()
    if number not in _BY_NUMBER:
        raise UnimplementedError(f"TensorFlow data type number {number} is not supported")
    return _BY_NUMBER[number]


def opaque(number: int) -> DType | None:
    """Stands for a type that no op supports, so that a variable of it can be restored and saved."""
    return _OPAQUE.get(number % _REFERENCE_OFFSET) if 0 < number < 2 * _REFERENCE_OFFSET else None


def to_number(dtype: DType) -> int:
    return _NUMBER_BY_NAME[name(dtype)]


def from_name(label: str) -> DType:
    number = _NUMBER_BY_NAME[label]
    return _OPAQUE[number] if number in _OPAQUE else from_number(number)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_bfloat16(dtype: DType | None) -> bool:
    return dtype is not None and dtype.kind == "V" and dtype.name == "bfloat16"


def is_half(dtype: DType) -> bool:
    """Whether it is float16 or bfloat16."""
    return dtype.itemsize == 2 and is_float(dtype)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def real_part(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if is_complex(dtype) else dtype


def lowest(dtype: DType) -> Any:
    """The identity of `max`."""
    if dtype == BOOL:
        return False
    return np.iinfo(dtype).min if is_integer(dtype) else -np.inf


def highest(dtype: DType) -> Any:
    """The identity of `min`."""
    if dtype == BOOL:
        return True
    return np.iinfo(dtype).max if is_integer(dtype) else np.inf


def zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Like `np.zeros`, with empty strings for the string type."""
    return np.full(shape, b"", STRING) if dtype == STRING else np.zeros(shape, dtype)


def finite_lowest(dtype: DType) -> Any:
    """Where TensorFlow starts the search for a maximum."""
    if not is_float(dtype):
        return lowest(dtype)
    return -(2 - 2.0**-7) * 2.0**127 if dtype.name == "bfloat16" else float(np.finfo(dtype).min)
