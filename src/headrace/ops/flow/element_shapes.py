"""Shapes that are known in part, as lists and arrays declare them for their elements."""

from __future__ import annotations

from typing import TypeAlias

from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.builder import OpBuilder

Declared: TypeAlias = "tuple[Size | None, ...] | None"
"""None for an unknown rank, or for an unknown size."""


def declared_by(b: OpBuilder, shape: Value) -> Declared:
    """Read a shape tensor, in which -1 means unknown."""
    elements = b.sizes(shape)
    if shape.rank == 0 and elements[0] == -1:
        return None
    if shape.rank != 1 or any(size < -1 for size in elements):
        raise InvalidArgumentError(f"{elements} is no element shape")
    return tuple(sizes.maximum(size, 0) if size >= 0 else None for size in elements)


def complete(shape: Declared) -> Shape | None:
    """The shape, if all of it is known."""
    if shape is None or any(size is None for size in shape):
        return None
    return tuple(size for size in shape if size is not None)


def require_complete(shape: Declared) -> Shape:
    if (whole := complete(shape)) is None:
        raise InvalidArgumentError(
            f"no element is set, and the element shape {describe(shape)} is not fully known"
        )
    return whole


def compatible(a: Declared, b: Declared) -> bool:
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(x is None or y is None or x == y for x, y in zip(a, b))


def merged(a: Declared, b: Declared) -> Declared:
    """All that either says. They must not contradict each other."""
    if not compatible(a, b):
        raise InvalidArgumentError(f"element shapes {describe(a)} and {describe(b)} do not match")
    if a is None or b is None:
        return b if a is None else a
    return tuple(y if x is None else x for x, y in zip(a, b))


def identical(a: Declared, b: Declared) -> bool:
    if a is None or b is None:
        return a is b
    return compatible(a, b) and all((x is None) == (y is None) for x, y in zip(a, b))


def without_first(shape: Declared) -> Declared:
    if shape is not None and not shape:
        raise InvalidArgumentError("the elements must be at least vectors, but are scalars")
    return None if shape is None else shape[1:]


def describe(shape: Declared) -> str:
    if shape is None:
        return "<unknown>"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
