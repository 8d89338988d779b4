"""Builds, grows and exports hash tables in the form of `layout.py`, on the host."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT64, STRING, Array, DType
from headrace.errors import ResourceExhaustedError
from headrace.ir import spans
from headrace.ir.core import SIZE_LIMIT
from headrace.ops.builder import OpBuilder
from headrace.ops.tables import layout
from headrace.ops.tables.layout import BUCKET_BITS, BUCKETS_USED, DENSE_BUCKETS, END, HEADER
from headrace.ops.words import from_words, to_words

_MAX_LOAD = 5 / 8
NO_DATA = np.zeros(0, np.uint8)


class Words(NamedTuple):
    """Keys or values. Strings are spans of `data`."""

    words: Array
    data: Array = NO_DATA

    @classmethod
    def of(cls, b: OpBuilder, x: Array) -> Words:
        if x.dtype == STRING:
            return cls(*spans.encode(x))
        return cls(x if x.dtype == INT64 else b.unwrap(to_words(b, b.wrap(x))))

    def to_array(self, b: OpBuilder, dtype: DType) -> Array:
        if dtype == STRING:
            return spans.decode(*self)
        return np.asarray(b.unwrap(from_words(b, b.wrap(self.words), dtype)))


class Entries(NamedTuple):
    keys: Words
    values: Words = Words(np.zeros(0, INT64))


def empty(
    key_dtype: DType, key_shape: tuple[int, ...], value_dtype: DType, value_shape: tuple[int, ...]
) -> Array:
    """It has no room for a key."""
    table = np.zeros(HEADER + 2, INT64)
    table[layout.KEY_FORM] = layout.TEXT if key_dtype == STRING else layout.WIDE
    numbers = layout.WIDE if value_dtype.itemsize == 8 else layout.NARROW
    table[layout.VALUE_FORM] = layout.TEXT if value_dtype == dtypes.STRING else numbers
    table[[layout.KEY_PARTS, layout.VALUE_PARTS]] = math.prod(key_shape), math.prod(value_shape)
    table[[BUCKET_BITS, END]] = 1, len(table)
    return table


def _needs(table: Array, entries: Entries) -> tuple[int, int]:
    """The most buckets and words that inserting them takes."""
    keys, values = entries.keys.words, entries.values.words
    count = keys.size // table.item(layout.KEY_PARTS)
    words = keys.size + values.size
    if table.item(layout.KEY_FORM) == layout.TEXT:
        words += int((keys >> 32).sum()) // layout.BYTES_IN_WORD
    if table.item(layout.VALUE_FORM) == layout.TEXT:
        words += values.size + int((values >> 32).sum()) // layout.BYTES_IN_WORD
    return count, words


def has_room(table: Array, entries: Entries) -> bool:
    buckets, words = _needs(table, entries)
    most = (1 << table.item(BUCKET_BITS)) * _MAX_LOAD
    return bool(
        table.item(BUCKETS_USED) + buckets <= most and table.item(END) + words <= len(table)
    )


def built(b: OpBuilder, like: Array, *parts: Entries, will_grow: bool) -> Array:
    """A table of the kind of `like`, with a new seed. If it will grow, it has room to double."""
    buckets, words = (sum(x) * (1 + will_grow) for x in zip(*(_needs(like, x) for x in parts)))
    bits = max(math.ceil(buckets / _MAX_LOAD) - 1, 1).bit_length()
    start = HEADER + (1 << bits)
    if start + words >= SIZE_LIMIT:
        raise ResourceExhaustedError(f"a table is over the limit of {8 * SIZE_LIMIT} bytes")
    table = np.zeros(start + words, INT64)
    table[:BUCKET_BITS] = like[:BUCKET_BITS]
    table[: layout.SEED_WORDS] = np.frombuffer(os.urandom(8 * layout.SEED_WORDS), INT64)
    table[[BUCKET_BITS, END, DENSE_BUCKETS]] = bits, start, like[DENSE_BUCKETS]
    for entries in parts:
        update(b, table, entries)
    table.flags.writeable = False
    return table if will_grow else table[: table[END]]


def update(b: OpBuilder, table: Array, entries: Entries, *, removes: bool = False) -> None:
    operands = table, *entries.keys, *entries.values, np.array(removes)
    b.context.host.run_routine(layout.update, operands)


def entries_of(b: OpBuilder, table: Array) -> Entries:
    """In the order of their insertion, which shows nothing of the seed."""
    buckets = table[HEADER : HEADER + (1 << table.item(BUCKET_BITS))]
    positions = buckets[(buckets != 0) & (buckets & layout.REMOVED == 0)] & layout.POSITION
    if not positions.size:
        return Entries(Words(positions))
    found = b.context.host.run_routine(layout.read_entries, [table, np.sort(positions)])
    return Entries(Words(*found[:2]), Words(*found[2:]))
