"""Makes a tf.Example of each row of some columns. Protobuf would take longer than most models."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from headrace import dtypes
from headrace.batch.rows import splits_of
from headrace.dtypes import Array
from headrace.ir.routine import RunRoutine, Span, Vector, routine, uint8, uint64

_BYTES, _FLOATS, _INTEGERS = 1, 2, 3  # the fields of a Feature
_FIRST, _SECOND = 0x0A, 0x12  # the tags of fields 1 and 2, where they have a length


class Feature(NamedTuple):
    """A row with no values goes without it."""

    splits: Array
    """Where each row's values start, and where the last ends."""
    values: Array
    """float32, int64, or the bytes of all strings."""
    offsets: Array | None = None
    """Where each string starts, and where the last ends."""

    @classmethod
    def of(cls, splits: Array, values: Array) -> Feature:
        if values.dtype != dtypes.STRING:
            return cls(splits, values)
        strings = values.tolist()
        data = np.frombuffer(b"".join(strings), np.uint8)
        return cls(splits, data, splits_of([*map(len, strings)]))


def serialized(features: Mapping[str, Feature], count: int, run: RunRoutine) -> Array:
    keys = [key.encode(errors="surrogateescape") for key in features]
    # The routine takes a fixed number of operands, so all features share them.
    data = [np.frombuffer(b"".join(keys), np.uint8)]
    integers, offsets = list[Array](), list[Array]()
    kinds, splits = [], np.empty((len(features), count + 1), np.int64)
    for row, (own, values, starts) in zip(splits, features.values()):
        if starts is not None:
            kinds.append(_BYTES)
            row[:] = own + sum(map(len, offsets))
            offsets.append(starts.astype(np.int64) + sum(map(len, data)))
            data.append(values)
        elif values.dtype == np.float32:
            kinds.append(_FLOATS)
            row[:] = own.astype(np.int64) * 4 + sum(map(len, data))
            data.append(np.ascontiguousarray(values, "<f4").view(np.uint8))
        else:
            kinds.append(_INTEGERS)
            row[:] = own + sum(map(len, integers))
            integers.append(values)
    joined = (np.concatenate([np.zeros(0, np.int64), *each]) for each in (integers, offsets))
    plan = np.array(count), np.array(kinds, np.int64), splits_of([*map(len, keys)])
    out, ends = run(_serialize, [*plan, splits.ravel(), np.concatenate(data), *joined])
    whole, records = out.tobytes(), np.empty(count, object)
    records[:] = [whole[a:b] for a, b in itertools.pairwise([0, *ends.tolist()])]
    return records


def _varint_length(number: uint64) -> int:
    length = 1
    while number >= 0x80:
        number >>= 7
        length += 1
    return length


def _field_length(content: int) -> int:
    return 1 + _varint_length(uint64(content)) + content


def _put_varint(out: Vector[uint8], at: int, number: uint64) -> int:
    while number >= 0x80:
        out[at] = int(number & 0x7F) | 0x80
        number >>= 7
        at += 1
    out[at] = int(number)
    return at + 1


def _put_header(out: Vector[uint8], at: int, tag: int, length: int) -> int:
    out[at] = tag
    return _put_varint(out, at + 1, uint64(length))


def _put_field(out: Vector[uint8], at: int, content: Span[uint8]) -> int:
    at = _put_header(out, at, _FIRST, len(content))
    for i, byte in enumerate(content):
        out[at + i] = byte
    return at + len(content)


def _entry_length(key_length: int, list_length: int) -> int:
    return _field_length(key_length) + _field_length(_field_length(list_length))


def _packed_length(integers: Span[int]) -> int:
    length = 0
    for number in integers:
        length += _varint_length(uint64(number))
    return length


@routine
def _serialize(
    count: int,
    kinds: Span[int],
    keys: Span[int],
    splits: Span[int],
    data: Span[uint8],
    integers: Span[int],
    offsets: Span[int],
    out: Vector[uint8],
    ends: Vector[int],
) -> None:
    """A message starts with its length, so each row is measured before it is written."""
    lengths: Vector[int] = Vector(dtypes.INT64)
    lengths.resize(len(kinds), 0)
    for row in range(count):
        total = 0
        for i, kind in enumerate(kinds):
            start, end = splits[i * (count + 1) + row], splits[i * (count + 1) + row + 1]
            length = 0
            if kind == _BYTES:
                for j in range(start, end):
                    length += _field_length(offsets[j + 1] - offsets[j])
            elif start < end:
                packed = end - start if kind == _FLOATS else _packed_length(integers[start:end])
                length = _field_length(packed)
            lengths[i] = length
            if length > 0:
                total += _field_length(_entry_length(keys[i + 1] - keys[i], length))
        at = len(out)
        out.resize(at + _field_length(total), 0)
        at = _put_header(out, at, _FIRST, total)
        for i, kind in enumerate(kinds):
            start, end = splits[i * (count + 1) + row], splits[i * (count + 1) + row + 1]
            if start == end:
                continue
            at = _put_header(out, at, _FIRST, _entry_length(keys[i + 1] - keys[i], lengths[i]))
            at = _put_field(out, at, data[keys[i] : keys[i + 1]])
            at = _put_header(out, at, _SECOND, _field_length(lengths[i]))
            at = _put_header(out, at, kind << 3 | 2, lengths[i])
            if kind == _BYTES:
                for j in range(start, end):
                    at = _put_field(out, at, data[offsets[j] : offsets[j + 1]])
            elif kind == _FLOATS:
                at = _put_field(out, at, data[start:end])
            else:
                at = _put_header(out, at, _FIRST, _packed_length(integers[start:end]))
                for number in integers[start:end]:
                    at = _put_varint(out, at, uint64(number))
        ends.append(at)
