"""`Signature`: a named set of inputs and outputs by which a model is called."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from headrace.backends.xla import require_jax
from headrace.dtypes import Array
from headrace.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from headrace.formats.saved_model.header import SignatureDef, TensorInfo
from headrace.graph.model import Port, parse_port
from headrace.runtime.call import Call, UnfedError
from headrace.runtime.feeds import describe, fits
from headrace.runtime.log import Compilation, Log
from headrace.runtime.session import Session
from headrace.runtime.tuples import picker

T = TypeVar("T")

_Take = Callable[[Mapping[str, Any]], Sequence[Any]]
"""Gives a call's arguments. None stands for the keywords' values as they come."""
_Route = tuple[Callable[[Sequence[Any]], list[Array]], _Take | None, Call]
"""A plain tuple with a bound method, as Python's fast paths for these show in a small model."""


class UnknownName(NotFoundError, KeyError):
    """Also a KeyError, so that `in` and `get` work as on any mapping."""


class SparseArray(NamedTuple):
    """A sparse input or output, as in `tf.SparseTensor`."""

    indices: Array
    values: Array
    dense_shape: Array


class RaggedArray(NamedTuple):
    """A ragged input or output, as in `tf.RaggedTensor`. The values may be ragged in turn."""

    values: Array | RaggedArray
    row_splits: Array


class Signature:
    """Call it with its inputs as keywords, for a dict of its outputs."""

    def __init__(self, session: Session, name: str, definition: SignatureDef) -> None:
        self.name = name
        self.inputs: Mapping[str, TensorInfo] = MappingProxyType(definition.inputs)
        self.outputs: Mapping[str, TensorInfo] = MappingProxyType(definition.outputs)
        self._open: Session | None = session
        self._defaults = definition.defaults
        self._routes: dict[tuple[str, ...], _Route] = {}
        self._log = Log()
        self._output_names = list(self.outputs)
        self._is_dense = not any(x.components for x in self.outputs.values())

    def __repr__(self) -> str:
        return f"<Signature {self.name!r}: ({_listed(self.inputs)}) -> ({_listed(self.outputs)})>"

    @property
    def _session(self) -> Session:
        return require_open(self._open)

    def _close(self) -> None:
        self._open, self._routes = None, {}
        self._log = Log(self._log.compilations)

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        if self._defaults:
            inputs = self._defaults | inputs
        run, take, _ = self._routes.get(tuple(inputs)) or self._route_for(tuple(inputs))
        results = run([*inputs.values()] if take is None else take(inputs))
        if not self._is_dense:
            parts = iter(results)
            return {key: assemble(info, parts) for key, info in self.outputs.items()}
        if len(results) == 1:
            return {self._output_names[0]: results[0]}
        return dict(zip(self._output_names, results))

    def compile(self, /, **shapes: Sequence[int | None]) -> None:
        """Compile now, so that the first request need not. None stands for a size that will vary.

        An input that is not named keeps the shape that the model declares.
        """
        from headrace.runtime.warm_up import warm_up

        self._refuse_unknown(shapes)
        call, types = self._call_for(tuple(self.inputs)), []
        for feed in call.feeds:
            shape = shapes.get(feed.label, feed.shape)
            if shape is None:
                raise InvalidArgumentError(f"input {feed.label!r} has no declared rank: give one")
            sizes = _as_sizes(feed.label, shape)
            is_shape = all(n is None or n >= 0 for n in sizes)
            if feed.shape is not None and len(sizes) == len(feed.shape):
                sizes = tuple(fixed if n is None else n for n, fixed in zip(sizes, feed.shape))
            if not is_shape or not fits(sizes, feed.shape):
                expected = describe(feed.dtype, feed.shape)
                raise InvalidArgumentError(f"input {feed.label!r} is {expected}, not {list(shape)}")
            types.append((feed.dtype, sizes))
        warm_up(call, types)

    def to_jax(self) -> Callable[..., dict[str, Any]]:
        """The same call as a JAX function, for `jax.jit`, `jax.vmap` and `jax.grad`.

        The signature must change no variable and need no host kernel.
        """
        require_jax("to_jax")
        from headrace.runtime.jax_function import JaxFunction

        functions: dict[tuple[str, ...], JaxFunction] = {}

        def function(**inputs: Any) -> dict[str, Any]:
            inputs = self._defaults | inputs
            call = self._call_for(keys := tuple(inputs))
            if keys not in functions:
                functions[keys] = JaxFunction(self.name, call)
            results = iter(functions[keys](self._arguments(call, inputs)))
            return {key: assemble(info, results) for key, info in self.outputs.items()}

        return function

    @property
    def compilations(self) -> tuple[Compilation, ...]:
        """The latest programs built for this signature, each with the reason for it.

        One that came from the disk cache was not built, and is not listed.
        """
        return tuple(self._log.compilations)

    def _refuse_unknown(self, keys: Any) -> None:
        if unknown := [key for key in keys if key not in self.inputs]:
            problem = f"has no input {', '.join(map(repr, unknown))}"
            raise InvalidArgumentError(self._expectation(problem))

    def _expectation(self, problem: str) -> str:
        return f"signature {self.name!r} {problem}; it takes {_listed(self.inputs) or 'no inputs'}"

    def _call_for(self, keys: tuple[str, ...]) -> Call:
        return (self._routes.get(keys) or self._route_for(keys))[2]

    def _route_for(self, keys: tuple[str, ...]) -> _Route:
        """One call serves every order of the same keywords."""
        self._refuse_unknown(keys)
        ordered = [key for key in self.inputs if key in keys]
        known = self._routes.copy()  # another thread may add to it
        like = (call for other, (*_, call) in known.items() if set(other) == set(keys))
        call = next(like, None) or self._build(ordered)
        take: _Take | None
        if any(self.inputs[key].components for key in keys) or len(call.ports) < len(keys):
            take = functools.partial(self._arguments, call)
        else:
            take = None if list(keys) == ordered else picker(ordered)
        return self._routes.setdefault(keys, (call.__call__, take, call))

    def _arguments(self, call: Call, inputs: Mapping[str, Any]) -> list[Any]:
        by_port: dict[Port, Any] = {}
        for key, value in inputs.items():
            by_port.update(zip(ports_of(self.inputs[key]), split(key, self.inputs[key], value)))
        return [by_port[port] for port in call.ports]

    def _build(self, keys: list[str]) -> Call:
        fetches = ports_of(*self.outputs.values())
        labels = {port: key for key in keys for port in ports_of(self.inputs[key])}
        try:
            return Call(self._session, [*labels], fetches, labels=[*labels.values()], log=self._log)
        except UnfedError:
            if missing := [key for key in self.inputs if key not in keys]:
                problem = f"was not given {', '.join(map(repr, missing))}"
                raise InvalidArgumentError(self._expectation(problem)) from None
            raise


def require_open(part: T | None) -> T:
    if part is None:
        raise FailedPreconditionError("the model has been closed")
    return part


def _as_sizes(key: str, shape: Sequence[int | None]) -> tuple[int | None, ...]:
    try:
        return tuple(None if n is None else operator.index(n) for n in shape)
    except TypeError:
        problem = f"a list of integers and None, not {shape!r}"
        raise InvalidArgumentError(f"the shape of input {key!r} must be {problem}") from None


def _listed(infos: Mapping[str, TensorInfo]) -> str:
    return ", ".join(f"{key}: {describe(info.dtype, info.shape)}" for key, info in infos.items())


def ports_of(*infos: TensorInfo) -> list[Port]:
    return [parse_port(part.name) for info in infos for part in info.components or (info,)]


def split(key: str, info: TensorInfo, value: Any) -> list[Any]:
    if not info.components:
        return [value]
    parts: list[Any] = []
    if info.kind == "sparse" and hasattr(value, "dense_shape"):
        parts = [value.indices, value.values, value.dense_shape]
    elif hasattr(value, "row_splits"):
        while hasattr(value, "row_splits"):
            parts.append(value.row_splits)
            value = value.values
        parts.insert(0, value)
    elif isinstance(value, tuple):
        parts = list(value)
    if len(parts) != len(info.components):
        kinds = {"sparse": "a SparseArray", "ragged": "a RaggedArray"}
        expected = f"{kinds.get(info.kind, 'a tuple')} of {len(info.components)} arrays"
        raise InvalidArgumentError(f"input {key!r} must be {expected}")
    return parts


def assemble(info: TensorInfo, results: Iterator[Array]) -> Any:
    if not info.components:
        return next(results)
    parts = [next(results) for _ in info.components]
    if info.kind == "sparse":
        return SparseArray(*parts)
    if info.kind != "ragged":
        return tuple(parts)
    ragged: Array | RaggedArray = parts[0]
    for row_splits in reversed(parts[1:]):
        ragged = RaggedArray(ragged, row_splits)
    return ragged
