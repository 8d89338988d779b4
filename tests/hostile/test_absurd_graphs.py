"""A small file gets a quick error that names the cause, however much it describes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import absurd_graphs as g
import numpy as np
import pytest
from absurd_graphs import FLOAT, HUGE, INT, LONG, STRING, const, graph, longs, node

import headrace
from headrace.formats.messages import parse_text
from headrace.runtime import loading_clock
from headrace.runtime.function import CompiledFunction

pytestmark = pytest.mark.posix

NO_ROOM = "out of memory"
TOO_DEEP = "nest more than 256 deep"
TOO_MANY = "would add more than 500,000 nodes"

GRAPHS = {
    "cycle": (graph(node("y", "Neg", "z", T=FLOAT), node("z", "Neg", "y", T=FLOAT)), "cycle"),
    "dangling edge": (graph(node("y", "Neg", "z", T=FLOAT)), "'z' is not in the graph"),
    "dangling port": (
        g.returned(node("big", "Neg", "x", T=FLOAT)).replace('t: "big"', 't: "big:7"'),
        "big:7",
    ),
    "dangling port of a constant": (
        graph(
            const("a", STRING, [], '"1"'),
            node("b", "StringToNumber", "a:1"),
            node("y", "AddV2", "x", "b", T=FLOAT),
        ),
        "a:1 does not exist",
    ),
    "dangling port in a frame": (g.nested_frames(1).replace('t: "in0"', 't: "in0:1"'), "in0:1"),
    "resource for a tensor": (
        g.returned(
            node("v", "VarHandleOp", dtype=FLOAT, shape="shape {}"),
            node("big", "Sin", "v", T=FLOAT),
        ),
        "input 0 is a resource",
    ),
    "resource in a variable": (
        graph(
            node("v", "VarHandleOp", dtype=FLOAT, shape="shape {}"),
            node("set", "AssignVariableOp", "v", "v", dtype=FLOAT),
            node("y", "Identity", "x", "^set", T=FLOAT),
        ),
        "cannot hold a resource",
    ),
    "missing attr": (
        graph(node("c", "Const", dtype=FLOAT), node("y", "AddV2", "x", "c", T=FLOAT)),
        "attr 'value' is missing",
    ),
    "normal integers": (
        graph(
            node("v", "VarHandleOp", dtype=LONG, shape=f"shape {{ {g.shape([4])} }}"),
            longs("state", 1, 2, 3, 4),
            node("set", "AssignVariableOp", "v", "state", dtype=LONG),
            node("y", "StatefulStandardNormal", "v", "state", "^set", dtype=INT, shape_dtype=LONG),
        ).replace("producer: 1000", "producer: 28"),
        "it draws floats",
    ),
    "missing function": (graph(g.call("y", "f", "x")), "no function named 'f'"),
    "contradicted shape": (
        g.returned(const("big", FLOAT, [3], 1).replace("float_val: 1", 'tensor_content: "abcd"')),
        "needs 12 bytes, but has 4",
    ),
    "summed splat": (g.summed(const("big", FLOAT, HUGE, 1)), NO_ROOM),
    "returned splat": (g.returned(const("big", FLOAT, HUGE, 1)), NO_ROOM),
    "string splat": (g.returned(const("big", STRING, HUGE, '"a"'), dtype=STRING), NO_ROOM),
    "padded constant": (g.summed(const("big", FLOAT, HUGE, 1, 2)), "lists only 2 values"),
    "constant fill": (g.summed(*g.filled(HUGE, "one")), NO_ROOM),
    "computed fill": (g.summed(*g.filled(HUGE, "x")), NO_ROOM),
    "tile": (
        g.summed(
            const("c", FLOAT, [1, 2], 1, 2),
            longs("s", *HUGE),
            node("big", "Tile", "c", "s", T=FLOAT, Tmultiples=LONG),
        ),
        NO_ROOM,
    ),
    "range": (
        g.returned(
            g.ONE, const("n", FLOAT, [], 1e15), node("big", "Range", "one", "n", "one", Tidx=FLOAT)
        ),
        NO_ROOM,
    ),
    "rows of nothing": (
        graph(
            const("rows", FLOAT, [1 << 40, 0]),
            node(
                "y",
                "MapDefun",
                "rows",
                Targuments=[FLOAT],
                output_types=[FLOAT],
                output_shapes=["shape { unknown_rank: true }"],
                f=g.func("f"),
            ),
            functions=[g.function("f", *g.THROUGH_TEXT)],
        ),
        NO_ROOM,
    ),
    "rank": (g.returned(*g.filled([1] * 100, "x")), "InvalidArgumentError"),
    "outputs": (
        graph(const("a", INT, [], 0), node("y", "Split", "a", "x", T=FLOAT, num_split=1 << 20)),
        "must be in 0..65536",
    ),
    "tower of calls": (g.nest(20, g.calls_twice), TOO_MANY),
    "tower on the host": (g.nest(20, g.calls_twice, g.THROUGH_TEXT), TOO_MANY),
    "tower of branches": (g.nest(20, g.branches), TOO_MANY),
    "nested branches": (g.nest(260, lambda inner: g.branches(inner, "f260")), TOO_DEEP),
    "nested loops": (g.nest(260, g.loops, g.PLUS_ONE), TOO_DEEP),
    "nested switches": (g.nested_conds(260), TOO_DEEP),
    "nested frames": (g.nested_frames(260), TOO_DEEP),
    "nested messages": (
        graph(node("y", "NoOp", f='func { attr { key: "f" value { ' * 2000 + "} } }" * 2000)),
        "nested too deeply",
    ),
    "recursion": (
        graph(g.call("y", "f", "x"), functions=[g.function("f", *g.calls_twice("f"))]),
        "calls nest more than",
    ),
    "attr that grows": (g.growing_attrs(1), "nest more than 64 functions"),
    "attr that doubles": (g.growing_attrs(2), "nest more than 64 functions"),
}


@pytest.fixture(scope="module")
def capped():
    settings = {"HEADRACE_CACHE": "off", "HEADRACE_TRACEBACK": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("capped.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | settings,
    ) as server:

        def run(*job):
            """The message of the headrace.Error that it ends in, or None if it succeeds."""
            print(json.dumps(list(map(str, job))), file=server.stdin, flush=True)
            status, said = json.loads(server.stdout.readline())
            assert status in (0, 1), f"{job[0]} ended with status {status}: {said}"
            return said if status else None

        yield run


@pytest.mark.parametrize("name", GRAPHS)
def test_an_absurd_graph(capped, tmp_path, name):
    text, cause = GRAPHS[name]
    model = g.as_saved_model(tmp_path / "model", text)
    if name != "nested messages":  # the binary form is much quicker to read, five times over
        stored = parse_text("SavedModel", (model / "saved_model.pbtxt").read_bytes(), name)
        (model / "saved_model.pb").write_bytes(stored.SerializeToString())
    assert cause in capped("call", model)
    assert cause in capped("explain", model)
    assert capped("compile", model, "-o", tmp_path / "library")
    # These two evaluate nothing large, and leave a node that must fail as it is.
    capped("show", model)
    capped("optimize", model, "-o", tmp_path / "optimised")


def test_the_caps_leave_room_for_a_sound_graph(capped, tmp_path):
    model = g.as_saved_model(tmp_path / "model", g.nest(3, g.calls_twice))
    assert capped("call", model) is None
    assert capped("compile", model, "-o", tmp_path / "library") is None


def test_an_empty_matrix_with_a_vast_side_is_not_walked(capped, tmp_path):
    text = graph(const("a", FLOAT, [7, 0, 1 << 40]), node("y", "Svd", "a", T=FLOAT))
    assert capped("call", g.as_saved_model(tmp_path, text)) is None


def test_an_empty_result_that_numpy_cannot_describe(tmp_path):
    nodes = (
        node("a", "Placeholder", dtype=FLOAT),
        node("i", "Placeholder", dtype=LONG),
        node("y", "Gather", "a", "i", Tparams=FLOAT, Tindices=LONG),
    )
    model = headrace.load(g.as_saved_model(tmp_path, graph(*nodes)), backend="reference")
    with pytest.raises(headrace.ResourceExhaustedError):
        model.run(
            ["y"], {"a": np.empty((3, 0, 1 << 40), np.float32), "i": np.empty((0, 1 << 40), int)}
        )


def test_attrs_that_are_shuffled_without_end(capped, tmp_path):
    assert "1024 sets of attrs" in capped("call", g.as_saved_model(tmp_path, g.shuffling_attrs(12)))


def test_folding_does_not_double_a_string_for_ever(capped, tmp_path):
    (tmp_path / "graph.pbtxt").write_text(g.doubling_text(60))
    assert capped("optimize", tmp_path / "graph.pbtxt", "-o", tmp_path / "out.pb") is None
    assert (tmp_path / "out.pb").stat().st_size < 20 << 20


@pytest.mark.parametrize("command", ["optimize", "explain"])
def test_a_cycle_is_not_taken_for_a_graph_with_no_outputs(capped, tmp_path, command):
    (tmp_path / "graph.pbtxt").write_text(GRAPHS["cycle"][0])
    options = ["-o", tmp_path / "out.pb"] * (command == "optimize")
    assert "cycle" in capped(command, tmp_path / "graph.pbtxt", *options)


@pytest.mark.parametrize(
    "text",
    [g.nest(1100, g.calls_once), g.nest(40, lambda inner: g.branches(inner, "f40"))],
    ids=["calls", "branches"],
)
def test_deep_nesting_within_the_limits_runs(tmp_path, text):
    model = headrace.load(g.as_saved_model(tmp_path, text), backend="reference")
    assert model(x=0.5)["y"] == pytest.approx(np.sin(0.5))


@pytest.mark.parametrize("timeout", [None, 0.01])
def test_an_init_op_that_never_ends(tmp_path, monkeypatch, timeout):
    monkeypatch.setattr(loading_clock, "DEFAULT_SECONDS", 0.02)
    loop = node("init", "While", "zero", T=[FLOAT], cond=g.func("below"), body=g.func("sine"))
    nodes = const("zero", FLOAT, [], 0), loop, node("y", "Neg", "x", T=FLOAT)
    text = graph(*nodes, functions=[g.BELOW_ONE, g.function("sine", *g.SINE)])
    with pytest.raises(headrace.DeadlineExceededError, match=f"looped for {timeout or 0.02} s"):
        headrace.load(g.as_saved_model(tmp_path, text, init_op="init"), timeout=timeout)


@pytest.mark.parametrize("problem", [MemoryError, RecursionError])
@pytest.mark.parametrize("where", ["lower", "_code"])
def test_running_out_elsewhere_is_our_error_too(tmp_path, monkeypatch, problem, where):
    def run_out(*_):
        raise problem

    model = headrace.load(g.as_saved_model(tmp_path, g.nest(1, g.calls_once)))
    monkeypatch.setattr(CompiledFunction, where, run_out)
    with pytest.raises(headrace.ResourceExhaustedError):
        model(x=0.5)
