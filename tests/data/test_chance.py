"""What TensorFlow leaves to chance once stays as it fell, so that a split never leaks."""

import gc

import numpy as np
import pytest
import tensorflow as tf
from pipelines import assert_same, outcome

from headrace.data import explain, from_tensorflow, load, vectorize

Dataset = tf.data.Dataset
WAYS = pytest.mark.parametrize("way", [vectorize, from_tensorflow])


def rows():
    return Dataset.range(100).map(lambda x: x * 1)


def flat(batches):
    return np.concatenate(list(batches)).tolist()


def filled(dataset):
    list(dataset)
    return dataset


FIXED = {
    "shuffle": lambda _: rows().shuffle(100, reshuffle_each_iteration=False),
    "two shuffles": lambda _: rows().shuffle(9, None, False).shuffle(30, None, False),
    "shuffled batches": lambda _: rows().batch(2).shuffle(50, None, False).unbatch(),
    "captured": lambda _: Dataset.from_tensors(0).flat_map(
        lambda _, inner=rows().shuffle(100, None, False): inner  # noqa: B008
    ),
    "empty cache": lambda _: rows().shuffle(100).cache(),
    "full cache": lambda _: filled(rows().shuffle(100).cache()),
    "cache of batches": lambda _: rows().shuffle(100).batch(7).cache().unbatch(),
    "cached draws": lambda _: (
        rows()
        .map(lambda x: x + tf.random.uniform([], 0, 1 << 40, tf.int64))
        .batch(5)
        .cache()
        .unbatch()
    ),
    "cache file": lambda path: rows().shuffle(100).cache(str(path / "cache")),
}


@WAYS
@pytest.mark.parametrize("name", FIXED)
def test_all_parts_see_one_order(tmp_path, name, way):
    dataset = FIXED[name](tmp_path)
    training, held_out = (flat(way(x.batch(16))) for x in (dataset.skip(20), dataset.take(20)))
    assert held_out + training == flat(dataset.batch(100))


def test_a_shuffle_that_is_fixed_still_lets_maps_move():
    dataset = rows().shuffle(100, None, False).take(20).batch(16)
    assert explain(dataset).endswith(": vectorised")
    fast, order = vectorize(dataset), flat(dataset)
    assert flat(vectorize(fast.map(tf.abs).batch(1).unbatch())) == order


def test_a_shared_cache_outlives_its_dataset():
    dataset = filled(rows().shuffle(100).batch(7).cache())
    fast, order = vectorize(dataset), flat(dataset)
    assert fast is not dataset
    del dataset
    gc.collect()
    assert flat(fast) == order


def test_a_full_cache_is_taken_even_if_nothing_splits_it():
    scale = tf.Variable(2, dtype=tf.int64)
    uneven = rows().map(lambda x: tf.range(x % 3) + x * scale)
    dataset = filled(uneven.shuffle(100).cache())
    assert flat(from_tensorflow(dataset)) == flat(dataset)


def test_a_cache_that_nothing_splits_is_left_for_headrace_to_fill(tmp_path):
    dataset = rows().shuffle(100).cache(str(tmp_path / "cache")).shuffle(9).take(99).batch(16)
    assert len(flat(from_tensorflow(dataset))) == 99
    assert not list(tmp_path.iterdir())


def test_a_cache_file_is_read(tmp_path):
    def cached(count):
        pairs = Dataset.range(count).map(lambda x: (tf.strings.as_string(x), tf.range(x % 3)))
        return pairs.cache(f"file://{tmp_path}/cache")

    expected = outcome(cached(12))
    assert_same(from_tensorflow(cached(2)), expected)


def test_saved_parts_see_one_order(tmp_path):
    dataset = rows().shuffle(100, None, False)
    for name, part in {"a": dataset.take(20), "b": dataset.skip(20)}.items():
        from_tensorflow(part.batch(16)).save(tmp_path / name)
    assert flat(load(tmp_path / "a")) + flat(load(tmp_path / "b")) == flat(dataset.batch(100))


@WAYS
def test_zipped_views_stay_paired(way):
    dataset = rows().shuffle(100, None, False)
    pairs = list(
        way(Dataset.zip(dataset.map(tf.abs).batch(16), dataset.map(tf.negative).batch(16)))
    )
    assert flat(x for x, _ in pairs) == flat(-y for _, y in pairs)


@WAYS
def test_two_uses_of_a_seeded_shuffle_are_two_epochs(way):
    def twice():
        dataset = rows().shuffle(100, seed=1)
        return dataset.batch(16).concatenate(dataset.batch(16))

    assert flat(way(twice())) == flat(twice())


def noise(x):
    return tf.cast(x, tf.float32) * 2 + tf.random.uniform([], seed=3)


SEEDED = {
    "plain": lambda numbers: numbers.map(noise),
    "repeated": lambda numbers: numbers.map(noise).repeat(2),
    "shuffled": lambda numbers: numbers.map(noise).shuffle(9, 1, False),
    "split": lambda numbers: numbers.filter(lambda _: tf.random.uniform([], seed=3) < 0.5),
    "branch": lambda numbers: numbers.map(
        lambda x: tf.cond(x % 3 > 0, lambda: noise(x), lambda: 0.0) + 1
    ),
    "loop": lambda numbers: numbers.map(
        lambda x: tf.while_loop(
            lambda n, _: n < x % 3, lambda n, s: (n + 1, s + noise(n)), (x * 0, 0.0)
        )[1]
    ),
}


@WAYS
@pytest.mark.parametrize("name", SEEDED)
def test_a_seed_gives_each_element_tensorflows_numbers_in_each_pass(name, way):
    dataset = SEEDED[name](Dataset.range(41)).batch(8)
    fast = way(dataset)
    for _ in range(2):
        assert_same(fast, dataset)


def test_passes_side_by_side_draw_the_same():
    large = Dataset.range(12).map(lambda _: tf.random.uniform([1 << 15], seed=3))
    pipeline = from_tensorflow(large)
    for first, second, expected in zip(pipeline, pipeline, large, strict=True):
        np.testing.assert_array_equal([first, second], [expected] * 2)
