"""Attr values, decoded when they are first read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from headrace.errors import Error, InvalidArgumentError
from headrace.formats.schema import Message
from headrace.formats.tensor_proto import (
    decode_dtype,
    decode_shape,
    decode_stored_dtype,
    decode_tensor,
)
from headrace.graph.model import FunctionRef
from headrace.graph.opdef import OpDef, has_attr_type

_DECODERS: dict[str, Callable[[Any], Any]] = {
    "s": lambda data: data.decode("utf-8", "surrogateescape"),
    "i": int,
    "f": float,
    "b": bool,
    "type": decode_dtype,
    "shape": decode_shape,
    "tensor": decode_tensor,
}
_STORING_DECODERS = _DECODERS | {"type": decode_stored_dtype}
# What a saver is made of. These ops never look at a value, so they take types that we lack.
_STORING_OPS = frozenset(
    {
        *("VarHandleOp", "ReadVariableOp", "AssignVariableOp", "Variable", "VariableV2", "Assign"),
        *("RestoreV2", "SaveV2", "Identity", "StatefulPartitionedCall"),
    }
)


def decode_attr(value: Message, bindings: Mapping[str, Any], op: str = "") -> Any:
    """`bindings` gives the values of placeholders, inside a function."""
    kind = value.WhichOneof("kind")
    if kind == "placeholder":
        if value.placeholder not in bindings:
            raise InvalidArgumentError(f"no value was given for attr {value.placeholder!r}")
        return bindings[value.placeholder]
    if kind in ("list", None):  # early writers left an empty list unset
        return [
            _decode_item(field.name, item, bindings, op)
            for field, items in value.list.ListFields()
            for item in items
        ]
    return _decode_item(kind, getattr(value, kind), bindings, op)


def _decode_item(kind: str, item: Any, bindings: Mapping[str, Any], op: str) -> Any:
    if kind != "func":
        return (_STORING_DECODERS if op in _STORING_OPS else _DECODERS)[kind](item)
    return FunctionRef(item.name, {key: decode_attr(item.attr[key], bindings) for key in item.attr})


class _MissingAttr(InvalidArgumentError, KeyError):
    """Also a KeyError, as from any mapping."""


class NodeAttrs(Mapping[str, Any]):
    """A node's stored attrs over its op's defaults.

    As in TensorFlow, an attr that the op does not declare is ignored. Hints such as
    `_output_shapes`, which start with an underscore, are kept.
    """

    __slots__ = ("_bindings", "_decoded", "_node", "_op_def")

    def __init__(self, node: Message, op_def: OpDef | None, bindings: Mapping[str, Any]) -> None:
        self._node = node
        self._op_def = op_def
        self._bindings = bindings
        self._decoded: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._decoded:
            if self._is_stored(name):
                value = self._decode(name)
            elif name in self._defaults:
                value = self._defaults[name]
            else:
                missing = _MissingAttr(f"the required attr {name!r} is missing")
                raise missing.at_node(self._node.name, self._node.op)
            self._decoded.setdefault(name, value)
        return self._decoded[name]

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __contains__(self, name: Any) -> bool:
        return name in self._decoded or name in self._defaults or self._is_stored(name)

    def __iter__(self) -> Iterator[str]:
        # Sorted, because the order of a protobuf map differs from process to process.
        return iter(sorted({*filter(self._is_known, self._node.attr), *self._defaults}))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"NodeAttrs({', '.join(self)})"

    @property
    def stored(self) -> Message:
        """The NodeDef that they were read from."""
        return self._node

    @property
    def _defaults(self) -> Mapping[str, Any]:
        return self._op_def.defaults if self._op_def else {}

    def _is_known(self, name: str) -> bool:
        op_def = self._op_def
        return op_def is None or name in op_def.attrs or op_def.takes_any_attr or name[:1] == "_"

    def _is_stored(self, name: str) -> bool:
        return self._is_known(name) and name in self._node.attr

    def _decode(self, name: str) -> Any:
        declared = self._op_def.attrs.get(name) if self._op_def else None
        try:
            value = decode_attr(self._node.attr[name], self._bindings, self._node.op)
            if declared and not has_attr_type(value, declared.type):
                raise InvalidArgumentError(f"must be of type {declared.type}, but is {value!r:.80}")
        except Error as error:
            error.args = (f"attr {name!r}: {error}",)
            raise error.at_node(self._node.name, self._node.op) from None
        return value
