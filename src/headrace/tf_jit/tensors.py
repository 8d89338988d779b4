"""Arrays to and from TensorFlow's eager tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from headrace import dtypes, errors
from headrace.dtypes import Array


def view_of(tensor: Any) -> Array:
    """Read-only. Where it can, it shares the tensor's memory and keeps that alive."""
    value = tensor._numpy()
    array = np.asarray(value, dtypes.STRING if isinstance(value, bytes) else None)
    if array.dtype.names:  # a quantised type, which is a record of one integer
        array = array.view(array.dtype[0])
    array.flags.writeable = False
    return array


def tensor_of(array: Array, dtype: Any = None) -> Any:
    if dtype is not None and dtype.is_quantized:
        return tf.bitcast(tf.constant(array), dtype)
    return tf.constant(array, tf.string if array.dtype.hasobject else None)


@contextmanager
def our_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise getattr(errors, type(error).__name__, errors.InternalError)(error.message) from None
