"""A command's model: its path, and the options for loading it."""

from __future__ import annotations

import functools
import runpy
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.errors import InvalidArgumentError, NotFoundError
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.filesystem.locate import companion_files, find_model_file
from headrace.formats.filesystem.origin import Origin
from headrace.formats.filesystem.snapshot import Snapshot
from headrace.model import Model
from headrace.runtime.model_source import ModelSource, open_model
from headrace.runtime.settings import Settings, absolute_paths

if TYPE_CHECKING:  # a warm start does without protobuf
    from headrace.formats.saved_model.model_file import ModelFile


@dataclass(frozen=True)
class Source:
    """A model, and how to load it."""

    path: Path
    tags: Sequence[str] | None = None
    plugins: Sequence[Path] = ()
    backend: str = "native"
    threads: int | None = None
    timeout: float | None = None
    exact: bool = False
    precision: str = "float32"
    allow_files: Sequence[Path] = ()
    destination: Path | None = None
    """The file that the command will replace, which the model therefore must not read."""

    @functools.cached_property
    def origin(self) -> Origin:
        return Origin(self.path)

    def files(self) -> list[Path]:
        """Those that make up the model, and the plugins."""
        with self.origin.reading() as path, translate_os_errors(path):
            graph = find_model_file(path)
            assets = graph.parent.glob("assets/**/*") if graph.stem == "saved_model" else ()
            found = self.origin.path, graph, *companion_files(graph), *assets, *self.plugins
            return [each for each in found if each.is_file()]

    def read(self) -> ModelFile:
        """The graph alone: nothing of the model runs."""
        from headrace.formats.saved_model.model_file import decode_model

        self._run_plugins()
        with self.origin.reading() as path:
            return decode_model(Snapshot(path, absolute_paths(self.allow_files)), self.tags)

    def _run_plugins(self) -> None:
        for plugin in self.plugins:
            _run_plugin(plugin)

    def settings(self) -> Settings:
        readable = absolute_paths(self.allow_files)
        return Settings(
            self.backend,
            self.threads,
            self.timeout,
            self.exact,
            readable,
            self.precision,
            origin=self.origin,
            destination=self.destination,
        )

    def load(self, settings: Settings, *, cached: bool) -> Model:
        if cached:
            self._run_plugins()
        with self.origin.reading() as path:
            if cached:
                return Model(open_model(path, self.tags, settings), settings)
            return Model(ModelSource.of(self.read()), settings)


def _run_plugin(path: Path) -> None:
    if not path.is_file():
        raise NotFoundError(f"the plugin {path} does not exist")
    try:
        runpy.run_path(str(path), run_name="headrace_plugin")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        where = f"the plugin {path} failed" + (f" at line {lines[-1]}" if lines else "")
        raise InvalidArgumentError(f"{where}: {type(error).__name__}: {error}") from error
