"""A hash table as one vector of words, and the routines that work on it.

The vector has a header, then buckets for linear probing, then entries in the order of their
insertion. An entry is a key's words followed by its value's. Having no pointers, a table can be a
program's parameter, and be mapped from a file.

A bucket is 0, or holds 32 bits of a key's hash, a bit that says it was removed, and where its entry
is. A removed key keeps its entry, until it comes back or the table is rebuilt.

A string takes a word for every seven bytes. The top byte says how many are left, up to `_MORE`, so
no key is a prefix of another. A value that is a string is the position of such words.
"""

from __future__ import annotations

from typing import NamedTuple

from headrace.dtypes import INT64
from headrace.ir.routine import MutableSpan, Span, Vector, routine, uint8
from headrace.ir.strings import span_of, start_of
from headrace.ops.words import half_word_at

# The header. A key or a value has several parts if it is a vector.
SEED, SEED_WORDS = 0, 3
KEY_FORM, KEY_PARTS, VALUE_FORM, VALUE_PARTS = 3, 4, 5, 6
BUCKET_BITS, BUCKETS_USED, COUNT, END = 7, 8, 9, 10
DENSE_BUCKETS = 11  # how many TensorFlow's own table would have
HEADER = 12

WIDE, NARROW, TEXT = range(3)  # two narrow values share a word
BYTES_IN_WORD = 7
REMOVED, POSITION = 1 << 31, (1 << 31) - 1

_MORE = BYTES_IN_WORD + 1
_LOW_HALF = 0xFFFFFFFF
_SCATTER = 0x2545F4914F6CDD1D
_BLOCK = 64  # keys
_FITS_IN_CACHE = 1 << 15  # words


def _text_word(data: Span[uint8], at: int, end: int) -> int:
    count, word = min(end - at, BYTES_IN_WORD), 0
    if at + 8 <= len(data):
        eight = data[at : at + 8]
        word = (half_word_at(eight, 0) | half_word_at(eight, 4) << 32) & ((1 << 8 * count) - 1)
    else:
        for i in range(count):
            word |= data[at + i] << 8 * i
    return word | min(end - at, _MORE) << 56


def _append_text(table: Span[int], at: int, spans: Vector[int], text: Vector[uint8]) -> int:
    """Says where the string's words end."""
    start = len(text)
    while True:
        word, at = table[at], at + 1
        for i in range(min(word >> 56, BYTES_IN_WORD)):
            text.append(word >> 8 * i)
        if word >> 56 != _MORE:
            spans.append(span_of(start, len(text)))
            return at


def _mixed(table: Span[int], state: int, word: int) -> int:
    """The seed's words are secret factors, so whoever chooses keys cannot tell which collide."""
    state += (word & _LOW_HALF) * table[SEED + 1] + (word >> 32 & _LOW_HALF) * table[SEED + 2]
    state = (state ^ state >> 32 & _LOW_HALF) * _SCATTER
    return state ^ state >> 32 & _LOW_HALF


def _home(table: Span[int], hashed: int) -> int:
    bits = table[BUCKET_BITS]
    return HEADER + (hashed >> 64 - bits & (1 << bits) - 1)


class _Block(NamedTuple):
    """Some keys as words. Their buckets and entries are fetched together, so the misses overlap."""

    words: Vector[int]
    starts: Vector[int]
    hashes: Vector[int]
    fetched: Vector[int]


def _new_block() -> _Block:
    block = _Block(Vector(INT64), Vector(INT64), Vector(INT64), Vector(INT64))
    block.starts.resize(_BLOCK + 1)
    block.hashes.resize(_BLOCK)
    block.fetched.resize(_BLOCK)
    return block


def _fill(block: _Block, table: Span[int], keys: Span[int], data: Span[uint8], first: int) -> int:
    """With the keys from number `first` on. Says how many it took."""
    parts, is_text = table[KEY_PARTS], table[KEY_FORM] == TEXT
    count = min(len(keys) // parts - first, _BLOCK)
    block.words.clear()
    for i in range(count):
        hashed = table[SEED]
        for part in keys[(first + i) * parts : (first + i + 1) * parts]:
            at, end = start_of(part), start_of(part) + (part >> 32)
            while True:
                word = _text_word(data, at, end) if is_text else part
                block.words.append(word)
                hashed, at = _mixed(table, hashed, word), at + BYTES_IN_WORD
                if not is_text or at >= end:
                    break
        block.starts[i + 1], block.hashes[i] = len(block.words), _mixed(table, hashed, 0)
    if len(table) > _FITS_IN_CACHE:
        for i in range(count):
            block.fetched[i] = table[_home(table, block.hashes[i])]
        for i in range(count):  # apart, since a mispredicted branch would stop the fetching
            at = _candidate(table, _home(table, block.hashes[i]), block.hashes[i])
            block.fetched[i] = table[at] & POSITION
        for i in range(count):
            entry = block.fetched[i]
            block.fetched[i] = table[entry] ^ table[min(entry + 2, len(table) - 1)]
    return count


def _after(table: Span[int], at: int) -> int:
    return HEADER + (at + 1 - HEADER & (1 << table[BUCKET_BITS]) - 1)


def _candidate(table: Span[int], at: int, hashed: int) -> int:
    """The first bucket from `at` on that is empty, or has the bits of this hash."""
    while table[at] != 0 and table[at] >> 32 != hashed << 32 >> 32:
        at = _after(table, at)
    return at


def _bucket_of(table: Span[int], block: _Block, i: int) -> int:
    """Where the key's bucket is, or the empty one that it would get."""
    hashed, start, stop = block.hashes[i], block.starts[i], block.starts[i + 1]
    at = _home(table, hashed)
    while True:
        at, same = _candidate(table, at, hashed), 0
        if not table[at]:
            return at
        entry = table[at] & POSITION
        while start + same < stop and table[entry + same] == block.words[start + same]:
            same += 1
        if start + same == stop:
            return at
        at = _after(table, at)


def _append_value(table: Span[int], at: int, values: Vector[int], text: Vector[uint8]) -> None:
    for part in range(table[VALUE_PARTS]):
        if table[VALUE_FORM] == TEXT:
            _append_text(table, table[at + part], values, text)
        elif table[VALUE_FORM] == NARROW:
            values.append(table[at + (part >> 1)] >> 32 * (part & 1))
        else:
            values.append(table[at + part])


@routine
def find(
    table: Span[int],
    keys: Span[int],
    key_data: Span[uint8],
    defaults: Span[int],
    default_data: Span[uint8],
    values: Vector[int],
    text: Vector[uint8],
) -> None:
    """There is one default, or one for each key."""
    block, parts = _new_block(), table[VALUE_PARTS]
    for first in range(0, len(keys) // table[KEY_PARTS], _BLOCK):
        for i in range(_fill(block, table, keys, key_data, first)):
            bucket = table[_bucket_of(table, block, i)]
            if bucket != 0 and not bucket & REMOVED:
                key_length = block.starts[i + 1] - block.starts[i]
                _append_value(table, (bucket & POSITION) + key_length, values, text)
                continue
            start = 0 if len(defaults) == parts else (first + i) * parts
            for word in defaults[start : start + parts]:
                if table[VALUE_FORM] == TEXT:
                    text.extend(default_data[start_of(word) : start_of(word) + (word >> 32)])
                    word = span_of(len(text) - (word >> 32), len(text))
                values.append(word)


def _push(table: MutableSpan[int], word: int) -> None:
    table[table[END]] = word
    table[END] += 1


def _put_value(table: MutableSpan[int], at: int, value: Span[int], data: Span[uint8]) -> None:
    for part, word in enumerate(value):
        if table[VALUE_FORM] == TEXT:
            table[at + part], start, length = table[END], start_of(word), word >> 32
            for done in range(0, max(length, 1), BYTES_IN_WORD):
                _push(table, _text_word(data, start + done, start + length))
        elif table[VALUE_FORM] == WIDE:
            table[at + part] = word
        elif part & 1:
            table[at + (part >> 1)] |= word << 32
        else:
            table[at + (part >> 1)] = word & _LOW_HALF


@routine
def update(
    table: MutableSpan[int],
    keys: Span[int],
    key_data: Span[uint8],
    values: Span[int],
    value_data: Span[uint8],
    removes: bool,
) -> None:
    """Inserts or removes the keys, in place. The caller has seen to it that there is room."""
    block, parts = _new_block(), table[VALUE_PARTS]
    for first in range(0, len(keys) // table[KEY_PARTS], _BLOCK):
        for i in range(_fill(block, table, keys, key_data, first)):
            at, start, stop = _bucket_of(table, block, i), block.starts[i], block.starts[i + 1]
            was_there = table[at] != 0 and not table[at] & REMOVED
            if removes:
                table[at] |= REMOVED if was_there else 0
                table[COUNT] -= int(was_there)
                continue
            if not table[at]:
                table[at] = block.hashes[i] << 32 | table[END]
                table[BUCKETS_USED] += 1
                for j in range(start, stop):
                    _push(table, block.words[j])
                table[END] += (parts + 1) // 2 if table[VALUE_FORM] == NARROW else parts
            table[at] &= ~REMOVED
            table[COUNT] += int(not was_there)
            value = values[(first + i) * parts : (first + i + 1) * parts]
            _put_value(table, (table[at] & POSITION) + stop - start, value, value_data)


@routine
def read_entries(
    table: Span[int],
    entries: Span[int],
    keys: Vector[int],
    key_data: Vector[uint8],
    values: Vector[int],
    value_data: Vector[uint8],
) -> None:
    for at in entries:
        for _ in range(table[KEY_PARTS]):
            if table[KEY_FORM] == TEXT:
                at = _append_text(table, at, keys, key_data)
            else:
                keys.append(table[at])
                at += 1
        _append_value(table, at, values, value_data)


class Prefixes(NamedTuple):
    """A string, set up so that each of its prefixes is looked up in constant time."""

    words: Vector[int]
    hashes: Vector[int]
    """Of the words before each."""


def set_prefixes(
    prefixes: Prefixes, table: Span[int], head: Span[uint8], tail: Span[uint8]
) -> None:
    """For the string that is `head` and then `tail`."""
    prefixes.words.clear()
    prefixes.hashes.clear()
    hashed, word, filled = table[SEED], 0, 0
    for i in range(len(head) + len(tail)):
        if filled == BYTES_IN_WORD:
            prefixes.words.append(word | _MORE << 56)
            prefixes.hashes.append(hashed)
            hashed, word, filled = _mixed(table, hashed, word | _MORE << 56), 0, 0
        word |= (head[i] if i < len(head) else tail[i - len(head)]) << 8 * filled
        filled += 1
    prefixes.words.append(word)
    prefixes.hashes.append(hashed)


def value_of_prefix(prefixes: Prefixes, table: Span[int], length: int, default: int) -> int:
    """In a table from strings to int64. `length` is at least 1."""
    last = (length - 1) // BYTES_IN_WORD
    count = length - last * BYTES_IN_WORD
    word = prefixes.words[last] & (1 << 8 * count) - 1 | count << 56
    hashed = _mixed(table, _mixed(table, prefixes.hashes[last], word), 0)
    at = _home(table, hashed)
    while True:
        at, same = _candidate(table, at, hashed), 0
        if not table[at]:
            return default
        entry = table[at] & POSITION
        while same < last and table[entry + same] == prefixes.words[same]:
            same += 1
        if same == last and table[entry + last] == word:
            return default if table[at] & REMOVED else table[entry + last + 1]
        at = _after(table, at)
