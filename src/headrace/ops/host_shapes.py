"""The `shapes` rules that many host kernels share. See `registry.Options`."""

from __future__ import annotations

from typing import Any

from headrace.ir.sizes import Shape
from headrace.ops.builder import OpBuilder


def scalar(b: OpBuilder, *inputs: Any) -> Shape:
    return ()


def like_first(b: OpBuilder, first: Any, *others: Any) -> Shape | None:
    shape: Shape | None = getattr(first, "shape", None)
    return shape
