"""Op definitions: named inputs and outputs, and typed attrs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import Error, InvalidArgumentError, UnimplementedError
from headrace.graph.model import FunctionRef, Node

MAX_LIST_LENGTH = 1 << 16
"""One integer in a file sets the length of a list argument, so it needs a bound."""

_IS_OF_TYPE: dict[str, Callable[[Any], bool]] = {
    "string": lambda value: isinstance(value, str),
    "int": lambda value: isinstance(value, int | np.integer) and not isinstance(value, bool),
    "float": lambda value: isinstance(value, float | np.floating),
    "bool": lambda value: isinstance(value, bool | np.bool_),
    "type": lambda value: isinstance(value, np.dtype),
    "shape": lambda value: value is None or isinstance(value, tuple),
    "tensor": lambda value: isinstance(value, np.ndarray),
    "func": lambda value: isinstance(value, FunctionRef),
}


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
        if self.type_list_attr:
            return len(_typed_attr(attrs, self.type_list_attr, "list(type)"))
        if not self.number_attr:
            return 1
        number = int(_typed_attr(attrs, self.number_attr, "int"))
        if not 0 <= number <= MAX_LIST_LENGTH:
            raise InvalidArgumentError(
                f"attr {self.number_attr!r} is {number}, but must be in 0..{MAX_LIST_LENGTH}"
            )
        return number

    def dtypes(self, attrs: Mapping[str, Any]) -> list[DType]:
        if self.type_list_attr:
            return list(_typed_attr(attrs, self.type_list_attr, "list(type)"))
        if self.type_attr:
            return [_typed_attr(attrs, self.type_attr, "type")] * self.count(attrs)
        try:
            return [dtypes.from_name(self.type_name)] * self.count(attrs)
        except KeyError:
            raise UnimplementedError(f"data type {self.type_name} is not supported") from None


@dataclass(frozen=True, eq=False)
class AttrDef:
    name: str
    type: str
    """As TensorFlow spells it: `int`, `list(type)` and so on."""
    required: bool = True
    default: Any = None
    allowed: tuple[str, ...] | None = None
    """Strings, or the names of dtypes: a name costs no import."""
    minimum: int | None = None
    """The least value of an integer, or the least length of a list."""

    def validate(self, value: Any) -> None:
        _check_type(self.name, self.type, value)
        is_list = isinstance(value, list)
        if self.minimum is not None and (is_list or self.type == "int"):
            measure = len(value) if is_list else value
            if measure < self.minimum:
                verb = "has length" if is_list else "is"
                raise InvalidArgumentError(
                    f"attr {self.name!r} {verb} {measure}, but the minimum is {self.minimum}"
                )
        if self.allowed is None:
            return
        for item in value if is_list else [value]:
            label = dtypes.name(item) if isinstance(item, np.dtype) else item
            if label not in self.allowed:
                raise InvalidArgumentError(
                    f"attr {self.name!r} is {label!r}, but must be one of: "
                    + ", ".join(self.allowed)
                )


@dataclass(frozen=True)
class Deprecation:
    version: int
    """The first GraphDef version that may not use the op."""
    explanation: str


class NameRanges(dict[str, range]):
    """The flat positions of each named input or output."""

    def __missing__(self, name: str) -> NoReturn:
        raise InvalidArgumentError(f"{name!r} is not among the op's names: {', '.join(self)}")


@dataclass(frozen=True, eq=False)
class OpDef:
    name: str
    inputs: tuple[ArgDef, ...]
    outputs: tuple[ArgDef, ...]
    attrs: Mapping[str, AttrDef]
    stateful: bool
    deprecation: Deprecation | None = None
    takes_any_attr: bool = False
    """For a custom op whose attrs nobody has declared."""

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        return {name: attr.default for name, attr in self.attrs.items() if not attr.required}

    def output_ranges(self, attrs: Mapping[str, Any]) -> dict[str, range]:
        return _name_ranges(self.outputs, attrs)

    def input_dtypes(self, attrs: Mapping[str, Any]) -> list[DType]:
        return [dtype for arg in self.inputs for dtype in arg.dtypes(attrs)]

    def output_dtypes(self, attrs: Mapping[str, Any]) -> list[DType]:
        return [dtype for arg in self.outputs for dtype in arg.dtypes(attrs)]

    def validate(self, node: Node, producer: int) -> None:
        """Make every check that needs only the node. Errors name it."""
        try:
            self._check_deprecation(producer)
            self._check_attrs(node.attrs)
            self.check_input_count(node)
        except Error as error:
            raise error.at_node(node.name, node.op) from None

    def _check_deprecation(self, producer: int) -> None:
        if self.deprecation and producer >= self.deprecation.version:
            raise UnimplementedError(
                f"the op was removed in GraphDef version {self.deprecation.version}, and this "
                f"graph has version {producer}: {self.deprecation.explanation}"
            )

    def _check_attrs(self, attrs: Mapping[str, Any]) -> None:
        for name, attr in self.attrs.items():
            if name not in attrs:
                if attr.required:
                    raise _missing_attr(name)
            # A tensor may be large, so its type is checked when it is decoded.
            elif "tensor" not in attr.type:
                attr.validate(attrs[name])

    def check_input_count(self, node: Node) -> None:
        expected = sum(arg.count(node.attrs) for arg in self.inputs)
        if len(node.inputs) != expected:
            names = ", ".join(arg.name for arg in self.inputs)
            raise InvalidArgumentError(
                f"it has {len(node.inputs)} inputs, but takes {expected}"
                + (f" ({names})" if names else "")
            )


def has_attr_type(value: Any, attr_type: str) -> bool:
    if attr_type.startswith("list("):
        item_type = attr_type[len("list(") : -1]
        return isinstance(value, list) and all(has_attr_type(item, item_type) for item in value)
    return attr_type in _IS_OF_TYPE and _IS_OF_TYPE[attr_type](value)


def _check_type(name: str, attr_type: str, value: Any) -> None:
    if not has_attr_type(value, attr_type):
        raise InvalidArgumentError(
            f"attr {name!r} must be of type {attr_type}, but is {value!r:.80}"
        )


def _missing_attr(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"the required attr {name!r} is missing")


def _typed_attr(attrs: Mapping[str, Any], name: str, attr_type: str) -> Any:
    if name not in attrs:
        raise _missing_attr(name)
    value = attrs[name]
    _check_type(name, attr_type, value)
    return value


def _name_ranges(args: Iterable[ArgDef], attrs: Mapping[str, Any]) -> NameRanges:
    ranges = NameRanges()
    start = 0
    for arg in args:
        ranges[arg.name] = range(start, start + arg.count(attrs))
        start = ranges[arg.name].stop
    return ranges
