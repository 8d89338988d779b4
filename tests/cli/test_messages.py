"""What a user is told about files that are nearly a model."""

import tarfile
from pathlib import Path

import pytest
import tensorflow as tf

import headrace


@pytest.mark.parametrize("name", ["ckpt", "ckpt/c-1", "ckpt/c-1.index"])
def test_a_tf2_checkpoint(cli, name):
    tf.train.Checkpoint(x=tf.Variable(1)).save("ckpt/c")
    advice = cli("show", name, status=1).err
    assert "tf.saved_model.save" in advice
    assert ".meta" not in advice


def test_the_checkpoint_of_a_saved_model(cli, digits):
    error = cli("show", digits / "model/variables/variables.index", status=1).err
    assert f"Pass the SavedModel's folder, {digits / 'model'}." in error


@pytest.mark.parametrize("kind", ["xz", "bz2"])
def test_compressed_archives(digits, tmp_path, kind):
    with tarfile.open(path := tmp_path / f"m.tar.{kind}", f"w:{kind}") as archive:
        archive.add(digits / "model", "model")
    assert list(headrace.load(path).signatures) == ["serving_default"]
    content = path.read_bytes()
    for damaged in content[:-99], content[:999] + bytes(9) + content[1008:]:
        path.write_bytes(damaged)
        with pytest.raises(headrace.DataLossError):
            headrace.load(path)


def test_optimize_reads_what_it_is_allowed_to(cli, digits):
    Path("m").mkdir()
    for name in "saved_model.pb", "variables":
        Path("m", name).symlink_to(digits / "model" / name)
    assert "--allow-files" in cli("optimize", "m", "-o", "out", status=1).err
    cli("optimize", "m", "-o", "out", "--allow-files", digits)
    assert cli("verify", "out", "--json").json["agrees"]


def test_names_lack_the_calls_around_every_node(cli, saved):
    assert "PartitionedCall/" not in cli("explain", saved, "--html", "page.html").out
    assert '"name": "StatefulPartitionedCall/' not in Path("page.html").read_text().replace(
        '":"', '": "'
    )


def test_a_wrong_keyword_is_the_callers_error(digits):
    with pytest.raises(TypeError, match="cache"):
        headrace.load(digits / "model", cache=False)
