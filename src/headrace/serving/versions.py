"""Loads and unloads the versions of one model, as its folder and its policy say."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from headrace.errors import Error, FailedPreconditionError, NotFoundError, StatusCode, printable
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.filesystem.origin import numbered_versions
from headrace.serving import loader, metrics
from headrace.serving.config import Batching, ModelConfig, read_batching
from headrace.serving.options import Options
from headrace.serving.servable import Servable
from headrace.serving.status import Status, log

_MAX_ENDED = 100
_MAX_VERSION = 2**63 - 1
_DRAIN_SECONDS = 0.05

Files = dict[Path, tuple[int, int]]
"""The size of each, and when it was written."""


class State(IntEnum):
    LOADING = 20
    AVAILABLE = 30
    UNLOADING = 40
    END = 50


@dataclass(eq=False)
class Version:
    number: int
    path: Path
    state: State = State.LOADING
    servable: Servable | None = None
    error: Exception | None = None
    files: Files = field(default_factory=dict)
    """As they were at the last attempt to load it."""
    failures: int = 0
    retry_at: float = 0.0

    @property
    def code(self) -> StatusCode:
        return Status(self.error).code if self.error and not self.servable else StatusCode.OK

    @property
    def message(self) -> str:
        return Status(self.error).message if self.error and not self.servable else ""


class ServedModel:
    """It belongs to the event loop. `load_slots` limits the loads that run at once."""

    def __init__(
        self,
        config: ModelConfig,
        options: Options,
        batching: Batching | None,
        load_slots: asyncio.Semaphore,
    ) -> None:
        self.config, self._options, self._batching = config, options, batching
        self.versions: dict[int, Version] = {}
        self.available: dict[int, Servable] = {}
        self.latest: Servable | None = None
        self.wants_example = False
        self.example: bytes | None = None
        self.problem: Exception | None = None
        """Why the last look at the folder left nothing to serve."""
        self.changed, self.first_look = asyncio.Event(), asyncio.Event()
        """Set for `watch` when the config has changed, and by it when it has acted on that."""
        self._load_slots, self._lock = load_slots, asyncio.Lock()
        self._found: dict[int, Path] = {}
        self._retiring: set[asyncio.Task[None]] = set()

    @property
    def has_given_up(self) -> bool:
        return bool(self._found) and all(x.state is State.END for x in self.versions.values())

    async def watch(self) -> None:
        seconds = self._options.file_system_poll_wait_seconds
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds or 1):
                        await self.changed.wait()
                look = bool(seconds) or self.changed.is_set()
                self.changed.clear()
                if look or self._found:
                    await self.refresh(look=look)
                self.first_look.set()
        finally:
            self.first_look.set()

    async def refresh(self, *, look: bool = True) -> None:
        """Without `look`, it only tries again those that it knows of."""
        async with self._lock:
            config = self.config
            try:
                if look:
                    self._found = await asyncio.to_thread(_versions_in, config)
            except Error as error:
                self._found = {}
                self._complain(error)
                return
            serving: list[int] = []
            # The newest that load: a broken one does not count against the policy's number.
            for number in sorted(self._found, reverse=True):
                is_wanted = len(serving) != config.latest
                if is_wanted and await self._ensure(number, self._found[number], look):
                    serving.append(number)
            if not serving:
                self._complain(self.versions[max(self._found)].error)
                return
            self.problem = None
            for version in list(self.versions.values()):
                if version.number not in serving:
                    self._withdraw(version)
            ended = [n for n, x in self.versions.items() if x.state is State.END]
            for number in ended[:-_MAX_ENDED]:
                if not (self.versions[number].error and number in self._found):
                    del self.versions[number]

    def _complain(self, problem: Exception | None) -> None:
        if str(problem) != str(self.problem) and not self._found:
            log.warning("Model %r: %s", self.config.name, printable(str(problem)))
        self.problem = problem

    def withdraw_all(self) -> None:
        self._found = {}
        for version in self.versions.values():
            self._withdraw(version)

    async def _ensure(self, number: int, path: Path, look: bool) -> bool:
        """Whether the version serves, after an attempt to load it if one is due."""
        version = self.versions.setdefault(number, Version(number, path))
        if version.servable and version.path == path and not look:
            return True
        files = await asyncio.to_thread(_files_of, path)
        if version.servable and not version.error and version.path == path:
            is_due = _has_grown_assets(path, version.files, files)
        else:
            if files != version.files:
                version.failures, version.retry_at = 0, 0.0
            is_due = time.monotonic() >= version.retry_at
        if is_due:
            version.files = files
            async with self._load_slots:
                await self._attempt(version, path)
        return version.servable is not None

    async def _attempt(self, version: Version, path: Path) -> None:
        name, options, start = self.config.name, self._options, time.monotonic()
        log.info("Loading version %d of %r from %r", version.number, name, str(path))
        version.state = State.AVAILABLE if version.servable else State.LOADING
        try:
            servable = await self._load(version, path)
        except Exception as error:  # whatever it is, the other versions go on serving
            version.error, version.failures = error.with_traceback(None), version.failures + 1
            if version.failures <= options.max_num_load_retries:
                version.retry_at = time.monotonic() + options.load_retry_interval_micros / 1e6
            else:
                version.retry_at = math.inf
                version.state = State.AVAILABLE if version.servable else State.END
            metrics.load_attempts[str(path), "fail"] += 1
            log.error("Version %d of %r did not load: %s", version.number, name, Status(error))
            return
        replaced = version.servable
        version.servable, version.path, version.state = servable, path, State.AVAILABLE
        version.error, version.failures, version.retry_at = None, 0, 0.0
        self._publish()
        if replaced:
            self._retire(version, replaced)
        seconds = time.monotonic() - start
        metrics.load_attempts[str(path), "success"] += 1
        metrics.load_latency[str(path),] += int(seconds * 1e6)
        log.info("Version %d of %r is available, after %.1f s", version.number, name, seconds)

    async def _load(self, version: Version, path: Path) -> Servable:
        name, batching = self.config.name, self._batching
        if batching and self._options.enable_per_model_batching_parameters:
            own = path / "batching_params.pbtxt"
            batching = read_batching(own) if own.is_file() else None
        uses = [use for each in self.available.values() for use in each.uses()]
        loading = self._options.loading
        order = loader.Order(name, version.number, path, loading, uses, self.wants_example)
        report = await loader.compile_elsewhere(order)
        servable = await asyncio.to_thread(loader.load_here, order, report)
        if await asyncio.to_thread(_files_of, path) != version.files:
            await asyncio.to_thread(servable.close)
            raise FailedPreconditionError("Its files changed while it was being loaded")

        def count(_: str) -> None:
            metrics.compiles[name, "serving"] += 1

        servable.batching, servable.settings.on_progress = batching, count
        metrics.compiles[name, "loading"] += report.compiles
        metrics.compiles[name, "serving"] += 0
        metrics.warm_up_latency.observe((str(path), "OK"), report.warm_up_seconds * 1e6)
        for signature, reason in report.failures.items():
            log.warning("Signature %r of %r cannot run: %s", signature, name, printable(reason))
        if self.wants_example:
            self.example, self.wants_example = report.example, False
        return servable

    def _publish(self) -> None:
        self.available = {n: x.servable for n, x in self.versions.items() if x.servable}
        self.latest = self.available[max(self.available)] if self.available else None

    def _withdraw(self, version: Version) -> None:
        if servable := version.servable:
            version.servable, version.state = None, State.UNLOADING
            self._publish()
            self._retire(version, servable)
        elif version.state is State.LOADING:
            is_wanted = version.number in self._found and (
                self.config.latest is None or version.number > min(self.available, default=-1)
            )
            version.state = State.LOADING if is_wanted else State.END

    def _retire(self, version: Version, servable: Servable) -> None:
        async def drain_and_free() -> None:
            while servable.users:
                await asyncio.sleep(_DRAIN_SECONDS)
            await asyncio.to_thread(servable.close)
            if version.state is State.UNLOADING:
                version.state, version.files = State.END, {}
                log.info("Version %d of %r is unloaded", version.number, servable.name)

        self._retiring.add(task := asyncio.create_task(drain_and_free()))
        task.add_done_callback(self._retiring.discard)


def _versions_in(config: ModelConfig) -> dict[int, Path]:
    """A model or an archive by itself is one version."""
    base = config.base_path
    with translate_os_errors(base):
        base.stat()
        found = numbered_versions(base)
    if found is None:
        found = {int(base.name) if base.name.isdecimal() else 1: base}
    wanted = found.keys() if config.specific is None else config.specific
    if not (found := {n: path for n, path in found.items() if n in wanted and n <= _MAX_VERSION}):
        which = "" if config.specific is None else f" among {sorted(config.specific)}"
        raise NotFoundError(
            f"No versions of servable {config.name}{which} found under base path {base}"
        )
    return found


def _files_of(path: Path) -> Files:
    def stats() -> Iterator[tuple[Path, os.stat_result]]:
        below = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
        for file in below if path.is_dir() else [path]:
            with contextlib.suppress(OSError):
                yield file, file.stat()

    return {file: (status.st_size, status.st_mtime_ns) for file, status in stats()}


def _has_grown_assets(path: Path, before: Files, now: Files) -> bool:
    """Assets have no checksums, so a copy that stalls in the middle of one looks whole."""
    assets = (x for x in before.keys() & now.keys() if x.is_relative_to(path / "assets"))
    return before != now and any(now[file][0] > before[file][0] for file in assets)
