"""Parse a message from binary or text, with headrace's errors."""

from __future__ import annotations

from typing import Any

from google.protobuf.message import DecodeError

from headrace.errors import DataLossError
from headrace.formats import schema
from headrace.formats.schema import Message


def parse_binary(message_name: str, data: bytes | memoryview, what: str) -> Message:
    message = schema.new(message_name)
    try:
        message.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise DataLossError(f"{what} is cut short or damaged") from None
    return message


class _PackedTypes:
    """Stands in for a descriptor pool where text spells out an `Any` under TensorFlow's name."""

    def FindMessageTypeByName(self, name: str) -> Any:
        return schema.new("AssetFile" if name == "tensorflow.AssetFileDef" else "Opaque").DESCRIPTOR


def parse_text(message_name: str, data: bytes, what: str) -> Message:
    """Fields that the schema leaves out are dropped."""
    from google.protobuf import text_format

    message = schema.new(message_name)
    packed_types: Any = _PackedTypes()
    try:
        text = data.decode("utf-8-sig")
        text_format.Merge(text, message, allow_unknown_field=True, descriptor_pool=packed_types)
    except RecursionError:
        raise DataLossError(f"{what} is nested too deeply") from None
    except (text_format.ParseError, ValueError) as error:
        # The parser quotes the whole line, which may hold megabytes of weights.
        reason = ascii(str(error))[1:-1]
        if len(reason) > 200:
            reason = f"{reason[:80]} ... {reason[-100:]}"
        raise DataLossError(f"{what} is not valid text format: {reason}") from None
    # The binary parser bounds nesting, so code that walks the message need not.
    return parse_binary(message_name, message.SerializeToString(), what)
