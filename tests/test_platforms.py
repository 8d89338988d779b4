"""What differs between operating systems. It needs no TensorFlow, so it also runs under Wine."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from servers import Server
from text_graphs import DIGITS, write_graph

import headrace
from headrace import errors
from headrace.formats.filesystem.drafts import replacing_in
from headrace.formats.filesystem.file_access import require_file
from headrace.formats.filesystem.temporary import TemporaryFolder
from headrace.platforms import system

IMAGES, LABELS = np.load(DIGITS / "held_out.npz")["image"], np.load(DIGITS / "held_out_labels.npy")
COUNTER = Path(__file__).parent / "released" / "0.1.0" / "saved"

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="it is about Windows' names")


@pytest.fixture
def place(tmp_path):
    (folder := tmp_path / "my modèles 模型").mkdir()
    return folder


@pytest.fixture
def digits(place):
    return Path(shutil.copytree(DIGITS / "model", place / "chiffres é"))


def accuracy(model):
    return np.mean(model(image=IMAGES)["digit"] == LABELS)


def command(*arguments, status=0):
    words = [sys.executable, "-m", "headrace", *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, stdin=subprocess.DEVNULL, timeout=300)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


WARM = """
import sys, headrace, numpy as np
headrace.load(sys.argv[1], threads=2)(image=np.ones((500, 8, 8), "float32"))
print("llvmlite" in sys.modules)
"""


def test_a_second_process_compiles_nothing(digits, place, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE", str(place / "cache é"))
    start = [sys.executable, "-c", WARM, digits]
    assert [subprocess.check_output(start).strip() for _ in range(2)] == [b"True", b"False"]
    command("cache", "--clear")
    assert not list(place.glob("cache é/*/*.entry"))


def test_a_loaded_model_leaves_its_files_free(digits):
    model = headrace.load(digits)
    shutil.rmtree(digits)
    assert accuracy(model) > 0.95


def test_a_model_is_saved_over_itself(place):
    folder = Path(shutil.copytree(COUNTER, place / "compteur é"))
    (folder / "notes.txt").write_text("mine")
    totals = []
    for _ in range(3):
        model = headrace.load(folder)
        totals.append(model(key="a", x=1)["total"])
        model.save(folder)
    assert totals == [8, 9, 10]
    assert (folder / "notes.txt").read_text() == "mine"
    assert [x for x in place.rglob("*") if x.name.startswith(".")] == []


@pytest.mark.parametrize("failing", range(5))
def test_without_links_a_failed_write_leaves_the_old_files(place, monkeypatch, failing):
    """On Windows, a file that another program has open cannot be moved."""
    monkeypatch.setattr(system, "CAN_SWAP_LINKS", False)
    for name in "ab":
        (place / name).write_text("old")
    moves, move = iter(range(99)), Path.replace

    def replace(self, target):
        if next(moves) == failing:
            raise PermissionError(13, "in use")
        return move(self, target)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(errors.PermissionDeniedError), replacing_in(place) as draft:
        for name in "abc":
            (draft / name).write_text("new")
    assert {x.name: x.read_text() for x in place.iterdir()} == {"a": "old", "b": "old"}


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive(digits, kind):
    with headrace.load(shutil.make_archive(digits, kind, digits)) as model:
        assert accuracy(model) > 0.95


def test_a_temporary_folder_stays_only_while_it_is_held(place):
    held = TemporaryFolder(place, "x-")
    (abandoned := place / f"x-{'0' * 32}").mkdir()
    other = TemporaryFolder(place, "x-")
    assert (held.path.exists(), abandoned.exists()) == (True, False)
    held.release(), other.release()
    assert list(place.iterdir()) == []


@on_windows
@pytest.mark.parametrize("name", ["C:/x", "C:x", "..\\x", "a/NUL", "a/con.txt", "a:b", "a/.. /x"])
def test_an_archive_names_only_plain_files(place, name):
    with tarfile.open(place / "m.tar", "w") as tar, zipfile.ZipFile(place / "m.zip", "w") as zip_:
        tar.addfile(tarfile.TarInfo(name), io.BytesIO())
        zip_.writestr(name, b"")
    for archive in "m.tar", "m.zip":
        with pytest.raises(errors.PermissionDeniedError):
            headrace.load(place / archive)


@on_windows
@pytest.mark.parametrize(
    "name", ["{}\\..\\x", "{}/../x", "{} 2\\x", "{}\\NUL", "Q:\\x", "\\x", "\\\\.\\pipe\\x"]
)
def test_a_model_is_confined_to_its_folder(place, name):
    assert require_file(os.fsencode(f"{place}/x".upper()), [place]).name == "X"
    with pytest.raises(errors.PermissionDeniedError):
        require_file(os.fsencode(name.format(place)), [place])


def test_a_timeout_follows_the_clock(tmp_path):
    model = headrace.load(write_graph(tmp_path), timeout=30)
    assert model.run(["loop"], {"x": np.float32([3e6])})[0].tolist() == [0]
    with pytest.raises(errors.DeadlineExceededError):
        headrace.load(write_graph(tmp_path), timeout=0.2).run(["loop"], {"x": np.float32([-1])})


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_subnormals_are_flushed_during_a_call_alone(tmp_path, backend):
    x = np.float32([1e-20])
    assert headrace.load(write_graph(tmp_path), backend=backend).run(["square"], {"x": x})[0] == 0
    assert x * x > 0


def test_the_commands(digits, place):
    assert b"serving_default" in command("show", digits)
    command("optimize", digits, "-o", place / "petit é")
    assert accuracy(headrace.load(place / "petit é")) > 0.95
    command("run", digits, "--batch", DIGITS / "held_out.npz", "-o", place / "é.csv")
    assert len((place / "é.csv").read_text().splitlines()) == 1 + len(LABELS)
    command("explain", digits, "--random", "--html", place / "é.html")
    assert json.loads(command("bench", digits, "--random", "--json"))["peak_memory_bytes"] > 1e7
    assert json.loads(command("compile", digits, "-o", place, "--json"))["system"] == system.NAME
    assert b"NotFoundError" in command("run", place / "缺", status=1)


def test_the_server(digits):
    with Server(digits, "--model_name=m") as server:
        status, reply = server.rest("m:predict", {"inputs": IMAGES[:5].tolist()})
        assert (status, reply["outputs"]["digit"]) == (200, LABELS[:5].tolist())
