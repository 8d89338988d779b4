"""The tables of rules.

A rule takes the batch, the node and a value for each input, of which at least one is not shared.
It returns the output or a list of them: a `Value`, or a `Tensor` that is stacked. It raises
`Declined` unless the result is what the node would give for each row.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
RAGGED_RULES: dict[str, Callable[..., Any]] = {}
"""For nodes with a ragged input."""


def rule(*ops: str, ragged: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        (RAGGED_RULES if ragged else RULES).update(dict.fromkeys(ops, function))
        return function

    return register
