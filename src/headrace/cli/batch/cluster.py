"""Runs a job on Ray Data: tasks read the files, and a pool of actors holds the model."""

from __future__ import annotations

import importlib.util
import logging
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from headrace.cli.batch.job import Answer, Job, Runner
from headrace.cli.batch.reading import Batch, InputFile
from headrace.cli.options import Source
from headrace.errors import Error, FailedPreconditionError, InvalidArgumentError, UnimplementedError
from headrace.model import Model
from headrace.runtime.settings import absolute_paths

LOCAL = "local"

# A task is worth its cost with a few batches, and must not hold much.
_TASK_BATCHES, _TASK_BYTES = 8, 8 << 20
_READERS = 4
_ATTEMPTS = 5
"""For one task, so that a row which kills every worker ends the job."""

_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
}


def require_ray() -> None:
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow"))):
        raise UnimplementedError("--ray needs Ray Data: pip install 'headrace[ray]'")


def answers(job: Job, source: Source, files: Sequence[InputFile], address: str) -> Iterator[Answer]:
    """In the order of the rows. Errors travel in that order too, as values."""
    if job.changes_state:
        problem = "changes variables or tables, and each worker would have its own"
        raise InvalidArgumentError(f"signature {job.name!r} {problem}; leave out --ray")
    source = replace(
        source,
        path=source.path.absolute(),
        plugins=absolute_paths(source.plugins),
        allow_files=absolute_paths(source.allow_files),
        threads=source.threads or 1,
    )
    with _connected(address) as ray:
        try:
            dataset = _dataset(ray, job, source, files)
            for block in dataset.iter_batches(batch_size=None, batch_format="numpy"):
                for item in _unpacked(block):
                    if isinstance(item, Error):
                        raise item
                    yield item
        except ray.exceptions.RayError as error:
            raise FailedPreconditionError(f"Ray could not finish the job: {error}") from error


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    with ExitStack() as stack:
        if address == LOCAL:
            stack.enter_context(mock.patch.dict(os.environ, _LOCAL_ENVIRONMENT))
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        stack.callback(ray.shutdown)
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if address == LOCAL:
            # Even with reporting off, this server asks the metadata addresses of three clouds
            # where it is running. The job does not need it, and Ray has no option to leave it out.
            stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
            options["include_dashboard"] = False
        try:
            ray.init(address, **options)
        except (ConnectionError, ValueError) as problem:
            raise FailedPreconditionError(f"cannot use Ray at {address!r}: {problem}") from None
        yield ray


def _dataset(ray: Any, job: Job, source: Source, files: Sequence[InputFile]) -> Any:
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
    readers = ray.data.TaskPoolStrategy(size=_READERS)
    read = listed.map_batches(_read, fn_args=[job], batch_size=None, num_cpus=0, compute=readers)
    return read.map_batches(
        _Worker,
        fn_constructor_args=[job, source],
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=cpus // source.threads),
        num_cpus=source.threads,
        max_task_retries=_ATTEMPTS - 1,
    )


def _packed(items: Iterable[Any]) -> dict[str, Any]:
    """Ray's tables know too few of our types, so each row is a pickled list."""
    return {"packed": np.array([pickle.dumps(list(items))], object)}


def _unpacked(block: dict[str, Any]) -> Iterator[Any]:
    return (item for row in block.get("packed", ()) for item in pickle.loads(row))


def _read(block: dict[str, Any], job: Job) -> Iterator[dict[str, Any]]:
    task: list[Batch] = []
    try:
        for file in _unpacked(block):
            for batch in job.batches(file):
                task.append(batch)
                if len(task) == _TASK_BATCHES or sum(x.size for x in task) >= _TASK_BYTES:
                    yield _packed(task)
                    task = []
    except Error as error:
        yield _packed([*task, error])
    else:
        yield _packed(task)


class _Worker:
    def __init__(self, job: Job, source: Source) -> None:
        self._job, self._source = job, source
        self._runner: Runner | None = None

    def __call__(self, block: dict[str, Any]) -> dict[str, Any]:
        done: list[Answer | Error] = []
        try:
            # Loaded here, as Ray would restart a worker whose constructor fails.
            if self._runner is None:
                model = Model(self._source.read(), self._source.settings())
                self._runner = Runner(self._job, model)
            for item in _unpacked(block):
                if isinstance(item, Error):
                    raise item
                done += self._runner.answers(item)
        except Error as error:
            done.append(error)
        return _packed(done)
