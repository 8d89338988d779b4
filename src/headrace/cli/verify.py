"""`headrace verify`: compares a call with TensorFlow's."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import click

from headrace.cli.comparison import FINEST, compare, loss, tolerances
from headrace.cli.difference import first_difference
from headrace.cli.interrupts import interruptible
from headrace.cli.options import json_option, loaded, model_to_run, request_options
from headrace.cli.oracle import Oracle
from headrace.cli.output import say, say_json, say_table
from headrace.cli.progress import progress
from headrace.dtypes import Array
from headrace.errors import Error, PermissionDeniedError, UnimplementedError
from headrace.graph.passes.inline import inline_calls
from headrace.invocation.output_files import leaves
from headrace.invocation.request import Invocation, Request, prepare
from headrace.invocation.source import Source
from headrace.signature import assemble, ports_of

_COSTS = {
    "cosine": "cosine {:.6f}",
    "largest_error": "off by at most {:.2g}",
    "same_largest": "the same largest element in {:.1%} of rows",
    "not_finite": "{:.1%} of elements are no longer finite",
    "equal": "{:.1%} of elements are equal",
}


@click.command("verify")
@model_to_run
@request_options
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="Relative, with a floor near zero. Default 1e-4, more after half types.",
)
@json_option
def command(source: Source, request: Request, tolerance: float | None, as_json: bool) -> None:
    narrow, source = source, replace(source, precision="float32")
    with loaded(source) as model:
        entry = prepare(model, request)
        ours: dict[str, Any] | Error
        try:
            ours = entry()
        except (UnimplementedError, PermissionDeniedError):
            raise  # TensorFlow would do what headrace has just refused to
        except Error as error:
            ours = error
    with interruptible(), progress() as show:
        show("running TensorFlow")
        theirs = _answer_of(Oracle(model._file, entry.feeds()), entry)
        report = _report(ours, theirs, _tolerances(entry, tolerance))
        if not report["agrees"] and report["outputs"]:
            show("looking for the first node that differs")
            try:
                found = first_difference(source, entry, tolerance)
                report["first_difference"] = found and asdict(found)
            except Error as error:
                report["errors"]["search"] = str(error)
    if narrow.precision != "float32" and not isinstance(theirs, Error):
        report["precision"], report["loss"] = (
            narrow.precision,
            _losses(narrow, request, entry, theirs),
        )
    if as_json:
        say_json(report)
    else:
        _say_report(report)
    if not report["agrees"]:
        raise click.exceptions.Exit(1)


def _tolerances(entry: Invocation, given: float | None) -> dict[str, float]:
    """By output."""
    library, outputs = entry.model._file.graph.library, entry.signature.outputs
    function = inline_calls(entry.function, library, lambda *_: False)
    by_node, results = tolerances(function, library), iter(function.results)
    found = {
        key: [by_node.get(next(results).node, FINEST) for _ in ports_of(x)]
        for key, x in outputs.items()
    }
    return {key: max(each) if given is None else given for key, each in found.items()}


def _losses(
    source: Source, request: Request, entry: Invocation, theirs: dict[str, Any]
) -> dict[str, dict[str, float]]:
    with loaded(source) as model:
        ours = replace(prepare(model, request), inputs=entry.inputs)()
    expected = dict(leaves(theirs))
    return {name: loss(got, expected[name]) for name, got in leaves(ours)}


def _answer_of(oracle: Oracle, entry: Invocation) -> dict[str, Any] | Error:
    outputs = entry.signature.outputs
    fetches = [str(port) for port in ports_of(*outputs.values())]
    try:
        results = oracle.run(fetches, {str(port): x for port, x in entry.feeds().items()})
    except Error as error:
        return error
    parts = iter(results)
    return {key: assemble(info, parts) for key, info in outputs.items()}


def _report(
    ours: dict[str, Any] | Error, theirs: dict[str, Any] | Error, limits: dict[str, float]
) -> dict[str, Any]:
    if isinstance(ours, Error) or isinstance(theirs, Error):
        sides = {"headrace": ours, "TensorFlow": theirs}
        errors = {k: f"{type(x).__name__}: {x}" for k, x in sides.items() if isinstance(x, Error)}
        if type(ours) is type(theirs) and isinstance(ours, Error):
            ours.args = (f"{ours}\nTensorFlow fails alike, so nothing was compared. Try --input.",)
            raise ours
        return {"agrees": False, "outputs": {}, "first_difference": None, "errors": errors}
    expected: dict[str, Array] = dict(leaves(theirs))
    outputs = {
        name: compare(got, expected[name], limits[key])
        for key in ours
        for name, got in leaves({key: ours[key]})
    }
    return {
        "agrees": not any(each.problem for each in outputs.values()),
        "outputs": {name: asdict(each) for name, each in outputs.items()},
        "first_difference": None,
        "errors": {},
    }


def _say_report(report: dict[str, Any]) -> None:
    say_table(((name, _verdict(each)) for name, each in report["outputs"].items()), indent="")
    errors = report["errors"]
    if report["agrees"]:
        say("headrace gives TensorFlow's answer.")
    elif not report["outputs"]:
        for side in ("headrace", "TensorFlow"):
            say(f"{side}: {errors.get(side, 'gives an answer')}")
    elif found := report["first_difference"]:
        inside = f" in function {found['function']!r}" if found["function"] else ""
        say(f"The first node that differs is {found['node']!r} ({found['op']}){inside}:")
        say(f"  {found['problem']}")
        if found["note"]:
            say(f"  {found['note']}")
    elif "search" in errors:
        say(f"The nodes could not be compared one by one: {errors['search']}")
    else:
        say("No node differs when all are fetched, so the cause lies in how they were fused.")
    if "loss" in report:
        say(f"With --precision {report['precision']}, beside TensorFlow:")
        say_table((name, _cost(each)) for name, each in report["loss"].items())


def _cost(found: dict[str, float]) -> str:
    return "; ".join(_COSTS[name].format(value) for name, value in found.items())


def _verdict(comparison: dict[str, Any]) -> str:
    if comparison["problem"]:
        return f"DIFFERS: {comparison['problem']}"
    error = comparison["largest_error"]
    return f"agrees, off by at most {error:.2g}" if error else "agrees exactly"
