"""Optional values, by which a branch leaves its intermediate results for its gradient."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.graph.model import PartialShape
from headrace.ir.builder import Builder
from headrace.ir.core import NotCompilable, Value
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import carry, variants
from headrace.ops.flow.element_shapes import merged
from headrace.ops.flow.tensor_list import TensorList
from headrace.ops.registry import lowering
from headrace.state.resources import CompositeValue

_OPAQUE = dtypes.VARIANT, dtypes.RESOURCE


@dataclass(frozen=True, eq=False)
class _Content:
    is_present: Value
    items: tuple[Any, ...]
    """Placeholders, while they are not present."""
    is_fixed: bool = False
    """The items belong to the program's outermost block, so nothing need carry them.

    A shape that passes this way is still known where the gradient needs it.
    """

    @property
    def carried(self) -> tuple[Any, ...]:
        return (self.is_present,) if self.is_fixed else (self.is_present, *self.items)

    def with_carried(self, carried: Sequence[Any]) -> _Content:
        is_present, *items = carried
        return _Content(is_present, self.items if self.is_fixed else tuple(items), self.is_fixed)

    def absent(self, b: Builder) -> _Content:
        return self.with_carried([carry.blank(b, x) for x in self.carried])

    def widened_to(self, other: _Content) -> _Content:
        pairs = zip(self.items, other.items)
        items = tuple(carry.widened(x, y, "the optional values differ") for x, y in pairs)
        is_fixed = self.is_fixed and other.is_fixed and _are_same(self.items, other.items)
        return _Content(self.is_present, items, is_fixed)


@dataclass(frozen=True, eq=False)
class Optional(CompositeValue, variants.Summable):
    """On the host too, where its values are constants."""

    b: Builder
    origin: str
    contents: Mapping[str, _Content]
    """By their types, in order. At most one is present.

    The branches of a conditional put values of any types in the same optional.
    """

    def is_present(self, b: OpBuilder) -> Value:
        flags = (x.is_present for x in self.contents.values())
        return functools.reduce(operator.or_, flags, b.const(False))

    def form(self) -> Hashable:
        return Optional, *(
            (key, x.items if x.is_fixed else None, *map(carry.form, x.carried))
            for key, x in self.contents.items()
        )

    def parts(self) -> list[Value]:
        return carry.parts(item for x in self.contents.values() for item in x.carried)

    def with_parts(self, parts: Sequence[Value]) -> Self:
        carried = [item for x in self.contents.values() for item in x.carried]
        new = iter(carry.with_parts(carried, parts))
        contents = self.contents.items()
        return replace(
            self,
            contents={key: x.with_carried([next(new) for _ in x.carried]) for key, x in contents},
        )

    def widened_to(self, other: CompositeValue) -> Self:
        if not isinstance(other, Optional):
            raise NotCompilable("the optional values differ in kind")
        contents = dict(self.contents)
        for key, theirs in other.contents.items():
            ours = contents.get(key)
            contents[key] = ours.widened_to(theirs) if ours else theirs.absent(self.b)
        return replace(self, contents={key: contents[key] for key in sorted(contents)})

    def zeros_like(self, b: OpBuilder) -> Optional:
        zeros = {
            key: _Content(x.is_present, tuple(variants.zeros_like(b, item) for item in x.items))
            for key, x in self.contents.items()
        }
        return replace(self, contents=zeros)

    def plus(self, b: OpBuilder, other: Optional) -> Optional:
        sums = {}
        for key in sorted({*self.contents, *other.contents}):
            x, y = self.contents.get(key), other.contents.get(key)
            flags = (each.is_present if each else b.const(False) for each in (x, y))
            b.check(b.equal(*flags), "cannot add optionals unless both have values of one type")
            if x and y:
                pairs = zip(x.items, y.items)
                sums[key] = _Content(x.is_present, tuple(variants.add(b, *xy) for xy in pairs))
        return replace(self, contents=sums)


def _type_of(item: Any) -> str:
    if isinstance(item, Value):
        return f"{dtypes.name(item.dtype)} of rank {item.rank}"
    return f"list of {dtypes.name(item.dtype)}" if isinstance(item, TensorList) else "variant"


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return all(x is y for x, y in zip(these, those))


def _optional(value: Any) -> Optional:
    if not isinstance(value, Optional):
        raise InvalidArgumentError("its input is not an optional")
    return value


@lowering("OptionalNone")
def none(b: OpBuilder) -> Optional:
    return Optional(b, b.top_node, {})


@lowering("OptionalFromValue")
def from_value(b: OpBuilder, items: list[Any]) -> Optional:
    is_fixed = all(isinstance(x, Value) and x.depth == 0 for x in items)
    content = _Content(b.const(True), tuple(items), is_fixed)
    return Optional(b, b.top_node, {", ".join(map(_type_of, items)): content})


@lowering("OptionalHasValue")
def has_value(b: OpBuilder, optional: Any) -> Value:
    return _optional(optional).is_present(b)


@lowering("OptionalGetValue")
def get_value(
    b: OpBuilder, optional: Any, *, output_types: list[DType], output_shapes: list[PartialShape]
) -> list[Any]:
    absent = "the optional has no value"
    contents = _optional(optional).contents
    fitting = [x for x in contents.values() if _fits(x.items, output_types, output_shapes)]
    if not fitting:
        wrong = f"the optional holds {' or '.join(contents)}, not values of the stated types"
        raise InvalidArgumentError(wrong if contents else absent)
    if len(fitting) > 1:
        raise NotCompilable("the rank or the kind of its value depends on data")
    b.check(fitting[0].is_present, absent)
    for item, shape in zip(fitting[0].items, output_shapes):
        merged(shape, variants.shape_of(item))
    return list(fitting[0].items)


def _fits(items: Sequence[Any], types: list[DType], shapes: list[PartialShape]) -> bool:
    return len(items) == len(types) and all(
        (item.dtype == dtype if isinstance(item, Value) else dtype in _OPAQUE)
        and (shape is None or len(shape) == len(variants.shape_of(item)))
        for item, dtype, shape in zip(items, types, shapes)
    )


@lowering("FakeParam")
def fake_param(b: OpBuilder, *, dtype: DType, shape: PartialShape) -> Any:
    """What a branch gives in place of another branch's intermediate result. Nothing reads it."""
    if dtype in _OPAQUE:
        return none(b)
    return b.zeros([size or 0 for size in shape or ()], dtype)
