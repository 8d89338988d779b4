"""The arguments that commands share, and the model that they name."""

from __future__ import annotations

import functools
import runpy
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from headrace.cli.interrupts import interruptible
from headrace.cli.output import progress
from headrace.errors import InvalidArgumentError, NotFoundError
from headrace.formats.files import translate_os_errors
from headrace.formats.locate import companion_files, find_model_file
from headrace.formats.origin import Origin
from headrace.formats.snapshot import Snapshot
from headrace.model import Model
from headrace.runtime.cached_model import open_model
from headrace.runtime.settings import Settings, absolute_paths

if TYPE_CHECKING:  # a warm start does without protobuf
    from headrace.formats.model_file import ModelFile

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path, readable=False)


def comma_separated(_: click.Context, __: click.Parameter, text: str | None) -> list[str] | None:
    """A click callback. The empty string is the empty list."""
    return None if text is None else [name.strip() for name in text.split(",") if name.strip()]


def gathered(keyword: str, record: Any, *options: Decorator) -> Decorator:
    """Add `options` to a command, which gets their values as one dataclass under `keyword`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def command(**values: Any) -> Any:
            own = {f.name: values.pop(f.name) for f in fields(record) if f.name in values}
            return function(**{keyword: record(**own)}, **values)

        decorated: Callable[..., Any] = command
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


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
        from headrace.formats.model_file import decode_model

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
            origin=self.origin,
            destination=self.destination,
        )

    @contextmanager
    def loaded(self, *, cached: bool = False, keep_programs: bool = False) -> Iterator[Model]:
        """Progress is shown until the block ends, so print after it."""
        with interruptible() if self.backend == "xla" else nullcontext(), progress() as show:
            show(f"loading {self.path}")
            settings = self.settings()
            settings.keep_programs, settings.on_progress = keep_programs, show
            if cached:
                self._run_plugins()
            with self.origin.reading() as path:
                file = open_model(path, self.tags, settings) if cached else self.read()
                model = Model(file, settings)
            yield model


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


_READING = (
    click.argument("path", metavar="MODEL", type=PATH),
    click.option(
        "--tags", metavar="A,B", callback=comma_separated, help="Which graph of a SavedModel."
    ),
    click.option(
        "--plugin",
        "plugins",
        metavar="FILE",
        type=PATH,
        multiple=True,
        help="A Python file that registers custom ops.",
    ),
)
_RUNNING = (
    click.option("--backend", metavar="NAME", default="native", help="native, reference or xla."),
    click.option("--threads", type=int, help="By default, one for each usable core."),
    click.option("--timeout", metavar="SECONDS", type=float, help="A limit for each call."),
    click.option("--exact", is_flag=True, help="Do without Winograd's rounding errors."),
    click.option(
        "--allow-files",
        metavar="PATH",
        type=PATH,
        multiple=True,
        help="A file or folder outside the model's own that it may read.",
    ),
)

model_to_read = gathered("source", Source, *_READING)
model_to_run = gathered("source", Source, *_READING, *_RUNNING)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
