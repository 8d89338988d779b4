"""What a batch run does to each batch, in this process or in a worker of a cluster."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from headrace import dtypes
from headrace.batch import parsing, reading
from headrace.batch.parsing import Columns
from headrace.batch.reading import RECORDS, Batch, InputFile
from headrace.dtypes import Array
from headrace.errors import Error, InvalidArgumentError, UnimplementedError
from headrace.formats.records.example import parse_examples
from headrace.formats.saved_model.signature_def import SignatureDef, TensorInfo
from headrace.graph.passes.prune import extract
from headrace.graph.traversal import reachable_nodes
from headrace.invocation import input_files
from headrace.invocation.random_inputs import parses_examples
from headrace.invocation.request import Request
from headrace.invocation.signatures import chosen_signature, describe_info, tensor_info
from headrace.model import Model
from headrace.ops.registry import those_that_write
from headrace.signature import Signature, ports_of

DEFAULT_BATCH_SIZE = 128

_WITH_DEFAULT = "PlaceholderWithDefault"
_CHANGE_TABLES = ("LookupTableInsert", "LookupTableRemove", "LookupTableImport")


class Answer(NamedTuple):
    """The outputs for some rows that follow each other in one file."""

    file: InputFile
    numbers: Sequence[int]
    size: int
    """How many bytes of input they were."""
    outputs: dict[str, Array]


@dataclass(frozen=True)
class Job:
    name: str
    definition: SignatureDef
    shared: Mapping[str, Any]
    """The inputs that the command gives for every row."""
    columns: Columns
    batch_size: int
    is_padded: bool
    """The model takes just this many rows."""
    takes_scalars: bool
    """The model has no axis for rows."""
    takes_records: bool
    """A TFRecord's record is the value of the only input, and not an Example to be parsed."""
    changes_state: bool

    def batches(self, file: InputFile) -> Iterator[Batch]:
        return reading.batches(file, self.batch_size, self.columns.infos, self.columns.uniform)


def plan_job(
    model: Model, request: Request, files: Sequence[InputFile], batch_size: int | None
) -> Job:
    documents = list(map(input_files.read, request.inputs))
    name, definition = chosen_signature(model, request.signature, (), request.outputs)
    graph, declared = model._file.graph, model._file.signatures.get(name)
    fed, fetched = (
        list(dict.fromkeys(ports_of(*side.values())))
        for side in (definition.inputs, definition.outputs)
    )
    function = extract(graph, fed, fetched, ())
    infos = dict(definition.inputs)
    if request.outputs or not declared:  # any tensor can be fed
        nodes = function.nodes.values()
        infos |= {x.name: tensor_info(graph, x.name) for x in nodes if x.op == _WITH_DEFAULT}
    defaults = {k: x for k, x in declared.defaults.items() if k in infos} if declared else {}
    shared = {}
    for key, value in (item for each in documents for item in each.named(infos).items()):
        if key not in infos:
            raise InvalidArgumentError(f"there is no input {key!r}; the inputs are {list(infos)}")
        if key in shared:
            raise InvalidArgumentError(f"input {key!r} is given twice")
        shared[key] = input_files.as_input(key, infos[key], value)
    free = {key: info for key, info in infos.items() if key not in shared}
    required = {
        key: info
        for key, info in free.items()
        if key not in defaults and graph.nodes[ports_of(info)[0].node].op != _WITH_DEFAULT
    }
    main = required or {key: info for key, info in free.items() if info.shape != ()} or free
    _refuse_what_has_no_rows(main, definition.outputs)

    takes_scalars = all(info.shape == () for info in main.values())
    fixed = next((x.shape[0] for x in main.values() if x.shape and x.shape[0]), None)
    fixed = 1 if takes_scalars else fixed
    if fixed and batch_size not in (None, fixed):
        raise InvalidArgumentError(f"the model fixes the batch size at {fixed}, not {batch_size}")

    searched = {key: info for key, info in infos.items() if key in main or not info.components}
    uniform = {
        key: None if info.shape is None else len(info.shape)
        for key, info in searched.items()
        if takes_scalars or key in shared or not _may_have_rows(info, fixed)
    }
    uniform |= {key: shared[key].ndim for key in uniform.keys() & shared.keys()}
    for key in uniform:
        shape = infos[key].shape
        searched[key] = replace(infos[key], shape=None if shape is None else (None, *shape))
    columns = Columns(searched, list(required or (main if len(main) == 1 else ())), uniform)
    ops = {node.op for _, node in reachable_nodes(function, graph.library)}
    writes = bool(those_that_write(ops))
    return Job(
        name,
        SignatureDef(infos, definition.outputs, defaults=defaults),
        shared,
        columns,
        batch_size=fixed or batch_size or DEFAULT_BATCH_SIZE,
        is_padded=bool(fixed),
        takes_scalars=takes_scalars,
        takes_records=_takes_records(main, ops, files),
        changes_state=writes or any(op.startswith(_CHANGE_TABLES) for op in ops),
    )


def _may_have_rows(info: TensorInfo, batch_size: int | None) -> bool:
    return info.shape is None or info.shape[:1] in ((None,), (batch_size,))


def _refuse_what_has_no_rows(
    inputs: Mapping[str, TensorInfo], outputs: Mapping[str, TensorInfo]
) -> None:
    if not inputs:
        raise InvalidArgumentError("the call has no input for the rows to go into")
    scalars = [key for key, info in inputs.items() if info.shape == ()]
    if 0 < len(scalars) < len(inputs):
        raise InvalidArgumentError(f"input {scalars[0]!r} has no rows: give it with --input")
    for key, info in inputs.items():
        if info.components and info.kind != "ragged":
            raise UnimplementedError(f"--batch cannot feed {key!r}: {describe_info(info)}")
    for key, info in outputs.items():
        if info.components:
            problem = f"--batch cannot write {key!r}: {describe_info(info)}"
            raise UnimplementedError(f"{problem}. Choose other outputs with --outputs")


def _takes_records(
    inputs: Mapping[str, TensorInfo], ops: set[str], files: Sequence[InputFile]
) -> bool:
    (key, info), *others = inputs.items()
    if others or info.dtype != dtypes.STRING or info.components:
        return False
    if parses_examples(ops):
        return True
    starts = (reading.batches(file, 1, (), {}) for file in files if file.form == RECORDS)
    first = next(itertools.chain.from_iterable(starts), None)
    with suppress(InvalidArgumentError):
        return first is None or key not in parse_examples(list(first.rows))[0]  # type: ignore[arg-type]
    return True


class Runner:
    def __init__(self, job: Job, model: Model) -> None:
        self._job = job
        self._signature = Signature(model._session, job.name, job.definition)

    def answers(self, batch: Batch) -> Iterator[Answer]:
        """Rows that do not stack, such as sequences of several lengths, are run apart."""
        try:
            inputs = self._inputs(batch)
        except Error as error:
            if len(batch.numbers) == 1:
                raise _placed(error, batch) from None
        else:
            yield Answer(batch.file, batch.numbers, batch.size, self._outputs(batch, inputs))
            return
        for half in batch.halves():
            yield from self.answers(half)

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        job, count = self._job, len(batch.numbers)
        if job.is_padded and count < job.batch_size:
            batch = batch.taking([min(i, count - 1) for i in range(job.batch_size)])
        inputs = parsing.inputs_of(batch, job.columns, whole=job.takes_records)
        for key in inputs.keys() & job.shared.keys():
            if not np.array_equal(inputs[key], job.shared[key]):
                raise InvalidArgumentError(f"it has a value for {key!r}, and --input gives another")
        return {**job.shared, **inputs}

    def _outputs(self, batch: Batch, inputs: dict[str, Any]) -> dict[str, Array]:
        job, count = self._job, len(batch.numbers)
        try:
            outputs = self._signature(**inputs)
        except UnimplementedError:
            raise  # no fault of the rows
        except Error as error:
            raise self._blamed(error, batch) from None
        if job.takes_scalars:
            return {key: x[None] for key, x in outputs.items()}
        fed = job.batch_size if job.is_padded else count
        if job.is_padded and count < fed and job.changes_state:
            problem = f"the call changes state, so its batches of {fed} cannot be filled up"
            raise _placed(InvalidArgumentError(problem), batch)
        for key, x in outputs.items():
            if x.shape[:1] != (fed,):
                problem = f"output {key!r} has shape {list(x.shape)}, not one row for each of {fed}"
                raise InvalidArgumentError(f"{problem}. Choose other outputs with --outputs")
        return {key: x[:count] for key, x in outputs.items()}

    def _blamed(self, error: Error, batch: Batch) -> Error:
        """The error of the fewest rows that still fail. The run is lost, so state may change."""
        for half in batch.halves() if len(batch.numbers) > 1 else ():
            try:
                self._signature(**self._inputs(half))
            except type(error) as narrower:
                return self._blamed(narrower, half)
        return _placed(error, batch)


def _placed(error: Error, batch: Batch) -> Error:
    error.args = (f"{batch.place}: {error}",)
    return error
