"""Loads a version twice: in a new process, which compiles it into the cache, and then in this one.

Compiling is Python, so here it would hold up requests. A model that crashes it ends only the other.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from headrace.artifact.cache.folder import configured_folder
from headrace.errors import (
    Error,
    FailedPreconditionError,
    InternalError,
    NotFoundError,
    translate_errors,
)
from headrace.formats import serving as messages
from headrace.formats.saved_model.model_file import ModelFile
from headrace.serving import warm_up
from headrace.serving.options import Loading
from headrace.serving.servable import Servable, Use


@dataclass(frozen=True)
class Order:
    name: str
    version: int
    path: Path
    loading: Loading
    uses: Sequence[Use]
    wants_example: bool

    def open(self) -> Servable:
        return Servable(self.name, self.version, self.path, self.loading)


@dataclass
class Report:
    """What the other process found out. This one then needs no graph."""

    metadata: bytes
    compiles: int = 0
    warm_up_seconds: float = 0.0
    failures: dict[str, str] = field(default_factory=dict)
    example: bytes | None = None


@contextlib.contextmanager
def writable_cache(scratch: Path) -> Iterator[None]:
    """Puts one under `scratch` in place of a cache that is off or read-only."""
    given = configured_folder()
    if given and given.is_writable():
        yield
        return
    before, os.environ["HEADRACE_CACHE"] = (
        os.environ.get("HEADRACE_CACHE", ""),
        str(scratch / "cache"),
    )
    own = configured_folder()
    if given and own and own.is_writable():
        with contextlib.suppress(OSError):  # what an image has brought along still serves
            for entry in given.usage():
                (own.path / entry.path.name).symlink_to(entry.path)
    try:
        yield
    finally:
        os.environ["HEADRACE_CACHE"] = before


async def compile_elsewhere(order: Order) -> Report:
    command = sys.executable, "-P", "-c", f"from {__name__} import main; main()"
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    assert process.stdin
    assert process.stdout
    try:
        process.stdin.write(pickle.dumps(order))
        reply = await process.stdout.read()
    finally:
        if not process.stdout.at_eof():
            process.kill()
        status = await process.wait()
        process.stdin.close()
    if status:
        raise InternalError(f"The process that compiles it ended with status {status}")
    outcome: Report | Error = pickle.loads(reply)
    if isinstance(outcome, Error):
        raise outcome
    return outcome


@translate_errors()
def load_here(order: Order, report: Report) -> Servable:
    servable = order.open()
    try:
        _warm(servable, order, report)
    except BaseException:
        servable.close()
        raise
    return servable


def _warm(servable: Servable, order: Order, report: Report) -> None:
    def count(_: str) -> None:
        report.compiles += 1

    signatures = messages.parse_binary("SignatureDefMap", report.metadata).signature_def
    servable.metadata, servable.settings.on_progress = report.metadata, count
    servable.method_names = {key: each.method_name for key, each in signatures.items()}
    start = time.perf_counter()
    warm_up.replay_requests(servable)
    report.warm_up_seconds += time.perf_counter() - start
    report.failures = warm_up.compile_signatures(servable, order.uses)


@translate_errors()
def _prepare(order: Order) -> Report:
    servable = order.open()
    file = servable.model._file
    _require_whole(servable, file)
    signatures = messages.new("SignatureDefMap")
    for key, each in file.meta_graph.signature_def.items() if file.signatures else ():
        signatures.signature_def[key].MergeFromString(each.SerializeToString())
    _warm(servable, order, report := Report(signatures.SerializeToString()))
    if order.wants_example:
        from headrace.serving.example import find_request

        report.example = find_request(servable)
    return report


def _require_whole(servable: Servable, file: ModelFile) -> None:
    """Loading takes a model that lacks these files, and only its calls would fail."""
    if not file.restore and file.saver and not servable.model.variables:
        raise FailedPreconditionError(f"Its checkpoint {file.checkpoint_prefix} is missing")
    for path in file.asset_feeds.values():
        if path.is_relative_to(file.folder / "assets") and not file.own(path).exists():
            raise NotFoundError(f"Its asset {path} is missing")


def main() -> None:
    """The other process. It is told its order on stdin, and answers on stdout."""
    # Ctrl-C reaches both, and is the server's business.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)  # for what the model prints
        order = pickle.load(sys.stdin.buffer)
        # On Windows, loading a library would wait for a read of stdin itself.
        threading.Thread(target=_end_with_server, args=[os.dup(0)], daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        outcome: Report | Error
        try:
            outcome = _prepare(order)
        except Error as error:
            kinds = (x for x in type(error).__mro__ if issubclass(x, Error))
            public = next(x for x in kinds if x.__module__ == Error.__module__)
            outcome = (InternalError if issubclass(public, InternalError) else public)(str(error))
        pickle.dump(outcome, reply)


def _end_with_server(pipe: int) -> None:
    os.read(pipe, 1)
    os._exit(1)
