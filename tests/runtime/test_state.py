"""Variables between calls, in the user's hands, and on disk."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from saved_models import assert_close, floats, ints, normal, save, serving

import headrace

v1 = tf.compat.v1


@pytest.fixture
def trainable(tmp_path):
    keras.utils.set_random_seed(0)
    dense = [keras.layers.Dense(40, "tanh", name="hidden"), keras.layers.Dense(5, name="logits")]
    network, optimizer = keras.Sequential([keras.Input((12,)), *dense]), keras.optimizers.Adam(1e-3)
    optimizer.build(network.trainable_variables)

    def train(x, label):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(label, network(x)))
        optimizer.apply(tape.gradient(loss, network.trainable_variables))
        return loss

    inputs = {"x": floats(16, 12)}
    return save(
        tmp_path / "model",
        predict=(lambda x: network(x), inputs),
        train=(train, inputs | {"label": ints(16)}),
    )


BATCH = {"x": normal(16, 12), "label": np.arange(16, dtype=np.int32) % 5}


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("first", ["train", "predict"])
def test_alternating_training_and_predicting_compiles_twice(trainable, backend, first):
    ours, theirs = headrace.load(trainable, backend=backend), tf.saved_model.load(str(trainable))
    for name in sorted(["train", "predict"], key=lambda name: name != first) * 50:
        inputs = {key: BATCH[key] for key in ours.signatures[name].inputs}
        assert_close(
            ours.signatures[name](**inputs)["out"], theirs.signatures[name](**inputs)["out"]
        )
    assert [len(signature.compilations) for signature in ours.signatures.values()] == [1, 1]


def test_a_trained_model_is_saved_whole(trainable, tmp_path):
    model = headrace.load(trainable)
    untrained = model.signatures["predict"](x=BATCH["x"])["out"]
    for _ in range(5):
        model.signatures["train"](**BATCH)
    model.save(tmp_path / "trained")
    model.save(trainable)  # over the files that it has mapped
    trained = model.signatures["predict"](x=BATCH["x"])["out"]
    next_losses = [model.signatures["train"](**BATCH)["out"] for _ in range(2)]
    assert np.abs(trained - untrained).max() > 1e-2
    for loaded in tf.saved_model.load(str(tmp_path / "trained")), headrace.load(trainable):
        assert_close(loaded.signatures["predict"](x=BATCH["x"])["out"].__array__(), trained)
        for loss in next_losses:  # the second depends on the optimiser's state
            assert_close(np.asarray(loaded.signatures["train"](**BATCH)["out"]), loss)


def test_assigning_a_variable_repacks_it_without_compiling(tmp_path):
    w = tf.Variable(normal(30, 20), name="w")
    model = headrace.load(save(tmp_path, serving_default=(lambda x: x @ w, {"x": floats(9, 30)})))
    x, new = normal(9, 30), normal(30, 20, seed=1)
    for _ in range(2):
        assert_close(model(x=x)["out"], x @ w.numpy())
    model.variables["w"] = new
    want = x @ new
    new[:] = model.variables["w"][:] = 0  # neither array is the model's own
    assert_close(model(x=x)["out"], want)
    assert len(model.signatures["serving_default"].compilations) == 1
    with pytest.raises(headrace.InvalidArgumentError, match=r"shape \[30, 20\]"):
        model.variables["w"] = normal(3)
    with pytest.raises(headrace.NotFoundError, match="'w'"):
        model.variables["v"]


def test_no_update_is_lost_between_threads(tmp_path):
    total = tf.Variable(np.zeros(3, np.int32))
    signature = serving(tmp_path, lambda x: total.assign(total + x), x=ints(3))
    with ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(lambda _: signature(x=np.int32([1, 2, 3]))["out"][0], range(800)))
    assert sorted(seen) == list(range(1, 801))


@pytest.mark.parametrize("version", ["V1", "V2"])
def test_a_tf1_checkpoint_is_restored_and_saved_again(tmp_path, version):
    with tf.Graph().as_default(), v1.Session() as session:
        parts = v1.get_variable(
            "w",
            [6, 2],
            initializer=tf.constant(normal(6, 2)),
            partitioner=v1.fixed_size_partitioner(2),
            use_resource=False,
        )
        steps = v1.Variable(3, name="steps", use_resource=False)
        tf.identity(tf.convert_to_tensor(parts) * tf.cast(steps.assign_add(1), tf.float32), "y")
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver(
            write_version=getattr(v1.train.SaverDef, version), sharded=version == "V2"
        )
        saver.save(session, str(tmp_path / "model"))
    model = headrace.load(tmp_path / "model.meta")
    assert_close(model.run(["y"])[0], normal(6, 2) * 4)
    model.save(tmp_path / "saved")
    assert_close(headrace.load(tmp_path / "saved").run(["y"])[0], normal(6, 2) * 5)


def test_the_oldest_save_and_restore_ops(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        name, w = (
            v1.placeholder(tf.string, [], "file"),
            v1.Variable([1.0, 2.0], name="w", use_resource=False),
        )
        tf.raw_ops.Save(filename=name, tensor_names=["w"], data=[w], name="save")
        tf.raw_ops.Restore(file_pattern=name, tensor_name="w", dt=tf.float32, name="whole")
        tf.raw_ops.RestoreSlice(
            file_pattern=name, tensor_name="w", shape_and_slice="2 1,1", dt=tf.float32, name="part"
        )
        session.run(w.initializer)
        session.run("save", {name: str(tmp_path / "old")})
        (tmp_path / "graph.pb").write_bytes(session.graph_def.SerializeToString())
    model, feeds = headrace.load(tmp_path / "graph.pb"), {"file": str(tmp_path / "old")}
    assert [x.tolist() for x in model.run(["whole", "part"], feeds)] == [[1, 2], [2]]
    model.run([], targets=["w/Assign"])
    with pytest.raises(headrace.PermissionDeniedError, match="may not write"):
        model.run([], feeds, targets=["save"])
    with pytest.raises(headrace.PermissionDeniedError, match="allow_files"):
        model.run(["whole"], {"file": str(tmp_path / ".." / "elsewhere")})
