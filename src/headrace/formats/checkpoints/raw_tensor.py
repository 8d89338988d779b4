"""A checkpoint's tensor that headrace cannot decode. A variable may hold it, to be saved again."""

from __future__ import annotations

from dataclasses import dataclass

from headrace.dtypes import Array, DType


@dataclass(frozen=True, eq=False)
class RawTensor:
    dtype: DType
    """Variant, or one from `dtypes.opaque`."""
    shape: tuple[int, ...]
    content: Array
    """The bytes as they were stored."""
    checksum: int
