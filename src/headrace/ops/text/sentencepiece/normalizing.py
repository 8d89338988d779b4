"""A model's own rules for rewriting text, and its treatment of spaces."""

from __future__ import annotations

import numpy as np

from headrace.errors import OpInternalError
from headrace.formats.schema import Message
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, int32, routine, uint8
from headrace.ir.strings import span_since, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.strings.operands import literal_bytes, parts
from headrace.ops.strings.unicode import next_character
from headrace.ops.text.double_array import longest_key, up_to_null
from headrace.ops.text.sentencepiece.trie import longest_key_end

SPACE_MARK = Span[uint8](np.frombuffer("\N{LOWER ONE EIGHTH BLOCK}".encode(), np.uint8))
REPLACEMENT = Span[uint8](np.frombuffer("\N{REPLACEMENT CHARACTER}".encode(), np.uint8))


def _rewrite(
    text: Span[uint8], at: int, user_trie: Span[int], rules: Span[uint8], results: Span[uint8]
) -> tuple[Span[uint8], int]:
    """What takes the place of the text from `at` on, and where that text ends."""
    end = longest_key_end(user_trie, text, at)
    if end > at:
        return text[at:end], end
    value, end = longest_key(rules, text, at)
    if end > at:
        return up_to_null(results, value), end
    code, end = next_character(text, at)
    if code < 0:
        return REPLACEMENT, at + 1
    return text[at:end], end


def _add(part: Span[uint8], origin: int, result: Vector[uint8], origins: Vector[int32]) -> None:
    for byte in part:
        result.append(byte)
        origins.append(origin)


def _ends_with(text: Vector[uint8], first: int, end: Span[uint8]) -> bool:
    same = 0
    while same < min(len(end), len(text) - first):
        if text[len(text) - 1 - same] != end[len(end) - 1 - same]:
            break
        same += 1
    return same == len(end)


@routine
def _normalize(
    spans: Span[int],
    data: Span[uint8],
    user_trie: Span[int],
    rules: Span[uint8],
    results: Span[uint8],
    space: Span[uint8],
    space_before: bool,
    space_after: bool,
    trims_spaces: bool,
    out: Vector[int],
    result: Vector[uint8],
    origins: Vector[int32],
) -> None:
    """`origins` has an offset in the input for each byte of a string, and one for its end."""
    for row, span in enumerate(spans):
        text, first, at = text_of(span, data), len(result), 0
        has_begun, skips_space = False, trims_spaces
        while at < len(text):
            part, end = _rewrite(text, at, user_trie, rules, results)
            if not has_begun and not (trims_spaces and len(part) == 1 and part[0] == ord(" ")):
                has_begun = True
                _add(space[: len(space) if space_before else 0], at, result, origins)
            for i, byte in enumerate(part):
                skips_space = skips_space and byte == ord(" ")
                if not skips_space:
                    _add(space if byte == ord(" ") else part[i : i + 1], at, result, origins)
            if trims_spaces and len(part) > 0:
                skips_space = part[len(part) - 1] == ord(" ")
            at = end
        while trims_spaces and _ends_with(result, first, space):
            result.resize(len(result) - len(space))
            at = origins[len(result) + row]
            origins.resize(len(result) + row)
        _add(space[: len(space) if has_begun and space_after else 0], at, result, origins)
        origins.append(at)
        out.append(span_since(first, result))


def normalized(
    b: OpBuilder, x: Value, spec: Message, user_trie: Value, *, space_is_suffix: bool = False
) -> tuple[Value, Value, Value]:
    """The spans, the bytes, and the origins of those."""
    blob = spec.rules  # the length of a trie, the trie, and the strings that it points to
    end = 4 + int.from_bytes(blob[:4], "little")
    if blob and end > len(blob):
        raise OpInternalError("the model's rules of normalisation are cut short")
    space = bytes(SPACE_MARK) if spec.escapes_spaces else b" "
    texts = (literal_bytes(b, each) for each in (blob[4:end], blob[end:], space))
    where = spec.adds_space and not space_is_suffix, spec.adds_space and space_is_suffix
    options = map(b.const, (*where, spec.trims_spaces))
    spans, data, origins = b.routine(
        _normalize, *parts(b, x), user_trie, *texts, *options, shapes=[[x.size]]
    )
    return spans, data, origins
