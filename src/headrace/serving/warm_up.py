"""Makes a loaded version ready for traffic, so that no request has to wait for the compiler."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from headrace import dtypes
from headrace.backends.interface import Deadline
from headrace.errors import (
    MODEL_ERRORS,
    FailedPreconditionError,
    InvalidArgumentError,
    UnimplementedError,
)
from headrace.formats import serving as messages
from headrace.formats.filesystem.snapshot import SnapshotPath
from headrace.formats.records.tfrecord import read_records
from headrace.formats.schema import Message
from headrace.ir.routine import Routine
from headrace.model import DEFAULT_SIGNATURE
from headrace.runtime.warm_up import warm_up
from headrace.serving import inference
from headrace.serving.inference import Job
from headrace.serving.servable import Endpoint, Form, Servable, Use

MAX_REQUESTS = 1000
REQUEST_SECONDS = 300.0

_FILE = "assets.extra/tf_serving_warmup_requests"


def recorded_jobs(servable: Servable) -> Iterator[Job]:
    snapshot = servable.model._source.snapshot
    if not (file := SnapshotPath(snapshot, snapshot.folder / _FILE)).is_file():
        return
    records = (record for several in read_records(file, Routine.run) for record in several)
    for number, record in enumerate(records, 1):
        if number > MAX_REQUESTS:
            problem = f"Number of warmup records exceeds the maximum ({MAX_REQUESTS})"
            raise InvalidArgumentError(f"{problem} at {file}")
        yield from _jobs_of(servable, messages.parse_binary("PredictionLog", record))


def _jobs_of(servable: Servable, record: Message) -> list[Job]:
    if (kind := record.WhichOneof("kind")) is None:
        return []
    if kind in ("session_run_log", "predict_streamed_log"):
        raise UnimplementedError(f"Unsupported log_type for warmup: {kind}")
    request = getattr(record, kind).request
    if kind == "predict_log":
        return [inference.predict_job(servable, request)]
    given = inference.example_list(request.input)
    examples = inference.serialized_examples(given.examples, given.context)
    if kind == "multi_inference_log":
        return inference.multi_inference_jobs(servable, request, examples)
    method = inference.CLASSIFY if kind == "classify_log" else inference.REGRESS
    return [inference.examples_job(servable, request.model_spec.signature_name, method, examples)]


def replay_requests(servable: Servable) -> None:
    """As in TensorFlow Serving, one that fails keeps the version from loading."""
    if rounds := servable.loading.warm_up_rounds:
        for job in recorded_jobs(servable):
            for _ in range(rounds):
                job.endpoint.compute(job.arrays, Deadline(REQUEST_SECONDS))


def compile_signatures(servable: Servable, uses: Sequence[Use]) -> dict[str, str]:
    """For all values of the open sizes. Gives the signatures that cannot run, each with the reason.

    The version is refused if that is all of them, the default, or one that clients are using.
    """
    failures = {}
    for name, endpoint in servable.endpoints.items():
        try:
            _compile(endpoint, [])
        except MODEL_ERRORS as error:
            failures[name] = str(error)
            is_needed = name == DEFAULT_SIGNATURE or any(name == use.signature for use in uses)
            if is_needed or len(failures) == len(servable.endpoints):
                raise
    if not servable.endpoints:
        raise FailedPreconditionError("The model has no signatures, so there is nothing to serve")
    for name, outputs, forms in [*uses, *servable.uses()]:
        if name in servable.endpoints:
            known = servable.endpoints[name].outputs
            if known.keys() >= set(outputs or ()):
                with contextlib.suppress(*MODEL_ERRORS):
                    _compile(servable.endpoint(name, outputs or known), forms)
    return failures


def _compile(endpoint: Endpoint, forms: Sequence[Form]) -> None:
    infos = list(endpoint.inputs.values())
    shapes = [x.shape for x in infos if x.shape is not None]
    call = endpoint.call(as_declared=len(shapes) == len(infos))
    if len(shapes) == len(infos):
        warm_up(call, [(x.dtype, shape) for x, shape in zip(infos, shapes)])
    elif [x.dtype for x in infos] == [dtypes.STRING]:  # most likely a vector of tf.Examples
        forms = [*forms, ((None,),)]
    for form in forms:
        if len(form) == len(infos):
            with contextlib.suppress(*MODEL_ERRORS):
                types = [(x.dtype, shape) for x, shape in zip(infos, form)]
                warm_up(endpoint.call(as_declared=False), types)
