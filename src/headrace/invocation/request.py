"""The call that a command makes: a signature, and a value for each of its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from headrace.errors import InvalidArgumentError
from headrace.formats.saved_model.header import SignatureDef, TensorInfo
from headrace.graph.model import Function, Port
from headrace.graph.passes.prune import extract
from headrace.graph.traversal import reachable_nodes
from headrace.invocation import input_files, random_inputs
from headrace.invocation.signatures import (
    GRAPH,
    chosen_outputs,
    declared_signature,
    describe_info,
    input_key,
    needed_inputs,
    shape_option,
    tensor_info,
)
from headrace.model import Model
from headrace.signature import Signature, ports_of, split


@dataclass(frozen=True)
class Request:
    signature: str | None = None
    outputs: Sequence[str] | None = None
    inputs: Sequence[str] = ()
    random: bool = False
    shapes: Sequence[str] = ()
    seed: int = 0


@dataclass(frozen=True)
class Invocation:
    """A call that is ready to be made. Tensors that are named one by one get a signature too."""

    signature: Signature
    inputs: dict[str, Any]
    model: Model

    @property
    def function(self) -> Function:
        """The nodes that the call needs."""
        return _extract(self.model, self.signature.inputs, self.signature.outputs)

    def __call__(self) -> dict[str, Any]:
        return self.signature(**self.inputs)

    def feeds(self) -> dict[Port, Any]:
        return {
            port: part
            for key, info in self.signature.inputs.items()
            for port, part in zip(ports_of(info), split(key, info, self.inputs[key]))
        }


def prepare(model: Model, request: Request, *, is_random_by_default: bool = True) -> Invocation:
    # A signature whose inputs are given needs no graph, which a warm start has not parsed.
    documents = [input_files.read(argument) for argument in request.inputs]
    asked = (each.signature for each in documents if each.signature)
    name, declared = declared_signature(
        model, request.signature or next(asked, None), request.outputs, documents, request.shapes
    )
    is_loose = bool(request.outputs) or (name == GRAPH and not model.signatures)
    outputs = chosen_outputs(model, declared, request.outputs)
    infos = dict(declared.inputs)
    fetches = ports_of(*outputs.values())
    if is_loose:
        infos = needed_inputs(model._file.graph, infos, fetches)

    given: dict[str, Any] = {}
    for document in documents:
        for label, value in document.named(infos, is_loose=is_loose).items():
            if label in declared.constants:  # it has chosen the trace
                continue
            key = input_key(label, declared.inputs | infos, model._file.graph if is_loose else None)
            if key in given:
                raise InvalidArgumentError(f"input {key!r} is given twice")
            infos.setdefault(key, declared.inputs.get(key) or tensor_info(model._file.graph, key))
            given[key] = input_files.as_input(key, infos[key], value)
    if is_loose:  # a fed tensor may stand in for placeholders
        infos = needed_inputs(model._file.graph, infos, fetches, fed=given)

    given = {key: x for key, x in declared.defaults.items() if key in infos} | given
    shapes = _shapes(request.shapes, infos, given)
    if missing := [key for key in infos if key not in given]:
        if not (request.random or shapes or (is_random_by_default and not documents)):
            listed = ", ".join(f"{key!r} ({describe_info(infos[key])})" for key in missing)
            raise InvalidArgumentError(f"no value for {listed}; use --input or --random")
        reached = reachable_nodes(_extract(model, infos, outputs), model._file.graph.library)
        ops = {node.op for _, node in reached}
        given |= random_inputs.make(infos, given, shapes, request.seed, ops)
    signature = Signature(model._session, name, SignatureDef(infos, outputs))
    return Invocation(signature, {key: given[key] for key in infos}, model)


def _extract(model: Model, *ends: Mapping[str, TensorInfo]) -> Function:
    feeds, fetches = (ports_of(*each.values()) for each in ends)
    return extract(model._file.graph, feeds, fetches, ())


def _shapes(
    arguments: Sequence[str], infos: dict[str, TensorInfo], given: Mapping[str, Any]
) -> dict[str, TensorInfo]:
    shaped = {}
    for argument in arguments:
        label, shape = shape_option(argument, infos, "1,2")
        key = input_key(label, infos, None)
        if key in given:
            raise InvalidArgumentError(f"--shape is for random inputs, but {key!r} has a value")
        shaped[key] = replace(infos[key], shape=shape)
    return shaped
