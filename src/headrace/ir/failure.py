"""Describes the error that a failed `check` raises."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from headrace.errors import Error

if TYPE_CHECKING:
    from headrace.ir.routine import Span, uint8

TEXT_SLOT = "{:t}"
"""In a template, the place of a detail that is a `text_word`."""
EXCERPT_WORDS = 12
TOO_LARGE = "a tensor would have more than the limit of 2147483647 elements"
"""A check with this message only protects memory, so it goes if the tensor does."""


@dataclass(frozen=True)
class Failure:
    """A class of error, and a message that the check's details fill in."""

    error: type[Error]
    template: str
    node: str
    node_op: str
    names: tuple[str, ...] = ()

    def exception(self, details: Sequence[Any]) -> Error:
        error = self.error(named(filled(self.template, details), self.names))
        return error.at_node(self.node, self.node_op) if self.node else error


def text_word(text: Span[uint8], position: int, count: int) -> int:
    """For routines: one of `count` words that show the start of a text, with no control codes."""
    word = 0
    for at in range(8 * position, min(8 * position + 8, len(text))):
        byte = ord("?") if (text[at] < 32 and text[at] != 10) or text[at] == 127 else text[at]
        is_cut = len(text) > 8 * count and at >= 8 * count - 3
        word |= (ord(".") if is_cut else byte) << 8 * (at & 7)
    return word


def filled(template: str, details: Sequence[Any]) -> str:
    from string import Formatter  # a warm start does without it

    message, rest = b"", iter(details)
    for text, slot, kind, _ in Formatter().parse(template):
        message += text.encode(errors="backslashreplace")
        if kind:
            message += (int(next(rest)) % (1 << 64)).to_bytes(8, "little").rstrip(b"\0")
        elif slot is not None:
            message += str(next(rest)).encode()
    return message.decode(errors="backslashreplace")


def named(message: str, names: Sequence[str]) -> str:
    """A routine's message holds only numbers. It writes `#2` for the third of its call's names."""
    return re.sub(r"#(\d+)", lambda x: names[int(x[1])], message) if names else message


def literal(text: str) -> str:
    """`text` as part of a template, whatever braces it holds."""
    return text.replace("{", "{{").replace("}", "}}")
