"""What the op cases do not show: growth, threads, the cache, and the limits on files."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from op_cases import strings

import headrace
from headrace.ir.builder import Builder
from headrace.mapping import mapped_file
from headrace.ops.tables import building, layout

NUMBERS, WORDS = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None], tf.string)


class Store(tf.Module):
    def __init__(self):
        self.names = tf.lookup.experimental.MutableHashTable(tf.int64, tf.string, "?")

    @tf.function(input_signature=[NUMBERS, WORDS])
    def insert(self, keys, values):
        before = self.names.lookup(keys)
        self.names.insert(keys, values)
        return {"before": before, "after": self.names.lookup(keys)}

    @tf.function(input_signature=[NUMBERS])
    def remove(self, keys):
        self.names.remove(keys)
        return {"size": self.names.size()}

    @tf.function(input_signature=[NUMBERS])
    def find(self, keys):
        return {"found": self.names.lookup(keys), "size": self.names.size()}

    @tf.function(input_signature=[NUMBERS], autograph=False)
    def spell(self, keys):
        def step(i, text):
            name = tf.cond(keys[i] > 0, lambda: self.names.lookup(keys[i]), lambda: "")
            return i + 1, text + tf.reshape(name, [])

        return {"text": tf.while_loop(lambda i, _: i < tf.size(keys), step, (0, ""))[1]}

    @tf.function(input_signature=[NUMBERS], autograph=False)
    def tally(self, keys):
        def step(i):
            self.names.insert(keys[i], self.names.lookup(keys[i]) + "|")
            return [i + 1]

        return {"count": tf.while_loop(lambda i: i < tf.size(keys), step, [0])[0]}


@pytest.fixture(scope="module")
def saved_store(tmp_path_factory):
    store, folder = Store(), tmp_path_factory.mktemp("store")
    names = "insert", "remove", "find", "spell", "tally"
    tf.saved_model.save(store, str(folder), {name: getattr(store, name) for name in names})
    return folder


def words_of(model):
    [table] = model._session.resources.values()
    return table.words.content


def found(model, keys):
    return model.signatures["find"](keys=np.int64(keys))["found"].tolist()


@pytest.mark.parametrize("guard", ["", "after"])
def test_a_table_follows_a_dict_and_its_lookup_is_not_compiled_again(
    saved_store, guard, monkeypatch
):
    monkeypatch.setenv("HEADRACE_GUARD", guard) if guard else None
    model, rng, known = headrace.load(saved_store), np.random.default_rng(0), {}
    calls = model.signatures
    for turn in range(150):
        keys, removed = rng.integers(-9, 9 + 10 * turn, (2, 70)) << 40
        values = strings([rng.bytes(rng.integers(30)) for _ in keys])
        got = calls["insert"](keys=keys, values=values)
        assert got["before"].tolist() == [known.get(key, b"?") for key in keys]
        known.update(zip(keys, values))
        assert got["after"].tolist() == [known[key] for key in keys]
        known = {key: value for key, value in known.items() if key not in removed}
        assert calls["remove"](keys=removed)["size"] == len(known)
        got = calls["find"](keys=keys)
        assert got["found"].tolist() == [known.get(key, b"?") for key in keys]
        assert got["size"] == len(known)
    assert len(calls["find"].compilations) == 1
    assert not calls["find"]._log.on_host


def test_a_loop_sees_its_own_inserts(saved_store):
    model = headrace.load(saved_store)
    model.signatures["tally"](keys=np.int64([1, 2, 1, 1]))
    assert found(model, [1, 2, 3]) == [b"?|||", b"?|", b"?"]
    assert model.signatures["spell"](keys=np.int64([2, 0, 3, 1]))["text"] == b"?|??|||"
    assert not model.signatures["spell"]._log.on_host


def test_inserts_are_in_place_and_churn_takes_no_more_memory(saved_store):
    model, moves, table = headrace.load(saved_store), 0, None
    insert, remove = model.signatures["insert"], model.signatures["remove"]
    insert(keys=-np.arange(1, 2000), values=strings(["kept"] * 1999))
    for key in range(1000):
        insert(keys=np.int64([key]), values=strings(["long" * 50]))
        assert found(model, [key]) == [b"long" * 50]
        remove(keys=np.int64([key]))
        moves, table = moves + (words_of(model) is not table), words_of(model)
    assert moves < 20
    assert len(table) < 30_000


def test_no_program_may_change_a_value_in_place():
    b = Builder(eager=True)
    with pytest.raises(headrace.InternalError, match="would change a value"):
        b.routine(layout.update, *[b.const(0)] * 6)


def test_threads_lose_no_entries(saved_store):
    model = headrace.load(saved_store)

    def churn(thread):
        for keys in np.arange(thread * 2000, (thread + 1) * 2000).reshape(-1, 20):
            names = [b"%d" % key for key in keys]
            model.signatures["insert"](keys=keys, values=strings(names))
            model.signatures["remove"](keys=keys[::2])
            assert found(model, keys[1::2]) == names[1::2]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    assert found(model, range(8000)) == [b"%d" % i if i % 2 else b"?" for i in range(8000)]


def test_a_pickled_copy_has_a_table_of_its_own(saved_store):
    model = headrace.load(saved_store)
    model.signatures["insert"](keys=np.int64([1]), values=strings(["one"]))
    copy = pickle.loads(pickle.dumps(model))
    copy.signatures["insert"](keys=np.int64([2]), values=strings(["two"]))
    assert (found(model, [1, 2]), found(copy, [1, 2])) == ([b"one", b"?"], [b"one", b"two"])


@pytest.mark.parametrize("shift", [0, 20, 32, 51])
def test_patterns_in_keys_make_no_long_runs_and_each_table_has_its_seed(
    saved_store, shift, monkeypatch
):
    monkeypatch.setattr(building.os, "urandom", np.random.default_rng(shift).bytes)
    taken = []
    for model in headrace.load(saved_store), headrace.load(saved_store):
        model.signatures["insert"](keys=np.arange(4096) << shift, values=strings([""] * 4096))
        table = words_of(model)
        taken.append(table[layout.HEADER :][: 1 << table[layout.BUCKET_BITS]] != 0)
        assert np.diff(np.flatnonzero(~taken[-1])).max() < 40
    assert (taken[0] != taken[1]).mean() > 0.25


def test_a_vocabulary_is_mapped_from_the_cache_until_its_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "cache"))
    (words := tmp_path / "words.txt").write_bytes(b"".join(b"w%d\n" % i for i in range(5000)))
    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1), -1
    )
    serve = tf.function(lambda x: {"ids": module.table.lookup(x)}, input_signature=[WORDS])
    tf.saved_model.save(module, str(folder := tmp_path / "model"), serve)

    def ids():
        model = headrace.load(folder)
        assert mapped_file(words_of(model)).is_on_disk
        return model(x=strings(["w1", "w4999", "v1"]))["ids"].tolist()

    assert ids() == [1, 4999, -1]
    with monkeypatch.context() as patch:
        patch.delattr(building, "built")
        assert ids() == [1, 4999, -1]
    (folder / "assets/words.txt").write_bytes(words.read_bytes().replace(b"w1\n", b"v1\n"))
    assert ids() == [-1, 4999, 1]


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
