import errno
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import tensorflow as tf
from arrays import normal

import headrace
from headrace.artifact.cache import entry, keys
from headrace.artifact.cache.folder import configured_folder
from headrace.backends.cpu.codegen import toolchain
from headrace.backends.cpu.prepare import WeightTransform
from headrace.cli import main
from headrace.formats.saved_model import model_file
from headrace.graph import custom
from headrace.lower import region
from headrace.runtime.scheduler import Scheduler

v1 = tf.compat.v1
X = normal(3, 96)
WORDS = np.array([b"a", b"zz", b"b"], object)


class Net(tf.Module):
    def __init__(self, scale=1.0):
        self.w = tf.Variable(
            np.float32(scale) * np.cos(np.arange(96 * 96, dtype="f")).reshape(96, 96)
        )
        self.label = tf.Variable("net")
        self.table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), 0
        )

    def dense(self, x):
        return {"out": tf.tanh(x @ self.w / 96) + tf.constant(np.sin(np.arange(96, dtype="f")))}

    def train(self, x):
        self.w.assign_sub(tf.matmul(x, x, transpose_a=True) / 100)
        return {"out": self.w[0]}

    def lookup(self, words):
        rows = tf.gather(self.w, self.table.lookup(words))
        return {"out": tf.strings.length(self.label + tf.as_string(tf.argmax(rows @ self.w, 1)))}

    def grow(self, x):
        def step(rows):
            return [tf.concat([rows, tf.tanh(rows[-1:] @ self.w)], 0)]

        shapes = [tf.TensorShape([None, 96])]
        return {"out": tf.while_loop(lambda rows: tf.shape(rows)[0] < 8, step, [x], shapes)[0]}

    def noise(self, x):
        return {"out": x + tf.random.uniform(tf.shape(x))}

    def save(self, folder):
        specs = {"lookup": tf.TensorSpec([None], tf.string)}
        signatures = {
            name: tf.function(getattr(self, name), autograph=False).get_concrete_function(
                specs.get(name, tf.TensorSpec([None, 96]))
            )
            for name in ("dense", "train", "lookup", "grow", "noise")
        }
        tf.saved_model.save(self, str(folder), signatures)
        return folder


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return [Net(scale).save(tmp_path_factory.mktemp("net")) for scale in (1, 2)]


@pytest.fixture
def saved(originals, tmp_path):
    return shutil.copytree(originals[0], tmp_path / "model")


@contextmanager
def forbidden(*stages):
    """By default, all the work that a warm start must not do."""
    work = {
        "parse": (model_file, "decode_model"),
        "schedule": (Scheduler, "schedule"),
        "lower": (region, "lower_region"),
        "llvm": (toolchain, "object_code"),
        "pack": (WeightTransform, "compute"),
    }
    with pytest.MonkeyPatch.context() as patch:
        for stage in stages or work:
            patch.setattr(*work[stage], lambda *_, stage=stage, **__: pytest.fail(f"did {stage}"))
        yield


def call(model, name, x=X):
    return model.signatures[name](**{"words" if name == "lookup" else "x": x})["out"]


def assert_close(got, want):
    np.testing.assert_allclose(got, want["out"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["dense", "train", "lookup", "grow"])
def test_a_warm_start_gives_the_same_answers_with_no_work(saved, name, monkeypatch):
    inputs = [x[:n] for x in [WORDS if name == "lookup" else X] for n in (3, 3, 2, 1)]
    net, model = Net(), headrace.load(saved)
    cold = [call(model, name, x) for x in inputs]
    assert model.signatures[name].compilations
    with forbidden():
        model = headrace.load(saved)
        warm = [call(model, name, x) for x in inputs]
    assert model.signatures[name].compilations == ()
    for x, first, second in zip(inputs, cold, warm):
        want = getattr(net, name)(tf.constant(x))
        assert_close(first, want)
        assert_close(second, want)


def test_a_new_process_loads_neither_protobuf_nor_llvm_nor_ops(saved):
    script = """if True:
        import sys, numpy, headrace
        model = headrace.load(sys.argv[1])
        x = numpy.ones((2, 96), "f")
        print([model.signatures[name](x=x)["out"].sum() for name in ("dense", "grow")])
        if len(sys.argv) > 2:
            heavy = "google.protobuf", "llvmlite", "headrace.ops.maths", "headrace.optimize"
            assert not set(heavy) & set(sys.modules) - {sys.argv[2]}
            model.signatures["dense"](x=x[:1])  # its nodes are found again under another hash seed
    """

    def start(seed, *rest):
        command = [sys.executable, "-c", script, str(saved), *rest]
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)

    racing = [start("1"), start("2")]
    printed = [process.communicate()[0] for process in racing]
    warm = start("3", "" if os.uname().machine == "x86_64" else "llvmlite")
    assert printed == [warm.communicate()[0]] * 2
    assert [process.returncode for process in (*racing, warm)] == [0, 0, 0]


def test_compile_fills_the_cache_and_gets_no_program_for_one_size(saved):
    call(headrace.load(saved), "dense", np.ones((4, 96), "f"))
    signature = headrace.load(saved).signatures["dense"]
    signature.compile(x=[None, 96])
    assert signature.compilations[0].symbols
    with forbidden():
        assert_close(call(headrace.load(saved), "dense"), Net().dense(X))


def test_a_size_that_is_new_in_each_process_becomes_a_symbol(saved):
    counts = []
    for batch in range(1, 7):
        signature = headrace.load(saved).signatures["dense"]
        signature(x=np.ones((batch, 96), "f"))
        counts.append(len(signature.compilations))
    assert counts == [1, 1, 1, 1, 0, 0]


def test_unseeded_random_ops_differ_from_start_to_start(saved):
    cold = call(headrace.load(saved), "noise")
    with forbidden():
        warm = [call(headrace.load(saved), "noise") for _ in range(2)]
    assert len({x.tobytes() for x in (cold, *warm)}) == 3


def test_a_copy_elsewhere_is_warm(saved, originals):
    call(headrace.load(originals[0]), "dense")
    with forbidden():
        assert_close(call(headrace.load(saved), "dense"), Net().dense(X))


def test_an_image_is_warm_with_other_paths_inodes_and_times(saved, tmp_path):
    script = """if True:
        import numpy, headrace
        signature = headrace.load("model").signatures["dense"]
        signature(x=numpy.ones((2, 96), "f"))
        print(len(signature.compilations), headrace.__file__)
    """

    def compilations(root):
        environment = os.environ | {"PYTHONPATH": "site", "HEADRACE_CACHE": "cache"}
        printed = subprocess.check_output([sys.executable, "-c", script], cwd=root, env=environment)
        assert bytes(root) in printed
        return int(printed.split()[0])

    shutil.copytree(saved, tmp_path / "build/model")
    shutil.copytree(headrace.__path__[0], tmp_path / "build/site/headrace")
    assert compilations(tmp_path / "build") == 1
    image = shutil.copytree(tmp_path / "build", tmp_path / "image")
    for path in image.rglob("*"):
        os.utime(path, (1, 1))
    (image / "cache/entries-v1").chmod(0o500)
    assert compilations(image) == 0


def test_new_weights_share_the_code_and_not_the_packed_weights(saved, originals):
    call(headrace.load(saved), "dense")
    shutil.copytree(originals[1] / "variables", saved / "variables", dirs_exist_ok=True)
    with forbidden("llvm", "lower"):
        assert_close(call(headrace.load(saved), "dense"), Net(2).dense(X))


def test_an_assigned_variable_is_used_and_does_not_reach_the_cache(saved, tmp_path):
    for _ in range(2):
        model = headrace.load(saved)
        assert_close(call(model, "dense"), Net().dense(X))
        [name] = (name for name, value in model.variables.items() if value.ndim)
        model.variables[name] = 2 * model.variables[name]
        assert_close(call(model, "dense"), Net(2).dense(X))
    model.save(tmp_path / "doubled")
    assert_close(call(headrace.load(tmp_path / "doubled"), "dense"), Net(2).dense(X))


def test_a_damaged_or_missing_model_is_reported(saved):
    call(headrace.load(saved), "dense")
    [data] = (saved / "variables").glob("*.data-*")
    content, before = bytearray(data.read_bytes()), data.stat()
    content[1000] ^= 1
    data.write_bytes(content)
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    for _ in range(2):
        with pytest.raises(headrace.DataLossError, match="checksum"):
            headrace.load(saved)
    for gone in (data, saved / "variables/variables.index", saved / "saved_model.pb"):
        gone.unlink()
        with pytest.raises((headrace.NotFoundError, headrace.FailedPreconditionError)):
            call(headrace.load(saved), "dense")


def test_every_damaged_entry_is_rebuilt(saved):
    call(headrace.load(saved), "dense")
    for _, size, path in configured_folder().usage():
        content = bytearray(path.read_bytes())
        content[size // 2] ^= 1
        path.chmod(0o600)
        path.write_bytes(content)
    assert_close(call(headrace.load(saved), "dense"), Net().dense(X))
    with forbidden():
        assert_close(call(headrace.load(saved), "dense"), Net().dense(X))


@pytest.mark.parametrize("fault", ["full", "no folder", "too small"])
def test_a_cache_that_cannot_be_written_only_costs_time(saved, fault, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    if fault == "full":
        monkeypatch.setattr(entry.Writer, "finish", full)
    elif fault == "no folder":
        monkeypatch.setenv("HEADRACE_CACHE", str(saved / "saved_model.pb"))
    else:
        monkeypatch.setenv("HEADRACE_CACHE_SIZE", "10")
    assert_close(call(headrace.load(saved), "dense"), Net().dense(X))
    assert configured_folder().usage() == []


@pytest.mark.parametrize("change", ["exact", "threads", "target", "source", "processor", "plugin"])
def test_what_the_key_covers(saved, change, monkeypatch):
    options = {"threads": 1}
    call(headrace.load(saved, **options), "dense")
    if change in ("exact", "threads"):
        options[change] = {"exact": True, "threads": 2}[change]
    elif change == "target":
        monkeypatch.setenv("HEADRACE_TARGET", "baseline")
    elif change == "source":
        monkeypatch.setattr(keys, "_source", lambda: "edited")
    elif change == "processor":
        monkeypatch.setattr(keys, "_processor", lambda: "another")
    else:
        monkeypatch.setitem(custom.REGISTERED, "Mine", custom.CustomOp(abs, False, False, None))
    model = headrace.load(saved, **options)
    assert_close(call(model, "dense"), Net().dense(X))
    assert model.signatures["dense"].compilations


def test_an_edited_plugin_never_meets_its_old_code(tmp_path, monkeypatch):
    path = tmp_path / "graph.pbtxt"
    path.write_text(
        'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }'
        'node { name: "y" op: "Scale" input: "x" }'
    )
    for factor in (2, 3):
        op = custom.CustomOp(lambda b, x, factor=factor: x * factor, True, False, None)
        monkeypatch.setitem(custom.REGISTERED, "Scale", op)
        np.testing.assert_array_equal(headrace.load(path).run(["y"], {"x": X})[0], X * factor)


def test_a_mutable_table_is_restored_on_every_start(tmp_path):
    module = tf.Module()
    module.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0)
    module.table.insert(["a"], [7])
    find = tf.function(lambda x: {"out": module.table.lookup(x)}, [tf.TensorSpec([3], tf.string)])
    tf.saved_model.save(module, str(tmp_path / "model"), find)
    assert headrace.load(tmp_path / "model")(x=WORDS)["out"].tolist() == [7, 0, 0]
    with forbidden():
        assert headrace.load(tmp_path / "model")(x=WORDS)["out"].tolist() == [7, 0, 0]


def test_a_frozen_graph_with_a_tf1_loop(tmp_path):
    weight = normal(96, 96) / 10
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            x = v1.placeholder(tf.float32, [None, 96], "x")
            _, y = tf.while_loop(
                lambda i, _: i < 2,
                lambda i, rows: [i + 1, tf.concat([rows, rows @ tf.constant(weight)], 0)],
                [0, x],
                [tf.TensorShape([]), x.shape],
            )
    finally:
        v1.enable_control_flow_v2()
    (path := tmp_path / "frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with v1.Session(graph=graph) as session:
        want = {"out": session.run(y, {x: X})}
    assert_close(headrace.load(path).run([y.name], {"x": X})[0], want)
    with forbidden("lower", "llvm", "pack"):
        assert_close(headrace.load(path).run([y.name], {"x": X})[0], want)


def test_the_commands(saved, capsys):
    def command(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    explain = "explain", saved, "--signature", "dense"
    report = command(*explain)
    assert command("cache")["files"] == 0
    np.save(inputs := saved.parent / "x.npy", X)
    run = "run", saved, "--signature", "dense", "--input", inputs
    answer = command(*run)
    with forbidden():
        assert command(*run) == answer
    assert command(*explain) == report
    held = command("cache")
    assert held["kinds"]["weights"]["bytes"] >= 96 * 96 * 4
    (mine := configured_folder().path / "notes.txt").touch()
    cleared = command("cache", "--clear")
    assert (cleared["files"], cleared["removed"]["bytes"]) == (0, held["bytes"])
    assert mine.exists()
