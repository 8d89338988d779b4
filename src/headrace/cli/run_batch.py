"""The options of a batch run, its progress bar and its report."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from headrace.cli.options import comma_separated, gathered, loaded, writing_to
from headrace.cli.output import counted, duration, say, say_json
from headrace.cli.progress import StatusLine, progress
from headrace.invocation import output_files
from headrace.invocation.request import Request
from headrace.invocation.source import Source

if TYPE_CHECKING:
    from headrace.batch.files import InputFile
    from headrace.batch.job import Job
    from headrace.batch.runner import Answer

_REDRAW_SECONDS = 0.1


@dataclass(frozen=True)
class BatchRequest:
    files: Sequence[str] = ()
    is_batch: bool = False
    batch_size: int | None = None
    keep_columns: Sequence[str] | None = None
    ray: str | None = None

    @property
    def is_wanted(self) -> bool:
        if not self.is_batch and self != BatchRequest():
            raise click.UsageError("FILES, --batch-size, --keep-columns and --ray need --batch")
        return self.is_batch


batch_options = gathered(
    "batch",
    BatchRequest,
    click.argument("files", nargs=-1),
    click.option(
        "--batch",
        "is_batch",
        is_flag=True,
        help="Run the rows of FILES: CSV, Parquet, JSON Lines, TFRecord, .npz or .npy.",
    ),
    click.option("--batch-size", metavar="N", type=click.IntRange(1), help="Rows in one call."),
    click.option(
        "--keep-columns",
        metavar="A,B",
        callback=comma_separated,
        help="Columns of FILES to copy to the output.",
    ),
    click.option(
        "--ray",
        metavar="[ADDRESS]",
        is_flag=False,
        flag_value="local",
        help="Run the batch on a Ray cluster, by default a new one on this machine.",
    ),
)


def run_batch(
    source: Source, request: Request, batch: BatchRequest, out: Path | None, as_json: bool
) -> None:
    from headrace.batch import writing
    from headrace.batch.files import find_files, require_pyarrow

    if not batch.files or not out or out.suffix.lower() not in writing.FORMS:
        forms = ".csv, .parquet, .jsonl or .npz"
        raise click.UsageError(f"--batch takes FILES, and -o with a name ending in {forms}")
    if out.suffix.lower() in writing.TABLES:
        require_pyarrow(f"writing {out}")
    if request.random or request.shapes:
        raise click.UsageError("--batch takes no random inputs")
    output_files.check_destination(out)
    files = find_files(batch.files)
    source = writing_to(out, source, request, *(file.path for file in files))
    with _running(source, request, batch, files) as (job, answers), progress() as show:
        meter = _Meter(files, show)
        writing.write(meter.watch(answers), job, out)
    if as_json:
        say_json({"rows": meter.rows, "files": len(files), "seconds": meter.seconds})
    else:
        amount = f"{counted(meter.rows, 'row')} from {counted(len(files), 'file')}"
        say(f"Ran {amount} in {duration(meter.seconds)}. Saved to {out}.")


@contextmanager
def _running(
    source: Source, request: Request, batch: BatchRequest, files: Sequence[InputFile]
) -> Iterator[tuple[Job, Iterable[Answer]]]:
    from headrace.batch.job import plan_job
    from headrace.batch.runner import Runner

    if batch.ray:
        from headrace.batch import cluster

        cluster.require_ray()
    with loaded(source, cached=True) as model:
        job = plan_job(model, request, files, batch.batch_size, batch.keep_columns or ())
    if batch.ray:
        version = cluster.version_of(model)
        del model  # each worker loads its own
        with cluster.running(job, source, version, files, batch.ray) as answers:
            yield job, answers
    else:
        runner = Runner(job, model)
        yield job, (answer for file in files for answer in runner.answers(file))


class _Meter:
    """Progress is by bytes. Within a compressed file it runs ahead, and waits at the file's end."""

    def __init__(self, files: Sequence[InputFile], show: StatusLine) -> None:
        self._show, self._start = show, time.monotonic()
        self._left = {file: file.size for file in files}
        self._total = max(sum(self._left.values()), 1)
        self.rows = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def watch(self, answers: Iterable[Answer]) -> Iterator[Answer]:
        redraw, file = 0.0, None
        for answer in answers:
            if file and answer.file != file:
                self._left[file] = 0
            file = answer.file
            self._left[file] = max(self._left[file] - answer.size, 0)
            self.rows += len(answer.numbers)
            if (seconds := self.seconds) > redraw:
                redraw, done = seconds + _REDRAW_SECONDS, 1 - sum(self._left.values()) / self._total
                rate = f"{self.rows / seconds:,.0f} rows/s"
                self._show(f"{done:4.0%}  {counted(self.rows, 'row')}  {rate}  {file.name}", done)
            yield answer
