"""Datasets inside a model."""

import numpy as np
import pytest
import tensorflow as tf

import headrace

Dataset = tf.data.Dataset


class Module(tf.Module):
    def __init__(self):
        self.total = tf.Variable(0.0)
        self.pairs = Dataset.range(3).map(lambda i: (i, 10 * i))
        self.table = tf.data.experimental.table_from_dataset(
            self.pairs, default_value=-1, key_dtype=tf.int64
        )

    def reduce(self, x):
        batches = Dataset.from_tensor_slices(x).map(lambda v: v * x[0] + self.total).batch(2)
        return batches.reduce(0.0, lambda total, batch: total + tf.reduce_max(batch))

    def loop(self, x):
        for batch in Dataset.from_tensor_slices(x).map(tf.square).batch(2).prefetch(1):
            self.total.assign_add(tf.reduce_sum(batch))
        return self.total + 0

    def stop_early(self, x):
        total = 0.0
        for value in iter(Dataset.from_tensor_slices(x).repeat()):
            total += value
            if total > 20:
                break
        return total

    def step(self, x):
        elements = iter(Dataset.from_tensor_slices(x).skip(1))
        return next(elements) - next(elements)

    def single(self, x):
        dataset = Dataset.from_tensor_slices(x).shuffle(3, seed=1).batch(9)
        return dataset.get_single_element() * tf.cast(dataset.cardinality(), tf.float32)

    def look_up(self, x):
        return self.table.lookup(tf.cast(x, tf.int64))


NAMES = ["reduce", "loop", "stop_early", "step", "single", "look_up"]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    module, path = Module(), tmp_path_factory.mktemp("model")
    spec = tf.TensorSpec([None], tf.float32)
    functions = {name: tf.function(getattr(module, name), input_signature=[spec]) for name in NAMES}
    tf.saved_model.save(module, str(path), functions)
    return headrace.load(path), tf.saved_model.load(str(path))


@pytest.mark.parametrize("name", NAMES)
def test_matches_tensorflow(both, name):
    for x in ([1.0, 2.0, 4.0], [3.0, 1.0, 0.0, 5.0, 2.0], [2.0, 2.0, 1.0]):
        got, expected = (model.signatures[name](x=np.float32(x))["output_0"] for model in both)
        np.testing.assert_allclose(got, expected, strict=True)


def test_the_end_is_out_of_range(both):
    with pytest.raises(headrace.OutOfRangeError):
        both[0].signatures["step"](x=np.float32([1, 2]))


def test_iterators_of_a_tf1_graph(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.int64, [None], "x")
        fed = v1.data.make_initializable_iterator(v1.data.Dataset.from_tensor_slices(x).batch(2))
        counter = v1.data.make_one_shot_iterator(v1.data.Dataset.range(5, 9))
        chosen = v1.data.Iterator.from_string_handle(counter.string_handle(), tf.int64, [])
        tf.add(fed.get_next(), chosen.get_next(), "y")
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    model = headrace.load(tmp_path / "graph.pb")
    with pytest.raises(headrace.FailedPreconditionError):
        model.run(["IteratorGetNext"])
    values = np.array([10, 20, 30])
    model.run([], {"x": values}, [fed.initializer.name])
    values[:] = 0
    assert [model.run(["y"])[0].tolist() for _ in range(2)] == [[15, 25], [36]]
    with pytest.raises(headrace.OutOfRangeError):
        model.run(["y"])
