"""Finds a message type by its name, and says what its fields are on the wire."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import DataLossError, InvalidArgumentError, UnimplementedError
from headrace.formats import schema
from headrace.formats.records.example import EXAMPLE_MESSAGES

VARINT, FIXED64, DELIMITED, GROUP, GROUP_END, FIXED32 = range(6)
PLAIN, SIGNED32, ZIGZAG32, ZIGZAG64, TRUTH = range(5)
"""How a number becomes the bits on the wire."""

_Field = descriptor_pb2.FieldDescriptorProto

# The wire type, the coding, and the dtypes that a tensor of it may have, its own first.
_TYPES: dict[int, tuple[int, int, str]] = {
    _Field.TYPE_DOUBLE: (FIXED64, PLAIN, "float64"),
    _Field.TYPE_FLOAT: (FIXED32, PLAIN, "float32 float64"),
    _Field.TYPE_INT64: (VARINT, PLAIN, "int64"),
    _Field.TYPE_UINT64: (VARINT, PLAIN, "uint64"),
    _Field.TYPE_INT32: (VARINT, SIGNED32, "int32 int64"),
    _Field.TYPE_FIXED64: (FIXED64, PLAIN, "uint64"),
    _Field.TYPE_FIXED32: (FIXED32, PLAIN, "uint32 uint64"),
    _Field.TYPE_BOOL: (VARINT, TRUTH, "bool"),
    _Field.TYPE_STRING: (DELIMITED, PLAIN, "string"),
    _Field.TYPE_GROUP: (GROUP, PLAIN, "string"),
    _Field.TYPE_MESSAGE: (DELIMITED, PLAIN, "string"),
    _Field.TYPE_BYTES: (DELIMITED, PLAIN, "string"),
    _Field.TYPE_UINT32: (VARINT, PLAIN, "uint32 uint64"),
    _Field.TYPE_ENUM: (VARINT, SIGNED32, "int32"),
    _Field.TYPE_SFIXED32: (FIXED32, PLAIN, "int32 int64"),
    _Field.TYPE_SFIXED64: (FIXED64, PLAIN, "int64"),
    _Field.TYPE_SINT32: (VARINT, ZIGZAG32, "int32 int64"),
    _Field.TYPE_SINT64: (VARINT, ZIGZAG64, "int64"),
}

# Of the types that are linked into TensorFlow, those that hold data. See `schema` for the form.
LINKED_MESSAGES = {
    **EXAMPLE_MESSAGES,
    "SequenceExample": "Features context 1, FeatureLists feature_lists 2",
    "FeatureLists": "{FeatureList} feature_list 1",
    "FeatureList": "*Feature feature 1",
    "TensorProto": """DataType dtype 1, TensorShapeProto tensor_shape 2, int32 version_number 3,
        bytes tensor_content 4, *float float_val 5, *double double_val 6, *int32 int_val 7,
        *bytes string_val 8, *float scomplex_val 9, *int64 int64_val 10, *bool bool_val 11,
        *double dcomplex_val 12, *int32 half_val 13, *bytes resource_handle_val 14,
        *bytes variant_val 15, *uint32 uint32_val 16, *uint64 uint64_val 17, bytes float8_val 18""",
    "TensorShapeProto": "*TensorShapeProtoDim dim 2, bool unknown_rank 3",
    "TensorShapeProtoDim": "int64 size 1, string name 2",
}
_WELL_KNOWN = "any descriptor duration empty field_mask struct timestamp wrappers"


class Field(NamedTuple):
    number: int
    wire_type: int
    coding: int
    dtype: DType
    """Its own. The tensor's may be wider."""
    is_repeated: bool
    is_packed: bool
    default: Any


def message_type_in(descriptors: bytes, name: str) -> Any:
    """From a serialised FileDescriptorSet."""
    try:
        return _pool_of(descriptors).FindMessageTypeByName(name)
    except (KeyError, UnicodeError):
        raise InvalidArgumentError(f"the descriptors have no message type {name!r}") from None


def _pool_of(serialized: bytes) -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    try:
        for file in descriptor_pb2.FileDescriptorSet.FromString(serialized).file:
            pool.Add(file)
    except (message.DecodeError, TypeError) as error:
        raise InvalidArgumentError(f"the descriptors cannot be read: {error}") from None
    return pool


def linked_message_type(name: str) -> Any:
    if name.startswith("google.protobuf."):
        for module in _WELL_KNOWN.split():
            importlib.import_module(f"google.protobuf.{module}_pb2")
        with contextlib.suppress(KeyError, UnicodeError):
            return descriptor_pool.Default().FindMessageTypeByName(name)
    elif name.startswith("tensorflow."):
        pool, inner = schema.build_pool(LINKED_MESSAGES), name.removeprefix("tensorflow.")
        for own in inner, inner.replace(".", ""):  # only maps' entries are nested here
            with contextlib.suppress(KeyError, UnicodeError):
                return pool.FindMessageTypeByName(f"{schema.PACKAGE}.{own}")
        raise UnimplementedError(
            f"headrace lacks the descriptor of {name!r}: set descriptor_source"
        )
    raise InvalidArgumentError(f"there is no message type {name!r} without a descriptor_source")


def fields_of(message_type: Any, names: Sequence[str], kinds: Sequence[DType]) -> list[Field]:
    """An extension goes by its full name."""
    if len(names) != len(kinds):
        raise InvalidArgumentError(f"there are {len(names)} field names for {len(kinds)} tensors")
    extensions = message_type.file.pool.FindAllExtensions(message_type)
    known = {x.full_name: x for x in extensions} | dict(message_type.fields_by_name)
    if unknown := [name for name in names if name not in known]:
        raise InvalidArgumentError(f"{message_type.name} has no field {unknown[0]!r}")
    return [_described(known[name], kind) for name, kind in zip(names, kinds)]


def _described(field: Any, kind: DType) -> Field:
    wire_type, coding, listed = _TYPES[field.type]
    if dtypes.name(kind) not in (allowed := listed.split()):
        wanted = f"{' or '.join(allowed)}, not {dtypes.name(kind)}"
        raise InvalidArgumentError(f"field {field.name!r} needs a tensor of {wanted}")
    default = field.default_value
    if is_repeated := isinstance(default, list):
        default = field.enum_type.values[0].number if field.enum_type else None
    if kind == dtypes.STRING:
        default = default.encode() if isinstance(default, str) else default or b""
    own = dtypes.from_name(allowed[0])
    if own != dtypes.STRING:
        default = np.array(default or 0 if is_repeated else default, own)
    return Field(field.number, wire_type, coding, own, is_repeated, field.is_packed, default)


def as_binary(message_type: Any, is_text: bool, given: bytes) -> bytes:
    parsed = message_factory.GetMessageClass(message_type)()
    try:
        text_format.Parse(given.decode(), parsed) if is_text else parsed.ParseFromString(given)
        return bytes(parsed.SerializeToString())
    except (message.Error, text_format.Error, ValueError) as error:
        raise DataLossError(f"a message cannot be parsed: {error}") from None
