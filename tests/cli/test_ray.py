"""Real Ray, on loopback. Each use is a process of its own, as Ray changes much in one."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from manual import examples

import headrace

GRAPH = """
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_INT64 } }
       attr { key: "shape" value { shape { dim { size: -1 } } } } }
node { name: "seen" op: "Hazard" input: "x" }
node { name: "y" op: "Neg" input: "seen" attr { key: "T" value { type: DT_INT64 } } }
"""
PLUGIN = """
import os, pathlib, signal
import headrace

FOLDER = pathlib.Path(__file__).parent
with (FOLDER / "loads").open("a") as loads:
    print(os.getpid(), file=loads)

@headrace.register_op("Hazard", stateful=True)
def hazard(x):
    if -1 in x or (333 in x and not (FOLDER / "killed").exists()):
        (FOLDER / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return x
"""
CLUSTER = """
import sys
from headrace.batch.cluster import LOCAL, connected

with connected(LOCAL) as ray:
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def environment():
    # Ray keeps a token in the home folder, and sockets whose paths must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield os.environ | {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # or other tests starve the workers
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }


@pytest.fixture(scope="module")
def address(environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], env=environment, **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address


@pytest.fixture
def command(environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        line = [sys.executable, "-m", "headrace", *arguments]
        done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == status, done.stderr
        return done.stderr

    return run


@pytest.fixture
def job(command, address):
    Path("graph.pbtxt").write_text(GRAPH)
    Path("plugin.py").write_text(PLUGIN)
    options = "--plugin", "plugin.py", "--batch-size", "5", "-o", "out.npz", "--ray", address
    return lambda *files, **expected: command(
        "run", "graph.pbtxt", *options, "--batch", *files, **expected
    )


def test_the_manual(command, tmp_path, digits):
    [arguments] = [each for each in examples("batch.md", tmp_path)[0] if "--ray" in each]
    command(*arguments)
    expected = headrace.load(digits / "model")(**np.load(digits / "held_out.npz"))["digit"]
    lines = Path("digits.jsonl").read_text().splitlines()
    assert [json.loads(line)["digit"] for line in lines] == expected.tolist()


def test_every_row_comes_once_though_a_worker_is_killed(job):
    np.save("first.npy", np.arange(600))
    Path("second.jsonl").write_text("".join(f"{n}\n" for n in range(600, 900)))
    job("first.npy", "second.jsonl")
    assert Path("killed").exists()
    np.testing.assert_array_equal(np.load("out.npz")["y"], -np.arange(900), strict=True)
    loads = Path("loads").read_text().split()
    assert len(loads) == len(set(loads))  # once in each process


def test_the_first_bad_row_is_named_and_no_other_cluster_starts(job, environment):
    sessions = set(Path(environment["RAY_TMPDIR"], "ray").iterdir())
    Path("rows.jsonl").write_text("1\n" * 99 + "{\n" * 99)
    assert "InvalidArgumentError: rows.jsonl, line 100: " in job("rows.jsonl", status=1)
    assert not list(Path().glob("*out.npz*"))
    assert set(Path(environment["RAY_TMPDIR"], "ray").iterdir()) == sessions
    assert not list(Path(environment["RAY_TMPDIR"]).glob("ray/*/logs/dashboard.log"))


def test_rows_that_kill_every_worker_end_the_job(job):
    np.save("rows.npy", [0] * 5 + [-1] * 2)
    assert "rows.npy, rows 6 to 7: 4 workers died" in job("rows.npy", status=1)


def test_a_model_that_is_replaced_during_the_job_ends_it(job):
    replace_in_a_worker = """
if len((FOLDER / "loads").read_text().split()) > 1:
    graph, draft = FOLDER / "graph.pbtxt", FOLDER / str(os.getpid())
    draft.write_text(graph.read_text().replace("Neg", "Abs"))
    draft.replace(graph)
"""
    Path("plugin.py").write_text(PLUGIN + replace_in_a_worker)
    np.save("rows.npy", np.arange(20))
    assert "FailedPreconditionError" in job("rows.npy", status=1)
    assert not Path("out.npz").exists()


def test_a_model_that_changes_is_refused(cli, write_graph):
    def build():
        x = tf.compat.v1.placeholder(tf.float32, [None], "x")
        tf.add(x, tf.Variable(0.0).assign_add(1.0), "y")

    np.save("rows.npy", [1.0])
    arguments = "--outputs", "y", "--batch", "rows.npy", "-o", "out.npz", "--ray"
    assert "leave out --ray" in cli("run", write_graph(build), *arguments, status=1).err
