"""Made-up inputs that most models accept."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError, ResourceExhaustedError
from headrace.formats.saved_model.header import TensorInfo
from headrace.runtime.feeds import describe, fits
from headrace.signature import RaggedArray, SparseArray

_BATCH, _LENGTH = 1, 64  # an image must survive several halvings
_MAX_ELEMENTS = 1 << 31


def make(
    infos: Mapping[str, TensorInfo],
    given: Mapping[str, Any],
    shaped: Mapping[str, TensorInfo],
    seed: int,
    ops: Collection[str],
) -> dict[str, Any]:
    """Values for the inputs that are not `given`. `ops` are those that the call may run."""
    unranked = [k for k, info in infos.items() if info.shape is None and k not in {*given, *shaped}]
    if unranked:
        how = f"--shape {unranked[0]}=1,2 (for a scalar: --shape {unranked[0]}=)"
        names = ", ".join(map(repr, unranked))
        raise InvalidArgumentError(
            f"the model declares no rank for {names}; give shapes, as in {how}"
        )
    known: dict[str, Any] = {k: x.shape for k, x in given.items() if isinstance(x, np.ndarray)}
    known |= {key: info.shape for key, info in shaped.items()}
    # Inputs tend to agree on their open axes, as token ids and their mask do.
    open_sizes = {
        axis: size
        for key, shape in known.items()
        for axis, (size, declared) in enumerate(zip(shape, infos[key].shape or ()))
        if declared is None
    }
    maker = _Maker(seed, has_examples=parses_examples(ops))
    return {
        key: maker.value(key, info, _shape(key, info, shaped.get(key, info), open_sizes))
        for key, info in infos.items()
        if key not in given
    }


def parses_examples(ops: Collection[str]) -> bool:
    return any(op.startswith("Parse") and "Example" in op for op in ops)


def _shape(
    key: str, info: TensorInfo, asked: TensorInfo, open_sizes: Mapping[int, int]
) -> tuple[int, ...]:
    shape = tuple(
        open_sizes.get(axis, _LENGTH if axis else _BATCH) if size is None else size
        for axis, size in enumerate(asked.shape or ())
    )
    if not fits(shape, info.shape):
        expected = describe(info.dtype, info.shape)
        raise InvalidArgumentError(f"input {key!r} is {expected}, so it cannot be {list(shape)}")
    if math.prod(shape) > _MAX_ELEMENTS:
        raise ResourceExhaustedError(f"input {key!r} of shape {list(shape)} is too large to make")
    return shape


class _Maker:
    def __init__(self, seed: int, *, has_examples: bool) -> None:
        self._rng, self._has_examples = np.random.default_rng(seed), has_examples

    def value(self, key: str, info: TensorInfo, shape: tuple[int, ...]) -> Any:
        if info.dtype in (dtypes.VARIANT, dtypes.RESOURCE):
            raise InvalidArgumentError(f"input {key!r} is no plain tensor, so it cannot be made up")
        if info.kind == "sparse":
            indices = np.argwhere(self._rng.random(shape) < 0.5).astype(np.int64)
            values = self._dense(info.dtype, (len(indices),))
            return SparseArray(indices, values, np.array(shape, np.int64))
        if info.kind == "ragged":
            return self._ragged(info, shape, len(info.components) - 1)
        return self._dense(info.dtype, shape)

    def _ragged(self, info: TensorInfo, shape: tuple[int, ...], levels: int) -> Array | RaggedArray:
        if not levels:
            return self._dense(info.dtype, shape)
        rows, length, *inner = shape
        splits = (np.arange(rows + 1) * length).astype(info.components[-1].dtype)
        return RaggedArray(self._ragged(info, (rows * length, *inner), levels - 1), splits)

    def _dense(self, dtype: DType, shape: tuple[int, ...]) -> Array:
        rng = self._rng
        if dtype == dtypes.STRING:
            if self._has_examples:  # no bytes at all are an Example with no features
                return dtypes.zeros(shape, dtype)
            # Digits are a word, and also a number.
            return np.asarray(rng.integers(0, 1000, shape)).astype(bytes).astype(object)
        if dtype == dtypes.BOOL and not shape:
            return np.array(False)  # most likely `is_training`
        if dtype.kind in "biu":
            # Bytes are pixels. Other integers must do as an index into any table, and as a mask.
            return np.asarray(rng.integers(0, 256 if dtype == dtypes.UINT8 else 2, shape), dtype)
        if dtypes.is_complex(dtype):
            return np.asarray(rng.random(shape) + 1j * rng.random(shape), dtype)
        return np.asarray(rng.random(shape), dtype)
