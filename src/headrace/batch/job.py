"""Plans a batch run: which inputs come from the rows, and how many rows make a call."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from headrace import dtypes
from headrace.batch import reading
from headrace.batch.columns import Columns, Wanted
from headrace.batch.features import parsed_features
from headrace.batch.files import RECORDS, Chunk, InputFile
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.formats.records.example import parse_examples
from headrace.formats.saved_model.signature_def import SignatureDef, TensorInfo
from headrace.graph.passes.prune import extract
from headrace.graph.traversal import reachable_nodes
from headrace.invocation import input_files
from headrace.invocation.random_inputs import parses_examples
from headrace.invocation.request import Request
from headrace.invocation.signatures import GRAPH, chosen_signature, describe_info, tensor_info
from headrace.model import Model
from headrace.ops.registry import those_that_write
from headrace.signature import ports_of
from headrace.vectorizer.effects import is_pure

DEFAULT_BATCH_SIZE = 128

_WITH_DEFAULT = "PlaceholderWithDefault"
_CHANGE_TABLES = ("LookupTableInsert", "LookupTableRemove", "LookupTableImport")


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
    changes_state: bool
    is_pure: bool
    """Nothing could tell in what order its calls ran."""

    def chunks(self, file: InputFile) -> Iterator[Chunk]:
        return reading.chunks(file, self.columns, self.batch_size)


def plan_job(
    model: Model,
    request: Request,
    files: Sequence[InputFile],
    batch_size: int | None,
    kept: Sequence[str] = (),
) -> Job:
    documents = list(map(input_files.read, request.inputs))
    name, definition = chosen_signature(model, request.signature, (), request.outputs, documents)
    graph, defaults = model._file.graph, definition.defaults
    fed, fetched = (
        list(dict.fromkeys(ports_of(*side.values())))
        for side in (definition.inputs, definition.outputs)
    )
    function = extract(graph, fed, fetched, ())
    infos = dict(definition.inputs)
    if request.outputs or name == GRAPH:  # any tensor can be fed
        nodes = function.nodes.values()
        infos |= {x.name: tensor_info(graph, x.name) for x in nodes if x.op == _WITH_DEFAULT}
    shared = {}
    for key, value in (item for each in documents for item in each.named(infos).items()):
        if key in definition.constants:  # it has chosen the trace
            continue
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
    if both := [name for name in kept if name in definition.outputs]:
        problem = f"{both[0]!r} is an output too, so it cannot be kept"
        raise InvalidArgumentError(f"{problem}. Choose other outputs with --outputs")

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
    ops = {node.op for _, node in reachable_nodes(function, graph.library)}
    writes = bool(those_that_write(ops))
    inputs = Wanted(searched, list(required or (main if len(main) == 1 else ())))
    records = next(iter(main)) if _takes_records(main, ops, files) else None
    is_parsing = records is not None and parses_examples(ops)
    features = parsed_features(function, graph.library) if is_parsing else Wanted()
    return Job(
        name,
        SignatureDef(infos, definition.outputs, defaults=defaults),
        shared,
        Columns(inputs, uniform, list(dict.fromkeys(kept)), records, features),
        batch_size=fixed or batch_size or DEFAULT_BATCH_SIZE,
        is_padded=bool(fixed),
        takes_scalars=takes_scalars,
        changes_state=writes or any(op.startswith(_CHANGE_TABLES) for op in ops),
        is_pure=is_pure(function, graph.library),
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
        if info.kind == "composite":
            raise UnimplementedError(f"--batch cannot feed {key!r}: {describe_info(info)}")
    for key, info in outputs.items():
        if info.kind == "composite":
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
    starts = (reading.records(file) for file in files if file.form == RECORDS)
    first = next(itertools.chain.from_iterable(starts), None)
    with suppress(InvalidArgumentError):
        return first is None or key not in parse_examples([first[1]])[0]
    return True
