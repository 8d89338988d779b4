"""Replay the requests of served models on headrace and on TensorFlow, as a service meets them.

headrace starts with an empty cache. The first three requests are the warm-up. A stall is a later
one that compiled something, or that at first took 20 ms more than three times its later time.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from streams import find, load_tensorflow, requests_of, require_same
from timing import in_new_process, timed_pass

WARM_UP = 3


def replay(folder: Path, rounds: int) -> dict[str, float]:
    """The mean seconds of a request for each engine. Every answer is checked."""
    import headrace

    requests, theirs = requests_of(folder), load_tensorflow(folder)
    _, expected = timed_pass(theirs, requests)
    signature, compiled = headrace.load(folder / "model").signatures["serving_default"], [0]

    def ours(request: dict) -> dict:
        return signature(**request)

    def ours_counted(request: dict) -> dict:
        answer = ours(request)
        compiled.append(len(signature.compilations))
        return answer

    first, answers = timed_pass(ours_counted, requests)
    require_same(folder, answers, expected)
    passes = []
    for _ in range(rounds):
        seconds, answers = timed_pass(ours, requests)
        require_same(folder, answers, expected)
        passes.append((seconds, timed_pass(theirs, requests)[0]))
    own, other = np.median(passes, axis=0)
    is_stall = (np.diff(compiled) > 0) | (first > 3 * own + 0.02)
    return {
        "headrace": own.mean(),
        "tensorflow": other.mean(),
        "warm_up": first[:WARM_UP].sum(),
        "stalls": int(is_stall[WARM_UP:].sum()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as make_served.py wrote it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    if not (folders := [*find(arguments.folder)]):
        parser.error(f"there is no served model in {arguments.folder}")
    report, ratios = {}, defaultdict(list)
    print(f"{'mean ms a request':30}  headrace TensorFlow     speed warm-up s    stalls")
    for folder in folders:
        with tempfile.TemporaryDirectory() as os.environ["HEADRACE_CACHE"]:
            result = in_new_process(replay, folder, arguments.rounds)
        report[name := f"{folder.parent.name}/{folder.name}"] = result
        ratios[folder.parent.name].append(ratio := result["tensorflow"] / result["headrace"])
        times = f"{result['headrace'] * 1e3:10.4g}{result['tensorflow'] * 1e3:11.4g}{ratio:9.2f}x"
        print(f"{name:30}{times}{result['warm_up']:10.1f}{result['stalls']:10}", flush=True)
    for family, values in ratios.items():
        print(f"{family}: {statistics.geometric_mean(values):.2f}x as a geometric mean")
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
