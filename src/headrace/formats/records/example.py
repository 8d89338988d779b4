"""tf.Example records through protobuf, for the commands and for JSON. Ops have their own."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import message_factory
from google.protobuf.message import DecodeError

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.formats import schema
from headrace.formats.encoding import varint

EXAMPLE_MESSAGES = {
    "Example": "Features features 1",
    "Features": "{Feature} feature 1",
    "Feature": "|BytesList bytes_list 1, |FloatList float_list 2, |Int64List int64_list 3",
    "BytesList": "*bytes value 1",
    "FloatList": "*float value 1",
    "Int64List": "*int64 value 1",
}
_MESSAGES = {
    **EXAMPLE_MESSAGES,
    # The same on the wire, but each Feature stays bytes until it is asked for.
    "LazyExample": "LazyFeatures features 1",
    "LazyFeatures": "{bytes} feature 1",
    # With lists in place of maps, whose keys protobuf requires to be UTF-8.
    "ListedExample": "ListedFeatures features 1",
    "ListedFeatures": "*Entry feature 1",
    "Entry": "bytes key 1, bytes value 2",
}

# For each dtype, its field of Feature and the byte that announces that field.
_KINDS = {
    dtypes.STRING: ("bytes_list", b"\x0a"),
    dtypes.FLOAT32: ("float_list", b"\x12"),
    dtypes.INT64: ("int64_list", b"\x1a"),
}
_VARINT_CONTINUES = bytes(range(0x80, 0x100))
_WORTH_JOINING = 4


@functools.cache
def _pool() -> Any:
    return schema.build_pool(_MESSAGES)


@functools.cache
def _message_class(name: str) -> Any:
    descriptor = _pool().FindMessageTypeByName(f"{schema.PACKAGE}.{name}")
    return message_factory.GetMessageClass(descriptor)


def _parse_each(name: str, records: Sequence[bytes]) -> list[schema.Message]:
    try:
        return list(map(_message_class(name).FromString, records))
    except (DecodeError, UnicodeDecodeError):
        raise InvalidArgumentError("a record is not a serialised tf.Example") from None


def parse_examples(records: Sequence[bytes]) -> list[Mapping[str, bytes]]:
    """Each record's serialised features, by name. TensorFlow takes any bytes as a key."""
    with contextlib.suppress(InvalidArgumentError):  # a map is quicker, but takes only UTF-8
        return [example.features.feature for example in _parse_each("LazyExample", records)]
    return [
        {entry.key.decode(errors="surrogateescape"): entry.value for entry in x.features.feature}
        for x in _parse_each("ListedExample", records)
    ]


def serialize_example(features: Mapping[str, Sequence[Any]]) -> bytes:
    """A feature's values are all text, all integers, or numbers of which one is a float."""
    example = _message_class("Example")()
    for key, values in features.items():
        kinds = set(map(type, values))
        dtype = dtypes.FLOAT32 if float in kinds else dtypes.INT64
        field, _ = _KINDS[dtypes.STRING if kinds & {str, bytes} else dtype]
        try:
            feature = example.features.feature[key]
            plain = [x.encode() if type(x) is str else +x if type(x) is bool else x for x in values]
            if plain:
                getattr(feature, field).value.extend(plain)
        except (TypeError, ValueError, OverflowError):
            problem = f"feature {key!r} must be strings, floats or integers of 64 bits"
            raise InvalidArgumentError(problem) from None
    serialized: bytes = example.SerializeToString(deterministic=True)
    return serialized


def feature_values(features: Sequence[bytes], dtype: DType, key: str) -> tuple[Array, list[int]]:
    """All the values of some serialised features, and how many each has. b"" has none."""
    field, tag = _KINDS[dtype]
    if len(features) >= _WORTH_JOINING and (found := _packed_values(features, dtype, tag)):
        return found
    rows = []
    for feature in _parse_each("Feature", features):
        if (kind := feature.WhichOneof("kind")) not in (field, None):
            raise InvalidArgumentError(f"feature {key!r} is a {kind}, but a {field} is expected")
        rows.append(getattr(feature, field).value[:])
    return np.fromiter(itertools.chain.from_iterable(rows), dtype), list(map(len, rows))


def feature_list(feature: bytes) -> list[Any]:
    """The values of a serialised feature, of whichever kind it is."""
    [parsed] = _parse_each("Feature", [feature])
    return getattr(parsed, kind).value[:] if (kind := parsed.WhichOneof("kind")) else []


def _field_header(tag: bytes, whole_length: int) -> bytes:
    """What comes before the content of a field that takes `whole_length` bytes in all."""
    headers = (tag + varint(max(whole_length - size, 0)) for size in itertools.count(2))
    return next(header for size, header in enumerate(headers, 2) if len(header) <= size)


@functools.lru_cache(maxsize=4096)
def _usual_header(tag: bytes, length: int) -> bytes:
    outer = _field_header(tag, length) if length else b""
    return outer + _field_header(b"\x0a", length - len(outer)) if length > 2 else outer


def _packed_values(
    features: Sequence[bytes], dtype: DType, tag: bytes
) -> tuple[Array, list[int]] | None:
    """Several times quicker than a message for each feature, where all have the usual form.

    That is a list of one field, a string or packed numbers, so its length tells its first bytes.
    """
    header_by_length = {length: _usual_header(tag, length) for length in set(map(len, features))}
    headers = list(map(header_by_length.__getitem__, map(len, features)))
    if not all(map(bytes.startswith, features, headers)):
        return None
    contents = list(map(bytes.removeprefix, features, headers))
    if dtype == dtypes.STRING:
        counts = [int(len(header) > 2) for header in headers]
        return np.fromiter(itertools.compress(contents, counts), dtype), counts
    if dtype == dtypes.FLOAT32:
        if any((length - len(header)) % 4 for length, header in header_by_length.items()):
            return None
        values = np.frombuffer(bytearray().join(contents), "<f4")
        return values, [len(content) // 4 for content in contents]
    # Messages that follow each other merge, and their lists join.
    (merged,) = _parse_each("Feature", [b"".join(features)])
    values = np.array(merged.int64_list.value[:], dtype)
    return values, [len(content.translate(None, _VARINT_CONTINUES)) for content in contents]


def example_from_json(text: bytes) -> bytes:
    from google.protobuf import json_format

    try:
        example = json_format.Parse(text, _message_class("Example")())
    except (json_format.ParseError, UnicodeDecodeError) as error:
        raise InvalidArgumentError(f"the text is not a tf.Example in JSON: {error}") from None
    return bytes(example.SerializeToString(deterministic=True))
