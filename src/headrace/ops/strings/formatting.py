"""Writing numbers and tensors as text."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ops.host_arrays import map_elements
from headrace.ops.registry import host_kernel

_NEEDS_ESCAPE = re.compile(rb"""[\0-\x1f\x7f"'\\]""")
_ESCAPES = {b"\n": b"\\n", b"\r": b"\\r", b"\t": b"\\t", b'"': b'\\"', b"'": b"\\'", b"\\": b"\\\\"}


def _check_format(*, T: DType, precision: int, scientific: bool, shortest: bool, fill: str) -> None:
    if (scientific or shortest or precision >= 0) and not dtypes.is_float(dtypes.real_part(T)):
        raise InvalidArgumentError(f"{dtypes.name(T)} has no precision and no scientific form")
    if scientific and shortest:
        raise InvalidArgumentError("scientific and shortest exclude each other")
    if fill not in ("", " ", "+", "-", "0", "#"):
        raise InvalidArgumentError(f"fill must be one of ' +-0#', not {fill!r}")


def _float_writer(flag: bytes, width: int, conversion: bytes) -> Callable[[float], bytes]:
    template = b"%" + flag + (b"%d" % width if width > 0 else b"") + conversion

    def write(number: float) -> bytes:
        if math.isfinite(number):
            return template % number
        # Unlike Python, C shows the sign of a NaN and never pads a word with zeros.
        sign = b"-" if math.copysign(1, number) < 0 else flag if flag in b" +" else b""
        word = sign + (b"nan" if math.isnan(number) else b"inf")
        return word.ljust(width) if flag == b"-" else word.rjust(width)

    return write


@host_kernel("AsString", types={"T": lambda T: T != dtypes.VARIANT}, validate=_check_format)
def as_string(
    x: Array, *, precision: int, scientific: bool, shortest: bool, width: int, fill: bytes
) -> Array:
    if x.dtype == dtypes.BOOL:
        return map_elements((b"false", b"true").__getitem__, x)
    if x.dtype == dtypes.STRING or dtypes.is_integer(x.dtype):
        flag = b"" if x.dtype.kind == "u" and fill in b" +" else fill
        template = b"%" + flag + (b"%d" % width if width > 0 else b"")
        return map_elements((template + (b"s" if x.dtype == dtypes.STRING else b"d")).__mod__, x)
    digits = b".%d" % precision if precision >= 0 else b""
    write = _float_writer(
        fill, width, digits + (b"g" if shortest else b"e" if scientific else b"f")
    )
    if dtypes.is_complex(x.dtype):
        return map_elements(lambda z: b"(%s,%s)" % (write(z.real), write(z.imag)), x)
    return map_elements(write, x.astype(dtypes.FLOAT64))


def _element_text(element: Any) -> bytes:
    if isinstance(element, bytes):
        escaped = _NEEDS_ESCAPE.sub(lambda m: _ESCAPES.get(m[0], b"\\%03o" % m[0][0]), element)
        return b'"%s"' % escaped
    if not dtypes.is_float(element.dtype):
        return b"%d" % int(element)
    if not math.isfinite(element):
        return _float_writer(b"", 0, b"g")(float(element))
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


@host_kernel("StringFormat")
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
