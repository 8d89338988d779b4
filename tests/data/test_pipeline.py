"""Pipelines that headrace runs."""

import collections
import gzip
import itertools
import json
import subprocess
import sys
import threading
import tracemalloc
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from pipelines import assert_same, plain

import headrace
from headrace.data import from_tensorflow, load

Dataset = tf.data.Dataset
Pair = collections.namedtuple("Pair", "left right")
NUMBERS = Dataset.range(23)
ROWS = NUMBERS.map(lambda x: tf.range(x % 4))
FAULTY = NUMBERS.map(lambda x: 60 // (x % 7 - 3))
LINES = Dataset.from_tensor_slices(["a b", "", "c", "d e f", "g\0"])


def count_to(x):
    return Dataset.range(10 * x, 10 * x + x % 5)


def peak_memory(pipeline):
    tracemalloc.start()
    try:
        collections.deque(pipeline, maxlen=0)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


STAGES = {
    "tensors": lambda: Dataset.from_tensors({"b": [1.0, 2.0], "a": ("x", 3)}),
    "slices": lambda: Dataset.from_tensor_slices(Pair(np.eye(3), ["a", "b", ""])),
    "list": lambda: tf.data.experimental.from_list([(1, "a"), (2, "b")]),
    "range": lambda: Dataset.range(9, -9, -4, output_type=tf.float32),
    "empty": lambda: Dataset.range(0).repeat().shuffle(3).batch(2),
    "filter": lambda: NUMBERS.filter(lambda x: x % 3 > 0).batch(4, drop_remainder=True),
    "take while": lambda: NUMBERS.take_while(lambda x: x % 7 < 6).batch(4),
    "padded": lambda: Dataset.zip(ROWS, NUMBERS).padded_batch(5, ([4], []), np.int64(-1)),
    "padded tokens": lambda: LINES.map(lambda s: (tf.strings.split(s), s)).padded_batch(3),
    "padded too little": lambda: ROWS.padded_batch(2, [2]),
    "uneven batch": lambda: ROWS.batch(2),
    "unbatch": lambda: ROWS.unbatch().batch(5, num_parallel_calls=2),
    "map of batches": lambda: NUMBERS.batch(4).map(tf.reduce_sum, 2).batch(4),
    "map of uneven rows": lambda: ROWS.map(tf.reduce_sum).batch(8),
    "fused": lambda: NUMBERS.apply(tf.data.experimental.map_and_batch(tf.square, 4)),
    "shuffle": lambda: NUMBERS.shuffle(5, seed=1).repeat(2).batch(4),
    "shuffle once": lambda: Dataset.range(2000).shuffle(700, 2, False).repeat(2).batch(300),
    "shuffle uneven": lambda: ROWS.shuffle(50, seed=3),
    "repeat": lambda: NUMBERS.take(3).repeat().skip(4).take(10).batch(4),
    "all and none": lambda: NUMBERS.take(-1).concatenate(NUMBERS.skip(-1)).batch(9),
    "zip": lambda: Dataset.zip(NUMBERS.batch(5), Dataset.counter(), LINES).enumerate(3),
    "flat map": lambda: NUMBERS.flat_map(count_to).batch(7),
    "interleave": lambda: NUMBERS.interleave(count_to, 3, 2).map(tf.square).batch(7),
    "parallel interleave": lambda: NUMBERS.interleave(count_to, 4, num_parallel_calls=2).batch(5),
    "shard": lambda: NUMBERS.shard(3, 2).batch(3).prefetch(2),
    "cache": lambda: NUMBERS.map(tf.square).cache().repeat(2).batch(6),
    "window": lambda: NUMBERS.window(3, 4, 2).flat_map(lambda window: window.batch(3)),
    "scan": lambda: NUMBERS.scan(np.int64(0), lambda total, x: (total + x, total)).batch(9),
    "error": lambda: FAULTY.batch(2),
    "error after the end": lambda: FAULTY.take(3).batch(8),
    "error in a dropped batch": lambda: FAULTY.take(4).batch(8, drop_remainder=True),
    "ignored errors": lambda: Dataset.zip(FAULTY, NUMBERS).ignore_errors().batch(8),
    "errors in a shuffle": lambda: FAULTY.shuffle(2, seed=1).ignore_errors().batch(8),
    "wrong cardinality": lambda: NUMBERS.apply(tf.data.experimental.assert_cardinality(9)).batch(4),
}


@pytest.mark.parametrize("name", STAGES)
def test_gives_what_tensorflow_gives(name):
    dataset = STAGES[name]()
    pipeline = from_tensorflow(dataset)
    for _ in range(2):  # a shuffle's second pass is another
        assert_same(pipeline, dataset)
    assert pipeline._dataset.cardinality == dataset.cardinality()


def test_gives_sparse_and_ragged_elements():
    def both(x):
        return {
            "ragged": tf.ragged.range([x, 1]),
            "sparse": tf.sparse.from_dense([x, 0]),
            "no": None,
        }

    dataset = Dataset.range(3).map(both).batch(3)
    (got,), (expected,) = from_tensorflow(dataset), plain(dataset)
    assert got["no"] is None
    assert isinstance(got["sparse"], headrace.SparseArray)
    np.testing.assert_array_equal(got["sparse"].indices, expected["sparse"].indices)
    np.testing.assert_array_equal(got["ragged"].row_splits, expected["ragged"].row_splits)
    np.testing.assert_array_equal(got["ragged"].values.values, expected["ragged"].flat_values)


def test_a_map_gathers_only_a_few_large_elements():
    large = Dataset.range(64).map(lambda x: tf.fill([1 << 20], x)).batch(1)  # 8 MB each
    pipeline = from_tensorflow(large.map(tf.reduce_max).batch(64))
    assert next(iter(pipeline)).tolist() == list(range(64))
    assert peak_memory(pipeline) < 128 << 20


def test_effects_happen_in_order():
    total = tf.Variable(0, dtype=tf.int64)
    pipeline = from_tensorflow(Dataset.range(5).map(lambda x: total.assign_add(x) + 0).batch(5))
    np.testing.assert_array_equal([*pipeline, *pipeline], [[0, 1, 3, 6, 10], [10, 11, 13, 16, 20]])
    assert total == 20


def test_a_generator_moves_on_in_tensorflow_too():
    def draws(way):
        generator = tf.random.Generator.from_seed(1)
        dataset = Dataset.range(5).map(lambda _: generator.uniform([]))
        return [*way(dataset), *way(dataset), generator.uniform([])]

    np.testing.assert_array_equal(draws(from_tensorflow), draws(plain))


def test_an_endless_pass_sees_a_variable_change():
    level = tf.Variable(0, dtype=tf.int8)
    elements = iter(from_tensorflow(Dataset.counter().map(lambda _: tf.fill([1 << 17], level))))
    assert next(elements)[0] == 0
    level.assign(1)
    assert next(itertools.islice(elements, 10, None))[0] == 1


def test_a_mutable_table_stays_live(tmp_path):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    table.insert(["a"], np.int64([1]))
    words = Dataset.from_tensor_slices(["a", "b", "c"])
    reading = from_tensorflow(words.map(table.lookup).batch(3))
    table.insert(["b"], np.int64([2]))
    np.testing.assert_array_equal(list(reading), [[1, 2, -1]])

    def insert(word):
        table.insert(word, np.int64(3))
        return word

    assert list(from_tensorflow(words.skip(2).map(insert))) == [b"c"]
    reading.save(tmp_path / "saved")
    np.testing.assert_array_equal([*reading, *load(tmp_path / "saved")], [[1, 2, 3]] * 2)


def test_elements_belong_to_the_caller():
    source = Dataset.from_tensor_slices(np.arange(4)).map(lambda x: (x + 1,) * 2).cache()
    pipeline = from_tensorflow(source.batch(4))
    for _ in range(3):
        ((first, second),) = pipeline
        first[:] = 0
        assert second.tolist() == [1, 2, 3, 4]
        second[:] = 0


def test_an_abandoned_pass_stops_its_thread():
    before = set(threading.enumerate())
    endless_search = Dataset.range(1 << 62).filter(lambda x: x < 1 << 16).batch(1 << 15)
    elements = iter(from_tensorflow(endless_search))
    assert next(elements)[0] == 0
    [producer] = set(threading.enumerate()) - before
    del elements
    assert not producer.is_alive()


def write_records(path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return str(path)


RECORDS = [b"", b"a\0", *(bytes([n]) * n * 997 for n in range(40)), b"z" * 700_000]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_reads_records(tmp_path, compression):
    files = [write_records(tmp_path / f"{n}", RECORDS[:n], compression) for n in (3, 0, 99)]
    assert (
        list(from_tensorflow(tf.data.TFRecordDataset(files, compression))) == RECORDS[:3] + RECORDS
    )
    mixed = tf.data.TFRecordDataset(files, compression, num_parallel_reads=2).batch(8)
    assert_same(from_tensorflow(mixed), mixed)


@pytest.mark.parametrize(
    "text", [b"", b"\n", b"a\r\n\nb\rc\nlast", b"long" * 99_999 + b"\nx\n\r"], ids=len
)
def test_reads_lines(tmp_path, text):
    (tmp_path / "plain").write_bytes(text)
    (tmp_path / "packed").write_bytes(gzip.compress(text[:3]) + gzip.compress(text[3:]))
    expected = tf.data.TextLineDataset(str(tmp_path / "plain"))
    assert_same(from_tensorflow(expected), expected)
    assert_same(
        from_tensorflow(tf.data.TextLineDataset(str(tmp_path / "packed"), "GZIP")), expected
    )


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize("position", [1, 9, 13, 18])  # length, its checksum, data, their checksum
@pytest.mark.parametrize("damage", [flipped, lambda data, position: data[:position]])
def test_a_damaged_record_is_named(tmp_path, damage, position):
    path = tmp_path / "records"
    write_records(path, [b"0123"] * 3)
    path.write_bytes(damage(path.read_bytes(), 40 + position))
    elements = iter(from_tensorflow(tf.data.TFRecordDataset(str(path))))
    assert list(itertools.islice(elements, 2)) == [b"0123"] * 2
    with pytest.raises(headrace.DataLossError, match=r"records: the record at offset 40 "):
        next(elements)


def test_bad_files(tmp_path):
    path = tmp_path / "packed"
    write_records(path, RECORDS, "GZIP")
    with pytest.raises(headrace.DataLossError, match="looks compressed"):
        list(from_tensorflow(tf.data.TFRecordDataset(str(path))))
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(headrace.DataLossError, match=r"packed: .* offset \d+: it is cut short"):
        list(from_tensorflow(tf.data.TFRecordDataset(str(path), "GZIP")))
    with pytest.raises(headrace.NotFoundError, match="absent"):
        list(from_tensorflow(tf.data.TFRecordDataset(str(tmp_path / "absent"))))


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_memory_stays_flat(tmp_path, compression):
    path = write_records(tmp_path / "40 MB", [b"x" * 4000] * 10_000, compression)
    records = tf.data.TFRecordDataset(path, compression).shuffle(100, seed=1)
    pipeline = from_tensorflow(records.map(tf.strings.length).batch(50))
    assert sum(map(len, pipeline)) == 10_000
    assert peak_memory(pipeline) < 10 << 20


def test_a_saved_pipeline_runs_without_tensorflow(tmp_path):
    (tmp_path / "text").write_text("a b\nb c a\nc\n")
    scale = tf.Variable(1)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), 0)
    lines = tf.data.TextLineDataset(str(tmp_path / "text"))
    dataset = lines.map(lambda line: {"ids": table.lookup(tf.strings.split(line)) * scale})
    pipeline = from_tensorflow(dataset.padded_batch(2))
    scale.assign(3)
    pipeline.save(tmp_path / "saved")
    script = """if True:
        import sys, headrace
        sys.modules["tensorflow"] = None
        pipeline = headrace.data.load("saved", allow_files=["text"])
        print([batch["ids"].tolist() for batch in pipeline])
    """
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert json.loads(printed) == [[[3, 6, 0], [6, 0, 3]], [[0]]]
    with pytest.raises(headrace.PermissionDeniedError, match="allow_files"):
        list(load(tmp_path / "saved"))


def test_saving_and_loading_refuse_other_files(tmp_path):
    path, pipeline = tmp_path / "file", from_tensorflow(plain(Dataset.range(2)))
    with pytest.raises(headrace.NotFoundError):
        load(path)
    path.write_text("precious")
    with pytest.raises(headrace.AlreadyExistsError):
        pipeline.save(path)
    with pytest.raises(headrace.DataLossError):
        load(path)
    assert path.read_text() == "precious"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("headrace_pipeline.json", '{"version": 2}')
    with pytest.raises(headrace.UnimplementedError, match="version 2"):
        load(path)
    pipeline.save(path)
    assert list(load(path)) == [0, 1]
    assert [file.name for file in tmp_path.iterdir()] == ["file"]
