"""Calls, loops and branches: in the written graph, and in front of the compiler."""

import numpy as np
import pytest
import tensorflow as tf
from export.graphs import op_counts
from export.optimised import FAILED, count_ops
from random_programs import control_flow_style
from tensorflow.python.framework import function as defun

from headrace.formats.saved_model.graph_def import parse_graph
from headrace.graph.model import Port
from headrace.graph.passes.prune import extract
from headrace.optimize.ahead import AheadOfCompiler

v1, raw = tf.compat.v1, tf.raw_ops

WEIGHTS = np.linspace(-0.1, 0.1, 400, dtype=np.float32).reshape(20, 20)


@pytest.fixture
def functional(graph):
    with control_flow_style("tf2"):
        yield


def loop_of(model):
    (loop,) = (node for node in model.nodes.values() if node.op.endswith("While"))
    functions = {f.signature.name: f for f in model.graph_def.library.function}
    return loop, [node.op for node in functions[loop.attr["body"].func.name].node_def]


def test_calls_are_inlined_under_their_own_names(optimised):
    @defun.Defun(tf.float32)
    def by_name(x):
        return tf.identity(x), x * 2

    x = v1.placeholder(tf.float32, [2])
    outputs = tf.function(lambda x: [y + tf.sqrt(4.0) for y in by_name(x)], autograph=False)(x)
    model = optimised(*outputs)
    assert model.ops == {"Mul": 1, "AddV2": 2, "IdentityN": 1}
    model.run({x: [1, 2]})


def test_a_large_shared_function_is_kept_once(optimised):
    @tf.function(autograph=False)
    def long(x):
        for _ in range(40):
            x = tf.sin(x) * tf.sqrt(4.0)
        return x

    x = v1.placeholder(tf.float32, [2])
    model = optimised(long(long(long(x))))
    assert (model.ops["Sin"], model.ops["Sqrt"]) == (40, 0)
    model.run({x: [1, 2]}, tolerance=1e-4)


def test_a_function_for_xla_stays_whole(optimised):
    x = v1.placeholder(tf.float32, [2])
    model = optimised(tf.function(lambda x: x * 1.0, jit_compile=True, autograph=False)(x))
    assert (model.ops["PartitionedCall"], model.ops["Mul"]) == (1, 1)


def test_a_constant_picks_its_branch(functional, optimised):
    x = v1.placeholder(tf.float32, [2])
    y = tf.cond(raw.Size(input=x) > 1, lambda: tf.sin(x), lambda: tf.cos(x))
    y = tf.switch_case(raw.Rank(input=x) + 5, [lambda: y * 2, lambda: -y])
    model = optimised(y)
    assert model.ops == {"Sin": 1, "Neg": 1}
    model.run({x: [1, 2]}, tolerance=1e-6)


def test_an_assert_loses_its_branch_but_not_its_effect(functional, optimised):
    x = v1.placeholder(tf.float32, [])
    with tf.control_dependencies([tf.Assert(x > 0, [x])]):
        model = optimised(x * 2)
    assert model.ops == {"Greater": 1, "Assert": 1, "Mul": 1}
    assert model.run({x: 1}) == [2]
    assert model.run({x: -1}) is FAILED


def test_a_loop_is_specialised_narrowed_and_hoisted(functional, optimised):
    n, x = v1.placeholder(tf.int32, []), v1.placeholder(tf.float32, [None, 20])
    weights, two = tf.constant(WEIGHTS), tf.constant(2.0)

    def body(i, y, idle):
        return i + 1, tf.matmul(y, tf.transpose(weights)) + tf.exp(x) * tf.sqrt(two), idle + 1.0

    model = optimised(tf.while_loop(lambda i, *_: i < n, body, [0, x, 0.0])[1] * 2)
    loop, ops = loop_of(model)
    assert sorted(set(ops) - {"Const"}) == ["AddV2", "MatMul"]
    assert len(loop.attr["T"].list.type) == 5  # two counters, the limit, y and the invariant
    for trips in (0, 3):
        model.run({n: trips, x: WEIGHTS[:2]}, tolerance=1e-5)


def test_what_may_fail_neither_leaves_a_loop_nor_is_dropped(functional, optimised):
    n, index = v1.placeholder(tf.int32, []), v1.placeholder(tf.int32, [])

    def body(i, y):
        return i + 1, y + tf.gather([1.0], index)

    model = optimised(tf.while_loop(lambda i, _: i < n, body, [0, 0.0])[1] * 2)
    assert model.run({n: 0, index: 5}) == [0]
    assert model.run({n: 1, index: 5}) is FAILED


def test_constants_move_into_tf1_loops_and_branches(optimised):
    n, x = v1.placeholder(tf.int32, []), v1.placeholder(tf.float32, [None, 20])
    first, second = tf.constant(WEIGHTS), tf.constant(-WEIGHTS)

    def body(i, y):
        return i + 1, tf.matmul(y, first) * tf.sqrt(4.0)

    y = tf.while_loop(lambda i, _: i < n, body, [0, x])[1]
    model = optimised(tf.cond(n > 1, lambda: tf.matmul(y, second), lambda: y))
    assert (model.ops["Enter"], model.ops["Sqrt"]) == (3, 0)
    for trips in (0, 3):
        model.run({n: trips, x: WEIGHTS[:2]}, tolerance=1e-5)


def ahead_of_compiler(graph, x, y):
    parsed = parse_graph(graph.as_graph_def().SerializeToString())
    function = extract(parsed, [Port(x.op.name)], [Port(y.op.name, y.value_index)], ())
    return AheadOfCompiler(parsed)(function), parsed.library


def test_the_compiler_finds_weights_inside_a_loop(functional, graph):
    x, weights = v1.placeholder(tf.float32, [2, 20]), tf.constant(WEIGHTS)
    y = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y @ weights), [0, x])[1]
    function, library = ahead_of_compiler(graph, x, y)
    (loop,) = (node for node in function.nodes.values() if node.op.endswith("While"))
    body = library.instantiate(loop.attrs["body"])
    (product,) = (node for node in body.nodes.values() if node.op == "MatMul")
    np.testing.assert_array_equal(body.nodes[product.inputs[1].node].attrs["value"], WEIGHTS)
    assert body.results[-1].node == body.arguments[-1]


def test_the_compiler_gets_a_dilated_depthwise_convolution(graph):
    x = v1.placeholder(tf.float32, [None, None, None, 4])
    y = tf.nn.depthwise_conv2d(
        x, WEIGHTS[:2, :8].reshape(2, 2, 4, 1), [1] * 4, "SAME", None, [2, 2]
    )
    assert count_ops(graph.as_graph_def())["SpaceToBatchND"] == 1
    ops = op_counts(*ahead_of_compiler(graph, x, y))
    assert (ops["SpaceToBatchND"], ops["DepthwiseConv2dNative"], ops["BatchToSpaceND"]) == (0, 1, 0)
