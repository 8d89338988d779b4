"""The descriptions of a TF2 model's traced functions, in a form that needs no protobuf.

A *structure* is a nest of lists, tuples, namedtuples and dicts, with Python constants and `Leaf`s.
"""

from __future__ import annotations

import collections
import functools
import inspect
import keyword
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace.formats.saved_model.header import SignatureDef

CALL = "__call__"

Place = tuple[str | int, ...]
"""The keys, fields and indices that lead into a structure."""


@dataclass(frozen=True)
class Leaf:
    """The place of a tensor, which may be sparse or ragged."""

    key: str
    """Its name in the trace's signature."""


@dataclass(frozen=True, eq=False)
class Trace:
    """A function's graph for one kind of arguments: what TensorFlow calls a concrete function."""

    function: str
    """Its name in the graph's library."""
    node: str
    """The call to it, which is in the graph once the trace is connected."""
    arguments: dict[str, Any]
    """A structure for each parameter."""
    result: Any
    signature: SignatureDef
    """The leaves, in the order of the function's own arguments and results."""


@dataclass(frozen=True, eq=False)
class SavedFunction:
    parameters: inspect.Signature
    traces: tuple[Trace, ...]
    problem: str | None = None
    """Why it cannot be called, if it has no traces."""


@dataclass(frozen=True)
class SavedFunctions:
    listed: dict[str, SavedFunction] = field(default_factory=dict)
    """By the shortest path to each one's object, and its attribute there."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Where another attribute leads to such an object too, the path that it is listed under."""

    def find(self, path: str) -> str | None:
        """The listed path. An object that can be called stands for its `__call__`."""
        if path in self.listed:
            return path
        found = ""
        for name in path.split("."):
            found = self._child(found, name)
        for _ in range(3):  # `__call__` may be such an object in turn
            if found in self.listed:
                return found
            found = self._child(found, CALL)
        return None

    def _child(self, parent: str, name: str) -> str:
        path = f"{parent}.{name}" if parent else name
        return self.aliases.get(path, path)


def named_tuple(name: str, fields: tuple[str, ...], values: Any) -> Any:
    return _named_tuple_class(name, fields)._make(values)


@functools.lru_cache(maxsize=1024)
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    valid = name if name.isidentifier() and not keyword.iskeyword(name) else "Tuple"
    base = collections.namedtuple(valid, fields, rename=True)  # type: ignore[misc]
    own = {"__slots__": (), "__reduce__": lambda self: (named_tuple, (name, fields, tuple(self)))}
    return type(valid, (base,), own)


def branches(structure: Any) -> Mapping[Any, Any] | None:
    """Its parts by key, field or index, in TensorFlow's order. None for anything but a nest."""
    if isinstance(structure, list | tuple):
        return dict(zip(getattr(structure, "_fields", range(len(structure))), structure))
    if isinstance(structure, Mapping):
        return {key: structure[key] for key in sorted(structure, key=str)}
    return None


def leaves(structure: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Constants too."""
    if (parts := branches(structure)) is None:
        yield place, structure
    else:
        for step, part in parts.items():
            yield from leaves(part, (*place, step))


def filled(structure: Any, value_of: Callable[[Leaf], Any]) -> Any:
    if type(structure) is Leaf:
        return value_of(structure)
    if isinstance(structure, dict):
        return {key: filled(part, value_of) for key, part in structure.items()}
    if isinstance(structure, list | tuple):
        make = getattr(structure, "_make", type(structure))
        return make(filled(part, value_of) for part in structure)
    return structure


@functools.lru_cache(maxsize=1024)
def parameter_name(name: str) -> str:
    """TensorFlow makes an identifier of each keyword, on saving and on calling."""
    plain = "".join(x if x.isalnum() else "_" for x in name)
    return plain if plain[:1].isalpha() else f"arg_{plain}"


def bind(parameters: inspect.Signature, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A value for each parameter. Raises TypeError."""
    keywords = {parameter_name(name): value for name, value in kwargs.items()}
    if len(keywords) < len(kwargs):
        raise TypeError(f"two of the keywords {list(kwargs)} stand for one parameter")
    bound = parameters.bind(*args, **keywords)
    if len(bound.arguments) < len(parameters.parameters):
        bound.apply_defaults()
    return bound.arguments
