"""Random graphs give TensorFlow's results and errors, and native code stays in its buffers."""

import json
import subprocess
import sys
from pathlib import Path

from random_graphs import comparison  # noqa: F401 (it loads every family)
from random_graphs.drawing import FAMILIES

SCRIPT = str(Path(__file__).parent.parent / "scripts" / "fuzz_graphs.py")

# Seed 0 crashes. After it, native code is one off in the last element of each result.
SABOTAGE = """
import faulthandler, os, resource, runpy, sys
from headrace.backends.cpu.backend import Linked

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
right, forks = Linked.specialize, []
os.register_at_fork(before=lambda: forks.append(1))

def wrong(self, symbols):
    def launch(*arguments):
        if len(forks) == 1:
            os.abort()
        results = right(self, symbols)(*arguments)
        for x in results:
            x.reshape(-1)[-1:] += True
        return results
    return launch

Linked.specialize = wrong
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def fuzz(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.stdout, output
    summary = json.loads(done.stdout.splitlines()[-1])
    assert done.returncode == bool(summary["failed"]), output
    return summary, output


def test_random_graphs_match_tensorflow():
    summary, output = fuzz(SCRIPT, "0:300")
    assert (summary["graphs"], summary["failed"]) == (300, []), output
    assert {"refused", *(family.__name__ for family in FAMILIES)} <= summary["passed"].keys()


def test_the_fuzzer_outlives_a_crash_and_sees_one_wrong_element():
    summary, output = fuzz("-c", SABOTAGE, SCRIPT, "0:10")
    assert summary["graphs"] == 10
    assert "Seed 0 failed: the process ended with status -6, in native" in output
    assert output.count("Mismatched elements") >= 6, output
