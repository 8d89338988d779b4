"""What RE2 says is in a class of characters."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np

from headrace.errors import InvalidArgumentError

ODD_FORM = 0x110000
"""Stands for UTF-8 that is too long or too high. Where any character will do, RE2 lets it pass."""

Bounds = tuple[int, ...]
"""The code points at which a set's ranges start and end, in turn."""

_MAY_PICK_BEYOND_ASCII = re.compile(rb"\\[pPx0-7]|[\x80-\xff]")


@functools.lru_cache(maxsize=128)
def compile_pattern(pattern: bytes) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise InvalidArgumentError(f"the pattern {pattern!r} is not valid: {error}") from None


def _characters_below(end: int) -> bytes:
    text = np.arange(end, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    return text.encode(errors="surrogatepass")


@functools.lru_cache(maxsize=128)
def members(source: bytes) -> Bounds:
    runs, bounds = compile_pattern(source + b"+"), list[int]()
    end = ODD_FORM if _MAY_PICK_BEYOND_ASCII.search(source) else 0x80
    for match in runs.finditer(_characters_below(end)):
        run = match[0].decode(errors="surrogatepass")
        bounds += ord(run[0]), ord(run[-1]) + 1
    return (*bounds, end, ODD_FORM + 1) if runs.fullmatch(b"\xe0\x80\x80") else tuple(bounds)
