"""Times workloads from a C program against the same ones from Python, and checks their answers."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from c_caller import Caller, build
from timing import ROUND_SECONDS, timed_round
from workloads import Workload, find

import headrace

_REST_SECONDS = 0.01  # lets the other side's workers fall asleep


def measure(workload: Workload, folder: Path, rounds: int) -> tuple[float, float] | str:
    """The seconds of a call from C and from Python, or why there are none."""
    command = [sys.executable, "-m", "headrace", "compile", workload.model, "-o", folder, "--json"]
    compiled = subprocess.run(command, capture_output=True, text=True)
    if compiled.returncode:
        return f"refused: {compiled.stderr.splitlines()[0]}"
    model, inputs = headrace.load(workload.model), workload.inputs
    from_c, from_python = [], []
    with Caller(json.loads(compiled.stdout), [build(folder), folder / "model.weights"]) as caller:
        answers = [caller(**inputs), model(**inputs)]
        for _ in range(rounds):
            seconds, last = caller.timed(inputs, ROUND_SECONDS)
            from_c.append(seconds)
            answers += [] if workload.is_stateful else [last]
            time.sleep(_REST_SECONDS)
            from_python.append(timed_round(lambda: model(**inputs))[0])
            time.sleep(_REST_SECONDS)
    if problem := next(filter(None, (workload.difference(x["out"]) for x in answers)), None):
        return f"wrong: {problem}"
    return statistics.median(from_c), statistics.median(from_python)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", nargs="+", type=Path, help="folders that hold workloads")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    folders = [folder for root in arguments.roots for folder in find(root)]
    if not folders or arguments.rounds < 1:
        parser.error("it takes at least one workload and one round")
    print(f"{'workload':22}{'C, ms':>12}{'Python, ms':>12}{'C / Python':>12}")
    is_wrong = False
    for folder in folders:
        with tempfile.TemporaryDirectory() as scratch:
            result = measure(Workload.read(folder), Path(scratch), arguments.rounds)
        if isinstance(result, str):
            is_wrong |= result.startswith("wrong")
        else:
            c, python = result
            result = f"{c * 1e3:12.3f}{python * 1e3:12.3f}{c / python:12.2f}"
        print(f"{folder.name:22}{result}", flush=True)
    return int(is_wrong)


if __name__ == "__main__":
    sys.exit(main())
