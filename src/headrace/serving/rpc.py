"""The gRPC services. gRPC cancels a handler's task at its deadline, or when its client leaves."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.formats import serving as messages
from headrace.formats import tensor_proto
from headrace.formats.schema import Message
from headrace.serving import config, inference
from headrace.serving.inference import CLASSIFY, REGRESS, Job
from headrace.serving.manager import Choice
from headrace.serving.servable import Servable
from headrace.serving.service import Service, Visit
from headrace.serving.status import Status, quoted

PACKAGE = "tensorflow.serving"

_Method = Callable[[Message, Visit, int], Awaitable[bytes]]
"""Takes the request, its visit, and its size on the wire."""


class Services:
    def __init__(self, service: Service) -> None:
        self._service = service

    def handlers(self) -> list[Any]:
        examples = self._classify_or_regress
        services: dict[str, dict[str, tuple[str, _Method]]] = {
            "PredictionService": {
                "Predict": ("PredictRequest", self._predict),
                "Classify": ("ExamplesRequest", functools.partial(examples, CLASSIFY)),
                "Regress": ("ExamplesRequest", functools.partial(examples, REGRESS)),
                "MultiInference": ("MultiInferenceRequest", self._multi_inference),
                "GetModelMetadata": ("GetModelMetadataRequest", self._metadata),
            },
            "ModelService": {
                "GetModelStatus": ("GetModelStatusRequest", self._status),
                "HandleReloadConfigRequest": ("ReloadConfigRequest", self._reload),
            },
        }
        return [
            grpc.method_handlers_generic_handler(
                f"{PACKAGE}.{name}", {api: self._handler(api, *x) for api, x in methods.items()}
            )
            for name, methods in services.items()
        ]

    def _handler(self, api: str, request_name: str, method: _Method) -> Any:
        async def handle(data: bytes, context: Any) -> bytes:
            try:
                with Visit(self._service, api, "GRPC") as visit:
                    return await method(messages.parse_binary(request_name, data), visit, len(data))
            except Exception as error:
                status = Status(error)
                context.set_code(grpc.StatusCode[status.code.name])
                context.set_details(status.message)
                return b""

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _predict(self, request: Message, visit: Visit, size: int) -> bytes:
        by_size, servable = self._service.by_size, _open(request, visit)
        visit.hold(size := max(size, inference.tensor_bytes(request)))
        # Numbers are read in place, or copied while the GIL is held, so a thread would not help.
        has_texts = any(x.string_val for x in request.inputs.values())
        job = await by_size(size * has_texts, inference.predict_job, servable, request)
        results = await visit.run(job.endpoint, job.arrays, "Predict")
        outputs = dict(zip(job.endpoint.outputs, results))
        outputs = {name: outputs[name] for name in request.output_filter or outputs}
        one_by_one = sum([x.nbytes for x in outputs.values() if x.dtype.kind not in "fc"])
        return await by_size(one_by_one, self._predict_response, job, outputs)

    def _predict_response(self, job: Job, outputs: dict[str, Array]) -> bytes:
        as_content = self._service.options.enable_serialization_as_tensor_content
        serialize = tensor_proto.serialize_as_content if as_content else _serialize_as_list
        tensors = {name: serialize(x) for name, x in outputs.items()}
        return _response("PredictResponse", model_spec=_spec(job), outputs=tensors)

    async def _examples(self, request: Message, visit: Visit, size: int) -> Array:
        given = inference.example_list(request.input)
        visit.hold(size := size + inference.example_bytes(given))
        serialized = inference.serialized_examples
        return await self._service.by_size(size, serialized, given.examples, given.context)

    async def _result(self, job: Job, visit: Visit) -> Message:
        is_classify = job.method == CLASSIFY
        results = await visit.run(
            job.endpoint, job.arrays, "Classify" if is_classify else "Regress"
        )
        build = _classification_result if is_classify else _regression_result
        return await self._service.by_size(64 * results[0].size, build, job, results)

    async def _classify_or_regress(
        self, method: str, request: Message, visit: Visit, size: int
    ) -> bytes:
        servable, examples = _open(request, visit), await self._examples(request, visit, size)
        job = inference.examples_job(servable, request.model_spec.signature_name, method, examples)
        result = await self._result(job, visit)
        visit.count_examples(len(examples))
        name = "ClassificationResponse" if method == CLASSIFY else "RegressionResponse"
        return _response(name, model_spec=_spec(job), result=result)

    async def _multi_inference(self, request: Message, visit: Visit, size: int) -> bytes:
        if not request.tasks:
            raise InvalidArgumentError("Inference request must contain at least one task")
        servable = _open(request.tasks[0], visit)
        examples, results = await self._examples(request, visit, size), []
        for job in inference.multi_inference_jobs(servable, request, examples):
            field = "classification_result" if job.method == CLASSIFY else "regression_result"
            results.append({"model_spec": _spec(job), field: await self._result(job, visit)})
        visit.count_examples(len(examples))
        return _response("MultiInferenceResponse", results=results)

    async def _metadata(self, request: Message, visit: Visit, _: int) -> bytes:
        if not request.metadata_field:
            problem = "GetModelMetadataRequest must specify at least one metadata_field"
            raise InvalidArgumentError(problem)
        for field in request.metadata_field:
            if field != "signature_def":
                raise InvalidArgumentError(f"Metadata field {quoted(field)} is not supported")
        servable = _open(request, visit)
        type_url = f"type.googleapis.com/{PACKAGE}.SignatureDefMap"
        return _response(
            "GetModelMetadataResponse",
            model_spec={"name": servable.name, "version": {"value": servable.version}},
            metadata={"signature_def": {"type_url": type_url, "value": servable.metadata}},
        )

    async def _status(self, request: Message, visit: Visit, _: int) -> bytes:
        visit.model_name, choice = _wanted(request)
        statuses = [
            {
                "version": version.number,
                "state": version.state.value,
                "status": {"error_code": version.code.value, "error_message": version.message},
            }
            for version in self._service.manager.status(visit.model_name, choice)
        ]
        return _response("GetModelStatusResponse", model_version_status=statuses)

    async def _reload(self, request: Message, visit: Visit, size: int) -> bytes:
        visit.hold(size)
        await self._service.manager.reload(config.models_of(request.config))
        return _response("ReloadConfigResponse", status={})


def _wanted(request: Message) -> tuple[str, Choice]:
    if not request.HasField("model_spec"):
        raise InvalidArgumentError("Missing ModelSpec")
    spec = request.model_spec
    kind = spec.WhichOneof("kind")
    return spec.name, kind and (spec.version.value if kind == "version" else spec.version_label)


def _open(request: Message, visit: Visit) -> Servable:
    return visit.open(*_wanted(request))


def _spec(job: Job) -> dict[str, Any]:
    servable, signature = job.endpoint.servable, job.endpoint.signature
    return {
        "name": servable.name,
        "version": {"value": servable.version},
        "signature_name": signature,
    }


def _response(message_name: str, /, **fields: Any) -> bytes:
    serialized: bytes = messages.new(message_name, **fields).SerializeToString()
    return serialized


def _serialize_as_list(array: Array) -> bytes:
    """In the field for its dtype, which is where TensorFlow Serving's clients look."""
    shape = {"dim": [{"size": size} for size in array.shape]}
    tensor = messages.new("Tensor", dtype=dtypes.to_number(array.dtype), tensor_shape=shape)
    tensor_proto.list_values(tensor, array)
    serialized: bytes = tensor.SerializeToString()
    return serialized


def _classification_result(job: Job, results: Sequence[Array]) -> Message:
    classes, scores = inference.classes_and_scores(job, results)
    rows = [
        {"classes": [{"label": label, "score": score} for label, score in zip(*row)]}
        for row in zip(classes.tolist(), scores.tolist())
    ]
    return messages.new("ClassificationResult", classifications=rows)


def _regression_result(job: Job, results: Sequence[Array]) -> Message:
    values = inference.regressions(job, results).tolist()
    return messages.new("RegressionResult", regressions=[{"value": x} for x in values])
