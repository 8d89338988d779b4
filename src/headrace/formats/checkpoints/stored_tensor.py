"""A tensor in a checkpoint of either format, which may be stored in several pieces."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import DataLossError, UnimplementedError
from headrace.formats.checkpoints.raw_tensor import RawTensor
from headrace.formats.checkpoints.slices import TensorSlice
from headrace.formats.tensor_proto import read_only


def encode_key(key: str | bytes) -> bytes:
    return key if isinstance(key, bytes) else key.encode("utf-8", "surrogateescape")


def decode_key(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


@dataclass(frozen=True)
class Piece:
    part: TensorSlice
    load: Callable[[], Array | RawTensor]


@dataclass(frozen=True)
class StoredTensor:
    dtype: DType
    shape: tuple[int, ...]
    pieces: list[Piece]

    def restore(self, wanted: TensorSlice) -> Array | RawTensor:
        """What has no array form is given as it is stored, if it is stored as one piece."""
        if self.dtype.names:
            for piece in self.pieces:
                if piece.part.ranges == wanted.ranges:
                    return piece.load()
        return self.read(wanted)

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
        if isinstance(values := piece.load(), RawTensor):
            raise UnimplementedError(f"tensors of type {dtypes.name(self.dtype)} are not supported")
        if values.shape != piece.part.shape or values.dtype != self.dtype:
            raise DataLossError("a stored slice has another shape or type than the index says")
        return values
