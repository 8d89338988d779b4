"""Converts arrays of `bytes` to and from the IR's form of strings, at the edges of a program."""

from __future__ import annotations

import numpy as np

from headrace.dtypes import Array
from headrace.errors import ResourceExhaustedError
from headrace.ir.core import SIZE_LIMIT

_LOW_HALF = 0xFFFFFFFF


def too_long() -> ResourceExhaustedError:
    return ResourceExhaustedError(f"a tensor's strings are over the limit of {SIZE_LIMIT} bytes")


def encode(strings: Array) -> tuple[Array, Array]:
    """The spans, in the shape of `strings`, and the bytes."""
    items = strings.ravel().tolist()
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    ends = np.add.accumulate(lengths)
    if items and ends[-1] >= SIZE_LIMIT:
        raise too_long()
    spans = (ends + lengths * _LOW_HALF).reshape(strings.shape)
    return spans, np.frombuffer(b"".join(items), np.uint8)


def parameters(spans: Array, data: Array) -> tuple[Array, Array, Array]:
    """As a program takes them: the spans, the number of bytes, and the bytes."""
    return spans, np.array(data.size, np.int64), data


def decode(spans: Array, data: Array) -> Array:
    starts, strings = spans.ravel() & _LOW_HALF, np.empty(spans.shape, object)
    pieces = map(slice, starts.tolist(), (starts + (spans.ravel() >> 32)).tolist())
    strings.reshape(-1)[:] = [*map(data.tobytes().__getitem__, pieces)]
    return strings
