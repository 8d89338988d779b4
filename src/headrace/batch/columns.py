"""Matches a file's columns to the model's inputs and features."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.errors import InvalidArgumentError
from headrace.formats.saved_model.header import TensorInfo

_SPELLINGS: tuple[Callable[[str], str], ...] = (
    str,
    str.strip,
    lambda name: name.strip().casefold(),
    lambda name: re.sub(r"[\s_]+", "", name.casefold()),
)
"""Each is tried on all names before the next."""

_MAX_LISTED = 12


@dataclass(frozen=True)
class Wanted:
    """Inputs or features, each with an axis for the rows."""

    infos: Mapping[str, TensorInfo] = field(default_factory=dict)
    required: Sequence[str] = ()
    """A row must have these. The others have a value without it."""


class Layout(NamedTuple):
    """The positions of a table's columns."""

    read: dict[str, int]
    has_features: bool
    missing: list[str]
    """If it is empty, the table will do."""


@dataclass(frozen=True)
class Columns:
    inputs: Wanted
    uniform: Mapping[str, int | None]
    """Inputs with no axis for rows in the model, with their ranks. A call takes one row's value."""
    kept: Sequence[str] = ()
    records: str | None = None
    """The input that takes a TFRecord's record whole."""
    features: Wanted = field(default_factory=Wanted)
    """What the model parses, if that input takes tf.Examples."""

    def wanted(self, has_features: bool) -> Wanted:
        if not has_features:
            return self.inputs
        others = {key: x for key, x in self.inputs.infos.items() if key != self.records}
        return Wanted({**others, **self.features.infos}, self.features.required)

    def layout(self, names: Sequence[str]) -> Layout:
        """A column of whole tf.Examples goes before columns of their features."""
        is_whole = self.records in names and self.records not in self.features.infos
        has_features = bool(self.features.infos) and not is_whole
        wanted = self.wanted(has_features)
        read = matched(wanted.infos, names)
        missing = [key for key in wanted.required if key not in read]
        return Layout(read, has_features, missing if read or missing else list(wanted.infos))

    def kept_among(self, names: Sequence[str]) -> dict[str, int]:
        found = matched(self.kept, names)
        if missing := [name for name in self.kept if name not in found]:
            raise InvalidArgumentError(f"there is no column {listed(missing)} to keep{has(names)}")
        return {name: found[name] for name in self.kept}


def matched(keys: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    found: dict[str, int] = {}
    for spelled in _SPELLINGS:
        taken, columns = set(found.values()), dict[str, list[int]]()
        for position, name in enumerate(names):
            if position not in taken:
                columns.setdefault(spelled(name), []).append(position)
        for key in [key for key in keys if key not in found and spelled(key) in columns]:
            first, *others = columns[spelled(key)]
            if others:
                both = f"{first + 1} ({names[first]!r}) and {others[0] + 1} ({names[others[0]]!r})"
                raise InvalidArgumentError(f"columns {both} both stand for {key!r}")
            if first in taken:
                raise InvalidArgumentError(
                    f"column {names[first]!r} stands for {key!r} and another"
                )
            found[key] = first
            taken.add(first)
    return found


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" * (len(names) > _MAX_LISTED)
    return ", ".join(repr(name[:60]) for name in names[:_MAX_LISTED]) + more


def has(names: Sequence[str]) -> str:
    return f"; it has {listed(names) or 'none'}"
