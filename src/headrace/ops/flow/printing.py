"""Print and debug ops. None of them writes a file or calls a debugger."""

from __future__ import annotations

import itertools
import sys
import time
from typing import Any, TextIO

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError, PermissionDeniedError, printable
from headrace.ir.core import Value
from headrace.ops import host_shapes
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.flow.checks import summarized
from headrace.ops.registry import host_kernel, lowering

_STREAMS = "stdout", "stderr", "log(info)", "log(warning)", "log(error)"


@host_kernel("Print", shapes=host_shapes.like_first)
def print_(
    context: Context, x: Any, data: list[Any], *, message: str, first_n: int, summarize: int
) -> Any:
    if first_n < 0 or next(context.private(itertools.count)) < first_n:
        shown = "".join(summarized(item, summarize) for item in data)
        _write(f"{message}{shown}\n", sys.stderr)
    return x


def _check_stream(*, output_stream: str) -> None:
    if output_stream not in _STREAMS and not output_stream.startswith("file://"):
        raise InvalidArgumentError(f"the stream must be one of {_STREAMS}, not {output_stream!r}")


@host_kernel("PrintV2", validate=_check_stream)
def print_v2(text: Array, *, output_stream: str, end: str) -> None:
    if text.ndim:
        raise InvalidArgumentError(f"the text must be a scalar, but has shape {list(text.shape)}")
    if output_stream not in _STREAMS:
        raise PermissionDeniedError(f"a model may not write files, such as {output_stream!r}")
    stream = sys.stdout if output_stream == "stdout" else sys.stderr
    _write(text.item().decode(errors="backslashreplace") + end, stream)


def _write(text: str, stream: TextIO) -> None:
    print(printable(text, keep="\n\t"), end="", file=stream, flush=True)


@host_kernel("Timestamp", shapes=host_shapes.scalar)
def timestamp() -> Array:
    return np.array(time.time())


@lowering("DebugNanCount")
def nan_count(b: OpBuilder, x: Value) -> Value:
    return b.reshape(b.sum(b.convert(b.is_nan(x), dtypes.INT64)), [1])
