"""Hold both back ends against TensorFlow on random graphs: `fuzz_graphs.py 0:20000`.

Each argument is a seed or a range of seeds. A crash or an endless loop fails only its own seed.
"""

import faulthandler
import gc
import json
import os
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

_GRAPHS_PER_PROCESS = 500  # TensorFlow keeps every kernel that it has made
_CPU_SECONDS_PER_GRAPH = 120


def work(seeds, pipe):
    from random_graphs.comparison import check

    def tell(**message):
        print(json.dumps(message), file=pipe, flush=True)

    faulthandler.enable()
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_PER_GRAPH)
        try:
            drawing = check(seed, lambda phase: tell(phase=phase))
        except Exception:
            tell(failure=traceback.format_exc(-4))
        else:
            refused = sum(isinstance(call.results, Exception) for call in drawing.calls)
            tell(
                counts=Counter(drawing.families)
                | Counter(calls=len(drawing.calls), refused=refused)
            )


def outcomes(seeds):
    """One for each seed, until the process that runs them has done its share or crashes."""
    reader, writer = os.pipe()
    sys.stdout.flush()
    if not (child := os.fork()):
        try:
            work(seeds[:_GRAPHS_PER_PROCESS], os.fdopen(writer, "w"))
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    os.close(writer)
    phase = "the start"
    with os.fdopen(reader) as pipe:
        for message in map(json.loads, pipe):
            phase = message.get("phase", phase)
            if "phase" not in message:
                yield message
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        yield {"failure": f"the process ended with status {status}, in {phase}"}


def main(arguments):
    # Eigen's kernels are the same on every processor, and oneDNN's are not.
    os.environ |= {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_CPP_MIN_LOG_LEVEL": "3"}
    os.environ |= dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    import random_graphs.comparison  # noqa: F401 (once, before any fork)

    gc.freeze()  # or each collection would visit all of TensorFlow
    seeds = []
    for first, _, end in (argument.partition(":") for argument in arguments):
        seeds += range(int(first), int(end or int(first) + 1))
    done, failed, counts = 0, [], Counter()
    while done < len(seeds):
        for outcome in outcomes(seeds[done:]):
            if "failure" in outcome:
                failed.append(seeds[done])
                print(f"Seed {seeds[done]} failed: {outcome['failure']}", flush=True)
            counts.update(outcome.get("counts", {}))
            done += 1
            if done % 100 == 0 and done < len(seeds):
                print(f"{done} graphs so far, {len(failed)} failed", flush=True)
    print(json.dumps({"graphs": done, "failed": failed, "passed": dict(counts.most_common())}))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
