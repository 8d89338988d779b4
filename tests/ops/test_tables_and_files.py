"""What a comparison with TensorFlow does not show: threads, ownership and the limits on files."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import headrace
from headrace import dtypes
from headrace.ops.tables.storage import MutableTable, StaticTable

MISSING = np.array(-1)


@pytest.mark.parametrize(
    "table", [StaticTable(dtypes.INT64, dtypes.INT64), MutableTable(dtypes.INT64, dtypes.INT64, ())]
)
def test_a_table_shares_no_memory_with_its_callers(table):
    keys, values = np.arange(100), np.arange(100) * 2
    table.load(keys, values)
    for array in (keys, values, table.find(keys, MISSING), *table.export()):
        array[:] = 7
    np.testing.assert_array_equal(table.find(np.arange(100), MISSING), np.arange(100) * 2)


def test_threads_lose_no_entries():
    table = MutableTable(dtypes.INT64, dtypes.INT64, ())

    def churn(thread):
        for keys in np.arange(thread * 4000, (thread + 1) * 4000).reshape(-1, 20):
            table.insert(keys, -keys)
            table.remove(keys[::2])
            np.testing.assert_array_equal(table.find(keys[1::2], MISSING), -keys[1::2])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    keys, values = table.export()
    assert sorted(keys) == list(range(1, 16000, 2))
    np.testing.assert_array_equal(values, -keys)


@pytest.mark.parametrize("op", ["ReadFile", "InitializeTableFromTextFileV2"])
def test_a_file_outside_the_model_needs_permission(op, tmp_path):
    words, model = tmp_path / "words.txt", tmp_path / "model" / "graph.pb"
    words.write_bytes(b"a\nb\n")
    with tf.Graph().as_default() as graph:
        if op == "ReadFile":
            tf.strings.length(tf.io.read_file(str(words)), name="size")
        else:
            table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64)
            fill = tf.raw_ops.InitializeTableFromTextFileV2(
                table_handle=table, filename=str(words), key_index=-2, value_index=-1
            )
            with tf.control_dependencies([fill]):
                tf.raw_ops.LookupTableSizeV2(table_handle=table, name="size")
    model.parent.mkdir()
    model.write_bytes(graph.as_graph_def().SerializeToString())

    with pytest.raises(headrace.PermissionDeniedError, match="allow_files"):
        headrace.load(model, backend="reference").run(["size:0"], {})
    allowed = headrace.load(model, backend="reference", allow_files=[words])
    assert allowed.run(["size:0"], {}) == [4 if op == "ReadFile" else 2]


def test_the_first_dense_table_runs(tmp_path):
    """Old graphs hold it, but TensorFlow's kernel now asks for an input that it lacks."""
    raw, keys = tf.raw_ops, np.array([3, 5], np.int64)
    with tf.Graph().as_default() as graph:
        table = raw.MutableDenseHashTable(empty_key=np.int64(-1), value_dtype=tf.int64)
        insert = raw.LookupTableInsert(table_handle=table, keys=keys, values=keys * 10)
        with tf.control_dependencies([insert]):
            raw.LookupTableFind(
                table_handle=table, keys=keys + 2, default_value=np.int64(0), name="found"
            )
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    (found,) = headrace.load(tmp_path / "graph.pb", backend="reference").run(["found:0"], {})
    assert found.tolist() == [50, 0]
