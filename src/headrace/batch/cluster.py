"""Runs a job on Ray Data: tasks read the files, and a pool of actors holds the model."""

from __future__ import annotations

import importlib.util
import logging
import os
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from headrace.batch.files import Chunk, InputFile
from headrace.batch.job import Job
from headrace.batch.runner import Answer, Runner
from headrace.errors import (
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnimplementedError,
)
from headrace.invocation.functions import connect_function
from headrace.invocation.source import Source
from headrace.model import Model
from headrace.runtime.settings import absolute_paths

LOCAL = "local"

_READERS = 4
_ATTEMPTS = 4

_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
}


def require_ray() -> None:
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow"))):
        raise UnimplementedError("--ray needs Ray Data: pip install 'headrace[ray]'")


def version_of(model: Model) -> str:
    """Each worker loads the model for itself, and one job's rows must not meet two versions."""
    snapshot = model._source.snapshot
    return snapshot.checkpoint_digest() + snapshot.digest_without_checkpoint()


@contextmanager
def running(
    job: Job, source: Source, version: str, files: Sequence[InputFile], address: str
) -> Iterator[Iterator[Answer]]:
    """The answers, in the order of the rows."""
    if job.changes_state:
        problem = "changes variables or tables, and each worker would have its own"
        raise InvalidArgumentError(f"signature {job.name!r} {problem}; leave out --ray")
    source = replace(
        source,
        path=source.origin.path,
        plugins=absolute_paths(source.plugins),
        allow_files=absolute_paths(source.allow_files),
        threads=source.threads or 1,
    )
    with connected(address) as ray:
        try:
            dataset = _dataset(ray, job, source, version, files)
            blocks = iter(dataset.iter_batches(batch_size=None, batch_format="numpy"))
            with closing(blocks):  # stops the rest of a failed job, while Ray is still there
                yield (answer for block in blocks for answer in _unpacked(block))
        except ray.exceptions.RayError as error:
            raise FailedPreconditionError(f"Ray could not finish the job: {error}") from error


@contextmanager
def connected(address: str) -> Iterator[Any]:
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.dict(os.environ, _LOCAL_ENVIRONMENT if address == LOCAL else {})
        )
        # Ray logs an error about its own actors' arguments on every run.
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
        # Or a thread of Ray's that outlives the shutdown starts a new cluster, with every default.
        os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        # A thread of a failed job that meets the shutdown ends the process before the error is
        # shown. So that shutdown is left to Ray's own handler, at exit.
        stack.push(lambda _, problem, __: None if isinstance(problem, Error) else ray.shutdown())
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if address == LOCAL:
            # Even with reporting off, this server asks the metadata addresses of three clouds
            # where it is running. The job does not need it, and Ray has no option to leave it out.
            stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
            options["include_dashboard"] = False
        try:
            ray.init(address, **options)
        except Exception as problem:  # Ray raises that very class when it is slow to start
            raise FailedPreconditionError(f"cannot use Ray at {address!r}: {problem}") from None
        yield ray


def _dataset(ray: Any, job: Job, source: Source, version: str, files: Sequence[InputFile]) -> Any:
    cpus = int(ray.cluster_resources().get("CPU", 0))
    assert source.threads
    if cpus < source.threads:
        raise InvalidArgumentError(f"a worker needs {source.threads} CPUs, but Ray has {cpus}")
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.target_max_block_size = 1  # or Ray joins what a reader yields into one large task
    listed = ray.data.from_items([{"packed": pickle.dumps([file])} for file in files])
    # Readers reserve no CPU, as the workers hold them all.
    readers = ray.data.TaskPoolStrategy(size=min(_READERS, len(files)))
    read = listed.map_batches(_read, fn_args=[job], batch_size=None, num_cpus=0, compute=readers)
    attempts = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Attempts).remote()
    return read.map_batches(
        _Worker,
        fn_constructor_args=[job, source, version, attempts],
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=cpus // source.threads),
        num_cpus=source.threads,
    )


def _packed(items: Iterable[Any]) -> dict[str, Any]:
    """Ray's tables know too few of our types, so each row is a pickled list."""
    return {"packed": np.array([pickle.dumps(list(items))], object)}


def _unpacked(block: dict[str, Any]) -> Iterator[Any]:
    """An error travels as an item, so that it keeps its class and the first bad row is found."""
    for row in block.get("packed", ()):
        for item in pickle.loads(row):
            if isinstance(item, Error):
                raise item
            yield item


def _read(block: dict[str, Any], job: Job) -> Iterator[dict[str, Any]]:
    try:
        for file in _unpacked(block):
            for chunk in job.chunks(file):
                yield _packed([chunk])
    except Error as error:
        yield _packed([error])
    else:
        yield _packed([])  # a task must give something, even for a file with no rows


class _Attempts:
    """Ray would run a task again for ever, if its rows killed every worker."""

    def __init__(self) -> None:
        self._unfinished: Counter[str] = Counter()

    def begin(self, place: str) -> int:
        self._unfinished[place] += 1
        return self._unfinished[place]

    def end(self, place: str) -> None:
        del self._unfinished[place]


class _Worker:
    def __init__(self, job: Job, source: Source, version: str, attempts: Any) -> None:
        self._job, self._source, self._version, self._attempts = job, source, version, attempts
        self._runner: Runner | None = None

    def __call__(self, block: dict[str, Any]) -> dict[str, Any]:
        done: list[Answer | Error] = []
        try:
            for chunk in _unpacked(block):
                done += self._answers(chunk)
        except Error as error:
            done.append(error)
        return _packed(done)

    def _answers(self, chunk: Chunk, earlier_deaths: int = 0) -> list[Answer]:
        import ray

        deaths = ray.get(self._attempts.begin.remote(chunk.place)) - 1
        try:
            if deaths and len(chunk.numbers) > self._job.batch_size:  # to tell which batch it is
                return [
                    x for part in chunk.parts(self._job.batch_size) for x in self._answers(part, 1)
                ]
            if deaths + earlier_deaths >= _ATTEMPTS:
                problem = f"{_ATTEMPTS} workers died on these rows, perhaps for want of memory"
                raise ResourceExhaustedError(f"{chunk.place}: {problem}")
            return [self._loaded().answer(chunk)]
        finally:
            self._attempts.end.remote(chunk.place)

    def _loaded(self) -> Runner:
        """Not in the constructor, so that an error in loading keeps its class."""
        if self._runner is None:
            model = self._source.load(self._source.settings(), cached=True)
            if version_of(model) != self._version:
                problem = "is not the model that the job started with"
                raise FailedPreconditionError(f"on a worker, {self._source.path} {problem}")
            connect_function(model, self._job.definition)
            self._runner = Runner(self._job, model)
        return self._runner
