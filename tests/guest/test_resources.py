"""What headrace takes from its process, and what it leaves as it was."""

import ctypes
import json
import platform
import subprocess
import sys

import numpy as np
import pytest
from text_graphs import DIGITS

import headrace

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc", reason="asks /proc and glibc's allocator"
)

# In a process of its own, where nothing else allocates.
PRELUDE = """
import ctypes, gc, json, os, sys, time
from pathlib import Path
import numpy as np
import headrace

class Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in "a b c d mapped f g used i j".split()]

mallinfo = ctypes.CDLL(None).mallinfo
mallinfo.restype = Heap

def usage():
    gc.collect()
    heap = mallinfo()
    return {
        "bytes": heap.mapped + heap.used,
        "objects": sys.getallocatedblocks(),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }

def report_growth(step, warm_up, count):
    for stop in warm_up, count:
        before = usage()
        for i in range(stop):
            step(i)
    print(json.dumps({key: value - before[key] for key, value in usage().items()}))

digits, graph = Path(sys.argv[1]), sys.argv[2]
images = np.load(digits / "held_out.npz")["image"]
"""

CALLS = """
model, other = headrace.load(digits / "model"), headrace.load(graph)
other.run([], {"x": [0]}, ["set"])

def step(i):
    if i % 50 > 2:
        model(image=images[:1])
    elif i % 50 == 2:
        model(image=images[: i % 7 + 1].astype(np.float64))
    elif i % 50 == 1:
        other.run([], {"x": [i % 5]}, ["add_and_undo"])
    else:
        try:
            other.run(["square"], {"x": "no number"})
        except headrace.InvalidArgumentError:
            pass

report_growth(step, 2000, 100_000)
"""

LOADS = """
def step(i):
    headrace.load(digits / "model", threads=2)(image=images[:200])
    if i % 10 == 0:  # compiled anew
        cache, os.environ["HEADRACE_CACHE"] = os.environ["HEADRACE_CACHE"], "off"
        headrace.load(graph).run(["loop"], {"x": [3]})
        os.environ["HEADRACE_CACHE"] = cache

report_growth(step, 20, 200)
"""

PILES = """
import weakref
from headrace.runtime import dropped

gc.set_threshold(10**9)  # as in a process so large that the collector seldom gets round to it
dropped.MAX_BYTES = 3 * (digits / "model" / "saved_model.pb").stat().st_size
sessions, most = weakref.WeakSet(), 0
for _ in range(10):
    signature = headrace.load(digits / "model").signatures["serving_default"]
    signature(image=images[:1])
    sessions.add(signature._session)
    most = max(most, len(sessions))
    del signature
print(most)
"""

WORKERS = """
def states():
    tasks = [Path(f"/proc/self/task/{each}/stat") for each in workers]
    return [task.read_text().rpartition(")")[2].split()[0] for task in tasks]

model, rows = headrace.load(graph, threads=4), np.ones((300, 300), np.float32)
before = set(os.listdir("/proc/self/task"))
for _ in range(3):
    model.run(["product"], {"rows": rows})
    workers = set(os.listdir("/proc/self/task")) - before
    deadline = time.monotonic() + 100  # it turns a hang into a failure
    while set(seen := states()) != {"S"} and time.monotonic() < deadline:
        time.sleep(0.01)
print(json.dumps(seen))
"""


def run(script, graph):
    command = [sys.executable, "-c", PRELUDE + script, DIGITS, graph]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def assert_flat(growth, *, bytes, objects):
    assert growth["bytes"] < bytes, growth
    assert growth["objects"] < objects, growth
    assert growth["mappings"] < 10, growth  # Python's allocator may take or return an arena
    assert growth["files"] == growth["threads"] == 0, growth


def test_memory_is_flat_over_100_000_calls(graph):
    assert_flat(run(CALLS, graph), bytes=50_000, objects=1000)


def test_memory_is_flat_over_200_loads(graph):
    assert_flat(run(LOADS, graph), bytes=1_000_000, objects=1000)


def test_dropped_models_do_not_pile_up(graph):
    assert run(PILES, graph) <= 3


def test_idle_workers_sleep(graph):
    assert run(WORKERS, graph) == ["S"] * 3


def test_results_do_not_depend_on_the_number_of_threads():
    images = np.load(DIGITS / "held_out.npz")["image"]
    alone, *others = (
        headrace.load(DIGITS / "model", threads=n)(image=images) for n in (1, 3, 16, 64)
    )
    for key, want in alone.items():
        assert all(each[key].tobytes() == want.tobytes() for each in others)


@pytest.mark.parametrize("ending", ["result", "timeout"])
def test_the_callers_rounding_mode_neither_matters_nor_changes(graph, ending):
    libm, towards_zero = ctypes.CDLL("libm.so.6"), {"x86_64": 0xC00, "aarch64": 0xC00000}
    model = headrace.load(graph, timeout=0.1 if ending == "timeout" else None)
    x, tiny = np.random.default_rng(0).random(1000, np.float32), np.float32(1e-20)
    nearest = x * x
    assert libm.fesetround(towards_zero[platform.machine()]) == 0
    try:
        before = x * x
        if ending == "timeout":
            with pytest.raises(headrace.DeadlineExceededError):
                model.run(["loop"], {"x": [-1]})
        else:
            np.testing.assert_array_equal(model.run(["square"], {"x": x})[0], nearest)
        after, is_gradual = x * x, tiny * tiny > 0
    finally:
        libm.fesetround(0)
    assert (before != nearest).any()
    assert (after == before).all()
    assert is_gradual


WITHOUT_EXECUTABLE_MEMORY = """
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, as systemd's MemoryDenyWriteExecute
    sys.exit(print("null"))
answer = headrace.load(digits / "model", backend="reference")(image=images[:1])
try:
    headrace.load(digits / "model")(image=images[:1])
except headrace.PermissionDeniedError as error:
    print(json.dumps([sorted(answer), str(error)]))
"""


@pytest.mark.parametrize("is_warm", [False, True])
def test_without_executable_memory_the_error_names_a_back_end_that_works(graph, is_warm):
    model = headrace.load(DIGITS / "model")
    if is_warm:
        model(image=np.load(DIGITS / "held_out.npz")["image"][:1])
    if (outcome := run(WITHOUT_EXECUTABLE_MEMORY, graph)) is None:
        pytest.skip("this kernel cannot forbid executable memory")
    assert outcome[0] == sorted(model.signatures["serving_default"].outputs)
    assert 'backend="reference"' in outcome[1]
