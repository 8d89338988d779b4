"""Time headrace beside its peers, on the workloads that make_workloads.py saved.

Each engine has a process of its own. Engines take turns over several rounds, so that a machine
which drifts slows all alike. An engine that refuses a model or gives a wrong answer gets no time.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from engines import ENGINES, FLOAT32, NARROW, applies, convert
from timing import peak_megabytes, timed_round
from workloads import Workload, find

Result = dict[str, Any]

_PATIENCE_SECONDS = 300
_SETTLE_SECONDS = 0.1  # lets the previous engine's threads stop spinning


def _serve(pipe: Connection, engine: str, folder: Path, cache: str) -> None:
    os.environ["HEADRACE_CACHE"] = cache
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    workload = Workload.read(folder)

    def failure(got: Any) -> Result | None:
        if engine in NARROW:
            return None
        # Peers may widen integers.
        why = workload.difference(
            got if engine == "headrace" else got.astype(workload.expected.dtype)
        )
        return {"failed": "wrong", "why": why} if why else None

    try:
        run = ENGINES[engine](workload.model, workload.inputs)
        first = run()
    except Exception as error:
        kind = "missing" if isinstance(error, ImportError) else "refused"
        pipe.send({"failed": kind, "why": " ".join(str(error).split())[:200]})
        return
    score = {"agreement": workload.agreement(first)} if engine in NARROW else {}
    pipe.send(failure(first) or {"megabytes": peak_megabytes(), **score})
    while pipe.recv():
        seconds, last = timed_round(run)
        pipe.send((None if workload.is_stateful else failure(last)) or {"seconds": seconds})


class Racer:
    """One engine's process. `result` has the key `failed` once it is out of the race."""

    def __init__(self, engine: str, folder: Path, cache: str) -> None:
        convert(engine, folder / "model")
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        arguments = far_end, engine, folder, cache
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._rounds: list[float] = []
        start = time.perf_counter()
        self._process.start()
        far_end.close()
        self.result = self._reply() | {"first": time.perf_counter() - start}

    def _reply(self) -> Result:
        try:
            reply = self._pipe.recv() if self._pipe.poll(_PATIENCE_SECONDS) else {"failed": "hang"}
        except (EOFError, OSError):
            reply = {"failed": "crash"}
        if "failed" in reply:
            self.stop()
        return reply

    def run_round(self) -> None:
        if "failed" in self.result:
            return
        time.sleep(_SETTLE_SECONDS)
        self._pipe.send(True)
        if "failed" in (reply := self._reply()):
            self.result = reply
        else:
            self._rounds.append(reply["seconds"])
            self.result["seconds"] = statistics.median(self._rounds)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def race(folder: Path, engines: list[str], rounds: int, *, warm: bool = False) -> dict[str, Result]:
    with tempfile.TemporaryDirectory() as cache:
        if warm:
            filler = Racer("headrace", folder, cache)
            filler.run_round()
            filler.stop()
        racers = {
            engine: Racer(engine, folder, cache) for engine in engines if applies(engine, folder)
        }
        for _ in range(rounds):
            for racer in racers.values():
                racer.run_round()
        for racer in racers.values():
            racer.stop()
    return {engine: racer.result for engine, racer in racers.items()}


def speedup(results: dict[str, Result]) -> float | None:
    """headrace's speed over the fastest peer's, in float32."""
    times = {x: results[x]["seconds"] for x in FLOAT32 if "seconds" in results.get(x, ())}
    ours = times.pop("headrace", None)
    return min(times.values()) / ours if times and ours else None


def _cell(result: Result) -> str:
    if "failed" in result:
        return result["failed"]
    if "agreement" in result:
        return f"{result['seconds'] * 1e3:.4g} [{result['agreement']:.5f}]"
    return f"{result['seconds'] * 1e3:.4g} ({result['first']:.1f}, {result['megabytes']:.0f})"


def _print_row(name: str, cells: list[str]) -> None:
    print((name.ljust(30) + "".join(cell.ljust(22) for cell in cells)).rstrip(), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", nargs="+", type=Path, help="folders that hold workloads")
    parser.add_argument("--engines", default=",".join(FLOAT32), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--warm", action="store_true", help="fill headrace's disk cache first")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    engines = arguments.engines.split(",")
    folders = [folder.resolve() for root in arguments.roots for folder in find(root)]
    if not set(engines) <= set(ENGINES) or arguments.rounds < 1:
        parser.error(f"it takes one or more rounds, and engines among {', '.join(ENGINES)}")
    if not folders:
        parser.error("found no workloads; save them with make_workloads.py")

    report, ratios = {}, defaultdict(list)
    print("Milliseconds a call (seconds from process start to the first result, peak MB)")
    if NARROW.keys() & engines:
        print("[the cosine to TensorFlow's answer, or the share of its tokens]")
    _print_row("", engines)
    for folder in folders:
        name = f"{folder.parent.name}/{folder.name}"
        results = report[name] = race(folder, engines, arguments.rounds, warm=arguments.warm)
        cells = [_cell(results[engine]) if engine in results else "" for engine in engines]
        if ratio := speedup(results):
            ratios[folder.parent.name].append(ratio)
            cells.append(f"{ratio:.2f}x the fastest peer")
        _print_row(name, cells)
        if arguments.json:
            arguments.json.write_text(json.dumps({"version": 1, "results": report}, indent=1))
    for family, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"{family}: {mean:.2f}x the fastest peer (geometric mean of {len(values)})")
    failed = {k: r["headrace"] for k, r in report.items() if "failed" in r.get("headrace", {})}
    for name, result in failed.items():
        print(f"headrace failed on {name}, so the means leave it out: {result}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
