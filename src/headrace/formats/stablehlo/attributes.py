"""Decodes a module's attributes and types, each when it is first asked for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import UnimplementedError
from headrace.formats.stablehlo.cursor import Cursor, damaged, item
from headrace.formats.stablehlo.model import FOREIGN, TOKEN, TUPLE, TensorType, Type, Unsupported

_MAX_DEPTH = 32
_MAX_RANK = 64
_MAX_ELEMENTS = 1 << 48
_DYNAMIC = -(1 << 63)

# The keys of these tables are VHLO's codes, which never change.
_ELEMENTS = {
    0: "bool",
    2: "bfloat16",
    3: "float16",
    4: "float32",
    5: "float64",
    9: "int64",
    11: "int8",
    12: "int16",
    13: "int32",
    14: "int64",
    16: "uint8",
    17: "uint16",
    18: "uint32",
    19: "uint64",
}
_UNSUPPORTED_TYPES = {
    **dict.fromkeys((6, 7, 27, 28, 29, 35, 36, 40), "8-bit floats"),
    **dict.fromkeys((37, 38, 39), "4-bit and 6-bit floats"),
    **dict.fromkeys((10, 15, 31, 32), "2-bit and 4-bit integers"),
    **dict.fromkeys((24, 30), "quantised types"),
    34: "TensorFloat-32",
    41: "buffers",
    42: "futures",
}
_ENUMS = {
    3: "EQ NE GE GT LE LT",
    4: "NOTYPE FLOAT TOTALORDER SIGNED UNSIGNED",
    7: "FFT IFFT RFFT IRFFT",
    12: "DEFAULT THREE_FRY PHILOX",
    13: "INVALID UNIFORM NORMAL",
    16: "INVALID NO_TRANSPOSE TRANSPOSE ADJOINT",
}
_ARRAY, _BOOLEAN, _DICTIONARY, _FLOAT, _INTEGER, _STRING, _TENSOR = 1, 2, 6, 8, 9, 14, 15
_COMPLEX, _RANKED, _RANKED_WITH_ENCODING, _TOKEN, _TUPLE, _UNRANKED = 1, 20, 21, 22, 23, 25
_BUILTIN_DICTIONARY, _BUILTIN_STRING = 1, 2


class Encoded(NamedTuple):
    dialect: str
    data: Cursor | None
    """None if it is in a dialect's text form, which VHLO never uses."""


class Tables:
    """Those that say nothing of what a module computes, such as locations, come out as None."""

    def __init__(
        self, strings: Sequence[str], attributes: Sequence[Encoded], types: Sequence[Encoded]
    ) -> None:
        self._strings, self._attributes, self._types = strings, attributes, types
        self._decoded: dict[Encoded, Any] = {}
        self._depth = 0

    def attribute(self, source: Cursor) -> Any:
        return self._once(item(self._attributes, source.number()), self._decode_attribute)

    def value_type(self, index: int) -> Type:
        found: Type | DType = self._once(item(self._types, index), self._decode_type) or FOREIGN
        if isinstance(found, np.dtype):
            return Unsupported("scalars outside tensors")
        return found

    def _type(self, source: Cursor) -> Any:
        return self._once(item(self._types, source.number()), self._decode_type)

    def _once(self, entry: Encoded, decode: Callable[[str, Cursor], Any]) -> Any:
        if entry.data is not None and entry not in self._decoded:
            if self._depth == _MAX_DEPTH:
                raise damaged("its attributes or types nest too deeply")
            self._depth += 1
            self._decoded[entry] = decode(entry.dialect, entry.data)
            self._depth -= 1
        return self._decoded.get(entry)

    def _decode_attribute(self, dialect: str, source: Cursor) -> Any:
        if dialect not in ("vhlo", "builtin"):
            return None
        code = source.number()
        if dialect == "builtin":
            code = {_BUILTIN_DICTIONARY: _DICTIONARY, _BUILTIN_STRING: _STRING}.get(code, 0)
        if code == _ARRAY:
            return source.counted(lambda: self.attribute(source))
        if code == _BOOLEAN:
            return bool(source.number())
        if code == _DICTIONARY:
            pairs = source.counted(lambda: (self.attribute(source), self.attribute(source)))
            return {name: value for name, value in pairs if isinstance(name, str)}
        if code in (_FLOAT, _INTEGER):
            return _scalar(self._type(source), source)
        if code == _STRING:
            return item(self._strings, source.number())
        if code == _TENSOR:
            return _tensor(self._type(source), source.view(source.number()))
        return item(_ENUMS[code].split(), source.number()) if code in _ENUMS else None

    def _decode_type(self, dialect: str, source: Cursor) -> Type | DType:
        if dialect != "vhlo":
            return FOREIGN
        code = source.number()
        if code in _ELEMENTS:
            return dtypes.from_name(_ELEMENTS[code])
        if code == _COMPLEX:
            part = self._type(source)
            if not isinstance(part, np.dtype) or part not in (dtypes.FLOAT32, dtypes.FLOAT64):
                raise damaged("a complex type has parts of the wrong type")
            return np.dtype(f"c{2 * part.itemsize}")
        if code in (_RANKED, _RANKED_WITH_ENCODING, _UNRANKED):
            if code == _RANKED_WITH_ENCODING:
                source.number()  # bounds on the dynamic sizes
            shape = None if code == _UNRANKED else _shape(source.counted(source.signed))
            element = self._type(source)
            if not isinstance(element, np.dtype | Unsupported):
                raise damaged("a tensor has no type of elements")
            return element if isinstance(element, Unsupported) else TensorType(element, shape)
        if code in (_TOKEN, _TUPLE):
            return TOKEN if code == _TOKEN else TUPLE
        return Unsupported(_UNSUPPORTED_TYPES.get(code, f"a newer type (number {code})"))


def _shape(sizes: list[int]) -> tuple[int | None, ...]:
    if len(sizes) > _MAX_RANK or any(n < 0 and n != _DYNAMIC for n in sizes):
        raise damaged("a tensor has a negative size, or too many axes")
    if math.prod(max(n, 1) for n in sizes) > _MAX_ELEMENTS:
        raise UnimplementedError(f"the module has a tensor of shape {sizes}, which is too large")
    return tuple(None if n == _DYNAMIC else n for n in sizes)


def _scalar(dtype: Any, source: Cursor) -> Any:
    if not isinstance(dtype, np.dtype) or dtypes.is_complex(dtype):
        return None
    bits = source.byte() if dtype.itemsize == 1 else source.signed()
    data = (bits % (1 << 8 * dtype.itemsize)).to_bytes(dtype.itemsize, "little")
    return np.frombuffer(data, dtype).item()


def _tensor(kind: Any, data: memoryview) -> Array | Unsupported:
    """One element alone stands for all of them. Booleans take a bit each."""
    if isinstance(kind, Unsupported):
        return kind
    if not isinstance(kind, TensorType) or kind.shape is None or None in kind.shape:
        raise damaged("a constant has no fixed shape")
    dtype, shape = kind.dtype, tuple(n or 0 for n in kind.shape)
    count = math.prod(shape)
    if dtype == dtypes.BOOL:
        octets = np.frombuffer(data, np.uint8)
        is_packed = count > 1 and len(data) == -(-count // 8)
        bits = np.unpackbits(octets, count=count, bitorder="little") if is_packed else octets
        elements = bits != 0
    elif len(data) % dtype.itemsize == 0:
        elements = np.require(np.frombuffer(data, dtype), requirements="A")
    else:
        raise damaged(f"a constant of {kind} has {len(data)} bytes")
    if len(elements) not in (1, count):
        raise damaged(f"a constant of {kind} has {len(elements)} elements")
    elements.flags.writeable = False
    return (
        elements.reshape(shape) if len(elements) == count else np.broadcast_to(elements[0], shape)
    )
