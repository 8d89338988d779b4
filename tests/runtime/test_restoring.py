"""What `tf.saved_model.load` restores, headrace restores, and saving and optimising keep it."""

import pickle
import shutil

import numpy as np
import pytest
import tensorflow as tf
from kills import contents
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.distribute.sharded_variable import ShardedVariable

import headrace
from headrace.export.pipeline import NAMES
from headrace.export.whole_model import Request, optimize_model
from headrace.formats.saved_model.model_file import read_model

v1 = tf.compat.v1
tables = tf.lookup.experimental
KEY = tf.TensorSpec([1], tf.int64, "x")
ONE = np.int64([1])


def export(path, module, with_saver=True, **functions):
    def signature(function):
        return tf.function(lambda x: {"y": function(x)}, [KEY], autograph=False)

    signatures = {name: signature(function) for name, function in functions.items()}
    options = tf.saved_model.SaveOptions(experimental_skip_saver=not with_saver)
    tf.saved_model.save(module, str(path), signatures, options)
    return path


def export_v1(path, build):
    """`build` gives `y` of `x`. The model has no main op."""
    with tf.Graph().as_default(), v1.Session() as session:
        y = build(x := v1.placeholder(tf.int64, [1]))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(path), {"x": x}, {"y": y})
    return path


def holding(**parts):
    module = tf.Module()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def answers(model, calls, argument=ONE):
    call = model.signatures["serving_default"]
    return [np.asarray(call(x=argument)["y"]).tolist() for _ in range(calls)]


def in_tensorflow(path, calls):
    return answers(tf.saved_model.load(str(path)), calls, tf.constant(ONE))


def assert_acts_as_in_tensorflow(path):
    """Also warm, pickled, saved and optimised. A model may change its state in each call."""
    expected, saved = in_tensorflow(path, 4), path.with_name("saved")
    assert answers(headrace.load(path), 2) == expected[:2]
    model = headrace.load(path)
    assert answers(model, 2) == expected[:2]
    assert answers(pickle.loads(pickle.dumps(model)), 2) == expected[2:]
    model.save(saved)
    assert in_tensorflow(saved, 2) == answers(headrace.load(saved), 2) == expected[2:]
    assert listing(saved).keys() == listing(path).keys()
    for passes in NAMES, [name for name in NAMES if name != "freeze"]:
        optimize_model(read_model(path), out := path.with_name("out"), Request(passes=passes))
        model = headrace.load(out)
        assert in_tensorflow(out, 2) == answers(model, 2) == expected[:2]
        model.save(out)
        assert in_tensorflow(out, 2) == expected[2:]


def listing(path):
    prefix = path / "variables" / "variables"
    return dict(tf.train.list_variables(str(prefix))) if any(prefix.parent.iterdir()) else {}


def stored(path, key):
    return tf.train.load_variable(str(path / "variables" / "variables"), key).tolist()


def counting_module(is_anonymous):
    options = {"experimental_is_anonymous": is_anonymous}
    pairs = tf.lookup.KeyValueTensorInitializer(ONE, ONE * 7)
    m = holding(
        nested={"a.b/c": [tf.Variable(ONE * 2), tf.Variable(ONE * 3)]},
        static=tf.lookup.StaticHashTable(pairs, -1, **options),
        mutable=tables.MutableHashTable(tf.int64, tf.int64, -1, **options),
        vectors=tables.MutableHashTable(tf.int64, tf.int64, [-1, -1], **options),
        dense=tables.DenseHashTable(tf.int64, tf.int64, -1, -2, -3, 8, **options),
        unused=tables.MutableHashTable(tf.int64, tf.int64, -1, **options),
    )
    for value, table in enumerate([m.mutable, m.dense, m.unused], 10):
        table.insert(ONE, ONE * value)
    m.vectors.insert(ONE, np.int64([[20, 21]]))
    return m


def count(m, x):
    for table in m.mutable, m.dense, m.vectors:
        table.insert(x, table.lookup(x) + 1)
    first, second = m.nested["a.b/c"]
    found = (table.lookup(x) for table in (m.static, m.mutable, m.dense))
    return tf.concat([first.assign_add(x), second, *found, m.vectors.lookup(x)[0]], 0)


@pytest.mark.parametrize(
    ("with_saver", "is_anonymous", "is_exported_twice"),
    [(False, False, False), (True, True, False), (True, True, True), (False, True, True)],
)
def test_variables_and_tables(tmp_path, with_saver, is_anonymous, is_exported_twice):
    m = counting_module(is_anonymous)
    if is_exported_twice:
        m.count = tf.function(lambda x: count(m, x), [KEY], autograph=False)
        loaded = tf.saved_model.load(str(export(tmp_path / "first", m)))
        path = export(tmp_path / "m", loaded, with_saver, serving_default=loaded.count)
    else:
        path = export(tmp_path / "m", m, with_saver, serving_default=lambda x: count(m, x))
    assert_acts_as_in_tensorflow(path)
    assert stored(tmp_path / "saved", "unused/.ATTRIBUTES/table-values") == [12]


def test_with_no_saver_every_kind_of_variable_has_its_value(tmp_path):
    (tmp_path / "words").write_text("a\nb\n")
    m = holding(
        idle=[tf.Variable(ONE * value) for value in (4, 5, 6)],
        used=tf.Variable([2.0]),
        sharded=ShardedVariable([tf.Variable(part, name="shard") for part in ([1.0, 2.0], [3.0])]),
        optimizer=v1.train.MomentumOptimizer(0.5, 0.5),
        asset=tf.saved_model.Asset(str(tmp_path / "words")),
    )
    m.optimizer.apply_gradients([(tf.ones(1), m.used)])

    def serve(x):
        slot = m.optimizer.get_slot(m.used, "momentum").assign_add([1.0])
        return tf.concat([m.used, slot, m.sharded], 0)

    plain = headrace.load(export(tmp_path / "plain", m, serving_default=serve))
    path = export(tmp_path / "m", m, with_saver=False, serving_default=serve)
    model = headrace.load(path)
    names = [name for name, value in model.variables.items() if value.dtype != object]
    assert len(names) == 6
    assert all(np.array_equal(model.variables[name], plain.variables[name]) for name in names)
    assert answers(model, 1) == [[1.5, 2, 1, 2, 3]]


def test_keras_layers_whose_variables_the_saver_leaves_out(tmp_path):
    m = holding(dense=tf.keras.layers.Dense(2, kernel_initializer="ones"))
    m.dense.build((1, 1))

    def serve(x):
        m.dense.bias.assign_add([1.0, 2.0])
        return m.dense(tf.cast(x[None], tf.float32))

    assert_acts_as_in_tensorflow(export(tmp_path / "m", m, serving_default=serve))


def rare(name):
    if name == "variant":
        return tf.raw_ops.TensorListFromTensor(tensor=[1.0, 2.0], element_shape=np.int32([]))
    return tf.constant(np.array([1, 0, 1], getattr(tf.dtypes.experimental, name).as_numpy_dtype))


def use_rare(variable):
    if variable.dtype == tf.variant:
        return tf.raw_ops.TensorListStack(
            input_handle=variable, element_shape=np.int32([]), element_dtype=tf.float32
        )
    return tf.cast(variable, tf.float32)


@pytest.mark.parametrize(
    ("name", "with_saver"), [("float8_e4m3fn", True), ("int4", False), ("variant", True)]
)
def test_an_unused_variable_of_a_rare_dtype(tmp_path, name, with_saver):
    m = holding(rare=tf.Variable(rare(name), trainable=False), total=tf.Variable(ONE))
    path = export(tmp_path / "m", m, with_saver, serving_default=lambda x: m.total.assign_add(x))
    assert_acts_as_in_tensorflow(path)
    again = tf.saved_model.load(str(tmp_path / "saved")).rare
    value = use_rare if name == "variant" else tf.convert_to_tensor
    assert value(again).numpy().tobytes() == value(m.rare).numpy().tobytes()


@pytest.mark.parametrize("name", ["float8_e5m2", "variant"])
def test_a_rare_dtype_fails_only_the_signature_that_uses_it(tmp_path, name):
    m = holding(rare=tf.Variable(rare(name), trainable=False), scale=tf.Variable(ONE * 3))
    functions = {"serving_default": lambda x: x * m.scale, "rare": lambda x: use_rare(m.rare)}
    path = export(tmp_path / "m", m, **functions)
    optimize_model(read_model(path), tmp_path / "out", Request())
    for each in path, tmp_path / "out":
        model, theirs = headrace.load(each), tf.saved_model.load(str(each))
        assert answers(model, 1) == [[3]]
        with pytest.raises(headrace.UnimplementedError, match=f"(?i){name}"):
            model.signatures["rare"](x=ONE)
        got = theirs.signatures["rare"](x=tf.constant(ONE))["y"]
        np.testing.assert_array_equal(got, use_rare(m.rare))


def test_a_tf1_model_with_no_main_op(tmp_path):
    (tmp_path / "words").write_text("a\nb\n")

    def build(x):
        v1.Variable(rare("float8_e5m2"), trainable=False)
        total = v1.Variable(ONE * 2)
        local = v1.Variable(ONE * 9, collections=[v1.GraphKeys.LOCAL_VARIABLES])
        table = v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(ONE, ONE * 5), -1)
        lines = tf.lookup.TextFileInitializer(str(tmp_path / "words"), tf.int64, -1, tf.string, -2)
        is_b = tf.cast(tf.equal(v1.lookup.StaticHashTable(lines, "").lookup(x), "b"), tf.int64)
        v1.tables_initializer()
        return tf.concat([total.assign_add(x), local, table.lookup(x), is_b], 0)

    assert_acts_as_in_tensorflow(path := export_v1(tmp_path / "m", build))
    model = headrace.load(path, allow_files=[tmp_path])
    model.run([], targets=["init_all_tables"])  # as programs had to
    assert answers(model, 1) == [[3, 9, 5, 1]]


def test_an_initializer_that_nobody_asked_for_matters_only_to_a_signature(tmp_path):
    def build(x, is_used):
        table = tf.raw_ops.HashTableV2(key_dtype=tf.int64, value_dtype=tf.int64)
        fill = tf.raw_ops.InitializeTableFromTextFileV2(
            table_handle=table, filename=str(tmp_path / "outside"), key_index=-1, value_index=0
        )
        v1.add_to_collection(v1.GraphKeys.TABLE_INITIALIZERS, fill)
        fed = v1.placeholder(tf.int64, [1], "fed")
        local = v1.Variable(fed, name="local", collections=[v1.GraphKeys.LOCAL_VARIABLES])
        found = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=x, default_value=x[0])
        return local + (found if is_used else x)

    path = export_v1(tmp_path / "unused", lambda x: build(x, False))
    optimize_model(read_model(path), tmp_path / "out", Request())
    for model in map(headrace.load, [path, path, tmp_path / "out"]):
        model.run([], {"fed": [4]}, ["local/Assign"])
        assert answers(model, 1) == [[5]]
    with pytest.raises(headrace.PermissionDeniedError, match="allow_files"):
        headrace.load(export_v1(tmp_path / "used", lambda x: build(x, True)))


@pytest.mark.parametrize("is_in_place", [False, True])
def test_saving_keeps_what_only_another_graph_restores(tmp_path, is_in_place):
    def variables(is_training):
        partitioner = v1.fixed_size_partitioner(2)
        v1.get_variable("scale", initializer=2.0)
        parts = list(
            v1.get_variable(
                "rows", [4], initializer=v1.constant_initializer([1, 2]), partitioner=partitioner
            )
        )
        if is_training:
            v1.get_variable(
                "moments", [2], initializer=v1.constant_initializer(5), partitioner=partitioner
            )
            v1.get_variable("note", initializer="mine")
            return v1.train.Saver()
        return v1.train.Saver([v1.global_variables()[0], parts[1]])

    builder = v1.saved_model.Builder(str(path := tmp_path / "m"))
    with tf.Graph().as_default(), v1.Session() as session:
        saver = variables(True)
        session.run(v1.global_variables_initializer())
        builder.add_meta_graph_and_variables(session, ["train"], saver=saver)
    with tf.Graph().as_default():
        builder.add_meta_graph(["serve"], saver=variables(False))
    builder.save()

    model = headrace.load(path)
    model.variables["scale"], model.variables["rows/part_1"] = 7, [8, 9]
    if not is_in_place:
        shutil.rmtree(path)
    model.save(path := path if is_in_place else tmp_path / "copy")
    with tf.Graph().as_default(), v1.Session() as session:
        v1.saved_model.load(session, ["train"], str(path))
        values = [np.ravel(value).tolist() for value in session.run(v1.global_variables())]
    assert values == [[7], [1, 2], [8, 9], [5], [5], [b"mine"]]


@pytest.mark.parametrize("with_saver", [True, False])
def test_saving_a_graph_that_came_with_no_checkpoint(tmp_path, with_saver):
    with tf.Graph().as_default():
        v1.Variable(2.0, name="scale")
        (v1.train.Saver() if with_saver else v1.train).export_meta_graph(str(tmp_path / "m.meta"))
    model = headrace.load(tmp_path / "m.meta")
    model.run([], targets=["scale/Assign"])
    model.variables["scale"] = 3
    model.save(tmp_path / "saved")
    assert stored(tmp_path / "saved", "scale") == 3
    assert headrace.load(tmp_path / "saved").variables["scale"] == 3


def test_saving_in_place_spares_files_that_were_edited_since_loading(tmp_path):
    (tmp_path / "words").write_text("loaded")
    m = holding(asset=tf.saved_model.Asset(str(tmp_path / "words")))
    path = export(tmp_path / "m", m, serving_default=lambda x: tf.io.read_file(m.asset))
    (path / "assets.extra").mkdir()
    for text in "loaded", "edited":
        for name in "assets/words", "assets/labels", "assets.extra/requests":
            (path / name).write_text(text)
        if text == "loaded":
            model = headrace.load(path)
    model.save(path)
    assets = {name: text for name, text in contents(path).items() if name.startswith("assets")}
    assert assets == {
        "assets/words": b"loaded",
        "assets/labels": b"edited",
        "assets.extra/requests": b"edited",
    }


def test_damaged_objects_give_an_answer_or_an_error_of_ours(tmp_path):
    m = counting_module(True)
    path = export(tmp_path / "m", m, with_saver=False, serving_default=lambda x: count(m, x))
    original, random = (path / "saved_model.pb").read_bytes(), np.random.default_rng(0)
    outcomes = set()
    for _ in range(60):
        saved = SavedModel.FromString(original)
        objects = saved.meta_graphs[0].object_graph_def
        numbers = iter(random.integers(-2, len(objects.nodes) + 2, 1000).tolist())
        for node in objects.nodes:
            for child in (each for each in node.children if random.random() < 0.05):
                child.node_id = next(numbers)
            node.slot_variables.add(slot_variable_node_id=next(numbers))
        for _, function in sorted(objects.concrete_functions.items()):
            if random.random() < 0.2:
                function.bound_inputs.append(next(numbers))
        (path / "saved_model.pb").write_bytes(saved.SerializeToString())
        try:
            outcomes.add(type(headrace.load(path, backend="reference")(x=ONE)))
        except headrace.Error as error:
            outcomes.add(type(error))
    assert dict in outcomes
    assert len(outcomes) > 1
    assert headrace.InternalError not in outcomes
