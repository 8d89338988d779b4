"""`headrace optimize`: writes a smaller model, and reports what each pass did."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

import click

from headrace.cli.options import (
    PATH,
    Decorator,
    comma_separated,
    json_option,
    model_to_rewrite,
)
from headrace.cli.output import counted, duration, say, say_json, say_table
from headrace.cli.progress import progress
from headrace.export.pipeline import NAMES, chosen_passes
from headrace.export.whole_model import FOLD_SECONDS, Report, Request, optimize_model
from headrace.invocation.source import Source


def _names(flag: str, description: str) -> Decorator:
    return click.option(flag, metavar="A,B", callback=comma_separated, help=description)


@click.command("optimize", epilog=f"The passes are {', '.join(NAMES)}.")
@model_to_rewrite
@click.option("-o", "--output", type=PATH, required=True, help="Where to write the result.")
@_names("--inputs", "For a bare GraphDef, the tensors to feed. By default, its placeholders.")
@_names("--outputs", "For a bare GraphDef, what to fetch or run. By default, its last nodes.")
@_names("--keep", "Other tensors and nodes that must stay feedable, fetchable and runnable.")
@_names("--passes", "Run only these passes.")
@_names("--skip", "Leave these passes out.")
@click.option(
    "--fold-seconds",
    type=click.FloatRange(0),
    metavar="SECONDS",
    default=FOLD_SECONDS,
    show_default=True,
    help="The time that evaluating constants may take.",
)
@json_option
def command(
    source: Source,
    output: Path,
    inputs: list[str] | None,
    outputs: list[str] | None,
    keep: list[str] | None,
    passes: list[str] | None,
    skip: list[str] | None,
    fold_seconds: float,
    as_json: bool,
) -> None:
    request = Request(inputs, outputs, keep or (), chosen_passes(passes, skip or ()), fold_seconds)
    with progress() as show:
        show(f"optimising {source.path}")
        report = optimize_model(source.read(), output, request, source.files(), source.allow_files)
    if as_json:
        say_json({"output": str(output), **asdict(report)})
    else:
        _say(report, output)


def _say(report: Report, output: Path) -> None:
    rows = [(c.name, f"{c.before:,}", f"{c.after:,}", duration(c.seconds)) for c in report.changes]
    say_table([("pass", "before", "after", "time"), *rows])
    frozen = f", {counted(report.frozen_variables, 'variable')} frozen" * bool(
        report.frozen_variables
    )
    say(f"Wrote {output}: {counted(report.after, 'node')} in place of {report.before:,}{frozen}.")
    for note in report.notes:
        say(note)
