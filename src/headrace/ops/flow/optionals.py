"""Optional values, by which a branch leaves its intermediate results for its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.graph.model import PartialShape
from headrace.ir.core import NotCompilable, Value
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import carry, variants
from headrace.ops.flow.element_shapes import merged
from headrace.ops.registry import lowering
from headrace.ops.resources import Bundle


@dataclass(frozen=True, eq=False)
class Optional(Bundle, variants.Summable):
    """On the host too, where its values are constants."""

    origin: str
    is_present: Value
    items: tuple[Any, ...] | None = None
    """None if it cannot be present. Otherwise they are placeholders while it is not."""
    is_fixed: bool = False
    """The items belong to the program's outermost block, so nothing need carry them.

    A shape that passes this way is still known where the gradient needs it.
    """

    @property
    def _carried(self) -> tuple[Any, ...]:
        return () if self.is_fixed or self.items is None else self.items

    def parts(self) -> list[Value]:
        return [self.is_present, *carry.parts(self._carried)]

    def with_parts(self, parts: Sequence[Value]) -> Self:
        items = tuple(carry.with_parts(self._carried, parts[1:])) or self.items
        return replace(self, is_present=parts[0], items=items)

    def widened_to(self, other: Bundle) -> Self:
        differ = "the optional values differ"
        if not isinstance(other, Optional):
            raise NotCompilable(f"{differ} in kind")
        if other.items is None:
            return self
        if self.items is None:
            b = self.is_present.builder
            blank = other.with_parts([b.zeros(x.shape, x.dtype) for x in other.parts()])
            return replace(self, items=blank.items, is_fixed=blank.is_fixed)
        if len(self.items) != len(other.items):
            raise NotCompilable(f"{differ} in number")
        items = tuple(carry.widened(x, y, differ) for x, y in zip(self.items, other.items))
        is_fixed = self.is_fixed and other.is_fixed and _are_same(self.items, other.items)
        if is_fixed == self.is_fixed and _are_same(items, self.items):
            return self
        return replace(self, items=items, is_fixed=is_fixed)

    def zeros_like(self, b: OpBuilder) -> Optional:
        items = self.items and tuple(variants.zeros_like(b, x) for x in self.items)
        return Optional(self.origin, self.is_present, items)

    def plus(self, b: OpBuilder, other: Optional) -> Optional:
        agree = b.equal(self.is_present, other.is_present)
        b.check(agree, "cannot add optionals of which only one has a value")
        if self.items is None or other.items is None:
            return other if self.items is None else self
        pairs = zip(self.items, other.items, strict=True)
        return Optional(self.origin, self.is_present, tuple(variants.add(b, *xy) for xy in pairs))


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return all(x is y for x, y in zip(these, those))


def _optional(value: Any) -> Optional:
    if not isinstance(value, Optional):
        raise InvalidArgumentError("its input is not an optional")
    return value


@lowering("OptionalNone")
def none(b: OpBuilder) -> Optional:
    return Optional(b.top_node, b.const(False))


@lowering("OptionalFromValue")
def from_value(b: OpBuilder, items: list[Any]) -> Optional:
    is_fixed = all(isinstance(x, Value) and x.depth == 0 for x in items)
    return Optional(b.top_node, b.const(True), tuple(items), is_fixed)


@lowering("OptionalHasValue")
def has_value(b: OpBuilder, optional: Any) -> Value:
    return _optional(optional).is_present


@lowering("OptionalGetValue")
def get_value(
    b: OpBuilder, optional: Any, *, output_types: list[DType], output_shapes: list[PartialShape]
) -> list[Any]:
    absent = "the optional has no value"
    if (items := _optional(optional).items) is None:
        raise InvalidArgumentError(absent)
    b.check(optional.is_present, absent)
    if len(items) != len(output_types):
        raise InvalidArgumentError(f"the optional has {len(items)} values, not {len(output_types)}")
    for item, dtype, shape in zip(items, output_types, output_shapes):
        if isinstance(item, Value) and item.dtype != dtype:
            raise InvalidArgumentError(f"the optional holds {item}, not {dtypes.name(dtype)}")
        merged(shape, variants.shape_of(item))
    return list(items)


@lowering("FakeParam")
def fake_param(b: OpBuilder, *, dtype: DType, shape: PartialShape) -> Any:
    """What a branch gives in place of another branch's intermediate result. Nothing reads it."""
    if dtype in (dtypes.VARIANT, dtypes.RESOURCE):
        return none(b)
    return b.zeros([size or 0 for size in shape or ()], dtype)
