"""A model reads only its own folder, and what the caller allows."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from saved_models import save

import headrace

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
