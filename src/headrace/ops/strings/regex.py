"""Regular expressions, by RE2 on the host. `simple_regex` takes the common ones."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

from headrace import dtypes
from headrace.dtypes import Array
from headrace.ops import host_shapes
from headrace.ops.host_arrays import map_elements, scalar
from headrace.ops.registry import host_kernel
from headrace.ops.strings.character_sets import compile_pattern

# Bytes. The binding takes the GIL again for each match, so only full matches of long text overlap.
_LONG = 1 << 13
_ESCAPE = re.compile(rb"\\(.?)", re.DOTALL)
_ONE_CHARACTER = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]"
    rb"|(?:\xe0[\xa0-\xbf]|[\xe1-\xef][\x80-\xbf])[\x80-\xbf]"
    rb"|(?:\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf]{2}"
)


@functools.lru_cache(maxsize=128)
def _matcher(pattern: bytes, anchor: str) -> Callable[[bytes, int, int], list[tuple[int, int]]]:
    """Gives the span of each group between two positions, or -1s.

    The binding's public methods wrap this call, at several times its cost.
    """
    import re2

    regex = compile_pattern(pattern)
    with contextlib.suppress(AttributeError):
        return functools.partial(regex._regexp.Match, getattr(re2._Anchor, anchor))
    find = regex.search if anchor == "UNANCHORED" else regex.fullmatch

    def spans(text: bytes, start: int, end: int) -> list[tuple[int, int]]:
        match = find(text, start, end)
        return [*map(match.span, range(regex.groups + 1))] if match else [(-1, -1)]

    return spans


def _check_pattern(*, pattern: bytes) -> None:
    compile_pattern(pattern)


@host_kernel(
    "StaticRegexFullMatch", validate=_check_pattern, shapes=host_shapes.like_first, heavy_from=_LONG
)
def static_full_match(x: Array, *, pattern: bytes) -> Array:
    match = _matcher(pattern, "ANCHOR_BOTH")
    return map_elements(lambda text: match(text, 0, len(text))[0][0] == 0, x, dtypes.BOOL)


@host_kernel("RegexFullMatch", shapes=host_shapes.like_first, heavy_from=_LONG)
def full_match(x: Array, pattern: Array) -> Array:
    return static_full_match(x, pattern=scalar(pattern, "pattern"))


@host_kernel("StaticRegexReplace", validate=_check_pattern, shapes=host_shapes.like_first)
def static_replace(x: Array, *, pattern: bytes, rewrite: bytes, replace_global: bool) -> Array:
    return map_elements(_replacer(pattern, rewrite, replace_global), x)


@host_kernel("RegexReplace", shapes=host_shapes.like_first)
def replace(x: Array, pattern: Array, rewrite: Array, *, replace_global: bool) -> Array:
    replacer = _replacer(scalar(pattern, "pattern"), scalar(rewrite, "rewrite"), replace_global)
    return map_elements(replacer, x)


def _parse_rewrite(rewrite: bytes) -> tuple[list[bytes | int], bool]:
    """Literal text and group numbers up to the first bad escape, and whether there is none."""
    parts: list[bytes | int] = []
    for position, piece in enumerate(_ESCAPE.split(rewrite)):
        if position % 2 == 0 or piece == b"\\":
            parts.append(piece)
        elif piece.isdigit():
            parts.append(int(piece))
        else:
            return parts, False
    return parts, True


@functools.lru_cache(maxsize=128)
def _replacer(pattern: bytes, rewrite: bytes, everywhere: bool) -> Callable[[bytes], bytes]:
    """RE2's own replacement. The binding's `sub` is Python's, in escapes and in empty matches."""
    regex = compile_pattern(pattern)
    parts, is_valid = _parse_rewrite(rewrite)
    highest_group = max((int(d) for d in _ESCAPE.findall(rewrite) if d.isdigit()), default=0)
    if highest_group > regex.groups or not (is_valid or everywhere):
        return bytes

    search, is_literal = _matcher(pattern, "UNANCHORED"), len(parts) == 1

    def replace_in(text: bytes) -> bytes:
        pieces: list[Any] = []
        position, last_end, length = 0, -1, len(text)
        while position <= length:
            spans = search(text, position, length)
            start, end = spans[0]
            if start < 0:
                break
            if end == last_end:  # an empty match may not touch the one before it
                character = _ONE_CHARACTER.match(text, position)
                end = character.end() if character else position + 1
                pieces.append(text[position:end])
            else:
                pieces.append(text[position:start])
                pieces += (
                    parts
                    if is_literal
                    else [text[slice(*spans[p])] if isinstance(p, int) else p for p in parts]
                )
                last_end = end
            position = end
            if not everywhere:
                break
        return b"".join([*pieces, text[position:]]) if pieces else text

    return replace_in
