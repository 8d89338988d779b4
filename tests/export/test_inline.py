import pytest
import tensorflow as tf
from export.graphs import Twins, converted, function, library_of, node, op_counts

from headrace.dtypes import FLOAT32
from headrace.errors import InvalidArgumentError
from headrace.graph.model import FunctionRef, Port
from headrace.graph.passes.inline import inline_calls
from headrace.graph.traversal import ancestors

v1 = tf.compat.v1


def call(name, callee, *edges, outputs=1):
    attrs = {"f": FunctionRef(callee), "Tout": [FLOAT32] * outputs}
    return node(name, "StatefulPartitionedCall", *edges, **attrs)


def inline(body, *functions, keep=lambda callee, sites: False):
    return inline_calls(body, library_of(*functions), keep)


def before(body, name):
    return {each.name for each in ancestors(body.nodes, [name])}


SCALE = function(
    "scale",
    ["x", "v"],
    [
        node("read", "ReadVariableOp", "v"),
        node("two", "Const"),
        node("twice", "Mul", "x", "two"),
        node("product", "Mul", "twice", "read"),
        node("done", "NoOp", "^read"),
        node("result", "Identity", "product", "^done"),
    ],
    ["result"],
    ["read"],
)
STORE = function(
    "store",
    ["x", "v"],
    [node("write", "AssignVariableOp", "v", "x"), node("stray", "Assert", "x")],
    ["x"],
    ["write"],
)


def test_a_plain_call_adds_no_node_and_no_control_edge():
    flat = inline(function("f", ["a", "v"], [call("c", "scale", "a", "v")], ["c"]), SCALE)
    inner = {f"c/{name}" for name in ("read", "two", "twice", "product", "done", "result")}
    assert set(flat.nodes) == {"a", "v"} | inner
    assert flat.nodes["c/read"].controls == flat.nodes["c/two"].controls == ()
    assert flat.results == (Port("c/result"),)


def test_names_stay_unique():
    nodes = [node("c/read", "Neg", "a"), call("c", "scale", "c/read", "v")]
    flat = inline(function("f", ["a", "v"], nodes, ["c"]), SCALE)
    assert flat.nodes["c/read"].op == "Neg"
    assert flat.nodes["c/read_1"].op == "ReadVariableOp"


def test_control_inputs_precede_the_body_through_inner_calls():
    wrapper = function(
        "wrapper", ["x", "v"], [node("y", "Neg", "x"), call("c", "scale", "y", "v")], ["c"]
    )
    nodes = [node("first", "AssignVariableOp", "v", "a"), call("w", "wrapper", "a", "v", "^first")]
    flat = inline(function("f", ["a", "v"], nodes, ["w"]), wrapper, SCALE)
    assert "first" in before(flat, "w/c/read")
    assert flat.nodes["w/c/two"].controls == ()


@pytest.mark.parametrize("edges", [("c",), ("a", "^c")])
def test_consumers_wait_for_control_results(edges):
    nodes = [call("c", "store", "a", "v"), node("user", "Neg", *edges)]
    flat = inline(function("f", ["a", "v"], nodes, ["user"]), STORE)
    assert "c/write" in before(flat, "user")


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("by_name", [False, True])
def test_unreached_stateful_nodes_run_only_in_calls_by_name(by_name, kept):
    library = library_of(STORE)
    site = node("c", "store", "a", "v") if by_name else call("c", "store", "a", "v")
    flat = inline_calls(function("f", ["a", "v"], [site], ["c"]), library, lambda *_: kept)
    counts = op_counts(flat, library)
    assert (counts["Assert"], counts["StatefulPartitionedCall"]) == (by_name, kept)


def test_keep_hears_of_all_the_copies():
    twice = [call("c", "scale", "x", "v"), call("d", "scale", "c", "v")]
    outer = [call("c", "twice", "x", "v"), call("d", "twice", "c", "v")]
    asked = []

    def keep(callee, sites):
        asked.append((callee.name, sites))
        return sites > 2

    functions = SCALE, function("twice", ["x", "v"], twice, ["d"])
    flat = inline(function("f", ["x", "v"], outer, ["d"]), *functions, keep=keep)
    assert asked == [("twice", 2), ("scale", 4)]
    assert set(flat.nodes) == {"x", "v", "c/c", "c/d", "d/c", "d/d"}


def test_recursion_stays_a_call():
    decide = node("if", "If", "x", "x", then_branch=FunctionRef("branch"))
    library = library_of(
        function("branch", ["x"], [node("c", "recurse", "x")], ["c"]),
        function("recurse", ["x"], [decide, node("stray", "Assert", "x")], ["if"]),
    )
    body = function("f", ["x"], [node("c", "recurse", "x")], ["c"])
    first, second = (inline_calls(body, library, lambda *_: False).nodes["c"] for _ in range(2))
    assert first.op == "StatefulPartitionedCall"
    assert (len(first.attrs["Tin"]), len(first.attrs["Tout"])) == (1, 1)
    assert first.attrs["f"].name == second.attrs["f"].name


def test_each_copy_has_its_own_frames():
    nodes = [node("in", "Enter", "x", frame_name="loop"), node("out", "Exit", "in")]
    calls = [call("c", "loop", "x"), call("d", "loop", "c")]
    flat = inline(function("f", ["x"], calls, ["d"]), function("loop", ["x"], nodes, ["out"]))
    assert [flat.nodes[f"{site}/in"].attrs["frame_name"] for site in "cd"] == ["c/loop", "d/loop"]


@pytest.mark.parametrize(
    ("edges", "result", "message"),
    [(("a",), "c", "takes 2 arguments, not 1"), (("a", "v"), "c:1", "has 1 outputs")],
)
def test_a_call_that_does_not_fit(edges, result, message):
    with pytest.raises(InvalidArgumentError, match=message):
        inline(function("f", ["a", "v"], [call("c", "scale", *edges)], [result]), SCALE)


def test_long_chains_and_deep_nests():
    nest = [function(f"g{i + 1}", ["x"], [call("c", f"g{i}", "x")], ["c"]) for i in range(2000)]
    same = function("g0", ["x"], [], ["x"])
    chain = [call(f"n{i + 1}", "g0" if i else "g2000", f"n{i}") for i in range(20_000)]
    flat = inline(function("f", ["n0"], chain, ["n20000"]), same, *nest)
    assert flat.results == (Port("n0"),)


def test_a_call_in_a_branch_has_no_effect_when_dead(graph, tmp_path):
    count = v1.Variable(0.0, use_resource=True)
    flag, x = v1.placeholder(tf.bool, [], "flag"), v1.placeholder(tf.float32, [], "x")

    @tf.function
    def bump(_):
        count.assign_add(1.0)
        return tf.constant(5.0)

    def taken():
        with tf.control_dependencies([tf.identity(x)]):
            return bump(x)

    y = tf.cond(flag, taken, lambda: x).name
    read = count.read_value().name
    assert op_counts(*converted(graph, [y], ["flag", "x"]))["Switch"] == 0
    twins = Twins(graph, tmp_path)
    twins.run([], targets=[count.initializer.name])
    for value, total in ((False, 0), (True, 1)):
        twins.run([y], {"flag:0": value, "x:0": 1.0})
        assert twins.run([read]) == [total]


def test_constants_of_a_call_in_a_loop_join_its_frame(graph):
    double = tf.function(lambda x: x * 2.0)
    _, y = tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, double(x)), [0, 1.0])
    counts = op_counts(*converted(graph, [y.name]))
    assert (counts["While"], counts["Mul"], counts["_Frames"]) == (1, 1, 0)
