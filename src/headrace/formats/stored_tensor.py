"""A tensor in a checkpoint of either format, which may be stored in several pieces."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from headrace.dtypes import Array, DType
from headrace.errors import DataLossError
from headrace.formats.slices import TensorSlice
from headrace.formats.tensor_proto import read_only


def encode_key(key: str | bytes) -> bytes:
    return key if isinstance(key, bytes) else key.encode("utf-8", "surrogateescape")


def decode_key(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


@dataclass(frozen=True)
class Piece:
    part: TensorSlice
    load: Callable[[], Array]


@dataclass(frozen=True)
class StoredTensor:
    dtype: DType
    shape: tuple[int, ...]
    pieces: list[Piece]

    def read(self, wanted: TensorSlice) -> Array:
        """A view of the file if one piece holds it all, and otherwise a copy."""
        shares = []
        for piece in self.pieces:
            index = piece.part.overlap(wanted)
            if all(axis.start < axis.stop for axis in index):
                values = self._load(piece)
                shares.append((wanted.overlap(piece.part), values[index] if index else values))
        # Counting comes first, so that a false shape cannot make us allocate.
        if sum(values.size for _, values in shares) != math.prod(wanted.shape):
            raise DataLossError("its stored slices leave gaps or overlap")
        if len(shares) == 1:
            return shares[0][1]
        result = np.empty(wanted.shape, self.dtype)
        is_filled = np.zeros(wanted.shape, bool)
        for index, values in shares:
            result[index] = values
            is_filled[index] = True
        if not is_filled.all():
            raise DataLossError("its stored slices leave gaps")
        return read_only(result)

    def _load(self, piece: Piece) -> Array:
        values = piece.load()
        if values.shape != piece.part.shape or values.dtype != self.dtype:
            raise DataLossError("a stored slice has another shape or type than the index says")
        return values
