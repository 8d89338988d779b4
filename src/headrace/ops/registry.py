"""The decorators that define an op, and the table that they fill.

A definition takes the op's inputs in order, a list for each list input, and then as keywords the
attrs that it wants. It returns the outputs: one alone, or a tuple with a list for each list output.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack

from headrace.dtypes import DType
from headrace.graph import op_table

INDEX_PATH = Path(__file__).with_name("index.txt")

F = TypeVar("F", bound=Callable[..., Any])


class Options(TypedDict, total=False):
    types: Mapping[str, Callable[[DType], bool]]
    """For type attrs, the dtypes that this definition covers. Another may cover the rest."""
    when: Callable[..., bool]
    """Takes attrs as keywords. Where it holds, this definition replaces those without one."""
    validate: Callable[..., None]
    """Checks attrs, which it takes as keywords, once when the node's kernel is built."""
    writes: bool
    """It changes a variable that is one of its inputs."""
    forwards: bool
    """It passes inputs on, so it takes any value as it is, and reference variables stay such."""
    shapes: Callable[..., Any]
    """Of a host kernel's outputs. It is written like a lowering, but gives a shape for each
    tensor, with None for a size that only running shows, and None for what is no tensor. Without
    it the rank is unknown too, and the program has to end before the outputs are used."""
    heavy_from: int
    """A pure host kernel spends its time outside the GIL, and is worth another thread if its first
    input has more elements than this, or strings of more bytes on average."""
    harmless: bool
    """TensorFlow calls it stateful, but running it once more leaves no trace: a lookup, say."""


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    on_host: bool
    types: Mapping[str, Callable[[DType], bool]] = field(default_factory=dict)
    when: Callable[..., bool] | None = None
    validate: Callable[..., None] | None = None
    writes: bool = False
    forwards: bool = False
    shapes: Callable[..., Any] | None = None
    heavy_from: int | None = None
    harmless: bool = False

    def covers(self, attrs: Mapping[str, Any]) -> bool:
        return all(accepts(attrs[name]) for name, accepts in self.types.items() if name in attrs)


_DEFINITIONS: dict[str, list[Definition]] = {}
_OPS_BY_MODULE: dict[str, set[str]] = {}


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
        _OPS_BY_MODULE.setdefault(_module_being_imported(), set()).update(ops)
        for op in ops:
            _DEFINITIONS.setdefault(op, []).append(Definition(function, on_host, **options))
        return function

    return register


def _module_being_imported() -> str:
    """A function may be made in one module, and be registered by another."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals["__name__"]).removeprefix("headrace.ops.")


class _Definitions(Mapping[str, list[Definition]]):
    """Importing every op is slower than compiling a small model, hence the index."""

    def __init__(self) -> None:
        self._modules: dict[str, list[str]] = {}
        for line in INDEX_PATH.read_text("ascii").splitlines()[1:]:
            module, *ops = line.split()
            for op in ops:
                self._modules.setdefault(op, []).append(module)
        self._found: dict[str, list[Definition] | None] = {}

    def __getitem__(self, op: str) -> list[Definition]:
        found: list[Definition] | None = self.get(op)
        if found is None:
            raise KeyError(op)
        return found

    def get(self, op: str, default: Any = None) -> Any:
        if op not in self._found:
            for module in self._modules.get(op, ()):
                importlib.import_module(f"headrace.ops.{module}")
            if op not in _DEFINITIONS and op in op_table.names():
                _import_all()  # it may be newer than the index
            self._found[op] = _DEFINITIONS.get(op)
        return self._found[op] or default

    def __iter__(self) -> Iterator[str]:
        return iter(_import_all())

    def __len__(self) -> int:
        return len(_import_all())


@functools.cache
def _import_all() -> Mapping[str, list[Definition]]:
    import pkgutil

    package = importlib.import_module("headrace.ops")
    for module in pkgutil.walk_packages(package.__path__, "headrace.ops."):
        importlib.import_module(module.name)
    return _DEFINITIONS


@functools.cache
def definitions() -> Mapping[str, list[Definition]]:
    return _Definitions()


def those_that_write(ops: Iterable[str]) -> set[str]:
    return {op for op in ops if any(each.writes for each in definitions().get(op, ()))}


def heavy_from(op: str) -> int | None:
    return next((each.heavy_from for each in definitions().get(op, ()) if each.heavy_from), None)


def current_index() -> str:
    """What the file at `INDEX_PATH` should hold."""
    _import_all()
    lines = (f"{module} {' '.join(sorted(ops))}" for module, ops in sorted(_OPS_BY_MODULE.items()))
    return "\n".join(["# Written by scripts/generate_op_index.py.", *lines, ""])
