"""Unicode's normal forms and case folding. Malformed bytes pass through.

Text is rewritten in *segments*, across whose ends nothing is reordered or composed. They are cut
where ICU cuts them, since the offsets of a changed segment all map to its ends.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headrace.dtypes import INT32, INT64, Array
from headrace.errors import InvalidArgumentError
from headrace.ir.core import NeedsLibrary, Value
from headrace.ir.routine import Span, Vector, int32, routine, uint8
from headrace.ir.sizes import Shape
from headrace.ir.strings import packed, span_since, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import variants
from headrace.ops.host_arrays import row_lengths
from headrace.ops.registry import host_kernel, lowering
from headrace.ops.strings.operands import count_up_to, parts
from headrace.ops.strings.unicode import add_character, next_character
from headrace.ops.text import characters
from headrace.ops.text.characters import entry_of

FORMS, CASE_FOLDED = ("NFC", "NFD", "NFKC", "NFKD"), "NFKC_CF"

# An *item* is a code point, shifted left past the two fields that an entry also starts with.
RANK = 63  # of its combining class: 0 for a starter, and 1 for an overlay
COMBINES_BACK, ITEM_BITS = 1 << 6, 7
STARTS_SEGMENT, ENDS_SEGMENT, IS_NORMAL, IS_MAPPED = 1 << 7, 1 << 8, 1 << 9, 1 << 10
LENGTH_SHIFT, POSITION_SHIFT = 11, 16  # of the items that it is mapped to
CODE_BITS = 21  # a composition is three code points in a word: the two parts, and the result

# Hangul syllables are a leading consonant, a vowel and perhaps a trailing consonant.
SYLLABLE, LEAD, VOWEL, TRAIL = 0xAC00, 0x1100, 0x1161, 0x11A7
LEADS, VOWELS, TRAILS = 19, 21, 28
SYLLABLES = LEADS * VOWELS * TRAILS


class _Form(NamedTuple):
    table: Span[int32]
    mappings: Span[int32]
    compositions: Span[int]
    """In order. A form that only decomposes has none."""


def _composite(form: _Form, first: int, second: int) -> int:
    """0 if there is none."""
    if 0 <= first - LEAD < LEADS and 0 <= second - VOWEL < VOWELS:
        return SYLLABLE + ((first - LEAD) * VOWELS + second - VOWEL) * TRAILS
    if 0 <= first - SYLLABLE < SYLLABLES and 0 < second - TRAIL < TRAILS:
        return 0 if (first - SYLLABLE) % TRAILS else first + second - TRAIL
    pair = first << CODE_BITS | second
    at = count_up_to(form.compositions, pair << CODE_BITS)
    if at == len(form.compositions) or form.compositions[at] >> CODE_BITS != pair:
        return 0
    return form.compositions[at] - (pair << CODE_BITS)


def _decompose(form: _Form, code: int, entry: int, items: Vector[int32]) -> None:
    if entry & IS_MAPPED:
        at = entry >> POSITION_SHIFT
        items.extend(form.mappings[at : at + (entry >> LENGTH_SHIFT & 31)])
    elif 0 <= code - SYLLABLE < SYLLABLES:
        number = code - SYLLABLE
        items.append(LEAD + number // (VOWELS * TRAILS) << ITEM_BITS)
        items.append(VOWEL + number // TRAILS % VOWELS << ITEM_BITS | COMBINES_BACK)
        if number % TRAILS:
            items.append(TRAIL + number % TRAILS << ITEM_BITS | COMBINES_BACK)
    else:
        items.append(code << ITEM_BITS | entry & (RANK | COMBINES_BACK))


def _is_whole_syllable(items: Vector[int32]) -> bool:
    return (
        len(items) == 3
        and 0 <= (items[0] >> ITEM_BITS) - LEAD < LEADS
        and 0 <= (items[1] >> ITEM_BITS) - VOWEL < VOWELS
        and 0 < (items[2] >> ITEM_BITS) - TRAIL < TRAILS
    )


def _read_segment(form: _Form, text: Span[uint8], start: int, items: Vector[int32]) -> int:
    """Decomposes it, and says where it ends."""
    items.clear()
    at, highest, flags = start, 0, 0
    while at < len(text):
        code, end = next_character(text, at)
        entry, before = entry_of(form.table, code), len(items)
        if at > start and entry & STARTS_SEGMENT != 0:
            break
        _decompose(form, code, entry, items)
        at, flags = end, flags | entry
        for i in range(before, len(items)):
            highest = max(highest, items[i] & RANK) if items[i] & RANK else 0
        if len(form.compositions) == 0:
            if highest <= 1:
                break
        elif entry & ENDS_SEGMENT != 0 or (not flags & IS_MAPPED and _is_whole_syllable(items)):
            break
    return at


def _reorder(items: Vector[int32], ordered: Vector[int32]) -> None:
    """Sorts each run of marks, with a pass for each rank in it, so that long runs stay cheap."""
    ordered.clear()
    while len(ordered) < len(items):
        start = end = len(ordered)
        while end < len(items) and (end == start or items[end] & RANK != 0):
            end += 1
        rank = 0
        while len(ordered) < end:
            following = RANK
            for i in range(start, end):
                if items[i] & RANK == rank:
                    ordered.append(items[i])
                elif items[i] & RANK > rank:
                    following = min(following, items[i] & RANK)
            rank = following


def _compose(form: _Form, items: Vector[int32]) -> None:
    count, starter = 0, -1
    for i in range(len(items)):
        item, composite = items[i], 0
        if starter >= 0 and item & COMBINES_BACK != 0:
            is_blocked = starter < count - 1 and items[count - 1] & RANK >= item & RANK
            if not is_blocked:
                composite = _composite(form, items[starter] >> ITEM_BITS, item >> ITEM_BITS)
        if composite:
            items[starter] = composite << ITEM_BITS
        else:
            starter = starter if item & RANK else count
            items[count] = item
            count += 1
    items.resize(count)


def _differs(text: Span[uint8], result: Vector[uint8], start: int) -> bool:
    same = 0
    while same < min(len(text), len(result) - start) and text[same] == result[start + same]:
        same += 1
    return same < max(len(text), len(result) - start)


@routine
def _normalize(
    spans: Span[int],
    data: Span[uint8],
    table: Span[int32],
    mappings: Span[int32],
    compositions: Span[int],
    folds_case: bool,
    records_edits: bool,
    out: Vector[int],
    result: Vector[uint8],
    edits: Vector[int32],
    splits: Vector[int],
) -> None:
    """An edit is the start and the end of a changed segment, before and then after."""
    form = _Form(table, mappings, compositions)
    items: Vector[int32] = Vector(INT32)
    ordered: Vector[int32] = Vector(INT32)
    splits.append(0)
    for span in spans:
        text, first, at = text_of(span, data), len(result), 0
        while at < len(text):
            code, end = next_character(text, at)
            is_alone = end == len(text) or text[end] < 0x80
            if is_alone and 0 <= code < 0x80:
                result.append(code + 32 if folds_case and ord("A") <= code <= ord("Z") else code)
                at = end
                continue
            entry = entry_of(table, code)
            if entry & IS_NORMAL != 0 and (
                is_alone
                or code < 0
                or entry & ENDS_SEGMENT != 0
                or entry_of(table, next_character(text, end)[0]) & STARTS_SEGMENT != 0
            ):
                result.extend(text[at:end])
                at = end
                continue
            end, start = _read_segment(form, text, at, items), len(result)
            _reorder(items, ordered)
            if len(compositions):
                _compose(form, ordered)
            for i in range(len(ordered)):
                add_character(result, ordered[i] >> ITEM_BITS, 1)
            if records_edits and _differs(text[at:end], result, start):
                edits.append(at)
                edits.append(end)
                edits.append(start - first)
                edits.append(len(result) - first)
            at = end
        out.append(span_since(first, result))
        splits.append(len(edits) // 4)


def _normalized(b: OpBuilder, x: Value, form: str, *, records_edits: bool = False) -> list[Value]:
    """The strings, their edits, and the splits of those."""
    compositions = np.zeros(0, INT64) if form.endswith("D") else characters.load("compositions")
    tables = characters.load(form), characters.load("mappings"), compositions
    options = b.const(form == CASE_FOLDED), b.const(records_edits)
    spans, data, *edits = b.routine(
        _normalize, *parts(b, x), *map(b.constant, tables), *options, shapes=[x.shape]
    )
    return [packed(b, spans, data), *edits]


def _form(name: str) -> str:
    if name.upper() not in FORMS:
        raise InvalidArgumentError(f"the normalization form {name!r} is none of {', '.join(FORMS)}")
    return name.upper()


@lowering("CaseFoldUTF8")
def case_fold(b: OpBuilder, x: Value) -> Value:
    return _normalized(b, x, CASE_FOLDED)[0]


@lowering("NormalizeUTF8")
def normalize(b: OpBuilder, x: Value, *, normalization_form: str) -> Value:
    return _normalized(b, x, _form(normalization_form))[0]


@dataclass(frozen=True, eq=False)
class OffsetMap:
    """Of one string."""

    edits: Array
    source_length: int

    def sources(self, offsets: Array) -> Array:
        """An offset inside a changed segment goes to that segment's end."""
        edits = np.concatenate([np.zeros((1, 4), INT64), self.edits])
        offsets = np.maximum(offsets.astype(INT32), 0)
        last = edits[np.searchsorted(edits[:, 2], offsets, "right") - 1]
        source_start, source_end, start, end = last.T
        found = np.where(offsets == start, source_start, source_end + np.maximum(offsets - end, 0))
        return np.asarray(np.minimum(found, self.source_length))


def _shapes_with_map(b: OpBuilder, x: Value) -> tuple[Shape, None]:
    return x.shape, None


@lowering("NormalizeUTF8WithOffsetsMap", shapes=_shapes_with_map)
def normalize_with_map(b: OpBuilder, x: Value, *, normalization_form: str) -> tuple[Value, Any]:
    if not b.eager:
        raise NeedsLibrary("its maps of offsets live on the host")
    result, edits, splits = _normalized(b, x, _form(normalization_form), records_edits=True)
    rows, bounds = b.unwrap(edits).reshape(-1, 4), itertools.pairwise(b.unwrap(splits).tolist())
    maps = (OffsetMap(rows[i:j], len(text)) for (i, j), text in zip(bounds, b.unwrap(x).flat))
    return result, variants.tensor_of(maps, x.shape)


@host_kernel("FindSourceOffsets", shapes=lambda b, maps, offsets, splits: [offsets.size])
def find_source_offsets(maps: Any, offsets: Array, splits: Array) -> Array:
    """Rows without offsets have no map."""
    found, lengths = variants.elements_of(maps), row_lengths(splits, offsets.size)
    if not all(isinstance(each, OffsetMap) for each in found):
        raise InvalidArgumentError("its first input is not a map of offsets")
    if len(found) != (count := np.count_nonzero(lengths)):
        raise InvalidArgumentError(f"there are {len(found)} maps for {count} rows with offsets")
    rows = np.split(offsets.ravel(), splits[1:][lengths > 0])
    return np.concatenate([np.zeros(0, INT64), *map(OffsetMap.sources, found, rows)])
