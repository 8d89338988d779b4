import contextlib
import random
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from formats.samples import save_tf1_model, tf1
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from headrace import dtypes, errors
from headrace.formats.checkpoints.checkpoint import open_checkpoint
from headrace.formats.saved_model.model_file import TensorInfo, read_model, write_saved_model
from headrace.graph import op_table
from headrace.graph.model import FunctionRef

SCALE_KEY = "scale/.ATTRIBUTES/VARIABLE_VALUE"
NEW_SCALE = np.float32([5, 7])


def edit_meta_graph(folder, edit):
    path = folder / "saved_model.pb"
    saved_model = SavedModel.FromString(path.read_bytes())
    edit(saved_model.meta_graphs[0])
    path.write_bytes(saved_model.SerializeToString())


def entries_with_new_scale(model):
    checkpoint = open_checkpoint(model.restore.prefix)
    keys = checkpoint.keys()
    return [(key, "", NEW_SCALE if "scale" in key else checkpoint.read(key)) for key in keys]


def run_in_session(folder, fetch, feeds=None):
    with tf.Graph().as_default(), tf1.Session() as session:
        tf1.saved_model.load(session, ["serve"], str(folder))
        return session.run(fetch, feeds)


def test_a_tf2_model(tf2_model):
    model = read_model(tf2_model / "saved_model.pb")
    assert (model.kind, model.tags, model.folder) == ("SavedModel", {"serve"}, tf2_model)
    assert list(model.signatures) == ["composites", "serving_default"]
    assert model.signatures["serving_default"].inputs == {
        "x": TensorInfo("serving_default_x:0", dtypes.FLOAT32, (None, 2)),
        "word": TensorInfo("serving_default_word:0", dtypes.STRING, ()),
    }
    assert list(model.asset_feeds.values()) == [tf2_model / "assets" / "vocabulary.txt"]
    assert model.graph.nodes[model.restore.restore_op].op == "StatefulPartitionedCall"
    assert open_checkpoint(model.restore.prefix).read(SCALE_KEY).tolist() == [2, 3]
    assert model.init_ops == ["NoOp"]


def test_composite_outputs(tf2_model):
    outputs = read_model(tf2_model).signatures["composites"].outputs
    f32, i64 = dtypes.FLOAT32, dtypes.INT64
    for kind, component_dtypes in [("ragged", [f32, i64]), ("sparse", [i64, f32, i64])]:
        info = outputs[kind]
        assert (info.kind, info.dtype, len(info.shape)) == (kind, f32, 2)
        assert [component.dtype for component in info.components] == component_dtypes
    assert [len(component.shape) for component in outputs["sparse"].components] == [2, 1, 1]


@pytest.mark.parametrize("as_text", [False, True])
def test_a_tf1_model(tmp_path, as_text):
    save_tf1_model(tmp_path / "m", as_text=as_text)
    model = read_model(tmp_path / "m")
    assert model.signatures["predict"].outputs["y"] == TensorInfo("y:0", dtypes.FLOAT32, (None, 2))
    assert model.asset_feeds == {"asset:0": tmp_path / "m" / "assets" / "vocabulary.txt"}
    assert model.init_ops == ["fill"]
    assert (model.restore.filename_tensor, model.restore.restore_op) == (
        "save/Const:0",
        "save/restore_all",
    )
    write_saved_model(model, tmp_path / "copy", entries_with_new_scale(model))
    assert run_in_session(tmp_path / "copy", "y:0", {"x:0": [[1, 1]]}).tolist() == [[5, 7]]


def test_choosing_tags(tmp_path):
    save_tf1_model(tmp_path / "a", [["train"], ["serve", "gpu"], ["serve"]])
    assert read_model(tmp_path / "a").tags == {"serve"}
    assert read_model(tmp_path / "a", ["gpu", "serve"]).tags == {"serve", "gpu"}
    assert read_model(tmp_path / "a", "train").tags == {"train"}
    save_tf1_model(tmp_path / "b", [["train"], []])
    assert read_model(tmp_path / "b", []).tags == set()
    with pytest.raises(errors.NotFoundError, match=r"\['train'\], \[\]"):
        read_model(tmp_path / "b")


def test_a_hub_module_gets_a_saver_and_fills_its_tables(tmp_path):
    save_tf1_model(tmp_path / "m", [[]], main_op=False)
    edit_meta_graph(tmp_path / "m", lambda meta_graph: meta_graph.ClearField("saver_def"))
    model = read_model(tmp_path / "m")
    nodes = model.graph.nodes
    assert model.init_ops == ["fill"]
    [assign] = (nodes[name] for name in nodes[model.restore.restore_op].controls)
    keys = nodes[nodes[assign.inputs[1].node].inputs[1].node].attrs["value"]
    assert (assign.inputs[0].node, keys.tolist()) == ("scale", [b"scale"])
    for node in nodes.values():
        op_table.find(node.op).validate(node, model.graph.producer)


def test_a_signature_without_dtype_or_shape(tf1_model):
    def strip(meta_graph):
        info = meta_graph.signature_def["predict"].outputs["y"]
        info.ClearField("dtype")
        info.ClearField("tensor_shape")

    edit_meta_graph(tf1_model, strip)
    output = read_model(tf1_model).signatures["predict"].outputs["y"]
    assert output == TensorInfo("y:0", dtypes.FLOAT32, None)


def test_custom_ops_take_their_definition_from_the_file(tf1_model):
    def add_custom_op(meta_graph):
        op = meta_graph.meta_info_def.stripped_op_list.op.add(name="Custom")
        op.attr.add(name="k", type="int", default_value={"i": 4})
        op.output_arg.add(name="first", type=1)
        op.output_arg.add(name="second", type=1)
        function = meta_graph.graph_def.library.function.add(
            signature={"name": "f", "output_arg": [{"name": "y"}]}, ret={"y": "n:second:0"}
        )
        function.node_def.add(name="n", op="Custom")

    edit_meta_graph(tf1_model, add_custom_op)
    function = read_model(tf1_model).graph.library.instantiate(FunctionRef("f"))
    assert function.results == (("n", 1),)
    assert dict(function.nodes["n"].attrs) == {"k": 4}


@pytest.mark.parametrize("name", ["../secret", "/secret"])
def test_an_asset_cannot_lie_outside(tf2_model, name):
    edit_meta_graph(tf2_model, lambda graph: setattr(graph.asset_file_def[0], "filename", name))
    with pytest.raises(errors.PermissionDeniedError):
        read_model(tf2_model)


@pytest.mark.parametrize("version", [1, 2])
def test_a_meta_graph_and_its_checkpoint(tmp_path, version):
    with tf.Graph().as_default(), tf1.Session() as session:
        session.run(tf1.Variable([2.0, 3.0], name="scale", use_resource=False).initializer)
        tf1.train.Saver(write_version=version).save(session, str(tmp_path / "run.ckpt"), 7)
    for name in ["run.ckpt-7.meta", "run.ckpt-7"]:
        model = read_model(tmp_path / name)
        assert model.kind == "MetaGraph"
        assert open_checkpoint(model.restore.prefix).read("scale").tolist() == [2, 3]
    write_saved_model(model, tmp_path / "saved", entries_with_new_scale(model))
    assert run_in_session(tmp_path / "saved", "scale:0").tolist() == [5, 7]


@pytest.mark.parametrize("name", ["graph.pb", "saved_model.pb", "graph"])
@pytest.mark.parametrize("as_text", [False, True])
def test_a_graph_def_under_any_name(tmp_path, name, as_text):
    traced = tf.function(lambda x: -x, autograph=False).get_concrete_function(tf.TensorSpec([]))
    tf.io.write_graph(traced.graph.as_graph_def(), str(tmp_path), name, as_text)
    model = read_model(tmp_path / name)
    assert (model.kind, model.restore, model.signatures) == ("GraphDef", None, {})
    assert model.graph.nodes["Neg"].inputs == (("x", 0),)
    with pytest.raises(errors.FailedPreconditionError, match="bare GraphDef"):
        write_saved_model(model, tmp_path / "out", [])


def test_a_tf2_model_as_text(tf2_model):
    binary = read_model(tf2_model)
    path = tf2_model / "saved_model.pb"
    text = "\ufeff# A comment.\n" + str(SavedModel.FromString(path.read_bytes()))
    path.with_suffix(".pbtxt").write_bytes(text.replace("\n", "\r\n").encode())
    path.unlink()
    assert read_model(tf2_model).signatures == binary.signatures


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.h5", b"\x89HDF\r\n\x1a\n", "Keras HDF5"),
        ("m.keras", b"PK\x03\x04", "model.export"),
        ("m.zip", b"PK\x03\x04", "Unpack"),
        ("m.bin", b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        ("m.onnx", b"\x08\x07", "ONNX"),
        ("m.h5", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.pb", b"<!DOCTYPE html>", "web page"),
        ("m.data-00000-of-00001", b"1234", "no graph"),
        ("m.pb", b"", "is empty"),
        ("m.pb", b"\n\x7fcut", "cut short"),
        ("m.txt", b"hello: 1", "not a TensorFlow model. Expected a SavedModel"),
        ("m.pbtxt", b"versions {}", "no nodes"),
        ("m.pbtxt", b"node { name: ", "not valid text"),
        ("m.pbtxt", b"node { name: '\xff' }", "not valid text"),
        pytest.param("m.pbtxt", b"node { " + b"x { " * 5000, "too deeply", id="nested"),
    ],
)
def test_files_that_are_no_model(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(errors.Error, match=message):
        read_model(tmp_path / name)


def test_missing_paths(tf1_model):
    with pytest.raises(errors.NotFoundError, match=r"does not exist\. Expected a SavedModel"):
        read_model(tf1_model / "missing")
    with pytest.raises(errors.NotFoundError, match=r"Did you mean .*modèle"):
        read_model(tf1_model.parent)


def test_a_checkpoint_that_lost_its_index_is_not_ignored(tf1_model):
    (tf1_model / "variables" / "variables.index").unlink()
    with pytest.raises(errors.NotFoundError, match=r"variables\.index"):
        read_model(tf1_model)


def decode_everything(folder):
    graph = read_model(folder).graph
    functions = [graph.library.instantiate(FunctionRef(name)) for name in graph.library.names()]
    for body in [graph, *functions]:
        for node in body.nodes.values():
            dict(node.attrs)
            if op_def := graph.library.find_op(node.op):
                op_def.validate(node, graph.producer)
                op_def.output_dtypes(node.attrs)


def test_damage_raises_only_our_errors(tf2_model):
    decode_everything(tf2_model)
    path = tf2_model / "saved_model.pb"
    original = path.read_bytes()
    generator = random.Random(0)
    for _ in range(150):
        damaged = bytearray(original)
        damaged[generator.randrange(len(damaged))] ^= 1 << generator.randrange(7)
        path.write_bytes(damaged)
        with contextlib.suppress(errors.Error):
            decode_everything(tf2_model)


def test_reading_imports_nothing_heavy(tf2_model):
    program = """if True:
        import sys
        from headrace.formats.saved_model.model_file import read_model
        graph = read_model(sys.argv[1]).graph
        for node in graph.nodes.values():
            graph.library.find_op(node.op).validate(node, graph.producer)
        assert not {"tensorflow", "ml_dtypes", "cramjam", "llvmlite"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", program, tf2_model], check=True)


def test_saving_over_the_mapped_original(tf2_model):
    (tf2_model / "README").write_text("mine")
    before = SavedModel.FromString((tf2_model / "saved_model.pb").read_bytes())
    model = read_model(tf2_model)
    mapped = open_checkpoint(model.restore.prefix).read(SCALE_KEY)
    for _ in range(2):
        write_saved_model(model, tf2_model, entries_with_new_scale(model))

    assert mapped.tolist() == [2, 3]
    assert (tf2_model / "README").read_text() == "mine"
    assert list(tf2_model.parent.iterdir()) == [tf2_model]
    assert SavedModel.FromString((tf2_model / "saved_model.pb").read_bytes()) == before
    loaded = tf.saved_model.load(str(tf2_model))
    result = loaded.signatures["serving_default"](x=tf.ones([1, 2]), word=tf.constant("one"))
    assert (result["y"].numpy().tolist(), result["id"]) == ([[5, 7]], 1)
    signature = model.signatures["serving_default"]
    feeds = {signature.inputs["x"].name: [[1, 1]], signature.inputs["word"].name: "one"}
    assert run_in_session(tf2_model, signature.outputs["y"].name, feeds).tolist() == [[5, 7]]


def test_saving_never_destroys_other_files(tf1_model, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.txt").write_text("mine")
    for destination in [tmp_path / "notes", tmp_path / "notes" / "a.txt"]:
        with pytest.raises(errors.AlreadyExistsError):
            write_saved_model(read_model(tf1_model), destination, [])
    assert (tmp_path / "notes" / "a.txt").read_text() == "mine"


def test_a_failed_save_changes_nothing(tf1_model):
    with pytest.raises(errors.InvalidArgumentError):
        write_saved_model(read_model(tf1_model), tf1_model, [("", "", NEW_SCALE)])
    assert list(tf1_model.parent.iterdir()) == [tf1_model]
    assert open_checkpoint(read_model(tf1_model).restore.prefix).read("scale").tolist() == [2, 3]


@pytest.mark.parametrize("target", ["../../secret", "."])
def test_saving_follows_no_link_outside_or_in_circles(tf1_model, tmp_path, target):
    (tmp_path / "secret").write_text("mine")
    (tf1_model / "assets" / "link").symlink_to(target)
    with pytest.raises(errors.PermissionDeniedError):
        write_saved_model(read_model(tf1_model), tmp_path / "copy", [])


def test_a_model_in_a_hugging_face_cache(tf1_model, tmp_path):
    repository = tmp_path / "models--someone--some"
    (repository / "blobs").mkdir(parents=True)
    (repository / "snapshots").mkdir()
    snapshot = tf1_model.rename(repository / "snapshots" / "abc")
    for index, file in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        file.symlink_to(file.rename(repository / "blobs" / str(index)))
    model = read_model(snapshot)
    write_saved_model(model, tmp_path / "copy", entries_with_new_scale(model))
    assert (tmp_path / "copy" / "assets" / "vocabulary.txt").read_text() == "zero\none\n"
