"""Works out how much faster each workload would be on 16 and 64 cores. It is a model, not a timing.

Each kernel is compiled for that many threads and timed on one. Its tasks are taken to cost the
same, and are shared out by the pool's own rule. Each job costs a fixed time to hand out. The model
knows nothing of shared memory bandwidth, so it is too hopeful for work that waits for memory, and
it leaves out the time between kernels.

`--batch N` saves ResNet-50 and BERT with an open batch under the folder, and runs N rows.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from timing import in_new_process
from workloads import Workload, find

import headrace
from headrace.backends.cpu.system.teams import split
from headrace.runtime.profile import KernelTime, profile

CORES = 16, 64
_SECONDS_A_JOB = 2e-6
_OPEN_SHAPES = {
    "resnet50": {"x": [None, 224, 224, 3]},
    "bert": {"ids": [None, 128], "mask": [None, 128]},
}


def save(folder: Path) -> None:
    import make_workloads

    make_workloads.save(folder, folder.name, _OPEN_SHAPES[folder.name])


def modelled_seconds(kernel: KernelTime, threads: int) -> float:
    """Slabs go to teams of threads, and a team shares each kernel of its slab."""
    seconds, teams = kernel.seconds, 1
    for level, (tasks, grains, runs) in enumerate(kernel.jobs):
        shared = split(tasks, threads, grains, level < len(kernel.jobs) - 1)
        seconds *= -(-tasks // shared.threads) / tasks
        seconds += runs / teams * _SECONDS_A_JOB * (shared.threads > 1)
        threads, teams = shared.stride, shared.threads
    return seconds


def speedups(workload: Workload, batch: int) -> list[float]:
    inputs = {k: np.repeat(x, batch, 0) if batch > 1 else x for k, x in workload.inputs.items()}
    signature = headrace.load(workload.model, threads=1).signatures["serving_default"]
    call = signature._call_for(tuple(inputs))
    arguments, found = signature._arguments(call, inputs), []
    alone = sum(kernel.seconds for kernel in profile(call, arguments))
    for cores in CORES:
        kernels = profile(call, arguments, planned_threads=cores)
        found.append(alone / sum(modelled_seconds(kernel, cores) for kernel in kernels))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it holds workloads")
    parser.add_argument("--batch", type=int, default=1)
    arguments = parser.parse_args()
    for name in _OPEN_SHAPES if arguments.batch > 1 else ():
        if not (arguments.folder / name).exists():
            in_new_process(save, arguments.folder / name)
    print(f"Modelled speed-up over one core, on {' and '.join(map(str, CORES))}")
    for folder in find(arguments.folder):
        cells = (f"{x:8.1f}x" for x in speedups(Workload.read(folder), arguments.batch))
        print(folder.name.ljust(24), *cells, flush=True)


if __name__ == "__main__":
    main()
