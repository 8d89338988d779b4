"""Runs a job's chunks, in this process or in a worker of a cluster."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from headrace.batch import parsing, rows
from headrace.batch.cells import Cells, groups
from headrace.batch.files import CSV, PARQUET, Chunk, InputFile
from headrace.batch.job import Job
from headrace.batch.rows import Rows
from headrace.dtypes import Array
from headrace.errors import Error, InvalidArgumentError, UnimplementedError
from headrace.model import Model
from headrace.runtime.call_context import NO_DEADLINE
from headrace.runtime.overlap import Overlap
from headrace.signature import RaggedArray, Signature, SparseArray

_MOST_THREADS = 4  # each call may use more, and each chunk in hand takes memory
_OTHER_OUTPUTS = "Choose other outputs with --outputs"


class Answer(NamedTuple):
    """What is to be written for a chunk."""

    file: InputFile
    numbers: Sequence[int]
    size: int
    """How many bytes of input they were."""
    kept: Mapping[str, Any]
    outputs: dict[str, Rows]


class _Called(NamedTuple):
    positions: Array
    outputs: dict[str, Any]


class Runner:
    def __init__(self, job: Job, model: Model) -> None:
        self._job, self._session = job, model._session
        self._signature = Signature(model._session, job.name, job.definition)

    def answers(self, file: InputFile) -> Iterator[Answer]:
        """In order. A table's chunks run side by side: parsing can cost as much as the model."""
        chunks, threads = self._job.chunks(file), min(self._session.thread_count, _MOST_THREADS)
        yield from map(self.answer, islice(chunks, 1))  # alone, while it compiles
        if threads < 2 or not self._job.is_pure or file.form not in (CSV, PARQUET):
            yield from map(self.answer, chunks)
            return
        overlap = Overlap({0: lambda given: [self.answer(*given)]}, threads, NO_DEADLINE)
        try:
            for outcome in overlap.run_each(0, ([chunk] for chunk in chunks), threads):
                if isinstance(outcome, Error):
                    raise outcome
                yield from outcome
        finally:
            overlap.finish()  # a thread that is inside pyarrow when Python exits would abort it

    def answer(self, chunk: Chunk) -> Answer:
        job = self._job
        if job.is_padded and job.changes_state and len(chunk.numbers) % job.batch_size:
            raise self._unfillable(chunk)
        try:
            kept, calls = self._run(chunk)
        except UnimplementedError:
            raise  # no fault of the rows
        except Error as error:
            raise self._blamed(error, chunk) from None
        if job.is_padded and job.changes_state and len(calls) * job.batch_size > len(chunk.numbers):
            raise self._unfillable(chunk)
        positions = np.concatenate([call.positions for call in calls])
        order = None if (np.diff(positions) == 1).all() else np.argsort(positions)
        outputs = {}
        for key in job.definition.outputs:
            parts = [self._rows(key, x.outputs[key], len(x.positions)) for x in calls]
            if len({rows.rank(x) for x in parts if not isinstance(x, dict)}) > 1:
                raise InvalidArgumentError(f"{chunk.place}: output {key!r} changes its rank")
            joined = rows.concatenate(parts)
            outputs[key] = joined if order is None else rows.take(joined, order)
        return Answer(chunk.file, chunk.numbers, chunk.size, kept, outputs)

    def _run(self, chunk: Chunk) -> tuple[Mapping[str, Any], list[_Called]]:
        inputs, kept = parsing.parse(chunk, self._job.columns, self._session.run_routine)
        batches = self._batches(inputs, len(chunk.numbers))
        return kept, [_Called(x, self._signature(**self._inputs(inputs, x))) for x in batches]

    def _batches(self, inputs: Mapping[str, Cells], count: int) -> Iterator[Array]:
        """The positions of each call's rows. Rows that do not stack are run apart."""
        job, (infos, uniform) = (
            self._job,
            (self._job.columns.inputs.infos, self._job.columns.uniform),
        )
        traits = (
            []
            if job.batch_size == 1
            else [
                trait
                for k, cells in inputs.items()
                for trait in cells.traits(infos[k], k in uniform)
            ]
        )
        for group in groups(traits, count, is_in_order=job.changes_state):
            yield from (group[i : i + job.batch_size] for i in range(0, len(group), job.batch_size))

    def _inputs(self, parsed: Mapping[str, Cells], positions: Array) -> dict[str, Any]:
        job, inputs = self._job, dict(self._job.shared)
        if job.is_padded:
            positions = positions.take(np.arange(job.batch_size), mode="clip")
        for key, cells in parsed.items():
            if cells.present is not None and not cells.present[positions[0]]:
                continue
            info = job.columns.inputs.infos[key]
            if key in job.columns.uniform:
                inputs[key] = cells.tensor(key, info, positions[:1])[0, ...]
            else:
                inputs[key] = cells.tensor(key, info, positions)
            if key in job.shared and not np.array_equal(inputs[key], job.shared[key]):
                raise InvalidArgumentError(f"it has a value for {key!r}, and --input gives another")
        return inputs

    def _rows(self, key: str, output: Any, count: int) -> Rows:
        job = self._job
        if job.takes_scalars:
            output = _with_axis_for_rows(output)
        fed = job.batch_size if job.is_padded else count
        shape = _shape(output)
        if shape[:1] != [fed]:
            problem = f"output {key!r} has shape {shape}, not one row for each of {fed}"
            raise InvalidArgumentError(f"{problem}. {_OTHER_OUTPUTS}")
        try:
            found: Rows = rows.of_sparse(output) if isinstance(output, SparseArray) else output
        except ValueError as problem:
            raise InvalidArgumentError(f"output {key!r}: {problem}. {_OTHER_OUTPUTS}") from None
        return found if fed == count else rows.take(found, np.arange(count))

    def _unfillable(self, chunk: Chunk) -> Error:
        problem = f"so its batches of {self._job.batch_size} cannot be filled up"
        return InvalidArgumentError(f"{chunk.place}: the call changes state, {problem}")

    def _blamed(self, error: Error, chunk: Chunk) -> Error:
        """The error of the first, fewest rows that fail. The run is lost, so state may change."""
        count = len(chunk.numbers)
        for half in chunk.parts((count + 1) // 2) if count > 1 else ():
            try:
                self._run(half)
            except Error as narrower:
                return self._blamed(narrower, half)
        error.args = (f"{chunk.place}: {error}",)
        return error


def _shape(output: Any) -> list[int | None]:
    if isinstance(output, SparseArray):
        return [*output.dense_shape.tolist()]
    return [rows.count(output), None] if isinstance(output, RaggedArray) else list(output.shape)


def _with_axis_for_rows(output: Any) -> Any:
    if isinstance(output, SparseArray):
        indices = np.insert(output.indices, 0, 0, axis=1)
        return SparseArray(indices, output.values, np.insert(output.dense_shape, 0, 1))
    if isinstance(output, RaggedArray):
        return RaggedArray(output, np.array([0, rows.count(output)]))
    return output[None]
