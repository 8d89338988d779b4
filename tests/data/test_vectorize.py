"""The rewrite of a tf.data.Dataset."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from pipelines import assert_same, plain

import headrace
from headrace.data import explain, vectorize

Dataset = tf.data.Dataset
Pair = collections.namedtuple("Pair", "left right")
NUMBERS = Dataset.range(11)


def double(x):
    return 2 * x


def varied(x):
    return tf.range(x % 3 + 1)


def with_options(dataset):
    options = tf.data.Options()
    options.threading.private_threadpool_size = 2
    return dataset.with_options(options)


BATCHES = NUMBERS.map(double).batch(4)
REWRITTEN = {
    "parallel": lambda: NUMBERS.map(double, 2).batch(4, num_parallel_calls=2),
    "fused": lambda: NUMBERS.apply(
        tf.data.experimental.map_and_batch(double, 4, drop_remainder=True)
    ),
    "chain": lambda: NUMBERS.map(varied).prefetch(2).map(tf.reduce_sum).map(double).batch(4),
    "between": lambda: (
        with_options(NUMBERS.map(double)).shuffle(5, 1, False).repeat(2).take(19).batch(4)
    ),
    "drop": lambda: NUMBERS.map(double).batch(4, drop_remainder=True),
    "drop, can fail": lambda: NUMBERS.map(lambda x: 99 // (x + 1)).batch(4, drop_remainder=True),
    "bad element dropped": lambda: NUMBERS.map(lambda x: 9 // (x - 9)).batch(
        4, drop_remainder=True
    ),
    "structure": lambda: (
        NUMBERS.map(lambda x: {"b": (x, -x), "a": x})
        .cache()
        .filter(lambda _: True)
        .apply(lambda d: Dataset.zip(d, NUMBERS))
        .map(lambda d, n: Pair({"z": d["b"][1], "y": n}, (d["a"] + 1,)))
        .batch(4)
    ),
    "later stages": lambda: (
        with_options(BATCHES.cache().shuffle(2, 1, False).repeat(3))
        .skip(1)
        .shard(2, 1)
        .map(double, 2)
        .filter(lambda x: x[0] > 0)
        .take_while(lambda x: x[0] < 99)
        .padded_batch(2)
        .prefetch(1)
    ),
    "nested later": lambda: (
        BATCHES.flat_map(Dataset.from_tensors)
        .interleave(Dataset.from_tensors, 2)
        .interleave(Dataset.from_tensor_slices, 2, 3, 2)
    ),
    "combined": lambda: Dataset.zip({"b": BATCHES, "a": NUMBERS}).concatenate(
        Dataset.zip({"b": BATCHES, "a": NUMBERS.skip(1)})
    ),
    "twice": lambda: BATCHES.unbatch().map(double).batch(3),
    "generator": lambda: (
        Dataset.from_generator(lambda: range(5), tf.int64, []).map(double).batch(2)
    ),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_keeps_the_elements(name):
    dataset = REWRITTEN[name]()
    fast = vectorize(dataset)
    assert isinstance(fast, Dataset)
    assert fast is not dataset
    assert fast.element_spec == dataset.element_spec
    assert fast.cardinality() == dataset.cardinality()
    assert fast.options() == dataset.options()
    assert_same(plain(fast), dataset)


COUNTER = tf.Variable(0, dtype=tf.int64)
UNCHANGED = {
    "no batch follows": lambda: NUMBERS.map(double),
    "a stage between": lambda: NUMBERS.map(double).filter(lambda x: x > 2).batch(2),
    "may differ in shape": lambda: (
        Dataset.range(1, 5)
        .flat_map(lambda x: Dataset.from_tensors(tf.range(x)))
        .map(tf.reduce_sum)
        .batch(2)
    ),
    "has an effect": lambda: NUMBERS.map(lambda x: COUNTER.assign_add(x) + 1).batch(2),
    "calls Python": lambda: NUMBERS.map(lambda x: tf.numpy_function(abs, [x], tf.int64)).batch(2),
    "not plain tensors": lambda: NUMBERS.map(lambda x: tf.ragged.range([x])).batch(2),
    "still run for each": lambda: NUMBERS.map(tf.io.serialize_tensor).batch(2),
    "cannot rebuild the Snapshot": lambda: BATCHES.snapshot("never written"),
    "shows no map": lambda: NUMBERS.batch(2),
}


@pytest.mark.parametrize("reason", UNCHANGED)
def test_comes_back_unchanged_with_the_reason(reason):
    dataset = UNCHANGED[reason]()
    assert vectorize(dataset) is dataset
    assert reason in explain(dataset)


def test_maps_after_one_that_must_stay_are_still_moved():
    dataset = NUMBERS.map(lambda x: COUNTER.assign(x) + 1).map(double).batch(4)
    assert explain(dataset).splitlines()[1] == "map(double): vectorised"
    assert_same(plain(vectorize(dataset)), dataset)


@pytest.mark.parametrize("run", [vectorize, headrace.data.from_tensorflow])
def test_a_captured_variable_stays_live(run):
    scale = tf.Variable(1, dtype=tf.int64)
    fast = run(Dataset.range(3).map(lambda x: x * scale).batch(3).map(lambda x: x + scale))
    np.testing.assert_array_equal(list(fast), [[1, 2, 3]])
    scale.assign(10)
    np.testing.assert_array_equal(list(fast), [[10, 20, 30]])


def test_trains_a_model():
    def fit(dataset):
        layer = tf.keras.layers.Dense(1, kernel_initializer="zeros")
        model = tf.keras.Sequential([tf.keras.Input([2]), layer])
        model.compile("sgd", "mse", jit_compile=False)
        return model.fit(dataset, epochs=2, verbose=0, shuffle=False).history["loss"]

    def example(i):
        x = tf.cast(i, tf.float32) / 11
        return tf.stack([x, x * x]), x[None]

    dataset = NUMBERS.map(example).batch(4).prefetch(1)
    np.testing.assert_allclose(fit(vectorize(dataset)), fit(dataset), rtol=1e-6)


@pytest.mark.parametrize("function", [vectorize, explain, headrace.data.from_tensorflow])
def test_refuses_what_is_no_dataset(function):
    with pytest.raises(headrace.InvalidArgumentError, match="not list"):
        function([1, 2])
