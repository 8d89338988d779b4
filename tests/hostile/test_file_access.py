"""A model reads only its own folder, and what the caller allows."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from saved_models import save

import headrace
from headrace.cli import main
from headrace.formats.filesystem.file_access import require_readable

DIGITS = Path(__file__).parents[2] / "examples/digits/model"


@pytest.fixture
def reader(tmp_path):
    (tmp_path / "private.txt").write_text("private")
    name = {"name": tf.TensorSpec([], tf.string)}
    folder = save(tmp_path / "model", serving_default=(lambda name: tf.io.read_file(name), name))
    (folder / "assets/own.txt").write_text("own")
    (folder / "assets/link.txt").symlink_to(tmp_path / "private.txt")
    (folder / "assets/up").symlink_to(tmp_path)
    return folder


@pytest.mark.parametrize("name", ["../../private.txt", "link.txt", "up/private.txt"])
def test_no_way_leads_out_of_the_folder_unless_allowed(reader, name):
    model, path = headrace.load(reader), f"{reader}/assets/{name}"
    assert model(name=f"{reader}/assets/own.txt")["out"] == b"own"
    with pytest.raises(headrace.PermissionDeniedError, match="allow_files"):
        model(name=path)
    allowed = headrace.load(reader, allow_files=[reader.parent / "private.txt"])
    assert allowed(name=path)["out"] == b"private"


def linked_copy(folder, store):
    shutil.copytree(DIGITS, folder)
    store.mkdir(parents=True)
    for number, file in enumerate([path for path in folder.rglob("*") if path.is_file()]):
        file.symlink_to(file.rename(store / str(number)))
    return folder


def test_a_checkpoint_cannot_be_a_link_to_elsewhere(tmp_path):
    with pytest.raises(headrace.PermissionDeniedError, match="a link to"):
        headrace.load(linked_copy(tmp_path / "model", tmp_path / "elsewhere"))


def test_a_model_in_a_hugging_face_cache_loads(tmp_path):
    repository = tmp_path / "models--someone--digits"
    model = headrace.load(linked_copy(repository / "snapshots/abc123", repository / "blobs"))
    image = np.ones((1, 8, 8), np.float32)
    for key, want in headrace.load(DIGITS)(image=image).items():
        np.testing.assert_array_equal(model(image=image)[key], want)


def with_link(folder, pattern):
    """The example, with one file moved out of it."""
    shutil.copytree(DIGITS, folder / "model")
    [file] = (folder / "model").rglob(pattern)
    file.symlink_to(file.rename(folder / "moved"))
    return folder / "model"


@pytest.mark.parametrize("pattern", ["saved_model.pb", "*.index", "*.data-*"])
def test_a_link_is_refused_by_a_warm_start_and_by_the_optimiser(tmp_path, capsys, pattern):
    model = with_link(tmp_path, pattern)
    headrace.load(model, allow_files=[tmp_path / "moved"])
    with pytest.raises(headrace.PermissionDeniedError, match="a link to"):
        headrace.load(model)
    with pytest.raises(SystemExit, match="1"):
        main(["optimize", str(model), "-o", str(tmp_path / "out")])
    assert "PermissionDeniedError" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_pipe_is_not_waited_for(reader):
    os.mkfifo(pipe := reader / "assets/pipe")
    with pytest.raises(headrace.PermissionDeniedError, match="a pipe"):
        require_readable(os.fsencode(pipe), [reader])
    assert require_readable(os.fsencode(pipe), [reader, pipe]) == pipe


def test_a_pattern_s_own_index_is_looked_at_too(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "private").touch()
    (folder / "c-?????-of-00001.index").symlink_to(tmp_path / "private")
    with pytest.raises(headrace.PermissionDeniedError, match="a link to"):
        require_readable(os.fsencode(folder / "c-?????-of-00001"), [folder])


@pytest.mark.parametrize("name", ["loop", "n" * 5000, "a\0b", ""], ids=lambda name: name[:4])
def test_a_name_that_leads_nowhere(reader, name):
    (reader / "assets/loop").symlink_to("loop")
    with pytest.raises(headrace.Error):
        headrace.load(reader)(name=f"{reader}/assets/{name}")


def table_from(name):
    table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64)
    return tf.raw_ops.InitializeTableFromTextFileV2(
        table_handle=table, filename=name, key_index=-2, value_index=-1
    )


def run_graph(folder, build, name):
    with tf.Graph().as_default() as graph:
        tf.group(build(str(name)), name="run")
    folder.mkdir()
    (folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    headrace.load(folder / "graph.pb").run([], targets=["run"])


READERS = {
    "table": table_from,
    "remapping": lambda name: tf.raw_ops.GenerateVocabRemapping(
        new_vocab_file=name, old_vocab_file=name, new_vocab_offset=0, num_new_vocab=1
    ),
    "restore": lambda name: tf.raw_ops.Restore(file_pattern=name, tensor_name="a", dt=tf.int32),
    "records": lambda name: tf.data.TFRecordDataset(name).ignore_errors().get_single_element(),
    "lines": lambda name: tf.data.TextLineDataset(name).get_single_element(),
}
WRITERS = {
    "file": lambda name: tf.io.write_file(name, "planted"),
    "checkpoint": lambda name: tf.raw_ops.SaveV2(
        prefix=name, tensor_names=["a"], shape_and_slices=[""], tensors=[1]
    ),
    "print": lambda name: tf.print("a", output_stream=f"file://{name}"),
}


@pytest.mark.parametrize("kind", READERS)
def test_every_reader_is_confined(tmp_path, kind):
    (tmp_path / "private.txt").write_text("private")
    with pytest.raises(headrace.PermissionDeniedError, match="outside the model's folder"):
        run_graph(tmp_path / "model", READERS[kind], tmp_path / "private.txt")


@pytest.mark.parametrize("kind", WRITERS)
def test_nothing_is_written_even_in_the_folder(tmp_path, kind):
    with pytest.raises((headrace.PermissionDeniedError, headrace.UnimplementedError)):
        run_graph(tmp_path / "model", WRITERS[kind], tmp_path / "model/planted")
    assert [path.name for path in (tmp_path / "model").iterdir()] == ["graph.pb"]


@pytest.mark.parametrize("kind", READERS)
def test_a_file_url_is_confined_too_and_other_schemes_are_refused(tmp_path, kind):
    (tmp_path / "private.txt").write_text("private")
    with pytest.raises(headrace.PermissionDeniedError, match="outside the model's folder"):
        run_graph(tmp_path / "local", READERS[kind], f"file://{tmp_path}/private.txt")
    with pytest.raises(headrace.UnimplementedError, match="only local files"):
        run_graph(tmp_path / "remote", READERS[kind], "gs://bucket/private.txt")


@pytest.mark.parametrize("start", ["", "file://", "file://localhost"])
def test_reading_a_file_does_not_list_its_folder(reader, monkeypatch, start):
    (reader / "assets/a%20b").write_text("own")
    model = headrace.load(reader)
    model(name=f"{reader}/assets/own.txt")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "glob", lambda *_: pytest.fail("it lists a folder"))
        assert model(name=f"{start}{reader}/assets/a%20b")["out"] == b"own"
