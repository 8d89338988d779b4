"""`headrace run`: calls a model once, or on files of rows."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import click
import numpy as np

from headrace import dtypes
from headrace.cli.options import (
    PATH,
    json_option,
    loaded,
    model_to_run,
    request_options,
    writing_to,
)
from headrace.cli.output import say, say_json
from headrace.cli.run_batch import BatchRequest, batch_options, run_batch
from headrace.dtypes import Array
from headrace.formats.filesystem.drafts import replacing
from headrace.invocation import json_tensors, output_files
from headrace.invocation.request import Request, prepare
from headrace.invocation.source import Source
from headrace.runtime.feeds import describe

_SHOWN = 8
_SHOWN_BYTES = 60


@click.command("run")
@model_to_run
@request_options
@batch_options
@click.option(
    "--save",
    "-o",
    metavar="FILE",
    type=PATH,
    help="Write the outputs: .npz or .json. With --batch: .csv, .parquet, .jsonl or .npz.",
)
@json_option
def command(
    source: Source, request: Request, batch: BatchRequest, save: Path | None, as_json: bool
) -> None:
    if batch.is_wanted:
        run_batch(source, request, batch, save, as_json)
        return
    if save and save.suffix.lower() not in output_files.SAVED_FORMS:
        raise click.BadParameter("the name must end in .npz or .json", param_hint="--save")
    if save:
        output_files.check_destination(save)  # now, so that a slip does not cost a long run
        source = writing_to(save, source, request)
    with loaded(source, cached=True) as model:
        outputs = prepare(model, request, is_random_by_default=False)()
    if save:
        with replacing(save) as file:
            output_files.save(outputs, file, save.suffix)
    arrays = dict(output_files.leaves(outputs))
    if as_json:
        say_json({"outputs": {name: _summary(array) for name, array in arrays.items()}})
        return
    for name, array in arrays.items():
        _say_summary(name, array)
    if save:
        say(f"Saved to {save}.")


def _summary(array: Array) -> dict[str, Any]:
    first = np.asarray(array.flat[:_SHOWN])
    items = first.tolist() if dtypes.is_complex(array.dtype) else json_tensors.encode(first)
    return {
        "dtype": dtypes.name(array.dtype),
        "shape": array.shape,
        "first": [str(x) if _has_no_json_form(x) else x for x in items],
        **_statistics(array),
    }


def _has_no_json_form(item: Any) -> bool:
    return isinstance(item, complex) or (isinstance(item, float) and not math.isfinite(item))


def _statistics(array: Array) -> dict[str, float]:
    """Of the finite elements."""
    if not (dtypes.is_float(array.dtype) or dtypes.is_integer(array.dtype)):
        return {}
    wide = array.astype(np.float64) if dtypes.is_float(array.dtype) else array
    finite, found = wide[np.isfinite(wide)], {}
    if finite.size:
        mean = float((finite / finite.size).sum())  # a sum may overflow where the mean does not
        found = {"min": finite.min().item(), "max": finite.max().item(), "mean": mean}
    return found | ({"not_finite": array.size - finite.size} if finite.size < array.size else {})


def _say_summary(name: str, array: Array) -> None:
    say(f"{name}: {describe(array.dtype, array.shape)}")
    if array.size:
        say("  " + " ".join(map(_shown, array.flat[:_SHOWN])) + " ..." * (array.size > _SHOWN))
    if array.size > _SHOWN and (statistics := _statistics(array)):
        say("  " + ", ".join(f"{k.replace('_', ' ')} {_shown(x)}" for k, x in statistics.items()))


def _shown(item: Any) -> str:
    if isinstance(item, bytes):
        text = item[:_SHOWN_BYTES].decode(errors="replace")
        return repr(text) + "..." * (len(item) > _SHOWN_BYTES)
    return f"{float(item):.6g}" if dtypes.is_float(np.asarray(item).dtype) else str(item)
