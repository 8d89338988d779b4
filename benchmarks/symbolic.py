"""Time a program that serves every size against one that was compiled for a single size.

The models are saved with open sizes under FOLDER, unless they are there already. Saving them needs
what make_workloads.py needs.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import statistics
from pathlib import Path

from timing import timed_round
from workloads import Workload, find

import headrace

OPEN_SHAPES = {
    "bert": {"ids": [None, None], "mask": [None, None]},
    "mobilenet_v2": {"x": [None, None, None, 3]},
}


def save(folder: Path) -> None:
    import make_workloads

    make_workloads.save(folder, folder.name, OPEN_SHAPES[folder.name])


def compiled(workload: Workload, threads: int | None, *, is_symbolic: bool) -> headrace.Signature:
    signature = headrace.load(workload.model, threads=threads).signatures["serving_default"]
    if is_symbolic:
        signature.compile(**{key: info.shape for key, info in signature.inputs.items()})
    before = signature.compilations
    if why := workload.difference(signature(**workload.inputs)["out"]):
        raise SystemExit(f"{workload.folder.name} gave a wrong answer: {why}")
    if is_symbolic and signature.compilations != before:
        reason = signature.compilations[-1].reason
        print(f"{workload.folder.name}: the symbolic program did not serve the call: {reason}")
    if bool(signature.compilations[-1].symbols) != is_symbolic:
        raise SystemExit(f"{workload.folder.name} got the wrong kind of program")
    return signature


def compare(workload: Workload, rounds: int, threads: int | None) -> tuple[float, float]:
    """Seconds a call, specialised and symbolic. They take turns, in case the machine drifts."""
    pair = [compiled(workload, threads, is_symbolic=kind) for kind in (False, True)]
    runs = [functools.partial(signature, **workload.inputs) for signature in pair]
    times = [[timed_round(run)[0] for run in runs] for _ in range(rounds)]
    specialised, symbolic = map(statistics.median, zip(*times))
    return specialised, symbolic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=OPEN_SHAPES)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    os.environ["HEADRACE_CACHE"] = "off"  # or one program could serve both
    for name in [arguments.only] if arguments.only else OPEN_SHAPES:
        folder = arguments.folder / name
        if not any(find(folder)):
            # In a process of its own, so that TensorFlow's threads are gone before the timing.
            saver = multiprocessing.get_context("spawn").Process(target=save, args=(folder,))
            saver.start()
            saver.join()
            if saver.exitcode:
                raise SystemExit(f"could not save {name}")
        specialised, symbolic = compare(Workload.read(folder), arguments.rounds, arguments.threads)
        times = f"specialised {specialised * 1e3:.4g} ms, symbolic {symbolic * 1e3:.4g} ms"
        print(f"{name}: {times}, {symbolic / specialised:.2f}x the time", flush=True)


if __name__ == "__main__":
    main()
