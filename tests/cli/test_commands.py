import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from headrace.cli import COMMANDS
from headrace.cli.comparison import compare
from headrace.invocation.source import Source
from headrace.ops.registry import definitions

v1 = tf.compat.v1

ROOT = Path(__file__).parents[2]
HOSTILE = r"""
node { name: "x\033[2J" op: "Placeholder" attr { key: "dtype" value { type: DT_STRING } }
       attr { key: "shape" value { shape { dim { size: 1 } } } } }
node { name: "y\007\r\n\302\233" op: "StringLength" input: "x\033[2J" }
node { name: "z\033]0;" op: "Neg" input: "y\007\r\n\302\233"
       attr { key: "T" value { type: DT_INT32 } } }
"""


@pytest.mark.parametrize("command", ["show", "run", "bench", "explain", "verify"])
def test_what_is_no_model(cli, command):
    Path("notes.pb").write_text("hello")
    assert "does not exist" in cli(command, "missing", status=1).err
    assert "notes.pb" in cli(command, "notes.pb", status=1).err
    assert "MODEL" in cli(command, status=2).err
    assert COMMANDS[command] in cli(command, "--help").out


def test_show(cli, saved):
    report = cli("show", saved, "--json").json
    default = report["signatures"]["serving_default"]
    assert default["inputs"]["x"]["shape"] == [None, 2]
    assert (default["ops"]["Softplus"], default["unsupported"]) == (1, {})
    stored = sum(path.stat().st_size for path in (saved / "variables").iterdir())
    assert report["bytes"]["variables"] == stored


def test_show_needs_no_restore(cli, saved):
    copy = shutil.copytree(saved, Path("damaged"))
    (copy / "variables" / "variables.data-00000-of-00001").write_bytes(b"")
    assert "DataLossError" in cli("run", copy, "--random", status=1).err
    assert "Signature words" in cli("show", copy).out


def test_show_a_bare_graph(cli, write_graph):
    def build():
        x = v1.placeholder(tf.float32, [None, 4], name="x")
        weight = v1.Variable(1.0, use_resource=False)
        tf.identity(v1.py_func(abs, [x * weight], tf.float32, name="python"), name="out")
        v1.Variable(2.0, name="unused")
        v1.train.Saver()

    graph = write_graph(build)
    report = cli("show", graph, "--json").json["graph"]
    assert (list(report["inputs"]), list(report["outputs"])) == (["x"], ["out"])
    assert report["unsupported"] == {"PyFunc": ["python"]}
    assert "unsupported: PyFunc" in cli("show", graph).out


@pytest.mark.parametrize(
    "command", ["show", "run --random", "explain", "explain --emit graph", "bench --seconds 0"]
)
def test_names_cannot_control_the_terminal(cli, command):
    Path("hostile.pbtxt").write_text(HOSTILE)
    name, *options = command.split()
    shown = cli(name, "hostile.pbtxt", *options).out
    assert r"\x1b" in shown
    assert all(line.isprintable() for line in shown.split("\n"))


def test_nor_can_they_in_an_error(cli):
    Path("hostile.pbtxt").write_text(HOSTILE)
    said = cli("run", "hostile.pbtxt", "--shape", "other=1", status=1).err
    assert r"x\x1b[2J" in said


def test_bench(cli, saved):
    report = cli("bench", saved, "--shape", "ids=7", "--seconds", "0", "--json").json
    assert report["inputs"] == {"ids": "int32[7]", "x": "float32[7, 2]"}
    assert report["calls"] == 3
    assert 0 < report["call_seconds"]["min"] <= report["call_seconds"]["p90"]
    assert report["peak_memory_bytes"] > 10**7


def test_bench_profiles_each_kernel(cli):
    digits = Path(__file__).parents[2] / "examples/digits/model"
    command = "bench", digits, "--shape", "image=32,8,8", "--seconds", "0", "--profile"
    report = cli(*command, "--json").json
    matmuls = [kernel for kernel in report["kernels"] if "matmul" in kernel["kind"]]
    assert any("convolution" in node for kernel in matmuls for node in kernel["nodes"])
    assert all(kernel["flops"] > kernel["bytes"] / 4 > 0 < kernel["seconds"] for kernel in matmuls)
    assert report["peak_flops_per_second"] > 0 < report["peak_bytes_per_second"]
    assert "GFLOP/s" in cli(*command).out


def test_explain(cli, write_graph):
    def build():
        text = tf.strings.upper(tf.compat.v1.placeholder(tf.string, [2], "text"), "utf-8")
        tf.sqrt(tf.cast(tf.strings.length(text), tf.float32), "root")

    report = cli("explain", graph := write_graph(build), "--json").json
    assert {"StringLength", "Cast", "Sqrt"} <= {node["op"] for node in report["compiled"]}
    reasons = {node["op"]: node["reason"] for node in report["host"]}
    assert reasons == {"StringUpper": "its op is a host kernel"}
    assert "StringUpper" in cli("explain", graph).out


def test_explain_reports_up_to_a_failed_assertion(cli, saved):
    outcome = cli("explain", saved, "--signature", "checked", status=1)
    assert "Greater" in outcome.out
    assert "too small" in outcome.err


@pytest.mark.parametrize(
    ("stage", "mark"),
    [("graph", "= Softplus("), ("ir", "log1p("), ("llvm", "define "), ("asm", ".globl")],
)
def test_emit(cli, saved, stage, mark):
    shown = cli("explain", saved, "--emit", stage).out
    assert mark in shown
    assert not re.search("(?i)PartitionedCall/matmul", shown)


@pytest.fixture
def wrong_softplus(monkeypatch):
    wrong = dataclasses.replace(definitions()["Softplus"][0], function=lambda b, x: b.maximum(x, 0))
    monkeypatch.setitem(definitions()._found, "Softplus", [wrong])


@pytest.mark.parametrize("signature", ["serving_default", "words", "conj"])
def test_verify_agrees(cli, saved, signature):
    assert cli("verify", saved, "--signature", signature, "--json").json["agrees"]


def test_verify_composites(cli, composite):
    report = cli("verify", composite, "--signature", "sparse", "--shape", "4,3", "--json").json
    assert list(report["outputs"]) == ["x/indices", "x/values", "x/dense_shape"]


def test_verify_looks_inside_calls(cli, saved, wrong_softplus):
    report = cli("verify", saved, "--json", status=1).json
    found = report["first_difference"]
    assert (found["op"], found["node"].split("/")[-1]) == ("Softplus", "soft")
    assert "activate" in found["function"]
    assert report["outputs"]["ids"]["problem"] is None
    cli("verify", saved, "--tolerance", "0.5")


def test_verify_looks_past_tf1_control_flow(cli, write_graph, wrong_softplus):
    def build():
        x = v1.placeholder(tf.float32, [], name="x")
        x = tf.cond(x > 5, lambda: x + 1, lambda: x - 1)
        x = tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, x / 2), (0, x))[1]
        tf.negative(tf.nn.softplus(x, name="soft"), name="out")

    v1.disable_control_flow_v2()
    try:
        graph = write_graph(build)
    finally:
        v1.enable_control_flow_v2()
    assert "is 'soft' (Softplus)" in cli("verify", graph, "--outputs", "out", status=1).out


def test_verify_feeds_the_output_of_a_call(cli, write_graph):
    def build():
        x = v1.placeholder(tf.float32, [2], name="x")
        tf.negative(tf.function(lambda x: x + 10, autograph=False)(x), name="out")

    graph = write_graph(build)
    Path("fed.json").write_text('{"PartitionedCall:0": [1, 2]}')
    assert cli("verify", graph, "--outputs", "out", "--input", "fed.json", "--json").json["agrees"]


def test_verify_blames_unseeded_draws(cli, write_graph):
    graph = write_graph(lambda: tf.random.uniform([50]))
    assert "without a seed" in cli("verify", graph, status=1).out


def test_verify_does_not_pass_when_nothing_was_compared(cli, saved):
    assert "nothing was compared" in cli("verify", saved, "--signature=checked", status=1).err


def test_verify_without_tensorflow(cli, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert "pip install tensorflow" in cli("verify", saved, status=1).err


@pytest.mark.parametrize(
    ("got", "want", "agrees"),
    [
        ([1, np.nan, np.inf, 1e-9], [1.00001, np.nan, np.inf, 0], True),
        ([1, 2], [1, np.nan], False),
        ([np.inf], [-np.inf], False),
        ([1, 2, 3, -1e9], [1, 2, 3.1, -1e9], False),
        ([1, 1], [1], False),
    ],
)
def test_comparison(got, want, agrees):
    assert (compare(np.float32(got), np.float32(want), 1e-4).problem is None) == agrees


def test_ctrl_c(cli, saved, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Source, "settings", interrupt)
    assert cli("run", saved, status=130).err == "Interrupted.\n"


ENDLESS = """
import os, signal, threading
from headrace.backends.cpu.backend import Compiled
from headrace.cli import main

def prepare(self, weights, original=Compiled.prepare):
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    return original(self, weights)

Compiled.prepare = prepare
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
main()
"""


def test_ctrl_c_stops_a_compiled_loop(write_graph):
    def build():
        x = v1.placeholder(tf.float32, [], name="x")
        tf.identity(tf.while_loop(lambda x: x < 5, lambda x: [tf.sin(x)], [x])[0])

    command = [sys.executable, "-c", ENDLESS, "run", write_graph(build), "--random"]
    done = subprocess.run(command, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr.strip()) == (130, b"Interrupted.")


STUCK = """
import ctypes, os, signal, threading
from headrace.cli import main
from headrace.invocation import source

def stand_still(*_):
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)

source.Model = stand_still
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


def test_ctrl_c_ends_a_command_that_is_stuck_in_xla(digits):
    command = [sys.executable, "-c", STUCK, "run", digits / "model", "--backend", "xla", "--random"]
    done = subprocess.run(command, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr.strip()) == (130, b"Interrupted.")


def test_progress_shows_only_on_a_terminal(cli, saved, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE", "off")
    assert cli("run", saved, "--random").err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    shown = cli("run", saved, "--random").err
    assert "compiling" in shown
    assert shown.endswith("\x1b[2K")  # which erases the line


def test_a_closed_pipe_is_quiet(digits):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "headrace", "show", digits / "model"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
