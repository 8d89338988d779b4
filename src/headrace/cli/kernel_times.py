"""The report of `headrace bench --profile`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from headrace.backends.cpu.cores import usable_cores
from headrace.backends.cpu.peaks import measure_peaks
from headrace.cli.output import counted, duration, say, say_table, short_name
from headrace.invocation.request import Invocation
from headrace.runtime.call import Call
from headrace.runtime.feeds import Feed
from headrace.runtime.profile import KernelTime, profile
from headrace.signature import ports_of

_SHOWN = 25
_WIDTH = 60


def time_kernels(entry: Invocation, seconds: float) -> list[KernelTime]:
    session, feeds = entry.signature._session, entry.feeds()
    fetches = ports_of(*entry.signature.outputs.values())
    arguments = [Feed.of(session.graph, port, str(port)).convert(x) for port, x in feeds.items()]
    return profile(Call(session, list(feeds), fetches), arguments, seconds)


def measure(entry: Invocation, seconds: float) -> dict[str, Any]:
    kernels = time_kernels(entry, seconds)
    peaks = measure_peaks(entry.signature._session.settings.threads or usable_cores())
    return {
        "peak_flops_per_second": peaks.flops,
        "peak_bytes_per_second": peaks.bytes,
        "kernels": [asdict(kernel) for kernel in sorted(kernels, key=lambda k: -k.seconds)],
    }


def show(report: dict[str, Any]) -> None:
    kernels = report["kernels"]
    peaks = {"flops": report["peak_flops_per_second"], "bytes": report["peak_bytes_per_second"]}
    total = sum(kernel["seconds"] for kernel in kernels) or 1

    def rate(kernel: dict[str, Any], what: str) -> str:
        each_second = kernel[what] / max(kernel["seconds"], 1e-9)
        return f"{each_second / 1e9:.0f} ({each_second / peaks[what]:.0%})" if kernel[what] else ""

    rows = [
        (
            duration(kernel["seconds"]),
            f"{kernel['seconds'] / total:.0%}",
            rate(kernel, "flops"),
            rate(kernel, "bytes"),
            _shortened(kernel["kind"]),
            _nodes(kernel["nodes"]),
        )
        for kernel in kernels[:_SHOWN]
    ]
    say()
    say(f"peaks: {peaks['flops'] / 1e9:.0f} GFLOP/s, {peaks['bytes'] / 1e9:.0f} GB/s from memory")
    say_table([("time", "share", "GFLOP/s", "GB/s", "kernel", "nodes"), *rows], indent="")
    if rest := kernels[_SHOWN:]:
        spent = duration(sum(kernel["seconds"] for kernel in rest))
        say(f"and {counted(len(rest), 'kernel')} that take {spent}; --json lists all")


def _shortened(text: str) -> str:
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH - 3]}..."


def _nodes(names: list[str]) -> str:
    first = "".join("/".join(short_name(name).split("/")[-3:]) for name in names[:1])
    return f"{first} and {len(names) - 1} more" if len(names) > 1 else first
