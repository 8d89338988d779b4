"""Finds features in the wire format of tf.Example and tf.SequenceExample, and decodes their lists.

It takes what TensorFlow's own parser takes, which is not quite what protobuf does. A message that
claims to go past the end of its parent ends with the parent. Unknown fields may come only at the
top, and a list has only one run of packed numbers. `record` is for error messages.
"""

# ruff: noqa: SIM109 - routines have no `in`

from __future__ import annotations

from headrace.dtypes import INT64
from headrace.errors import InvalidArgumentError
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.strings import span_of, start_of, text_of
from headrace.ops.words import half_word_at

# The tags of fields 1 to 3, where they have a length.
FIRST, SECOND, THIRD = 0x0A, 0x12, 0x1A
BYTES_LIST, FLOAT_LIST, INT64_LIST = FIRST, SECOND, THIRD
ABSENT = 0  # no feature starts at the first byte

_ONE_INTEGER, _ONE_FLOAT = 0x08, 0x0D
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_LOW_HALF = 0xFFFFFFFF
_SCATTER = 0x2545F4914F6CDD1D


def end_of(span: int) -> int:
    return start_of(span) + (span >> 32)


def require(is_sound: bool, record: int) -> None:
    if not is_sound:
        raise InvalidArgumentError(f"record {record} is malformed, and cannot be parsed")


def _varint(data: Span[uint8], at: int, end: int, record: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = shift = 0
    while True:
        require(at < end and shift < 64, record)
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def _content(data: Span[uint8], at: int, end: int, record: int) -> tuple[int, int]:
    """Where the field whose tag is at `at` starts, and where it claims to end."""
    length, start = _varint(data, at + 1, end, record)
    return start, start + (length & _LOW_HALF)


def message_at(data: Span[uint8], at: int, end: int, record: int) -> tuple[int, int]:
    start, stop = _content(data, at, end, record)
    return start, min(stop, end)


def _bytes_at(data: Span[uint8], at: int, end: int, record: int) -> int:
    start, stop = _content(data, at, end, record)
    require(stop <= end, record)
    return span_of(start, stop)


def _after_unknown_field(data: Span[uint8], at: int, end: int, record: int) -> int:
    tag, at = _varint(data, at, end, record)
    kind = tag & 7
    if kind == _VARINT or kind == _DELIMITED:
        length, at = _varint(data, at, end, record)
        # TensorFlow skips nothing for a length that is negative as an int32.
        skips = kind == _DELIMITED and not length & 1 << 31
        return min(at + (length & _LOW_HALF), end) if skips else at
    at += 8 if kind == _FIXED64 else 4
    require((kind == _FIXED64 or kind == _FIXED32) and at <= end, record)
    return at


def _entry(data: Span[uint8], at: int, end: int, is_sequence: bool, record: int) -> tuple[int, int]:
    """The spans of a map's key and value. A tf.Example may have them in either order."""
    key = value = span_of(at, at)
    for position in range(2):
        require(at < end, record)
        tag, field = data[at], _bytes_at(data, at, end, record)
        if tag == FIRST:
            key = field
        else:
            value = field
        is_in_place = tag == (SECOND if position else FIRST)
        require(is_in_place or (not is_sequence and (tag == FIRST or tag == SECOND)), record)
        at = end_of(field)
    require(at == end, record)
    return key, value


def _slot_of(key: Span[uint8], slots: Vector[int]) -> int:
    mixed = 0
    for byte in key:
        mixed = mixed * 33 + byte
    return (mixed * _SCATTER >> 40) & (len(slots) - 1)


def _index(keys: Span[int], key_data: Span[uint8], slots: Vector[int]) -> None:
    """A hash table of the features' numbers. Records add nothing to it, so none can slow it."""
    count = 4
    while count < 4 * len(keys):
        count *= 2
    slots.resize(count, -1)
    for feature, key in enumerate(keys):
        slot = _slot_of(text_of(key, key_data), slots)
        while slots[slot] >= 0:
            slot = (slot + 1) & (count - 1)
        slots[slot] = feature


@routine
def locate(
    records: Span[int],
    data: Span[uint8],
    keys: Span[int],
    key_data: Span[uint8],
    wanted_map: int,
    is_sequence: bool,
    blank_from: int,
    found: Vector[int],
) -> None:
    """For each key and then each record, the span of the last value under that key, or `ABSENT`.

    A value of no bytes counts only for the keys from number `blank_from` on.
    """
    slots: Vector[int] = Vector(INT64)
    _index(keys, key_data, slots)
    found.resize(len(keys) * len(records), ABSENT)
    for record, span in enumerate(records):
        at, end = start_of(span), end_of(span)
        while at < end:
            tag = data[at]
            if tag != FIRST and not (is_sequence and tag == SECOND):
                at = _after_unknown_field(data, at, end, record)
                continue
            at, map_end = message_at(data, at, end, record)
            while at < map_end:
                require(data[at] == FIRST, record)
                start, at = message_at(data, at, map_end, record)
                key, value = _entry(data, start, at, is_sequence, record)
                slot = _slot_of(text_of(key, data), slots)
                while tag == wanted_map and slots[slot] >= 0:
                    feature, slot = slots[slot], (slot + 1) & (len(slots) - 1)
                    if text_of(key, data) != text_of(keys[feature], key_data):
                        continue
                    is_blank = value >> 32 == 0
                    if not is_blank and not is_sequence:
                        kind = data[start_of(value)]
                        require(kind == FIRST or kind == SECOND or kind == THIRD, record)
                    if not is_blank or feature >= blank_from:
                        found[feature * len(records) + record] = value


def _require_kind(have: int, kind: int, feature: int, record: int) -> None:
    if have == kind:
        return
    if kind == BYTES_LIST:
        raise InvalidArgumentError(f"feature #{feature} of record {record} is no bytes_list")
    if kind == FLOAT_LIST:
        raise InvalidArgumentError(f"feature #{feature} of record {record} is no float_list")
    raise InvalidArgumentError(f"feature #{feature} of record {record} is no int64_list")


def decode_list(
    data: Span[uint8],
    span: int,
    kind: int,
    is_sequence: bool,
    feature: int,
    record: int,
    words: Vector[int],
) -> int:
    """Appends the values of a feature that is not blank, and says where it stopped reading."""
    _require_kind(data[start_of(span)], kind, feature, record)
    at, claimed = _content(data, start_of(span), end_of(span), record)
    end = min(claimed, end_of(span))
    if kind == BYTES_LIST:
        while at < end:
            require(data[at] == FIRST, record)
            text = _bytes_at(data, at, end, record)
            words.append(text)
            at = end_of(text)
        return at
    require(at < end or at == claimed or not is_sequence, record)
    is_packed = at < end and data[at] == FIRST
    if is_packed:
        at, claimed = _content(data, at, end, record)
        if kind == FLOAT_LIST and not is_sequence:
            claimed -= (claimed - at) % 4
            require(claimed <= end, record)
        end = min(claimed, end)
    while at < end:
        if not is_packed:
            require(data[at] == (_ONE_FLOAT if kind == FLOAT_LIST else _ONE_INTEGER), record)
            at += 1
        if kind == FLOAT_LIST:
            require(at + 4 <= end, record)
            word, at = half_word_at(data, at), at + 4
        else:
            word, at = _varint(data, at, end, record)
        words.append(word)
    return at
