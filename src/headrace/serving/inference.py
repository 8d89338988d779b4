"""Predict, Classify and Regress, for both REST and gRPC.

Clients match on some of these errors, so they have TensorFlow Serving's codes and wording.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    OpInternalError,
    UnimplementedError,
)
from headrace.formats import schema
from headrace.formats.schema import Message
from headrace.formats.tensor_proto import MAX_RANK, decode_tensor
from headrace.model import DEFAULT_SIGNATURE
from headrace.serving.servable import Endpoint, Servable
from headrace.serving.status import quoted

PREDICT, CLASSIFY, REGRESS = (f"tensorflow/serving/{x}" for x in ("predict", "classify", "regress"))


class Job(NamedTuple):
    endpoint: Endpoint
    arrays: list[Array]
    method: str


def _listed(names: Collection[str]) -> str:
    return "{" + quoted(",".join(sorted(names))) + "}"


def predict_endpoint(servable: Servable, signature: str, outputs: Sequence[str] = ()) -> Endpoint:
    signature = signature or DEFAULT_SIGNATURE
    if (endpoint := servable.endpoints.get(signature)) is None:
        raise FailedPreconditionError(f'Serving signature key "{quoted(signature)}" not found.')
    if servable.loading.checks_method_names:
        methods = PREDICT, CLASSIFY, REGRESS
        if (method := servable.method_names[signature]) not in methods:
            expected = f"Expected prediction signature method_name to be one of {_listed(methods)}"
            raise OpInternalError(f"{expected}. Was: {method}")
    if outputs:
        seen = set()
        for name in outputs:
            if name not in endpoint.outputs:
                problem = f"output tensor alias not found in signature: {quoted(name)}"
                expected = f"Outputs expected to be in the set {_listed(endpoint.outputs)}."
                raise InvalidArgumentError(f"{problem} {expected}")
            if name in seen:
                raise InvalidArgumentError(f"duplicate output tensor alias: {name}")
            seen.add(name)
        endpoint = servable.endpoint(signature, seen)
    endpoint.require_dense()
    return endpoint


def predict_job(servable: Servable, request: Message) -> Job:
    endpoint = predict_endpoint(servable, request.model_spec.signature_name, request.output_filter)
    given, wanted = request.inputs, endpoint.inputs
    if (names := set(given)) != wanted.keys():
        extra, missing = names - wanted.keys(), wanted.keys() - names - endpoint.defaults.keys()
        if extra or missing:
            raise InvalidArgumentError(
                f"input size does not match signature: {len(names)}!={len(wanted)} "
                f"len({_listed(names)}) != len({_listed(wanted)}). "
                f"Sent extra: {_listed(extra)}. Missing but required: {_listed(missing)}."
                if len(names) != len(wanted)
                else f"input tensor alias not found in signature: {quoted(min(extra))}. "
                f"Inputs expected to be in the set {_listed(wanted)}."
            )
    arrays = [
        _decode(key, given[key], info.dtype) if key in names else endpoint.defaults[key]
        for key, info in wanted.items()
    ]
    return Job(endpoint, arrays, PREDICT)


def _decode(key: str, tensor: Message, dtype: dtypes.DType) -> Array:
    if tensor.dtype != (number := dtypes.to_number(dtype)):
        expected, got = map(schema.data_type_label, (number, tensor.dtype))
        raise InvalidArgumentError(f"Expects input {key} to be {expected} but {got} is provided")
    try:
        return decode_tensor(tensor)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"tensor parsing error: {key}: {error}") from None


def tensor_bytes(request: Message) -> int:
    """How large a PredictRequest says that it is. One value may stand for a whole tensor."""
    total = 0
    for tensor in request.inputs.values():
        if len(dims := tensor.tensor_shape.dim) > MAX_RANK:
            raise InvalidArgumentError(f"A tensor has rank {len(dims)}; the limit is {MAX_RANK}")
        count = math.prod([max(dim.size, 1) for dim in dims])  # an empty one's rows cost too
        if content := _ITEM_BYTES.get(tensor.dtype):
            total += count * content
        elif texts := tensor.string_val:
            total += 8 * count + max(count - len(texts), 0) * len(texts[-1])
        else:
            total += 8 * count
    return total


_ITEM_BYTES = {
    dtypes.to_number(x): x.itemsize
    for x in map(np.dtype, ("?", "i1", "u1", "i2", "u2", "i4", "u4", "f2", "f4", "c16"))
}


def example_list(given: Message) -> Message:
    return getattr(given, given.WhichOneof("kind") or "example_list")


def example_bytes(examples: Message) -> int:
    """What an ExampleList grows by, once each example has the context."""
    return len(examples.examples) * (8 + len(examples.context))


def serialized_examples(examples: Sequence[bytes], context: bytes) -> Array:
    if not examples:
        raise InvalidArgumentError("Input is empty.")
    array = np.empty(len(examples), dtypes.STRING)
    # Messages merge by being put end to end, and a later feature replaces an earlier one.
    array[:] = [context + example for example in examples] if context else examples[:]
    return array


def examples_job(servable: Servable, signature: str, method: str, examples: Array) -> Job:
    signature = signature or DEFAULT_SIGNATURE
    if method not in (CLASSIFY, REGRESS):
        raise UnimplementedError(f"Unsupported signature method_name: {quoted(method)}")
    if (definition := servable.signatures.get(signature)) is None:
        raise InvalidArgumentError(f"No signature was found with the name: {quoted(signature)}")
    kind = "classification" if method == CLASSIFY else "regression"
    if servable.loading.checks_method_names and servable.method_names[signature] != method:
        expected = f"Expected {kind} signature method_name to be {method}"
        raise InvalidArgumentError(f"{expected}. Was: {servable.method_names[signature]}")
    if len(definition.inputs) != 1:
        raise InvalidArgumentError("Expected one input Tensor.")
    if "inputs" not in definition.inputs or definition.inputs["inputs"].dtype != dtypes.STRING:
        raise InvalidArgumentError(f'No {kind} inputs found: expected strings named "inputs"')
    names = {"classes", "scores"} if method == CLASSIFY else {"outputs"}
    if len(definition.outputs) > len(names) or names.isdisjoint(definition.outputs):
        problem = f"Expected {kind} signature outputs to be among {_listed(names)}"
        raise InvalidArgumentError(f"{problem}, found {_listed(definition.outputs)}")
    endpoint = servable.endpoint(signature, names & definition.outputs.keys())
    return Job(endpoint, [examples], method)


def multi_inference_jobs(servable: Servable, request: Message, examples: Array) -> list[Job]:
    jobs: dict[str, Job] = {}
    for task in request.tasks:
        if task.model_spec.name != request.tasks[0].model_spec.name:
            problem = "All ModelSpecs in a MultiInferenceRequest must access the same model name."
            raise InvalidArgumentError(problem)
        job = examples_job(servable, task.model_spec.signature_name, task.method_name, examples)
        if jobs.setdefault(job.endpoint.signature, job) is not job:
            raise InvalidArgumentError(
                f"Duplicate evaluation of signature: {job.endpoint.signature}"
            )
    return list(jobs.values())


def classes_and_scores(job: Job, results: Sequence[Array]) -> tuple[Array, Array]:
    """Each is [examples, classes]."""
    found = dict(zip(job.endpoint.outputs, results))
    for name, dtype in ("classes", dtypes.STRING), ("scores", dtypes.FLOAT32):
        if name in found:
            if found[name].ndim != 2:
                got = list(found[name].shape)
                raise InvalidArgumentError(
                    f"Expected Tensor shape: [batch_size num_classes] but got {got}"
                )
            _require(name, found[name], dtype, job)
    if len(shapes := {x.shape for x in results}) > 1:
        widths = " vs. ".join(str(x.shape[1]) for x in results)
        raise InvalidArgumentError(
            f"Tensors class and score should match in dim_size(1). Got {widths}"
        )
    [shape] = shapes
    return (
        found["classes"] if "classes" in found else dtypes.zeros(shape, dtypes.STRING),
        found["scores"] if "scores" in found else np.zeros(shape, np.float32),
    )


def regressions(job: Job, results: Sequence[Array]) -> Array:
    [values] = results
    if not values.ndim or values.shape[1:] not in ((), (1,)):
        expected = "Expected output Tensor shape to be either [batch_size] or [batch_size, 1]"
        raise InvalidArgumentError(f"{expected} but got {list(values.shape)}")
    _require("output", values, dtypes.FLOAT32, job)
    return values.reshape(-1)


def _require(name: str, output: Array, dtype: dtypes.DType, job: Job) -> None:
    if output.dtype != dtype:
        expected, got = (schema.data_type_label(dtypes.to_number(x)) for x in (dtype, output.dtype))
        raise InvalidArgumentError(f"Expected {name} Tensor of {expected}. Got: {got}")
    if len(output) != (count := len(job.arrays[0])):
        raise InvalidArgumentError(f"Expected {name} batch size of {count}. Got: {len(output)}")
