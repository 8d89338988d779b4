"""The options that several commands share, and the loading of the model that they name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from headrace.backends.interface import PRECISIONS
from headrace.cli.interrupts import interruptible
from headrace.cli.progress import progress
from headrace.formats.filesystem.drafts import input_among, protect_model
from headrace.invocation import input_files
from headrace.invocation.request import Request
from headrace.invocation.source import Source
from headrace.model import Model

if TYPE_CHECKING:  # a warm start does without protobuf
    pass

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


@contextmanager
def loaded(source: Source, *, cached: bool = False, keep_programs: bool = False) -> Iterator[Model]:
    """Progress is shown until the block ends, so print after it."""
    with interruptible() if source.backend == "xla" else nullcontext(), progress() as show:
        show(f"loading {source.path}")
        settings = source.settings()
        settings.keep_programs, settings.on_progress = keep_programs, show
        yield source.load(settings, cached=cached)


def writing_to(path: Path, source: Source, request: Request, *inputs: Path) -> Source:
    """Refuses a destination that is one of the command's inputs.

    Which other files the model reads shows only as it runs, so load it from the result.
    """
    if input_among([path], [*inputs, *map(input_files.file_of, request.inputs)]):
        raise click.UsageError(f"{path} is also an input")
    source = replace(source, destination=path.absolute())
    protect_model([path], source.files())
    return source


PLUGIN = click.option(
    "--plugin",
    "plugins",
    metavar="FILE",
    type=PATH,
    multiple=True,
    help="A Python file that registers custom ops.",
)
ALLOW_FILES = click.option(
    "--allow-files",
    metavar="PATH",
    type=PATH,
    multiple=True,
    help="A file or folder outside the model's own that it may read.",
)
_READING = (
    click.argument("path", metavar="MODEL", type=PATH),
    click.option(
        "--tags", metavar="A,B", callback=comma_separated, help="Which graph of a SavedModel."
    ),
    PLUGIN,
)
NUMERICS = (
    click.option("--exact", is_flag=True, help="Do without Winograd's rounding errors."),
    click.option(
        "--precision",
        type=click.Choice(PRECISIONS),
        default="float32",
        help="Of large matrix products and convolutions.",
    ),
)
_RUNNING = (
    click.option("--backend", metavar="NAME", default="native", help="native, reference or xla."),
    click.option("--threads", type=int, help="By default, one for each usable core."),
    click.option("--timeout", metavar="SECONDS", type=float, help="A limit for each call."),
    *NUMERICS,
    ALLOW_FILES,
)

model_to_read = gathered("source", Source, *_READING)
model_to_rewrite = gathered("source", Source, *_READING, ALLOW_FILES)
model_to_compile = gathered("source", Source, *_READING, *NUMERICS)
model_to_run = gathered("source", Source, *_READING, *_RUNNING)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
request_options = gathered(
    "request",
    Request,
    click.option(
        "--signature",
        metavar="NAME",
        help="A signature or a traced function. By default serving_default or the only one.",
    ),
    click.option(
        "--outputs", metavar="A,B", callback=comma_separated, help="Outputs or tensors, by name."
    ),
    click.option(
        "--input",
        "-i",
        "inputs",
        metavar="[NAME=]FILE",
        multiple=True,
        help="A .npy, .npz or JSON file; - is JSON on standard input.",
    ),
    click.option("--random", is_flag=True, help="Make up the inputs that are not given."),
    click.option(
        "--shape", "shapes", metavar="NAME=1,2", multiple=True, help="A random input's shape."
    ),
    click.option("--seed", type=click.IntRange(0), default=0, help="For the random inputs."),
)
