"""Op definitions: named inputs and outputs, and typed attrs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.dtypes import DType


@dataclass(frozen=True)
class ArgDef:
    """A named input or output. It spans a run of flat positions."""

    name: str
    type_name: str = ""
    type_attr: str = ""
    number_attr: str = ""
    type_list_attr: str = ""
    is_ref: bool = False

    @property
    def is_list(self) -> bool:
        return bool(self.number_attr or self.type_list_attr)

    def count(self, attrs: Mapping[str, Any]) -> int:
        raise NotImplementedError

    def dtypes(self, attrs: Mapping[str, Any]) -> list[DType]:
        raise NotImplementedError


@dataclass(frozen=True)
class OpDef:
    name: str
    inputs: tuple[ArgDef, ...]
    outputs: tuple[ArgDef, ...]
    attrs: Mapping[str, Any]
    stateful: bool

    def input_ranges(self, attrs: Mapping[str, Any]) -> dict[str, range]:
        raise NotImplementedError

    def output_ranges(self, attrs: Mapping[str, Any]) -> dict[str, range]:
        raise NotImplementedError
