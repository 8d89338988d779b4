"""The decorators that define an op, and the table that they fill.

A definition takes the op's inputs in order, a list for each list input, and then as keywords the
attrs that it wants. It returns the outputs: one alone, or a tuple with a list for each list output.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict, TypeVar, Unpack

from headrace.dtypes import DType

F = TypeVar("F", bound=Callable[..., Any])


class Options(TypedDict, total=False):
    types: Mapping[str, Callable[[DType], bool]]
    """For type attrs, the dtypes that this definition covers. Another may cover the rest."""
    validate: Callable[..., None]
    """Checks attrs, which it takes as keywords, once when the node's kernel is built."""
    writes: bool
    """It changes a variable that is one of its inputs."""
    forwards: bool
    """It passes inputs on, so it takes any value as it is, and reference variables stay such."""
    harmless: bool
    """TensorFlow calls it stateful, but running it once more leaves no trace: a lookup, say."""


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    on_host: bool
    types: Mapping[str, Callable[[DType], bool]] = field(default_factory=dict)
    validate: Callable[..., None] | None = None
    writes: bool = False
    forwards: bool = False
    harmless: bool = False

    def covers(self, attrs: Mapping[str, Any]) -> bool:
        return all(accepts(attrs[name]) for name, accepts in self.types.items() if name in attrs)


_DEFINITIONS: dict[str, list[Definition]] = {}


def lowering(*ops: str, **options: Unpack[Options]) -> Callable[[F], F]:
    """Define ops by the primitives that they build. The function takes an `OpBuilder` first."""
    return _register(ops, False, options)


def host_kernel(*ops: str, **options: Unpack[Options]) -> Callable[[F], F]:
    """Define ops on NumPy arrays, which the function must neither change nor keep.

    One that has state or effects takes a `Context` first, in a parameter named `context`.
    """
    return _register(ops, True, options)


def _register(ops: tuple[str, ...], on_host: bool, options: Options) -> Callable[[F], F]:
    def register(function: F) -> F:
        for op in ops:
            _DEFINITIONS.setdefault(op, []).append(Definition(function, on_host, **options))
        return function

    return register


@functools.cache
def definitions() -> Mapping[str, list[Definition]]:
    package = importlib.import_module("headrace.ops")
    for module in pkgutil.walk_packages(package.__path__, "headrace.ops."):
        importlib.import_module(module.name)
    return _DEFINITIONS
