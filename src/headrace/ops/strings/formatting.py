"""Whole tensors as text, for messages."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ops import host_shapes
from headrace.ops.registry import host_kernel

_NEEDS_ESCAPE = re.compile(rb"""[\0-\x1f\x7f"'\\]""")
_ESCAPES = {b"\n": b"\\n", b"\r": b"\\r", b"\t": b"\\t", b'"': b'\\"', b"'": b"\\'", b"\\": b"\\\\"}


def _element_text(element: Any) -> bytes:
    if isinstance(element, bytes):
        escaped = _NEEDS_ESCAPE.sub(lambda m: _ESCAPES.get(m[0], b"\\%03o" % m[0][0]), element)
        return b'"%s"' % escaped
    if not dtypes.is_float(element.dtype):
        return b"%d" % int(element)
    if not math.isfinite(element):
        return b"-" * (math.copysign(1, element) < 0) + (b"nan" if math.isnan(element) else b"inf")
    # Few digits if they give the same number back, and otherwise enough.
    kind, few, enough = (np.float64, 15, 17) if element.itemsize == 8 else (np.float32, 6, 9)
    short = b"%.*g" % (few, float(element))
    return short if kind(float(short)) == kind(element) else b"%.*g" % (enough, float(element))


def _nested_text(x: Any, at_each_end: int, depth: int) -> bytes:
    if not isinstance(x, np.ndarray):
        return _element_text(x)
    rows = [*x[:at_each_end], *x[max(at_each_end, len(x) - at_each_end) :]]
    parts = [_nested_text(row, at_each_end, depth + 1) for row in rows]
    if len(rows) < len(x):
        parts[at_each_end:at_each_end] = [b"..."] if rows else [b"", b"..."]
    gap = b" " if x.ndim == 1 else b"\n" * (x.ndim - 1) + b" " * (depth + 1)
    return b"[%s]" % gap.join(parts)


def tensor_text(x: Array, summarize: int) -> bytes:
    """As `tf.print` shows it: `summarize` elements at each end of an axis, or all if negative."""
    if dtypes.is_complex(x.dtype):
        return b"[%s]" % b" ".join([b"?"] * x.size) if x.ndim else b"?"
    if x.dtype == dtypes.BOOL and not x.size:
        return b""
    return _nested_text(x[()], x.size if summarize < 0 else min(summarize, x.size), 0)


@host_kernel("StringFormat", shapes=host_shapes.scalar)
def string_format(
    inputs: list[Array], *, template: bytes, placeholder: bytes, summarize: int
) -> bytes:
    if not placeholder:
        raise InvalidArgumentError("the placeholder must not be empty")
    first, *rest = template.split(placeholder)
    if len(rest) != len(inputs):
        raise InvalidArgumentError(f"the template has {len(rest)} places for {len(inputs)} inputs")
    texts = (tensor_text(x, summarize) if isinstance(x, np.ndarray) else b"?" for x in inputs)
    return first + b"".join(text + literal for text, literal in zip(texts, rest))
