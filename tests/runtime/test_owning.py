"""A loaded model owns what it loaded, whatever becomes of its files."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import headrace
from headrace.artifact.cache.folder import configured_folder
from headrace.formats.saved_model import model_file
from headrace.mapping import mapped_file

v1 = tf.compat.v1
ROWS = 2000  # enough for the weights to get a copy in the cache


def export(folder, words, scale):
    """Its weights, its graph and its vocabulary each bear on the answer."""
    (vocabulary := folder / "words.txt").write_text("\n".join(words))
    module = tf.Module()
    module.asset = tf.saved_model.Asset(str(vocabulary))
    initializer = tf.lookup.TextFileInitializer(module.asset, tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(initializer, -1)
    module.rows = tf.Variable(scale * np.arange(ROWS * 64, dtype="f").reshape(ROWS, 64))
    module.w = tf.Variable(scale * np.eye(64, dtype="f"))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "x")], autograph=False)
    def serve(x):
        rows = tf.gather(module.rows, module.table.lookup(x) + ROWS - 2)
        lines = tf.data.TextLineDataset(module.asset).reduce("", tf.add)
        return {
            "y": (rows @ module.w)[:, 0] + scale,
            "text": tf.io.read_file(module.asset) + lines,
        }

    tf.saved_model.save(module, str(folder / "model"), serve)
    (folder / "model/assets.extra").mkdir()
    (folder / "model/assets.extra/note").write_text(words[0])
    return folder / "model"


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    old = export(tmp_path_factory.mktemp("old"), ["cat", "dog"], 1)
    return old, export(tmp_path_factory.mktemp("new"), ["dog", "cat"], 3)


@pytest.fixture
def live(versions, tmp_path):
    return shutil.copytree(versions[0], tmp_path / "live")


def assert_is_the_old_model(model, count=1):
    answer = model(x=["cat"] * count)
    assert np.array(answer["y"]).tolist() == [(ROWS - 2) * 64 + 1] * count
    assert answer["text"] == b"cat\ndogcatdog"


def spoil(how, folder, new):
    if how == "copied over":
        shutil.copytree(new, folder, dirs_exist_ok=True)
    elif how == "deleted":
        shutil.rmtree(folder)
    else:
        for file in filter(Path.is_file, folder.rglob("*")):
            os.truncate(file, 0)


SPOILED = pytest.mark.parametrize("how", ["copied over", "truncated", "deleted"])


@SPOILED
@pytest.mark.parametrize("cache", ["cold", "warm", "off", "too small"])
def test_calls_compiles_and_saves(live, versions, tmp_path, monkeypatch, how, cache):
    if cache == "warm":
        assert_is_the_old_model(headrace.load(live))
    elif cache == "off":
        monkeypatch.setenv("HEADRACE_CACHE", "off")
    elif cache == "too small":
        monkeypatch.setenv("HEADRACE_CACHE_SIZE", "400K")
    model = headrace.load(live)
    spoil(how, live, versions[1])
    assert_is_the_old_model(model)
    if folder := configured_folder():
        assert sum(each.size for each in folder.usage()) <= folder.limit
        folder.clear()
    assert_is_the_old_model(model, count=3)
    model.save(tmp_path / "saved")
    assert_is_the_old_model(headrace.load(tmp_path / "saved", backend="reference"))
    for name in "saved_model.pb", "assets.extra/note":
        assert (tmp_path / "saved" / name).read_bytes() == (versions[0] / name).read_bytes()


def test_large_weights_lie_in_the_cache_where_processes_share_them(live):
    for _ in "cold", "warm":
        variables = headrace.load(live)._session.variables.values()
        [rows] = (each.content for each in variables if each.content.shape == (ROWS, 64))
        assert mapped_file(rows).is_on_disk
        assert not rows.flags.writeable


def test_an_archive(versions, tmp_path):
    archive = Path(shutil.make_archive(tmp_path / "model", "gztar", versions[0]))
    model = headrace.load(archive)
    pickled = pickle.dumps(model)
    assert_is_the_old_model(pickle.loads(pickled))
    shutil.make_archive(tmp_path / "model", "gztar", versions[1])
    spoil("truncated", model._session.settings.origin.unpacked, None)  # as a cleaner of /tmp might
    assert_is_the_old_model(model)
    with pytest.raises(headrace.FailedPreconditionError, match="has changed"):
        pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("gone", ["saved_model.pb", "assets", "assets/words.txt", "variables"])
def test_a_pickle_refuses_a_model_that_has_lost_a_part(live, gone):
    model = headrace.load(live)
    (live / gone).rename(live / "elsewhere")
    with pytest.raises(headrace.FailedPreconditionError, match="has changed"):
        pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("part", ["saved_model.pb", "assets/words.txt"])
def test_a_pickle_refuses_what_changed_before_it_was_made(live, versions, part):
    model = headrace.load(live)
    shutil.copyfile(versions[1] / part, live / part)
    with pytest.raises(headrace.FailedPreconditionError, match="has changed"):
        pickle.loads(pickle.dumps(model))


def test_a_pickle_brings_its_own_weights(live, versions):
    model = headrace.load(live)
    spoil("copied over", live / "variables", versions[1] / "variables")
    assert_is_the_old_model(pickle.loads(pickle.dumps(model)))
    model.save(live)
    assert_is_the_old_model(pickle.loads(pickle.dumps(model)))


@pytest.mark.parametrize("cache", ["on", "off"])
def test_a_model_that_is_replaced_while_it_loads_is_not_mixed(live, versions, monkeypatch, cache):
    def decode_slowly(*arguments, decode=model_file.decode_model, **options):
        spoil("copied over", live, versions[1])
        return decode(*arguments, **options)

    if cache == "off":
        monkeypatch.setenv("HEADRACE_CACHE", "off")
    monkeypatch.setattr(model_file, "decode_model", decode_slowly)
    with pytest.raises(headrace.FailedPreconditionError, match="while it was being loaded"):
        headrace.load(live)


def write_tf1(folder, value, version=2):
    """A checkpoint with its .meta file, and the same graph frozen."""
    folder.mkdir(exist_ok=True)
    with tf.Graph().as_default() as graph, v1.Session() as session:
        rows = v1.Variable(tf.fill([ROWS, 64], value), name="rows")
        tf.gather(rows, v1.placeholder(tf.int32, [], "x"), name="y")
        session.run(rows.initializer)
        v1.train.Saver(write_version=version).save(session, str(folder / "model"))
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
    frozen.node[0].attr["value"].tensor.tensor_content = np.full((ROWS, 64), value, "f").tobytes()
    (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
    return folder


@SPOILED
@pytest.mark.parametrize(("name", "version"), [("model", 1), ("model", 2), ("frozen.pb", 2)])
def test_tf1_files(tmp_path, how, name, version):
    live, new = (
        write_tf1(tmp_path / "live", 1.0, version),
        write_tf1(tmp_path / "new", 3.0, version),
    )
    models = [headrace.load(live / name) for _ in ("cold", "warm")]
    spoil(how, live, new)
    for model in models:
        assert model.run(["y"], {"x": ROWS - 1})[0].tolist() == [1] * 64


def test_a_caller_s_own_restore_reads_the_disk_and_then_owns_that(tmp_path):
    model = headrace.load(write_tf1(tmp_path / "live", 1.0) / "model.meta")
    write_tf1(tmp_path / "live", 3.0)
    model.run([], {"save/Const": str(tmp_path / "live/model")}, ["save/restore_all"])
    spoil("truncated", tmp_path / "live", None)
    assert model.run(["y"], {"x": ROWS - 1})[0].tolist() == [3] * 64


def test_a_file_among_the_assets_that_cannot_be_read_only_stops_a_save(live, tmp_path):
    os.mkfifo(live / "assets/pipe")
    model = headrace.load(live)
    assert_is_the_old_model(model)
    with pytest.raises(headrace.PermissionDeniedError, match="pipe"):
        model.save(tmp_path / "saved")
