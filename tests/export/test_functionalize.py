import itertools

import numpy as np
import pytest
import tensorflow as tf
from export.graphs import Twins, converted, function, library_of, node, op_counts

from headrace.dtypes import FLOAT32
from headrace.errors import InvalidArgumentError
from headrace.graph.control_flow import DATAFLOW_OPS
from headrace.graph.passes.functionalize import functionalize
from headrace.graph.traversal import topological_order

v1, raw = tf.compat.v1, tf.raw_ops

FEEDS = [
    {"x:0": np.float32(x), "n:0": np.int32(n), "p:0": p, "q:0": q}
    for (x, n), p, q in itertools.product([(1.5, 3), (-2, 0)], [True, False], [True, False])
]


class Inputs:
    def __init__(self):
        self.x, self.n = v1.placeholder(tf.float32, [], "x"), v1.placeholder(tf.int32, [], "n")
        self.p, self.q = v1.placeholder(tf.bool, [], "p"), v1.placeholder(tf.bool, [], "q")
        self.reference = raw.VariableV2(shape=[], dtype=tf.float32)
        self.resource = v1.Variable(0.0, use_resource=True)
        tf.group(v1.assign(self.reference, 1.0), self.resource.initializer, name="init")
        tf.stack([self.reference, self.resource], name="state")


def check(graph, tmp_path, build):
    """Compares the graph with TensorFlow's, and counts its ops once converted."""
    outputs = tf.nest.flatten(build(Inputs()))
    fetches = [each.name for each in outputs if isinstance(each, tf.Tensor)]
    targets = [each.name for each in outputs if isinstance(each, tf.Operation)]
    twins = Twins(graph, tmp_path)
    for feeds in FEEDS:
        twins.run([], targets=["init"])
        twins.run(fetches, feeds, targets)
        twins.run(["state:0"])
    return op_counts(*converted(graph, fetches, FEEDS[0], targets))


def repeat(times, step, start):
    return tf.while_loop(lambda i, _: i < times, lambda i, x: (i + 1, step(x)), [0, start])[1]


def after(effect, value):
    with tf.control_dependencies([effect]):
        return tf.identity(value)


def with_gradient(y, x):
    return y, tf.gradients(y, x)


def switch(data, predicate):
    return raw.Switch(data=data, pred=predicate)


def merge(*inputs):
    return raw.Merge(inputs=list(inputs))


def branch_with_two_results(i):
    return tf.cond(i.p, lambda: (i.x * 2, i.n), lambda: (tf.constant(3.0), i.n + 1))


def branches_in_a_row(i):
    y = tf.cond(i.p, lambda: i.x * 2, lambda: i.x)
    return tf.cond(i.p, lambda: y + i.x, lambda: -y)


def nested_branches(i):
    return tf.cond(i.p, lambda: tf.cond(i.q, lambda: i.x, lambda: i.x * 3), lambda: -i.x)


def decided_branch(i):
    return tf.cond(i.p, lambda: tf.cond(i.p, lambda: i.x * 2, lambda: i.x * 3), lambda: -i.x)


def effect_that_only_a_dead_branch_needs(i):
    written = v1.assign_add(i.reference, 1.0) + 0.0
    return tf.cond(tf.constant(True), lambda: i.x, lambda: written * 2)


def loop_in_a_dead_branch(i):
    return tf.cond(tf.constant(False), lambda: repeat(i.n, tf.square, i.x), lambda: i.x)


def guarded_assert(i):
    return after(tf.Assert(i.x > 0, [i.x]), i.x)


def assignments_in_branches(i):
    return tf.cond(
        i.p,
        lambda: after(v1.assign_add(i.reference, i.x), i.x),
        lambda: after(i.resource.assign(i.x), i.x),
    )


def reference_as_predicate(i):
    flag = raw.VariableV2(shape=[], dtype=tf.bool)
    return tf.cond(v1.assign(flag, i.p), lambda: i.x * 2, lambda: i.x)


def value_index(i):
    false, true = switch(i.x, i.p)
    return merge(true * 2, false)


def target_in_a_branch(i):
    return v1.assign_add(i.reference, switch(i.x, i.p)[1]).op


def control_edge_from_a_switch(i):
    false, true = switch(i.x, i.p)
    return merge(true, -false)[0], after(true.op, i.n)


def dead_control_edge_into_a_merge(i):
    written = v1.assign_add(i.reference, switch(i.x, i.q)[1])
    false, true = switch(i.x, i.p)
    with tf.control_dependencies([written]):
        return merge(true, false)


def simple_loop(i):
    return repeat(i.n, lambda y: y * i.x + 1, i.x)


def nested_loops(i):
    return repeat(i.n, lambda y: repeat(2, lambda z: z * 0.5 + y, i.x), i.x)


def branch_in_loop_in_branch(i):
    def step(y):
        return tf.cond(y > 2, lambda: y - i.x, lambda: y * y)

    return tf.cond(i.p, lambda: repeat(i.n, step, i.x), lambda: i.x * i.x)


def writes_in_a_loop(i):
    def step(y):
        return after(tf.group(v1.assign_add(i.reference, y), i.resource.assign_add(y)), y) + 1

    return repeat(i.n, step, i.x)


def effect_in_a_condition(i):
    return tf.while_loop(lambda k: after(i.resource.assign_add(1.0), k) < i.n, lambda k: k + 1, [0])


def tensor_array_scan(i):
    return tf.scan(lambda total, each: total * i.x + each, tf.range(4.0))


def gradient_of_branch(i):
    y = tf.cond(i.p, lambda: tf.exp(i.x) * i.x, lambda: i.x * i.x)
    return with_gradient(y * y, i.x)


def gradient_of_nested_branches(i):
    def inner():
        return tf.cond(tf.exp(i.x) > 1, lambda: tf.exp(i.x * 2), lambda: tf.tanh(i.x))

    return with_gradient(tf.square(tf.cond(i.p, inner, lambda: i.x)), i.x)


def gradient_of_branch_with_an_effect(i):
    def noisy():
        return i.x * tf.stop_gradient(v1.assign_add(i.reference, 1.0) + 0.0)

    return with_gradient(tf.square(tf.cond(i.p, noisy, lambda: i.x)), i.x)


def gradient_of_loop(i):
    return with_gradient(simple_loop(i), i.x)


def gradient_of_nested_loops(i):
    return with_gradient(nested_loops(i), i.x)


def gradient_of_branch_in_loop_in_branch(i):
    return with_gradient(branch_in_loop_in_branch(i), i.x)


# With the number of If and of While nodes, where it is plain what it should be.
STRUCTURED = {
    branch_with_two_results: (1, 0),
    branches_in_a_row: (2, 0),
    nested_branches: (2, 0),
    decided_branch: (1, 0),
    effect_that_only_a_dead_branch_needs: (0, 0),
    loop_in_a_dead_branch: (0, 0),
    guarded_assert: (1, 0),
    assignments_in_branches: (1, 0),
    reference_as_predicate: (1, 0),
    value_index: (1, 0),
    target_in_a_branch: (1, 0),
    control_edge_from_a_switch: (1, 0),
    dead_control_edge_into_a_merge: (2, 0),
    simple_loop: (0, 1),
    nested_loops: (0, 2),
    branch_in_loop_in_branch: (2, 1),
    writes_in_a_loop: (0, 1),
    effect_in_a_condition: (0, 1),
    tensor_array_scan: (0, 1),
    gradient_of_branch: (2, 0),
    gradient_of_nested_branches: (4, 0),
    gradient_of_branch_with_an_effect: (2, 0),
    gradient_of_loop: (0, 2),
    gradient_of_nested_loops: (0, 4),
    gradient_of_branch_in_loop_in_branch: (None, 2),
}


@pytest.mark.parametrize("build", STRUCTURED, ids=lambda build: build.__name__)
def test_is_converted(graph, tmp_path, build):
    counts = check(graph, tmp_path, build)
    assert not (DATAFLOW_OPS | {"_Frames", "ControlTrigger", "LoopCond"}) & set(counts)
    ifs, whiles = STRUCTURED[build]
    assert ifs in (None, counts["If"])
    assert counts["While"] == whiles


def fetch_from_a_branch(i):
    return switch(i.x, i.p)[1] * 2, tf.cond(i.p, lambda: i.x, lambda: -i.x)


def branch_within_a_fetched_branch(i):
    false, true = switch(switch(i.x, i.p)[1], i.q)
    return merge(false, -true)[0]


def merge_of_three(i):
    false, true = switch(i.x, i.p)
    return merge(false, *(side * 2 for side in switch(true, i.q)))


def merge_across_predicates(i):
    both = switch(i.x, i.p)[1] + switch(i.x, i.q)[1]
    return merge(both, switch(i.x, i.p)[0])


def loop_on_a_dead_input(i):
    start, times = switch(i.x, i.p)[1], switch(i.n, i.p)[1]
    return tf.while_loop(lambda k, _: k > 0, lambda k, y: (k - 1, y * 2), [times, start])[1]


def enter(data, is_constant=False, frame="hand_made"):
    return raw.Enter(data=data, frame_name=frame, is_constant=is_constant)


def frame_without_iterations(i):
    return raw.Exit(data=tf.square(enter(i.x))), simple_loop(i)


def counting_frame(limit, finish):
    start = enter(tf.constant(0))
    count = merge(start, start)[0]
    done, going = switch(count, raw.LoopCond(input=count < enter(limit, is_constant=True)))
    following = raw.NextIteration(data=going + enter(tf.constant(1), is_constant=True))
    count.op._update_input(1, following)
    return raw.Exit(data=finish(done))


def exit_of_a_computed_value(i):
    return counting_frame(after(i.resource.assign(i.x), i.n), tf.square)


def dead_frame_with_a_control_edge_out(i):
    return after(counting_frame(switch(i.n, i.p)[1], tf.square), i.x)


def frame_that_feeds_itself(i):
    first = raw.Exit(data=enter(i.x, is_constant=True))
    return raw.Exit(data=tf.square(enter(first + 1)))


def constant_that_may_be_dead(i):
    """The loop runs, and its body is dead, which ends it without a result."""
    factor = switch(i.x, i.p)[1]
    return repeat(i.n, lambda y: y * factor, i.x)


# With the ops that must be there afterwards.
UNSTRUCTURED = {
    fetch_from_a_branch: {"Switch": 1, "If": 1},
    branch_within_a_fetched_branch: {"Switch": 1, "If": 1},
    merge_of_three: {"Switch": 2, "Merge": 1},
    merge_across_predicates: {"Switch": 3, "Merge": 1},
    loop_on_a_dead_input: {"Switch": 2, "While": 1},
    frame_without_iterations: {"_Frames": 1, "While": 1},
    exit_of_a_computed_value: {"_Frames": 1},
    dead_frame_with_a_control_edge_out: {"_Frames": 1},
    frame_that_feeds_itself: {"_Frames": 1},
    constant_that_may_be_dead: {"_Frames": 1},
}


@pytest.mark.parametrize("build", UNSTRUCTURED, ids=lambda build: build.__name__)
def test_is_left_in_part(graph, tmp_path, build):
    counts = check(graph, tmp_path, build)
    assert {op: counts[op] for op in UNSTRUCTURED[build]} == UNSTRUCTURED[build]


def test_a_predicate_must_still_be_a_scalar(graph, tmp_path):
    y = tf.cond(v1.placeholder(tf.bool, None, "p"), lambda: 1.0, lambda: 2.0)
    assert Twins(graph, tmp_path).run([y.name], {"p:0": [True, True]}) is None


def test_constants_move_inside_and_lose_their_control_edges(graph):
    i, weight = Inputs(), tf.identity(tf.constant(2.0))
    y = repeat(i.n, lambda y: tf.cond(i.p, lambda: y * weight + 1, lambda: y), i.x)
    body, library = converted(graph, [y.name], FEEDS[0])
    (loop,) = (each for each in body.nodes.values() if each.op == "While")
    assert sorted(port.node for port in loop.inputs) == ["n", "p", "while/Const", "x"]
    step = library.instantiate(loop.attrs["body"])
    assert [port.node for port in step.results[2:]] == list(step.arguments[2:])
    (branch,) = (each for each in step.nodes.values() if each.op == "If")
    taken = library.instantiate(branch.attrs["then_branch"])
    assert len(taken.arguments) == 1
    assert [each.controls for each in taken.nodes.values() if each.op == "Const"] == [(), ()]


def test_a_function_without_dataflow_ops_is_returned_as_it_is():
    body = function("f", ["x"], [node("y", "Neg", "x")], ["y"])
    assert functionalize(body, library_of()) is body


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (node("y", "Neg", "in"), "cannot fetch 'y:0' from inside loop 'loop'"),
        (node("y", "AddV2", "x", "in"), "node 'y'.*different frames"),
        (node("y", "Exit", "x", T=FLOAT32), "node 'y'.*outside any loop"),
        (node("y", "Switch", "x", T=FLOAT32), "node 'y'.*takes 2"),
        (node("y", "Enter", "x", T=FLOAT32), "node 'y'.*'frame_name' is missing"),
    ],
)
def test_malformed_control_flow(last, message):
    entry = node("in", "Enter", "x", T=FLOAT32, frame_name="loop", is_constant=False)
    with pytest.raises(InvalidArgumentError, match=message):
        functionalize(function("f", ["x"], [entry, last], ["y"]), library_of())


def test_long_branches_and_long_rows_of_branches():
    nodes = []
    for k in range(500):
        nodes.append(node(f"s{k}", "Switch", f"m{k}", "p", T=FLOAT32))
        chain = [f"s{k}:1", *(f"n{k}/{j}" for j in range(1 if k else 10_000))]
        nodes += [
            node(name, "Neg", source, T=FLOAT32) for source, name in itertools.pairwise(chain)
        ]
        nodes.append(node(f"m{k + 1}", "Merge", f"s{k}", chain[-1], T=FLOAT32, N=2))
    body = functionalize(function("f", ["m0", "p"], nodes, ["m500"]), library_of())
    assert sum(each.op == "If" for each in topological_order(body)) == 500
