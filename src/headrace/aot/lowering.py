"""Lowers whole signatures, each to the one or two executables that serve all its open sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from headrace import dtypes
from headrace.aot.c_names import identifiers
from headrace.artifact.executable import Executable, Kind
from headrace.artifact.input_guards import InputDim, ShapeProfile
from headrace.dtypes import Array, DType
from headrace.errors import Error, InvalidArgumentError, UnimplementedError
from headrace.formats.saved_model.signature_def import SignatureDef, TensorInfo
from headrace.graph.model import Port
from headrace.graph.traversal import parse_port
from headrace.ir import sizes
from headrace.ir.core import SMALL, Role
from headrace.ir.guards import Guard
from headrace.lower.region import Region
from headrace.runtime.call import Call
from headrace.runtime.session import Session
from headrace.runtime.warm_up import typical_shape
from headrace.runtime.whole_call import failure_of, host_nodes, lower_whole, needs_host
from headrace.state.resources import Variable

_TYPICAL_ELEMENT = 4  # of an integer input, which may give a size


class Tensor(NamedTuple):
    """In C, a pointer to its elements and then an int64 for each axis."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...]


@dataclass
class Method:
    """One signature. Its C names start with `prefix`."""

    name: str
    prefix: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    arguments: Mapping[Port, int]
    """In their order, the executables' arguments, each with its position among the inputs."""
    executables: Sequence[Executable]
    """A run takes the first whose guards it passes."""

    @property
    def conditions(self) -> list[Guard]:
        """What the first program assumes, if there is none that serves all other sizes."""
        first, last = self.executables[0].guards, self.executables[-1].guards
        return [guard for guard in first.guards if guard.node] if last.is_partial else []

    def describe(self, condition: Guard) -> str:
        places = []
        for name in sorted(condition.size.names):
            port, position, is_element = self.executables[0].guards.places[name]
            key = self.inputs[self.arguments[port]].name
            places.append(f"{name} is {'element' if is_element else 'axis'} {position} of {key!r}")
        return f"node {condition.node!r} needs {condition} ({', '.join(places)})"


def by_parts(signature: SignatureDef) -> SignatureDef:
    """With a dense tensor for each part of a sparse or ragged one."""
    inputs, outputs = (
        dict(part for key, info in side.items() for part in _parts(key, info))
        for side in (signature.inputs, signature.outputs)
    )
    return replace(signature, inputs=inputs, outputs=outputs)


def _parts(key: str, info: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
    count = len(info.components)
    splits = ["row_splits"] if count == 2 else [f"row_splits_{i}" for i in range(count - 1)]
    names = {"sparse": ["indices", "values", "dense_shape"], "ragged": ["values", *splits]}
    if not count:
        yield key, info
    for name, part in zip(names.get(info.kind, map(str, range(count))), info.components):
        yield from _parts(f"{key}.{name}", part)


def lower_signatures(
    session: Session, signatures: Mapping[str, SignatureDef], name: str
) -> list[Method]:
    """Their tensors are dense. They share the variables that any of them writes."""
    each = [_Signature(session, key, definition) for key, definition in signatures.items()]
    prefixes = [f"{name}_{x.rstrip('_')}" for x in identifiers(signatures)]
    while True:
        methods = [x.lower(prefix if len(each) > 1 else name) for x, prefix in zip(each, prefixes)]
        states = set(states_of(methods))
        folded = [x for x, role in _variables(methods) if role is Role.WEIGHT and x in states]
        if not folded:
            return methods
        for variable in folded:
            variable.is_written_often = True


def states_of(methods: Sequence[Method]) -> list[Variable]:
    """The variables that any of them writes."""
    return list(dict.fromkeys(x for x, role in _variables(methods) if role is Role.STATE))


def _variables(methods: Sequence[Method]) -> Iterator[tuple[Variable, Role]]:
    for executable in (x for method in methods for x in method.executables):
        yield from ((x, role) for x, role, _ in executable.parameters if isinstance(x, Variable))


class _Signature:
    def __init__(self, session: Session, name: str, definition: SignatureDef) -> None:
        self._name, self._output_names = name, list(definition.outputs)
        self._inputs = [self._tensor(key, info) for key, info in definition.inputs.items()]
        feeds, fetches = (
            [parse_port(info.name) for info in side.values()]
            for side in (definition.inputs, definition.outputs)
        )
        distinct = list(dict.fromkeys(feeds))
        self._call = Call(session, distinct, fetches)
        ports = self._call.compiled.record.arguments
        self._arguments = dict(zip(ports, map(feeds.index, distinct)))
        self._samples = [_sample(self._inputs[at]) for at in self._arguments.values()]
        self._open = {
            x for port, at in self._arguments.items() for x in _open(port, self._inputs[at])
        }

    def _refusal(self, problem: str, kind: type[Error] = UnimplementedError) -> Error:
        return kind(f"signature {self._name!r} cannot be compiled ahead of time: {problem}")

    def _tensor(self, key: str, info: TensorInfo) -> Tensor:
        if info.dtype in (dtypes.VARIANT, dtypes.RESOURCE):
            raise self._refusal(f"input {key!r} holds neither numbers nor strings")
        if info.shape is None:
            how = f"--shape {key}=?,2 or, for a scalar, --shape {key}="
            raise InvalidArgumentError(f"the model does not declare the rank of {key!r}; use {how}")
        return Tensor(key, info.dtype, tuple(info.shape))

    def lower(self, prefix: str) -> Method:
        executables = [region.executable for region in self._regions()]
        outputs = [self._output(i, executables) for i in range(len(self._output_names))]
        return Method(self._name, prefix, self._inputs, outputs, self._arguments, executables)

    def _regions(self) -> list[Region]:
        """The guarded program has the quicker code. The generic one serves all other sizes."""
        guarded = self._region(self._samples)
        usable = [guarded] if self._is_whole(guarded) else []
        if usable and not guarded.executable.guards.is_partial:
            return usable
        generic = self._region(self._samples, is_generic=True) if self._open else guarded
        if self._is_whole(generic) and not generic.executable.guards.is_partial:
            return [*usable, generic]
        if not usable or any(map(_pins_a_size, guarded.executable.guards.guards)):
            raise self._why_not(generic, is_due_to_sizes=bool(usable))
        # Some op cannot take every size, as a `Squeeze` of all axes cannot. Serve a batch of 1 too.
        singles = [self._single(x, at) for x, at in zip(self._samples, self._arguments.values())]
        if not guarded.executable.guards.accepts(dict(zip(self._arguments, singles))):
            usable += filter(self._is_whole, [self._region(singles)])
        return usable

    def _single(self, sample: Array, position: int) -> Array:
        return sample[:1] if self._inputs[position].shape[:1] == (None,) else sample

    def _region(self, samples: Sequence[Array], *, is_generic: bool = False) -> Region:
        profile = ShapeProfile(
            open=set(self._open), has_host=True, computes_sizes=True, is_generic=is_generic
        )
        return lower_whole(self._call, samples, profile)

    def _is_whole(self, region: Region) -> bool:
        """Whether it needs no host, and has a symbol for each element that it asked of an input."""
        asked = (values for values, _ in region.executable.guards.elements.values())
        return not needs_host(region) and all(x.dtype == object or not x.size for x in asked)

    def _why_not(self, generic: Region, *, is_due_to_sizes: bool) -> Error:
        guards = generic.executable.guards
        # It takes sizes from data, so it asks for an input's value only to have a constant.
        for port, (values, node) in guards.elements.items():
            if values.size:
                name = self._inputs[self._arguments[port]].name
                return self._refusal(
                    f"node {node!r} needs the value of input {name!r} as a constant"
                )
        if failure := failure_of(generic):
            return self._refusal(f"it fails: {failure}", InvalidArgumentError)
        if is_due_to_sizes:
            problem = "the code of these nodes depends on an open size:"
            advice = "Fix the size with --shape."
        else:
            problem = "these nodes need the Python host:"
            advice = "To compile the rest, start after them with --inputs or stop before with "
            advice += "--outputs."
        return self._refusal("\n".join([problem, host_nodes(generic), advice]))

    def _output(self, position: int, executables: Sequence[Executable]) -> Tensor:
        name, shapes = self._output_names[position], []
        for executable in executables:
            kind, at = executable.results[position]
            if kind not in (Kind.ARRAY, Kind.STRINGS):
                raise self._refusal(f"output {name!r} is not a tensor of numbers or strings")
            value = executable.code.body.results[at]
            dtype = dtypes.STRING if kind is Kind.STRINGS else value.dtype
            shapes.append([None if sizes.names(n) else int(n) for n in value.shape])
        if len(set(map(len, shapes))) > 1:
            problem = f"the rank of {name!r} depends on an open size. Fix the size with --shape"
            raise self._refusal(problem)
        shape = tuple(seen[0] if len(set(seen)) == 1 else None for seen in zip(*shapes))
        return Tensor(name, dtype, shape)


def _pins_a_size(guard: Guard) -> bool:
    return guard.relation == "==" and len(guard.size.names) == 1


def _open(port: Port, tensor: Tensor) -> Iterator[InputDim]:
    yield from (InputDim(port, axis) for axis, n in enumerate(tensor.shape) if n is None)
    if dtypes.is_integer(tensor.dtype) and None not in tensor.shape:
        count = min(int(np.prod(typical_shape(tensor.shape))), SMALL)
        yield from (InputDim(port, i, True) for i in range(count))


def _sample(tensor: Tensor) -> Array:
    """What code is tuned for."""
    value = np.array(b"" if tensor.dtype == dtypes.STRING else _TYPICAL_ELEMENT, tensor.dtype)
    return np.broadcast_to(value, typical_shape(tensor.shape))
