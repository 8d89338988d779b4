"""Ragged, sparse and other composite tensors, each packed into one variant."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.formats.messages import parse_binary
from headrace.ir.core import NotCompilable, Value
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import carry
from headrace.ops.registry import lowering
from headrace.state.resources import CompositeValue


@dataclass(frozen=True, eq=False)
class Packed(CompositeValue):
    """On the host too, where its values are constants."""

    origin: str
    kind: tuple[int, tuple[DType, ...]]
    """The class of its `TypeSpec`, and the dtypes of the items."""
    items: tuple[Any, ...]

    def form(self) -> Hashable:
        return type(self), self.kind, *map(carry.form, self.items)

    def parts(self) -> list[Value]:
        return carry.parts(self.items)

    def with_parts(self, parts: Sequence[Value]) -> Self:
        return replace(self, items=tuple(carry.with_parts(self.items, parts)))

    def widened_to(self, other: CompositeValue) -> Self:
        if type(other) is not type(self) or other.kind != self.kind:
            raise NotCompilable("the variants differ in kind")
        pairs = zip(self.items, other.items)
        return replace(self, items=tuple(carry.widened(*xy, "the variants differ") for xy in pairs))


def _kind(metadata: bytes, kinds: Sequence[DType]) -> tuple[int, tuple[DType, ...]]:
    described = parse_binary("CompositeMetadata", metadata, "the metadata")
    return described.type_spec_proto.type_spec_class, tuple(kinds)


@lowering("CompositeTensorVariantFromComponents")
def pack(b: OpBuilder, items: list[Any], *, metadata: bytes, Tcomponents: list[DType]) -> Packed:
    return Packed(b.top_node, _kind(metadata, Tcomponents), tuple(items))


@lowering("CompositeTensorVariantToComponents")
def unpack(b: OpBuilder, x: Any, *, metadata: bytes, Tcomponents: list[DType]) -> list[Any]:
    if type(x) is not Packed:
        raise InvalidArgumentError("its input is not a composite tensor")
    if x.kind != _kind(metadata, Tcomponents):
        held = ", ".join(map(dtypes.name, x.kind[1]))
        raise InvalidArgumentError(f"its input, of {held}, is a composite tensor of another type")
    return list(x.items)
