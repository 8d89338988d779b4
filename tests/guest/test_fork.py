"""A child that is forked while other threads use a model can use it too."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.posix

# In a process of its own, so that the compiler has yet to be imported.
PRELUDE = """
import os, signal, sys, threading, time, warnings
import numpy as np
import headrace

warnings.simplefilter("ignore")
signal.alarm(200)  # it turns a hang into a failure
load = headrace.load

def in_child(check):
    if not os.fork():
        signal.alarm(100)
        check()
        os._exit(0)
    assert os.wait()[1] == 0
"""

# The thread stands still in the import of a module, until the fork has begun.
STOPPED = """
stopped, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)

def stop():
    if not stopped.is_set():
        stopped.set()
        forking.wait()
        time.sleep(0.2)  # or a fork that waits for nothing might pass

class StopsAtImport:
    def find_spec(self, name, *_):
        if name == sys.argv[2]:
            import importlib.machinery
            spec = importlib.machinery.PathFinder.find_spec(name, *_)
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (stop(), execute(module))
            return spec

sys.meta_path.insert(0, StopsAtImport())
models = []

def use():
    models.append(load(sys.argv[1]))
    for model in models:
        assert model.run(["square"], {"x": [3]}) == [9]

threading.Thread(target=use).start()
stopped.wait()
in_child(use)
"""

BUSY = """
models, done = [load(sys.argv[1], threads=2) for _ in range(2)], threading.Event()
rows, x = np.ones((300, 300), np.float32), np.full(1 << 12, 100, np.float32)

def use(model):
    assert (model.run(["product"], {"rows": rows})[0] == 300).all()
    model.run([], {"x": x}, ["add_and_undo"])

def keep_using(model):
    while not done.is_set():
        use(model)

def check():
    for model in models:
        assert (model.variables["total"] == 100).all()  # no call is half done
        use(model)

for model in models:
    model.run([], {"x": x}, ["set"])
    use(model)
threads = [threading.Thread(target=keep_using, args=[model]) for model in models * 2]
for thread in threads:
    thread.start()
try:
    for _ in range(10):
        in_child(check)
finally:
    done.set()
"""

FROM_A_THREAD = """
model = load(sys.argv[1])
model.run(["loop"], {"x": [1]})

def check():
    signal.signal(signal.SIGVTALRM, lambda *_: os._exit(0))
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
    model.run(["loop"], {"x": [-1]})
    os._exit(1)

from concurrent.futures import ThreadPoolExecutor
ThreadPoolExecutor().submit(in_child, check).result()
"""


def run(script, *arguments):
    command = [sys.executable, "-c", PRELUDE + script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    "module",
    ["formats.saved_model.model_file", "runtime.support", "backends.cpu.compiler"],
    ids=["loading", "planning", "compiling"],
)
def test_during_a_first_call(graph, module):
    run(STOPPED, graph, f"headrace.{module}")


def test_during_calls_that_read_and_write(graph):
    run(BUSY, graph)


def test_the_thread_that_forked_gets_the_signals_of_the_child(graph):
    run(FROM_A_THREAD, graph)
