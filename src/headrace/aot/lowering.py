"""Lowers whole signatures, each to the few programs that cover its open sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from headrace import dtypes
from headrace.backends.native.ship.interface import Case, Input, Origin, Result, State, Tensor
from headrace.dtypes import Array
from headrace.errors import MODEL_ERRORS, Error, InvalidArgumentError, UnimplementedError
from headrace.formats.signature_def import SignatureDef, TensorInfo
from headrace.graph.model import Port
from headrace.graph.traversal import parse_port
from headrace.ir import known, sizes
from headrace.ir.core import Role
from headrace.lower.executable import Kind
from headrace.lower.input_guards import InputDim, Miss, ShapeProfile
from headrace.lower.region import Region
from headrace.ops.resources import Variable
from headrace.runtime.call import Call
from headrace.runtime.feeds import describe
from headrace.runtime.session import Session
from headrace.runtime.whole_call import failure_of, host_nodes, lower_whole

MAX_PROGRAMS = 8

# Values for leading axes and for the others. Code is tuned for the first pair that the model takes,
# and a later pair gets a program of its own if it fails the guards of those before it.
# There are more of each than MAX_PROGRAMS, so that code that is good for one size alone shows.
_BATCHES = 4, 1, 2, 3, 5, 6, 8, 32, 1009, 0
_LENGTHS = 64, 224, 1, 2, 3, 7, 8, 65, 256, 1009, 0


@dataclass
class Lowered:
    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    cases: list[Case]
    example: list[Array]
    """Inputs that the first case serves. Each holds one value throughout."""


def lower_signatures(session: Session, signatures: Mapping[str, SignatureDef]) -> list[Lowered]:
    """The signatures share the variables that any of them writes."""
    each = [_Signature(session, name, definition) for name, definition in signatures.items()]
    while True:
        for signature in each:
            signature.lower()
        uses = [use for signature in each for use in signature.variables()]
        written = dict.fromkeys(variable for variable, role in uses if role is Role.STATE)
        folded = [
            variable for variable, role in uses if role is Role.WEIGHT and variable in written
        ]
        if not folded:
            break
        for variable in folded:
            variable.is_written_often = True
    states = {
        x: State(x.name, _first_value(x), x.is_seed) for x, role in uses if role is not Role.WEIGHT
    }
    return [signature.finish(states) for signature in each]


def _first_value(variable: Variable) -> Array:
    """A seed is drawn when a handle opens. Leaving it out makes compiling repeatable."""
    content: Array = variable.read()
    return np.zeros_like(content) if variable.is_seed else content


class _HostNodesError(UnimplementedError):
    """Whatever the sizes, the signature cannot be one program."""


class _Signature:
    def __init__(self, session: Session, name: str, definition: SignatureDef) -> None:
        self._name, self._definition = name, definition
        feeds, fetches = (
            [self._port(key, info) for key, info in side.items()]
            for side in (definition.inputs, definition.outputs)
        )
        distinct = list(dict.fromkeys(feeds))
        self._call = Call(session, distinct, fetches)
        self._arguments = self._call.compiled.record.arguments
        arguments = dict(zip(distinct, self._arguments))
        self._ports = [arguments[port] for port in feeds]
        self._inputs = [self._tensor(key, info) for key, info in definition.inputs.items()]
        self._by_element: set[Port] = set()  # integer inputs that give sizes
        self._regions: list[Region] = []
        self._example: list[Array] = []

    def _refusal(self, problem: str) -> str:
        return f"signature {self._name!r} cannot be compiled ahead of time: {problem}"

    def _port(self, key: str, info: TensorInfo) -> Port:
        if info.components:
            raise UnimplementedError(self._refusal(f"{key!r} is {info.kind}, not a dense tensor"))
        return parse_port(info.name)

    def _tensor(self, key: str, info: TensorInfo) -> Tensor:
        if info.shape is None:
            how = f"--shape {key}=?,2 or, for a scalar, --shape {key}="
            raise InvalidArgumentError(f"the model does not declare the rank of {key!r}; use {how}")
        return Tensor(key, info.dtype, tuple(info.shape))

    def lower(self) -> None:
        self._regions = []
        errors: list[Error] = []
        for sample in self._samples():
            values = dict(zip(self._ports, sample))
            misses = [region.executable.guards.match(values) for region in self._regions]
            if not all(isinstance(miss, Miss) for miss in misses):
                continue
            try:
                region = self._region(values)
            except _HostNodesError:
                if not self._regions:
                    raise
                continue
            except MODEL_ERRORS as error:  # the model does not take these sizes
                errors.append(error)
                continue
            if len(self._regions) == MAX_PROGRAMS:
                reason = next(miss.reason for miss in misses if isinstance(miss, Miss))
                problem = f"its code depends on an open size: {reason}. Fix the size with --shape"
                raise UnimplementedError(self._refusal(problem))
            self._example = self._example if self._regions else sample
            self._regions.append(region)
        if not self._regions:
            raise errors[0]

    def _samples(self) -> Iterator[list[Array]]:
        """Sizes that agree between inputs, then each input broadcast, then sizes that differ."""
        batch, length, every = _BATCHES[0], _LENGTHS[0], range(len(self._inputs))
        pairs = *itertools.product(_BATCHES[:2], _LENGTHS), *((n, length) for n in _BATCHES)
        choices = [[pair] * len(every) for pair in pairs]
        choices += ([(1, length) if i == j else (batch, length) for j in every] for i in every)
        choices.append([(batch + i, length + i) for i in every])
        seen = set()
        for choice in choices:
            sample = [self._sample(i, *pair) for i, pair in enumerate(choice)]
            key = tuple((x.shape, x.flat[0] if x.size else None) for x in sample)
            if key not in seen:
                seen.add(key)
                yield sample

    def _sample(self, position: int, batch: int, length: int) -> Array:
        _, dtype, declared = self._inputs[position]
        shape = [(length if axis else batch) if n is None else n for axis, n in enumerate(declared)]
        is_size = self._ports[position] in self._by_element
        value = min(batch, np.iinfo(dtype).max) if is_size else 1
        is_number = dtype not in (dtypes.STRING, dtypes.VARIANT, dtypes.RESOURCE)
        return np.broadcast_to(
            np.array(value, dtype) if is_number else np.array(b"", object), shape
        )

    def _region(self, inputs: Mapping[Port, Array]) -> Region:
        history = ShapeProfile()
        for port, tensor in zip(self._ports, self._inputs):
            history.open.update(InputDim(port, i) for i, n in enumerate(tensor.shape) if n is None)
            if dtypes.is_integer(tensor.dtype) and None not in tensor.shape:
                count = min(inputs[port].size, known.SMALL)
                history.open.update(InputDim(port, i, True) for i in range(count))
        region = lower_whole(self._call, [inputs[x] for x in self._arguments], history)
        for port, (_, node) in region.executable.guards.elements.items():
            if InputDim(port, 0, True) not in history.open:
                name = self._inputs[self._ports.index(port)].name
                problem = f"node {node!r} needs the value of input {name!r} as a constant"
                raise _HostNodesError(self._refusal(problem))
            self._by_element.add(port)
        if region.remaining:
            raise self._why_not(region, list(inputs.values()))
        return region

    def _why_not(self, region: Region, sample: Sequence[Array]) -> Error:
        if failure := failure_of(region):
            given = (
                f"{x.name}: {describe(x.dtype, y.shape)}" for x, y in zip(self._inputs, sample)
            )
            problem = f"with {', '.join(given) or 'no inputs'} it fails: {failure}"
            is_open = any(None in tensor.shape for tensor in self._inputs)
            advice = "\nGive the sizes that it takes with --shape." if is_open else ""
            return InvalidArgumentError(self._refusal(problem) + advice)
        advice = (
            "To compile the rest, start after them with --inputs or stop before with --outputs."
        )
        problem = "\n".join(["these nodes need the Python host:", host_nodes(region), advice])
        return _HostNodesError(self._refusal(problem))

    def variables(self) -> Iterator[tuple[Variable, Role]]:
        for region in self._regions:
            given = region.executable.parameters
            yield from ((x, role) for x, role, _ in given if isinstance(x, Variable))

    def finish(self, states: Mapping[Variable, State]) -> Lowered:
        for name, dtype, _ in self._inputs:
            if dtype in (dtypes.STRING, dtypes.VARIANT, dtypes.RESOURCE):
                raise UnimplementedError(self._refusal(f"input {name!r} holds no numbers"))
        cases = [self._case(region, states) for region in self._regions]
        outputs = []
        for position, name in enumerate(self._definition.outputs):
            types = [self._type_of(case, case.outputs[position]) for case in cases]
            if len({len(shape) for _, shape in types}) > 1:
                problem = f"the rank of {name!r} depends on an open size. Fix the size with --shape"
                raise UnimplementedError(self._refusal(problem))
            axes = zip(*(shape for _, shape in types))
            shape = tuple(seen[0] if len(set(seen)) == 1 else None for seen in axes)
            outputs.append(Tensor(name, types[0][0], shape))
        return Lowered(self._name, self._inputs, outputs, cases, self._example)

    def _type_of(
        self, case: Case, source: Result | Input | State | Array
    ) -> tuple[dtypes.DType, tuple[int | None, ...]]:
        if isinstance(source, Input):
            return self._inputs[source.position][1:]
        if isinstance(source, State):
            return source.initial.dtype, source.initial.shape
        value = case.program.body.results[source.position] if isinstance(source, Result) else source
        return value.dtype, tuple(None if sizes.names(n) else int(n) for n in value.shape)

    def _case(self, region: Region, states: Mapping[Variable, State]) -> Case:
        weights: list[Array] = []
        arguments: list[Input | State] = []
        for source, role, _ in region.executable.parameters:
            if isinstance(source, int):
                arguments.append(Input(self._ports.index(self._arguments[source])))
            elif role is Role.WEIGHT:
                weights.append(source.read())
            else:
                arguments.append(states[source])
        origins = {
            name: Origin(self._ports.index(place.port), place.position, place.is_element)
            for name, place in region.executable.guards.places.items()
        }
        outputs: list[Result | Input | State | Array] = []
        for name, (kind, position) in zip(self._definition.outputs, region.executable.results):
            if kind is not Kind.ARRAY:
                problem = f"output {name!r} is not a tensor of numbers"
                raise UnimplementedError(self._refusal(problem))
            outputs.append(Result(position))
        return Case(
            region.program, weights, arguments, origins, region.executable.guards.guards, outputs
        )
