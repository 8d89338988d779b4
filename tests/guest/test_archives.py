"""Archives and folders of versions, as model hubs and TensorFlow Serving have them."""

import gc
import gzip
import io
import json
import os
import pickle
import shutil
import stat
import subprocess
import sys
import tarfile
import tempfile
import zipfile

import numpy as np
import pytest
from text_graphs import DIGITS

import headrace
from headrace.cli import main
from headrace.formats.filesystem import archive

MODEL = DIGITS / "model"
FILES = {x.relative_to(MODEL).as_posix(): x.read_bytes() for x in MODEL.rglob("*") if x.is_file()}
IMAGES = np.load(DIGITS / "held_out.npz")["image"][:20]
BROKEN = {"saved_model.pb": b"\n\x7fcut"}


class Link(str):
    pass


def under(folder, files=FILES):
    return {folder + name: content for name, content in files.items()}


def pack(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
            for name, content in files.items():
                member = zipfile.ZipInfo(name)
                member.external_attr = isinstance(content, Link) * stat.S_IFLNK << 16
                packed.writestr(member, content, zipfile.ZIP_DEFLATED)
        return path
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as packed:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, Link):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            packed.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Where archives are unpacked. No test may leave one there."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield folder
    if any(folder.glob("headrace*")):
        gc.collect()
    assert not list(folder.glob("headrace*"))


@pytest.fixture(scope="module")
def digits():
    return headrace.load(MODEL, backend="reference")(image=IMAGES)["digit"].tolist()


def classify(model):
    return model(image=IMAGES)["digit"].tolist()


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("m.tar.gz", under("./")),
        ("m.tar", under(".cache/m/") | under(".cache/.old/", BROKEN)),
        ("m.tgz", under("modèle à part/")),
        ("m.tar", under("zoo/saved_model/") | {"zoo/frozen.pb": b"", "zoo/README": b""}),
        ("m.zip", under("m/") | under("__MACOSX/m/", BROKEN) | {"m/assets/": b""}),
        ("m.zip", {name.replace("/", "\\"): content for name, content in FILES.items()}),
        ("download", under("m/10/") | under("m/9/", BROKEN) | {"m/latest": Link("10")}),
        (
            "m.zip",
            under(".blobs/")
            | {name: Link(name.count("/") * "../" + ".blobs/" + name) for name in FILES},
        ),
    ],
)
def test_layouts(tmp_path, digits, name, files):
    model = headrace.load(pack(tmp_path / name, files), backend="reference")
    assert classify(model) == digits
    assert name in repr(model)


def test_a_frozen_graph_in_an_archive(tmp_path, graph):
    path = pack(tmp_path / "m.tgz", {"g/graph.pbtxt": graph.read_bytes(), "g/labels.txt": b"a"})
    assert headrace.load(path, backend="reference").run(["square"], {"x": [3]}) == [9]


def test_a_second_load_starts_warm(tmp_path, digits):
    path = pack(tmp_path / "m.tgz", FILES)
    for is_first in True, False:
        model = headrace.load(path)
        assert classify(model) == digits
        assert bool(model.signatures["serving_default"].compilations) == is_first


def test_the_highest_version_wins(tmp_path, digits):
    root = tmp_path / "mes modèles"
    shutil.copytree(MODEL, root / "10")
    for name in "9", "temp-11":
        (root / name).mkdir()
    (root / "12").touch()
    pickled = pickle.dumps(headrace.load(root, backend="reference"))
    (root / "011").mkdir()
    assert classify(pickle.loads(pickled)) == digits
    with pytest.raises(headrace.NotFoundError, match=r"011 has no saved_model\.pb"):
        headrace.load(root)
    shutil.copytree(MODEL, root, dirs_exist_ok=True)
    assert classify(headrace.load(root, backend="reference")) == digits


@pytest.mark.parametrize(
    "arguments",
    [
        ["show"],
        ["run", "--random", "--backend", "reference"],
        ["bench", "--seconds", "0.01", "--backend", "reference"],
        ["explain", "--backend", "reference"],
        ["verify", "--backend", "reference"],
        ["optimize", "-o", "out"],
        ["compile", "-o", "out", "--shape", "image=1,8,8"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_commands(tmp_path, monkeypatch, capsys, arguments):
    if arguments[0] == "verify":
        pytest.importorskip("tensorflow")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(MODEL, tmp_path / "versions" / "1")
    for path in pack(tmp_path / "m.zip", FILES), tmp_path / "versions":
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*arguments, str(path), "--json"])
        assert "headrace-unpacked" not in str(json.loads(capsys.readouterr().out))


@pytest.mark.parametrize("name", ["m.zip", "m.tar.gz"])
@pytest.mark.parametrize(
    ("files", "error", "message"),
    [
        ({"../../escaped": b"x"}, headrace.PermissionDeniedError, "leads out"),
        ({"{}/escaped": b"x"}, headrace.PermissionDeniedError, "leads out"),
        ({"a": Link("../.."), "a/escaped": b"x"}, headrace.PermissionDeniedError, "link 'a'"),
        ({"a": Link("/")}, headrace.PermissionDeniedError, "link 'a'"),
        (
            {"a/b": Link(".."), "a/b/c": Link("../.."), "a/b/c/escaped": b""},
            headrace.Error,
            "empty",
        ),
        ({"a": Link("b"), "b": Link("a")}, headrace.NotFoundError, "no model, but nothing"),
        ({"a": b"", "a/b": b""}, headrace.DataLossError, "same name"),
        ({"a/" * 100 + "b": b""}, headrace.ResourceExhaustedError, "deep"),
        (dict.fromkeys(map(str, range(21)), b""), headrace.ResourceExhaustedError, "20 members"),
        ({"zeros": bytes(1 << 22)}, headrace.ResourceExhaustedError, "100 times its size"),
        ({"a.txt": b"", "b.txt": b""}, headrace.NotFoundError, "no model, but 'a.txt', 'b.txt'"),
        (under("a/", BROKEN) | under("b/", BROKEN), headrace.Error, "several models: 'a', 'b'"),
        (
            {"1.tflite": b"\x1c\0\0\0TFL3"},
            headrace.Error,
            r"[/\\]m\.[a-z.]+[/\\]1.tflite is a TensorFlow Lite",
        ),
        (BROKEN, headrace.DataLossError, r"[/\\]m\.[a-z.]+[/\\]saved_model.pb is cut short"),
    ],
)
def test_refusals(tmp_path, monkeypatch, name, files, error, message):
    monkeypatch.setattr(archive, "MAX_MEMBERS", 20)
    monkeypatch.setattr(archive, "FREE_BYTES", 0)
    path = pack(tmp_path / name, {key.format(tmp_path): x for key, x in files.items()})
    with pytest.raises(error, match=message):
        headrace.load(path)
    assert {each.name for each in tmp_path.iterdir()} == {name, "temporary"}


def test_what_only_looks_like_an_archive(tmp_path):
    pack(tmp_path / "m.zip", {"config.json": b"", "model.weights.h5": b""}).rename(
        tmp_path / "m.keras"
    )
    (tmp_path / "m.tar.gz").write_text("version https://git-lfs.github.com/spec/v1")
    for name, message in ("m.keras", "a Keras model"), ("m.tar.gz", "git lfs pull"):
        with pytest.raises(headrace.InvalidArgumentError, match=message):
            headrace.load(tmp_path / name)


def test_a_pipe_and_a_huge_header(tmp_path):
    pipe, wordy = tarfile.TarInfo("pipe"), tarfile.TarInfo("wordy")
    pipe.type, wordy.pax_headers = tarfile.FIFOTYPE, {"comment": "a" * (1 << 21)}
    for member, message in (pipe, "not a plain file"), (wordy, "too long"):
        with tarfile.open(tmp_path / "m.tgz", "w:gz") as packed:
            packed.addfile(member)
        with pytest.raises(headrace.Error, match=message):
            headrace.load(tmp_path / "m.tgz")


@pytest.mark.parametrize("name", ["m.zip", "m.tar.gz"])
def test_damage_is_seen(tmp_path, name):
    whole = (path := pack(tmp_path / name, FILES)).read_bytes()
    middle = len(whole) // 2
    altered = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for content in whole[:middle], whole[:-4], altered, gzip.compress(FILES["saved_model.pb"]):
        path.write_bytes(content)
        with pytest.raises(headrace.DataLossError, match="cut short, damaged, or no zip or tar"):
            headrace.load(path)


FORKS = """
import gc, os, sys, headrace
model = headrace.load(sys.argv[1], backend="reference")
(unpacked,) = os.listdir(os.environ["TMPDIR"])

def drop():
    del globals()["model"]
    gc.collect()
    assert os.listdir(os.environ["TMPDIR"]) == [unpacked]

if not os.fork():
    sys.exit(drop())
assert os.wait()[1] == 0

reader, writer = os.pipe()
if not os.fork():
    os.close(writer)
    os.read(reader, 1)
    os._exit(0)  # as a child of multiprocessing does
drop()
os.close(writer)
os.wait()
"""


@pytest.mark.posix
def test_the_files_last_until_the_last_process_lets_go(tmp_path):
    subprocess.run([sys.executable, "-c", FORKS, pack(tmp_path / "m.zip", FILES)], check=True)


def test_what_a_killed_process_left_goes_with_the_next_load(tmp_path, temporary):
    script = "import os, sys, headrace; model = headrace.load(sys.argv[1]); os._exit(0)"
    subprocess.run([sys.executable, "-c", script, path := pack(tmp_path / "m.zip", FILES)])
    (left,) = temporary.iterdir()
    models = [headrace.load(path) for _ in range(2)]
    assert not left.exists()
    assert sum(x.is_dir() for x in temporary.iterdir()) == len(models)


def test_assets_outlast_the_model_that_was_pickled(tmp_path):
    tf = pytest.importorskip("tensorflow")
    (tmp_path / "note.txt").write_text("hello")
    module = tf.Module()
    module.note = tf.saved_model.Asset(str(tmp_path / "note.txt"))
    module.read = tf.function(
        lambda: {"text": tf.io.read_file(module.note)}, input_signature=[], autograph=False
    )
    tf.saved_model.save(module, str(tmp_path / "m"), module.read)
    path = shutil.make_archive(os.fspath(tmp_path / "m"), "gztar", tmp_path / "m")
    pickled = pickle.dumps(headrace.load(path))
    signature = headrace.load(path).signatures["serving_default"]
    gc.collect()
    assert b"headrace-unpacked" not in pickled
    assert signature()["text"] == pickle.loads(pickled)()["text"] == b"hello"
    pickle.loads(pickled).save(tmp_path / "saved")
    assert headrace.load(tmp_path / "saved")()["text"] == b"hello"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": None}, "path must be a str or a pathlib.Path, not NoneType"),
        ({"path": FILES["saved_model.pb"]}, "not bytes"),
        ({"path": 3}, "not int"),
        ({"path": ""}, "must name a file or a folder"),
        ({"path": "a\0b"}, "must name a file or a folder"),
        ({"tags": 3}, "tags must be a list of str"),
        ({"tags": b"serve"}, "tags must be a list of str"),
        ({"backend": None}, "backend is 'native'"),
        ({"threads": True}, "threads must be a positive integer"),
        ({"threads": "2"}, "threads must be a positive integer"),
        ({"timeout": float("nan")}, "timeout must be positive"),
        ({"exact": "no"}, "exact must be True or False"),
        ({"allow_files": True}, "an allowed file must be a str"),
        ({"allow_files": [""]}, "an allowed file must name"),
    ],
)
def test_arguments_of_the_wrong_kind(arguments, message):
    with pytest.raises(headrace.InvalidArgumentError, match=message):
        headrace.load(**{"path": MODEL} | arguments)


def test_other_functions_that_take_a_path():
    model = headrace.load(MODEL, tags="serve", threads=np.int64(2), timeout=np.float32(60))
    for function in model.save, headrace.data.load:
        with pytest.raises(headrace.InvalidArgumentError, match="not NoneType"):
            function(None)
