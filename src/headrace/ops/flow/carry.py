"""Passes any mix of tensors, bundles and resources through the IR's loops and branches."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from headrace.ir.core import NotCompilable, Value
from headrace.ops.resources import Bundle


def parts(items: Iterable[Any]) -> list[Value]:
    """The IR values in `items`. A resource has none: it is known while lowering."""
    found: list[Value] = []
    for item in items:
        found += (
            [item] if isinstance(item, Value) else item.parts() if isinstance(item, Bundle) else []
        )
    return found


def with_parts(items: Iterable[Any], values: Sequence[Value]) -> list[Any]:
    """`items`, with `values` in place of their parts."""
    remaining = iter(values)
    rebuilt = []
    for item in items:
        new = [next(remaining) for _ in parts([item])]
        is_bundle = isinstance(item, Bundle)
        rebuilt.append(item.with_parts(new) if is_bundle else new[0] if new else item)
    return rebuilt


def widened(item: Any, other: Any, differ: str) -> Any:
    """`item` in a form that can also hold `other`. `differ` says why there may be none."""
    if isinstance(item, Bundle) and isinstance(other, Bundle):
        return item.widened_to(other)
    if isinstance(item, Value) and isinstance(other, Value):
        if item.dtype != other.dtype or item.rank != other.rank or item.shape != other.shape:
            raise NotCompilable(f"{differ} in shape: {item} and {other}")
    elif type(item) is not type(other) or item != other:
        raise NotCompilable(f"{differ} in a resource or a list")
    return item
