"""No command overwrites its inputs, or harms what else is at its destination."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from kills import contents, states_during
from saved_models import floats, save

import headrace

v1 = tf.compat.v1


@pytest.fixture(scope="module")
def scalers(tmp_path_factory):
    """Two models that differ in graph and in weights. They answer 1 with 2 and with 320."""

    def scaler(scale, offset):
        weight = tf.Variable([scale])
        signature = lambda x: x * weight + offset, {"x": floats(1)}
        return save(tmp_path_factory.mktemp("scaler"), serving_default=signature)

    return scaler(1.0, 1.0), scaler(20.0, 300.0)


@pytest.fixture(
    params=[
        lambda path: path,
        lambda path: path.parent / "elsewhere" / ".." / path.name,
        lambda path: (link := path.with_stem("link")).symlink_to(path) or link,
        lambda path: (link := path.with_stem("link")).hardlink_to(path) or link,
    ],
    ids=["same", "dots", "symbolic", "hard"],
)
def alias(request, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    return request.param


def answer(folder):
    return headrace.load(folder, backend="reference")(x=[1])["out"].item()


def test_an_input_file_is_not_overwritten(cli, scalers, tmp_path, alias):
    np.savez(data := tmp_path / "data.npz", x=np.float32([1]))
    before, out = data.read_bytes(), alias(data)
    for command, *arguments in (
        ["run", "-i", data, "-o"],
        ["run", "-i", f"x={data}", "-o"],
        ["run", "--batch", tmp_path / "d*.npz", "-o"],
        ["explain", "-i", data, "--html"],
    ):
        assert "also an input" in cli(command, scalers[0], *arguments, out, status=2).err
    assert data.read_bytes() == before


def test_standard_input_is_not_overwritten(scalers, tmp_path):
    (data := tmp_path / "data.json").write_text('{"x": [1]}')
    command = [sys.executable, "-m", "headrace", "run", scalers[0], "-i", "-", "-o", data]
    with data.open() as file:
        assert subprocess.run(command, stdin=file, capture_output=True).returncode == 2
    assert data.read_text() == '{"x": [1]}'


def test_a_models_archive_is_not_overwritten(cli, write_graph, tmp_path, alias):
    graph = write_graph(lambda: tf.negative(v1.placeholder(tf.float32, [2], "x"), "y"))
    with zipfile.ZipFile(archive := tmp_path / "model.npz", "w") as file:
        file.write(graph, "graph.pb")
    before, out = archive.read_bytes(), alias(archive)
    for command, *arguments in ["run", "--random", "-o"], ["explain", "--html"], ["optimize", "-o"]:
        assert "would change the model" in cli(command, archive, *arguments, out, status=1).err
    assert archive.read_bytes() == before


@pytest.mark.parametrize("name", ["saved_model.pb", "variables/variables.index", "assets/a.txt"])
def test_no_file_of_a_saved_model_is_overwritten(cli, scalers, tmp_path, name):
    model = shutil.copytree(scalers[0], tmp_path / "model")
    (model / "assets" / "a.txt").write_text("mine")
    (tmp_path / "model.h").symlink_to(model / name)
    before = contents(model)
    assert "would change the model" in cli("explain", model, "--html", model / name, status=1).err
    assert "would change the model" in cli("compile", model, "-o", ".", status=1).err
    assert contents(model) == before


def test_a_file_that_the_model_reads_is_not_overwritten(cli, write_graph, tmp_path):
    (data := tmp_path / "data.json").write_text("mine")
    graph = write_graph(lambda: tf.io.read_file(str(data), "y"))
    assert "also an input" in cli("run", graph, "--outputs", "y", "-o", data, status=1).err
    assert data.read_text() == "mine"


def test_a_result_may_lie_in_the_models_folder(cli, scalers, tmp_path):
    model = shutil.copytree(scalers[0], tmp_path / "model")
    (out := model / "out.json").touch(0o600)
    cli("run", model, "--random", "-o", out)
    assert out.stat().st_mode & 0o777 == 0o600
    assert "out" in out.read_text()


@pytest.mark.parametrize("how", ["save", "optimize"])
def test_a_kill_leaves_the_old_model_or_the_new_one(cli, scalers, tmp_path, how):
    folder = shutil.copytree(scalers[1], tmp_path / "out")
    if how == "save":  # over a model that has no checkpoint
        shutil.rmtree(folder)
        cli("optimize", scalers[1], "-o", folder)
    mine = dict.fromkeys(
        ["NOTES.md", "assets.extra/a", "assets/b", "variables/variables.bak"], b"x"
    )
    for name, content in mine.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    folder.chmod(0o700)
    model = headrace.load(scalers[0])

    def write(path):
        return model.save(path) if how == "save" else cli("optimize", scalers[0], "-o", path)

    states = states_during(lambda: write(folder), folder)
    answers = [answer(state) for state in states]
    assert (answers, {*answers}) == (sorted(answers, reverse=True), {2, 320})
    assert contents(folder).items() > mine.items()
    assert not (folder / "fingerprint.pb").exists()
    assert folder.stat().st_mode & 0o777 == 0o700
    for state, expected in zip(states, answers):
        if (state / "saved_model.pb").is_symlink():
            signature = tf.saved_model.load(str(state)).signatures["serving_default"]
            assert signature(x=tf.ones(1))["out"] == expected
        write(state)
        assert contents(state) == contents(folder)
        assert not any(x.is_symlink() or x.name.startswith(".") for x in state.rglob("*"))


@pytest.mark.parametrize("emit", ["c", "stablehlo"])
def test_a_kill_leaves_the_files_of_one_compilation(cli, scalers, tmp_path, emit):
    if emit == "stablehlo":
        pytest.importorskip("jax")
    cli("compile", scalers[0], "--emit", emit, "-o", folder := tmp_path / "out")
    (folder / "main.c").write_text("mine")
    old = contents(folder)
    states = states_during(lambda: cli("compile", scalers[1], "--emit", emit, "-o", folder), folder)
    new = contents(folder)
    assert (new["main.c"], new.keys(), new != old) == (b"mine", old.keys(), True)
    assert all(contents(state) in (old, new) for state in states)


def test_a_pipeline_keeps_the_mode_of_its_file_and_spares_the_one_it_came_from(tmp_path, alias):
    original = Path(__file__).parents[1] / "released" / "0.1.0" / "rows.pipeline"
    (path := Path(shutil.copy(original, tmp_path))).chmod(0o600)
    headrace.data.load(original).save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(headrace.AlreadyExistsError, match="loaded from"):
        headrace.data.load(path).save(alias(path))


def test_a_folder_of_assets_beside_a_bare_graph_is_the_users(cli, write_graph, tmp_path):
    graph = write_graph(lambda: tf.negative(v1.placeholder(tf.float32, [2], "x"), "y"))
    (tmp_path / "assets").mkdir()
    (out := tmp_path / "assets" / "out.json").write_text("old")
    cli("run", graph, "--random", "-o", out)
    assert '"y' in out.read_text()
