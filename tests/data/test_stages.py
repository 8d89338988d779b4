"""Every source and stage of tf.data's public interface, alone and in random chains."""

import gzip
import itertools
import random
import sqlite3
import threading

import numpy as np
import pytest
import tensorflow as tf
from pipelines import assert_same, outcome, plain

import headrace
from headrace.data import from_tensorflow, vectorize
from headrace.formats.filesystem import streams
from headrace.ops.datasets import batching
from headrace.runtime import overlap

Dataset, experimental = tf.data.Dataset, tf.data.experimental
NUMBERS = Dataset.range(23)
ROWS = NUMBERS.map(lambda x: tf.range(x % 4))
SUMS = experimental.Reducer(lambda key: key * 0, tf.add, lambda total: total * 2)


def flat(dataset):
    """With the parts of sparse and ragged tensors, which compare as dense ones do."""
    return dataset.map(lambda *x: tuple(tf.nest.flatten(x, expand_composites=True)))


def written(path, content):
    path.write_bytes(content)
    return str(path)


def examples(folder):
    with tf.io.TFRecordWriter(path := str(folder / "examples")) as writer:
        for i in range(11):
            features = {"n": {"int64_list": {"value": [i]}}}
            features |= {key: {"float_list": {"value": [i] * (i % 3)}} for key in "ar"}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    features = {
        "n": tf.io.FixedLenFeature([], tf.int64),
        "missing": tf.io.FixedLenFeature([], tf.string, "none"),
        "a": tf.io.VarLenFeature(tf.float32),
        "r": tf.io.RaggedFeature(tf.float32),
    }
    return flat(
        experimental.make_batched_features_dataset(path, 4, features, num_epochs=1, shuffle_seed=1)
    )


def table(folder):
    text = "a,b,kind\n" + "".join(f"{i / 4},{i % 7},k{i % 3}\n" for i in range(40))
    path = written(folder / "rows.csv", text.encode())
    return experimental.make_csv_dataset(path, 8, label_name="b", num_epochs=2, shuffle_seed=4)


def database(folder):
    with sqlite3.connect(folder / "db") as link:
        link.execute("CREATE TABLE t (a, b, c)")
        link.executemany(
            "INSERT INTO t VALUES (?, ?, ?)", [(1, "x", 0.5), ("7", 3, 2), (None,) * 3]
        )
    types = tf.int32, tf.string, tf.float64
    return experimental.SqlDataset("sqlite", str(folder / "db"), "SELECT * FROM t;", types)


def saved(compression):
    def make(folder):
        def element(x):
            return x, tf.as_string(x), tf.ragged.range([x % 3, 2]), tf.sparse.from_dense([x % 2, 0])

        NUMBERS.map(element).save(str(folder), compression, lambda x, *_: x % 3)
        return flat(Dataset.load(str(folder), compression=compression))

    return make


def fixed_length(compression, content, **options):
    def make(folder):
        path = written(folder / "rows", gzip.compress(content) if compression else content)
        return tf.data.FixedLengthRecordDataset(
            [path] * 2, 7, compression_type=compression, **options
        )

    return make


def resampled(_):
    pairs = Dataset.range(200).rejection_resample(lambda x: x % 4 // 3, [0.5, 0.5], seed=2)
    return pairs.take(60)


DATASETS = {
    "examples": examples,
    "csv": table,
    "sql": database,
    **{f"saved_{kind}": saved(kind) for kind in (None, "GZIP", "SNAPPY")},
    "fixed_length": fixed_length("", bytes(range(80)), header_bytes=2, footer_bytes=8),
    "fixed_length_gzip": fixed_length("GZIP", bytes(range(80)), header_bytes=3, footer_bytes=7),
    "fixed_length_misfit": fixed_length("", bytes(range(80))),
    "fixed_length_cut": fixed_length("GZIP", bytes(range(80))),
    "random": lambda _: Dataset.random(3).take(9).repeat(2),
    "random_anew": lambda _: Dataset.random(3, True).take(9).repeat(3),
    "sampled_until_empty": lambda _: Dataset.sample_from_datasets(
        [ROWS, ROWS], [0.2, 0.8], 5, True
    ),
    "chosen_wrongly": lambda _: Dataset.choose_from_datasets([NUMBERS] * 2, Dataset.range(4)),
    "resampled": resampled,
    "buckets": lambda _: ROWS.bucket_by_sequence_length(tf.size, [1, 3], [5, 3, 2]),
    "reduced": lambda _: NUMBERS.apply(experimental.group_by_reducer(lambda x: -x % 5, SUMS)),
    "unique_text": lambda _: NUMBERS.map(lambda x: tf.as_string(x * x % 7)).unique(),
    "ragged_batch": lambda _: flat(ROWS.ragged_batch(5)),
    "sparse_batch": lambda _: flat(ROWS.sparse_batch(5, [4])),
    "sparse_batch_misfit": lambda _: flat(ROWS.sparse_batch(2, [2])),
    "sparse_slices": lambda _: flat(Dataset.from_tensor_slices(tf.sparse.eye(3, 4)).batch(2)),
    "sparse_slices_of_tf1": lambda _: flat(
        tf.compat.v1.data.Dataset.from_sparse_tensor_slices(tf.sparse.eye(3, 4))
    ),
    "ragged_slices": lambda _: Dataset.from_tensor_slices(tf.ragged.range([2, 0, 3])),
    "rebatch": lambda _: NUMBERS.batch(4).rebatch([3, 0, 5]),
    "padded_to_cardinality": lambda _: NUMBERS.map(lambda x: {"x": x}).apply(
        experimental.pad_to_cardinality(26)
    ),
    "parallel_interleave": lambda _: NUMBERS.apply(
        experimental.parallel_interleave(Dataset.range, 3, 2)
    ),
    "generator": lambda _: Dataset.from_generator(
        lambda n: ((i, [b"a"] * i) for i in range(n)), (tf.int32, tf.string), args=[5]
    ).repeat(2),
    "python": lambda _: NUMBERS.map(
        lambda x: (
            tf.py_function(tf.square, [x], tf.int64),
            tf.numpy_function(np.arange, [x], tf.int64),
        )
    ),
}


@pytest.mark.parametrize("name", DATASETS)
def test_the_elements_are_tensorflows(name, tmp_path):
    dataset = DATASETS[name](tmp_path)
    expected = outcome(plain(dataset))
    assert expected[0] or "misfit" in name
    assert_same(from_tensorflow(dataset), expected)


@pytest.mark.parametrize("seed", range(30))
def test_csv_files(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    width, quotes = rng.choice([1, 2, 3]), rng.random() < 0.8
    cells = [b"1", b"-2", b"x", b"NA", b"", b'"4"', b'"a,""b""\n"'][: 7 if quotes else 5]
    lines = (b",".join(rng.choices(cells, k=width + (rng.random() < 0.1))) for _ in range(40))
    text = b"".join(line + rng.choice([b"\n", b"\r\n", b"\r"]) for line in lines)
    choice = rng.choice([{}, {}, {"select_cols": [width - 1]}, {"exclude_cols": [0]}][: 2 + width])
    count = 1 if "select_cols" in choice else width - len(choice)
    defaults = [rng.choice([tf.int32, 7.5, "none", tf.string]) for _ in range(count)]
    path = written(tmp_path / "rows", text[: len(text) - seed % 2])
    options = {"header": seed % 3 == 0, "use_quote_delim": quotes, "na_value": "NA"} | choice
    dataset = experimental.CsvDataset([path] * 2, defaults, **options)
    monkeypatch.setattr(streams, "BLOCK_SIZE", rng.choice([1, 7, 1000]))
    for each in dataset, dataset.ignore_errors():
        assert_same(from_tensorflow(each), each)


def test_with_no_seed_each_pass_draws_anew():
    pipeline = from_tensorflow(Dataset.random().take(4))
    assert list(pipeline) != list(pipeline)


def test_a_bad_csv_record_is_named(tmp_path):
    path = written(tmp_path / "rows.csv", b"a,b\n1,2\n3\n")
    with pytest.raises(headrace.InvalidArgumentError, match=r"rows.csv: .*record 3 has 1"):
        list(from_tensorflow(experimental.CsvDataset(path, [0, 0], header=True)))


def test_a_query_reaches_no_other_file(tmp_path):
    database(tmp_path)
    for query in f"ATTACH '{tmp_path}/new' AS n", f"VACUUM INTO '{tmp_path}/new'":
        dataset = experimental.SqlDataset("sqlite", str(tmp_path / "db"), query, (tf.int32,))
        with pytest.raises(headrace.FailedPreconditionError):
            list(from_tensorflow(dataset))
    assert not (tmp_path / "new").exists()


def test_a_snapshot_fixes_what_is_left_to_chance(tmp_path):
    dataset = NUMBERS.map(lambda x: (x, tf.random.uniform([]))).snapshot(str(tmp_path))
    pipeline = from_tensorflow(dataset)
    assert_same(pipeline, dataset)
    assert_same(pipeline, dataset)


def test_a_snapshot_is_not_written(tmp_path):
    assert [*from_tensorflow(NUMBERS.snapshot(str(tmp_path)))] == [*range(23)]
    assert not [*tmp_path.iterdir()]


def test_python_stays_live_and_cannot_be_saved(tmp_path):
    def generate():
        yield from values
        raise ValueError("the user's own")

    values = [1]
    pipeline = from_tensorflow(Dataset.from_generator(generate, tf.int32))
    values += [2, 3]
    assert [*itertools.islice(pipeline, 3)] == [1, 2, 3]
    with pytest.raises(headrace.InvalidArgumentError, match="the user's own"):
        list(pipeline)
    with pytest.raises(headrace.UnimplementedError, match="calls Python"):
        pipeline.save(tmp_path / "p")


def test_the_functions_of_a_grouping_see_live_variables():
    modulus, size = tf.Variable(2, dtype=tf.int64), tf.Variable(3, dtype=tf.int64)
    dataset = NUMBERS.group_by_window(
        lambda x: x % modulus, lambda _, xs: xs.batch(99), None, lambda _: size + 0
    )
    pipeline = from_tensorflow(dataset)
    modulus.assign(3)
    size.assign(4)
    assert_same(pipeline, dataset)


def test_long_calls_run_side_by_side_and_keep_their_order(monkeypatch):
    monkeypatch.setattr(overlap, "_LONG_SECONDS", 0)
    monkeypatch.setattr("headrace.runtime.session.usable_cores", lambda: 3)
    submit, helped = overlap._Workers.submit, threading.Event()
    monkeypatch.setattr(overlap._Workers, "submit", lambda *x: helped.set() or submit(*x))
    uneven = Dataset.range(300).map(lambda x: tf.ones([2, x % 9], tf.int64) * (60 // (x % 50)))
    assert_same(from_tensorflow(uneven.ignore_errors()), uneven.ignore_errors())
    assert helped.is_set()


def test_large_batches_are_recycled_only_once_they_are_dropped(monkeypatch):
    monkeypatch.setattr(batching, "LARGE_BYTES", 1)
    dataset = NUMBERS.flat_map(lambda x: Dataset.from_tensors(([x, -x], tf.as_string(x)))).batch(3)
    pipeline = from_tensorflow(dataset)
    kept = [numbers[1:, 0] for numbers, _ in pipeline][::2]
    assert_same(pipeline, dataset)
    assert [x.tolist() for x in kept] == [[1, 2], [7, 8], [13, 14], [19, 20]]
    assert_same(from_tensorflow(ROWS.batch(3)), ROWS.batch(3))


def _generated(dataset):
    elements = list(dataset.as_numpy_iterator())
    return Dataset.from_generator(lambda: elements, output_signature=dataset.element_spec)


def _stored(dataset, folder):
    dataset.save(str(folder))
    return Dataset.load(str(folder))


# Each takes a finite dataset of int64 scalars, a small number and a folder, and gives another.
STAGES = [
    lambda d, n, _: d.map(lambda x: x * n % 17 + 1).batch(n).unbatch(),
    lambda d, n, _: d.map(lambda x: x + n, tf.data.AUTOTUNE).batch(4).rebatch(n, n > 3).unbatch(),
    lambda d, n, _: d.map(lambda x: 60 // (x % 7)).ignore_errors(),
    lambda d, n, _: d.filter(lambda x: x % 5 != n),
    lambda d, n, _: d.take_while(lambda x: x != 9 * n),
    lambda d, n, _: d.shuffle(3 * n, n, n > 2),
    lambda d, n, _: d.repeat(2).take(9 * n).skip(n),
    lambda d, n, _: d.shard(2, n % 2).concatenate(Dataset.counter(n).take(9)),
    lambda d, n, _: d.cache().prefetch(n),
    lambda d, n, _: d.unique(),
    lambda d, n, _: d.enumerate(n).map(tf.add),
    lambda d, n, _: Dataset.zip(d, Dataset.random(n)).map(lambda x, y: x + y % 9),
    lambda d, n, _: d.scan(np.int64(n), lambda total, x: (total + x, total % 31)),
    lambda d, n, _: d.window(n, 2, 1 + n % 2).flat_map(lambda window: window.take(2)),
    lambda d, n, _: d.interleave(lambda x: Dataset.range(x, x + x % 3), n, 2),
    lambda d, n, _: d.group_by_window(
        lambda x: x % 3, lambda key, xs: xs.map(lambda x: x + key), n
    ),
    lambda d, n, _: d.apply(experimental.group_by_reducer(lambda x: x % (3 * n), SUMS)),
    lambda d, n, _: Dataset.sample_from_datasets([d, Dataset.range(n)], [0.7, 0.3], n, n > 3),
    lambda d, n, _: Dataset.choose_from_datasets(
        [d, NUMBERS], Dataset.range(2).repeat(9 * n), n > 2
    ),
    lambda d, n, _: d.rejection_resample(lambda x: x % 2, [0.3, 0.7], [0.5, 0.5], n).map(
        lambda _, x: x
    ),
    lambda d, n, _: _rows(d).padded_batch(n, padding_values=np.int64(9)).unbatch().unbatch(),
    lambda d, n, _: _rows(d).bucket_by_sequence_length(tf.size, [2], [n, 2]).unbatch().unbatch(),
    lambda d, n, _: _rows(d).ragged_batch(n).map(lambda x: x.flat_values).unbatch(),
    lambda d, n, _: (
        _rows(d).sparse_batch(n, [3]).map(lambda x: x.values + x.indices[:, 0]).unbatch()
    ),
    lambda d, n, folder: d.snapshot(str(folder)),
]
SOURCES = [lambda d, _: d, lambda d, _: _generated(d), _stored]


def _rows(dataset):
    return dataset.map(lambda x: tf.range(x, x + x % 4))


@pytest.mark.parametrize("seed", range(len(STAGES)))
def test_random_chains(seed, tmp_path):
    def chain(folder):
        rng = random.Random(seed)
        dataset = rng.choice(SOURCES)(Dataset.range(rng.randrange(20, 50)), folder / "source")
        stages = [STAGES[0], *rng.sample([STAGES[seed], *rng.choices(STAGES, k=3)], 4)]
        for number, stage in enumerate(stages):
            dataset = stage(dataset, rng.randint(1, 5), folder / str(number))
        return dataset

    expected = outcome(plain(chain(tmp_path / "theirs")))
    assert_same(from_tensorflow(chain(tmp_path / "ours")), expected)
    assert_same(plain(vectorize(chain(tmp_path / "vectorised"))), expected)
