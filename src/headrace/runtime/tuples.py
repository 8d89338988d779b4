"""A fast `itemgetter` that always gives a tuple."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any


def picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """Like `itemgetter`, but it gives a tuple for any number of keys."""
    if len(keys) == 1:
        (key,) = keys
        return lambda items: (items[key],)
    return itemgetter(*keys) if keys else lambda _: ()
