"""What the cases cannot show: how array ops compile, and the forms that TensorFlow cannot run."""

import numpy as np
import pytest
import tensorflow as tf
from op_cases import i32, normal

import headrace
from headrace.formats.saved_model.graph_def import parse_graph
from headrace.graph.traversal import parse_port
from headrace.runtime.call import Call
from headrace.runtime.session import Session
from headrace.runtime.settings import Settings

v1 = tf.compat.v1


def load(build, *examples, producer=None):
    graph = tf.Graph()
    with graph.as_default():
        if producer:
            tf.import_graph_def(v1.GraphDef(versions={"producer": producer}))
        feeds = [v1.placeholder(x.dtype, [None] * x.ndim) for x in examples]
        fetches = tf.nest.flatten(build(*feeds))
    settings = Settings("reference", keep_programs=True)
    session = Session(parse_graph(graph.as_graph_def().SerializeToString()), settings)
    return Call(session, *([parse_port(x.name) for x in xs] for xs in (feeds, fetches)), [])


def primitives(run):
    return [instruction.op for instruction in run.log.programs[-1].body.walk()]


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: x[:, : tf.shape(y)[0]],
        lambda x, y: (x[-1:], x[1:], x[::-2], x[:, -1]),
        lambda x, y: tf.range(tf.shape(x)[0]),
        lambda x, y: tf.range(tf.shape(x)[0], dtype=tf.float32),
        lambda x, y: tf.tile(x, [tf.shape(y)[0], 2]),
        lambda x, y: tf.reshape(x, [tf.shape(x)[1], -1]),
        lambda x, y: tf.slice(x, [1, 0], [-1, tf.shape(y)[0]]),
        lambda x, y: tf.pad(x, [[0, tf.shape(y)[0]], [1, 1]], "SYMMETRIC"),
        lambda x, y: tf.gather(x, tf.range(tf.shape(y)[0]), axis=1),
        lambda x, y: tf.linalg.band_part(tf.linalg.diag(y), -1, 0),
        lambda x, y: tf.searchsorted(tf.cumsum(tf.abs(x), 1), x),
        lambda x, y: tf.gradients(tf.reduce_mean(tf.square(x[1:]), 1), x),
    ],
)
def test_new_sizes_need_only_one_more_program(build):
    run = load(build, normal(1, 1), normal(1))
    for n in range(3, 9):
        run([normal(n + 2, 2 * n), normal(n)])
    assert len(run.log.compilations) <= 2
    assert not run.log.on_host


@pytest.mark.parametrize(
    "take",
    [
        lambda x, i: x[i],
        lambda x, i: x[:, i],
        lambda x, i: x[1:, tf.cast(i, tf.int64)],
        lambda x, i: tf.slice(x, [i, 0], [1, -1]),
        lambda x, i: tf.slice(x, tf.stack([i, 0]) * [2, 1], [1, -1]),
    ],
)
def test_a_run_time_index_is_checked_and_not_compiled_in(take):
    x = normal(5, 4)
    run = load(take, x, i32(0))
    for i in range(3):
        np.testing.assert_array_equal(run([x, i32(i)])[0], take(tf.constant(x), tf.constant(i)))
    with pytest.raises(headrace.InvalidArgumentError):
        run([x, i32(5)])
    assert len(run.log.compilations) == 1
    assert {"dynamic_slice", "check"} <= set(primitives(run))


def test_the_first_version_of_top_k():
    # TensorFlow no longer finds a kernel for it.
    x = i32([[1, 5, 3, 5]])
    values, positions = load(lambda x: tf.raw_ops.TopK(input=x, k=3), x, producer=6)([x])
    assert (values.tolist(), positions.tolist()) == ([[5, 5, 3]], [[1, 3, 2]])


@pytest.mark.parametrize(
    "build",
    [
        lambda x: tf.raw_ops.Bucketize(input=x, boundaries=[1, 0]),
        lambda x: tf.raw_ops.DataFormatDimMap(x=x, dst_format="NCHH"),
        lambda x: tf.raw_ops.GatherNd(params=x, indices=[0], bad_indices_policy="CLAMP"),
    ],
)
def test_bad_attrs_are_refused_before_any_call(build):
    with pytest.raises(headrace.InvalidArgumentError):
        load(build, i32([1]))
