"""The guards on a program's inputs: the dtypes, shapes and values that it was compiled for."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.graph.dead import DEAD
from headrace.graph.model import Port
from headrace.ir.guards import Guard
from headrace.ir.sizes import Shape, Sym
from headrace.state.resources import KnownResource, Reference, Variable


class InputDim(NamedTuple):
    """One integer of an input: a size along an axis, or an element."""

    port: Port
    position: int
    is_element: bool = False

    def __str__(self) -> str:
        return f"{'element' if self.is_element else 'axis'} {self.position} of {self.port}"


class Miss(NamedTuple):
    """Why a program cannot serve a call."""

    reason: str
    node: str = ""
    """The node that wanted a constant, if no symbol can stand for what changed."""
    variable: Variable | None = None
    """The variable whose shape changed."""
    is_guard: bool = False
    """Whether the sizes are of the right form, but fail a comparison that lowering relied on."""


def is_tensor(value: Any) -> bool:
    """Whether compiled code can take it."""
    return isinstance(value, np.ndarray) and value.dtype not in (dtypes.VARIANT, dtypes.RESOURCE)


def identity_of(value: Any) -> Hashable:
    """All that lowering can tell of a value that is no tensor."""
    variable = value.variable if isinstance(value, Reference) else value
    is_lasting = isinstance(variable, Variable | KnownResource) and not variable.is_anonymous
    return value if value is DEAD or is_lasting else None


def form_of(variable: Variable) -> Hashable:
    content = variable.content
    return content.shape if is_tensor(content) else content is not None


@dataclass
class ShapeProfile:
    """The sizes seen so far. One that has changed is a symbol in the next program."""

    declared_open: Iterable[InputDim] = ()
    open: set[InputDim] = field(default_factory=set)
    has_host: bool = False
    """Whether Python is there for what cannot be compiled, unlike in a JAX function."""
    computes_sizes: bool = False
    """Whether the back end takes sizes that the program computes."""
    is_generic: bool = False
    """Whether open sizes are treated as if the program computed them, so that nothing guards."""
    reshaped: set[Variable] = field(default_factory=set)
    """Variables whose shapes keep changing. They are read and written on the host."""
    _first: dict[InputDim, int] = field(default_factory=dict)

    def observe(self, values: Mapping[Port, Any], by_element: Iterable[Port]) -> None:
        seen = [
            (InputDim(port, axis), size)
            for port, value in values.items()
            if is_tensor(value)
            for axis, size in enumerate(value.shape)
        ]
        for port in by_element:
            if is_tensor(values[port]) and dtypes.is_integer(values[port].dtype):
                elements = values[port].ravel().tolist()
                seen += ((InputDim(port, i, True), element) for i, element in enumerate(elements))
        changed = {place for place, size in seen if self._first.setdefault(place, size) != size}
        if any(not place.is_element for place in changed):
            # Sizes vary in this service, so the others that the model leaves open will, too.
            changed.update(self.declared_open)
        self.open |= changed

    def open_where_unlike(self, other: InputGuards, values: Mapping[Port, Any]) -> None:
        """Count the shapes that another process compiled for as seen."""
        self.open.update(other.places.values())
        for port, (_, shape) in other.tensors.items():
            for axis, (size, actual) in enumerate(zip(shape, getattr(values[port], "shape", ()))):
                if not isinstance(size, Sym) and size != actual:
                    self.open.update([InputDim(port, axis), *self.declared_open])


@dataclass
class InputGuards:
    """What a call has to satisfy for one program to serve it."""

    tensors: dict[Port, tuple[DType, Shape]] = field(default_factory=dict)
    elements: dict[Port, tuple[Array, str]] = field(default_factory=dict)
    """Inputs that an op needed to know, as symbols where they vary, and the node that asked."""
    objects: dict[Port, Hashable] = field(default_factory=dict)
    variables: dict[Variable, Hashable] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    places: dict[str, InputDim] = field(default_factory=dict)
    """Where each symbol gets its value."""

    @property
    def is_partial(self) -> bool:
        """Whether some sizes need another program, even below the limit on sizes."""
        return any(guard.node for guard in self.guards)

    def accepts(self, values: Mapping[Port, Any]) -> bool:
        """For a program with no code at hand, which would test the guards itself."""
        symbols = self.bind(values)
        return not isinstance(symbols, Miss) and all(x.holds(symbols) for x in self.guards)

    def bind(self, values: Mapping[Port, Any]) -> dict[str, int] | Miss:
        """The symbols' values, if the inputs are of the program's form."""
        symbols: dict[str, int] = {}
        for port, identity in self.objects.items():
            if is_tensor(values[port]) or identity_of(values[port]) != identity:
                return Miss(f"{port} is another resource, or is dead or alive anew")
        for port, (dtype, shape) in self.tensors.items():
            value = values[port]
            if not is_tensor(value) or value.dtype != dtype or value.ndim != len(shape):
                return Miss(f"the dtype or rank of {port} changed")
            for axis, (size, actual) in enumerate(zip(shape, value.shape)):
                if isinstance(size, Sym):
                    symbols[size.key] = actual
                elif size != actual:
                    return Miss(f"{InputDim(port, axis)} is {actual}, not {size}")
        for port, (expected, node) in self.elements.items():
            value = values[port]
            if value.shape != expected.shape:
                return Miss(f"node {node!r} needs the value of {port}, whose shape changed", node)
            if not dtypes.is_integer(value.dtype):
                if value.tobytes() != expected.tobytes():
                    return Miss(f"node {node!r} needs the value of {port}, which changed", node)
                continue
            for i, (size, actual) in enumerate(zip(expected.flat, value.ravel().tolist())):
                if isinstance(size, Sym):
                    symbols[size.key] = actual
                elif size != actual:
                    return Miss(f"{InputDim(port, i, True)} is {actual}, not {size}")
        return symbols

    def miss_of(self, position: int) -> Miss:
        """For a call that fails this guard."""
        guard = self.guards[position]
        where = (f"{name} is {self.places[name]}" for name in sorted(guard.size.names))
        needs = f"node {guard.node!r} needs" if guard.node else "the limit on sizes is"
        reason = f"{needs} {guard} ({', '.join(where)})"
        return Miss(reason, guard.node, is_guard=bool(guard.node) and not guard.is_pin)

    def changed_variable(self) -> Variable | None:
        return next((v for v, form in self.variables.items() if form_of(v) != form), None)
