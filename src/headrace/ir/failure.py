"""What a `check` raises."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headrace.errors import Error


@dataclass(frozen=True)
class Failure:
    error: type[Error]
    template: str
    node: str
    node_op: str
    names: tuple[str, ...] = ()

    def exception(self, details: Sequence[Any]) -> Error:
        error = self.error(named(self.template.format(*map(str, details)), self.names))
        return error.at_node(self.node, self.node_op) if self.node else error


def named(message: str, names: Sequence[str]) -> str:
    """A routine's message holds only numbers. It writes `#2` for the third of its call's names."""
    return re.sub(r"#(\d+)", lambda x: names[int(x[1])], message) if names else message


def literal(text: str) -> str:
    """`text` as part of a template, whatever braces it holds."""
    return text.replace("{", "{{").replace("}", "}}")
