"""What a `check` raises."""

from __future__ import annotations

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

    def exception(self, details: Sequence[Any]) -> Error:
        error = self.error(self.template.format(*map(str, details)))
        return error.at_node(self.node, self.node_op) if self.node else error


def literal(text: str) -> str:
    """`text` as part of a template, whatever braces it holds."""
    return text.replace("{", "{{").replace("}", "}}")
