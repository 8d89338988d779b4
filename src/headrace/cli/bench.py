"""`headrace bench`: times loading, the first call and later calls."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

import click
import numpy as np

from headrace.cli.options import json_option, loaded, model_to_run, request_options
from headrace.cli.output import byte_size, counted, duration, say_json, say_table
from headrace.invocation.output_files import leaves
from headrace.invocation.request import Request, prepare
from headrace.invocation.source import Source
from headrace.platforms import system
from headrace.runtime.feeds import describe

_MIN_CALLS = 3
_WARM_UP_SHARE = 0.1


@click.command("bench")
@model_to_run
@request_options
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=2.0,
    help="How long to time calls for. Default 2.",
)
@click.option(
    "--profile", is_flag=True, help="Also time each kernel, against this machine's peaks."
)
@json_option
def command(source: Source, request: Request, seconds: float, profile: bool, as_json: bool) -> None:
    start = perf_counter()
    with loaded(source, cached=True) as model:
        load = perf_counter() - start
        entry = prepare(model, request)
        [first] = _times(entry, 0, 1)
        _times(entry, seconds * _WARM_UP_SHARE, 1)
        times = _times(entry, seconds, _MIN_CALLS)
        peak, extra = system.peak_memory(), {}
        if profile:
            from headrace.cli import kernel_times  # it loads LLVM, which a warm start need not

            extra = kernel_times.measure(entry, seconds)
    fastest, median, slow = map(float, np.percentile(times, [0, 50, 90]))
    inputs = {name: describe(x.dtype, x.shape) for name, x in leaves(entry.inputs)}
    if as_json:
        spread = {"median": median, "min": fastest, "p90": slow}
        timing = {"load_seconds": load, "first_call_seconds": first, "call_seconds": spread}
        say_json(
            {"inputs": inputs, **timing, "calls": len(times), "peak_memory_bytes": peak, **extra}
        )
        return
    others = f"fastest {duration(fastest)}, 90% within {duration(slow)}"
    rows = [
        ("inputs", ", ".join(f"{name}: {kind}" for name, kind in inputs.items()) or "none"),
        ("load", duration(load)),
        ("first call", duration(first)),
        ("later calls", f"{duration(median)} (median of {counted(len(times), 'call')}; {others})"),
        ("peak memory", "unknown" if peak is None else byte_size(peak)),
    ]
    say_table(rows, indent="")
    if profile:
        kernel_times.show(extra)


def _times(call: Callable[[], object], seconds: float, least: int) -> list[float]:
    times: list[float] = []
    end = perf_counter() + seconds
    while (start := perf_counter()) < end or len(times) < least:
        call()
        times.append(perf_counter() - start)
    return times
