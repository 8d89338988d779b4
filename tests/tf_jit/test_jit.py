import collections
import contextlib
import threading

import numpy as np
import pytest
import tensorflow as tf
from arrays import normal

import headrace
from headrace.backends.cpu.prepare import WeightTransform
from headrace.ops.flow import printing

Pair = collections.namedtuple("Pair", "left right")


def assert_same(got, want):
    tf.nest.assert_same_structure(got, want, expand_composites=True)
    for ours, theirs in zip(*(tf.nest.flatten(x, expand_composites=True) for x in (got, want))):
        if theirs is None:
            assert ours is None
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.is_floating:
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
        else:
            np.testing.assert_array_equal(ours, theirs)


@pytest.fixture
def packed(monkeypatch):
    """The weights that have been packed."""
    transforms, compute = [], WeightTransform.compute
    monkeypatch.setattr(
        WeightTransform, "compute", lambda *x: transforms.append(x[0]) or compute(*x)
    )
    return transforms


def test_nested_arguments_and_results():
    def f(pair, named, scale=2.0, *, flag=False):
        total = pair[0] * scale - pair[1] + named["b"] * named["a"]
        return {"pair": Pair(total, None), "list": [-total if flag else total, 7], "text": "hi"}

    fast = headrace.jit(f)
    x = tf.constant(normal(3))
    for pair, named, rest in [
        ((x, x), {"b": x, "a": x}, {}),  # one tensor throughout must not fix the order
        ((x, normal(3, seed=1)), {"b": normal(3, seed=2), "a": x}, {}),
        ((x, x + 1), {"b": x + 2, "a": x + 3}, {}),
        (Pair(x, x + 1), {"a": x + 2, "b": x + 3}, {"scale": 3.0}),
        ([x, x + 1], {"a": x + 2, "b": x + 3}, {"flag": True, "scale": x}),
        ([x, x + 1], {"a": x + 2, "b": x + 3}, {"flag": False, "scale": x}),
    ]:
        for _ in range(2):
            assert_same(fast(pair, named, **rest), tf.function(f)(pair, named, **rest))


def test_strings_ragged_and_sparse():
    def f(words, ragged, sparse):
        return tf.strings.upper(words), ragged * 2, tf.sparse.to_dense(sparse), sparse

    sparse = tf.SparseTensor([[0, 1]], [2.0], [2, 2])
    for words in (tf.constant("a\0"), np.array([b"x", b"yz"], object)):
        arguments = words, tf.ragged.constant([[1, 2], [3]]), sparse
        assert_same(headrace.jit(f)(*arguments), tf.function(f)(*arguments))


def test_an_input_signature_converts_checks_and_leaves_sizes_open():
    f = tf.function(lambda x: tf.reduce_sum(x * x, 1), [tf.TensorSpec([None, 2])])
    fast = headrace.jit(f)
    for x in ([[1, 2]], np.ones((1, 2)), np.ones((1, 2)), *(normal(n, 2) for n in range(2, 7))):
        assert_same(fast(x), f(x))
    assert len(fast.compilations) == 2
    with pytest.raises(TypeError):
        fast(normal(2, 3))


def test_variables_are_read_as_they_are_now_and_packed_only_when_they_change(packed):
    weight, table = tf.Variable(normal(64, 64, seed=1)), tf.Variable(normal(64, 64, seed=2))
    scale, constant = tf.Variable(1.0), tf.constant(normal(64, 64, seed=3))

    def f(x):
        return tf.gather(table, [1, 2]) + (x @ weight @ table @ constant) * scale / 512

    fast, x = headrace.jit(f), normal(2, 64)
    for change in [
        lambda: None,
        lambda: weight.assign(normal(64, 64, seed=4)),
        lambda: weight.assign_add(normal(64, 64, seed=5)),
        lambda: weight[3].assign(normal(64)),
        lambda: table.scatter_nd_update([[1]], normal(1, 64, seed=6)),
        lambda: table.scatter_add(tf.IndexedSlices(normal(1, 64, seed=7), [2])),
        lambda: scale.assign_add(1),
        tf.function(lambda: weight.assign_sub(weight * 0.5), jit_compile=True),
    ]:
        change()
        assert_same(fast(x), f(x))
        count = len(packed)
        assert_same(fast(x), f(x))  # TensorFlow's gather has moved the table in between
        assert len(packed) == count > 0
    assert len(fast.compilations) == 1


def test_writes_reach_variables_and_leave_earlier_values_alone():
    def build():
        weight, steps = tf.Variable(np.eye(4, dtype="f")), tf.Variable(0)

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(x @ weight - 1))
            weight.assign_sub(0.1 * tape.gradient(loss, weight))
            return loss, steps.assign_add(1).read_value()

        return step, weight, steps

    (ours, *our_state), (theirs, *their_state) = build(), build()
    fast, history = headrace.jit(ours), []
    for i in range(4):
        x = normal(3, 4, seed=i)
        assert_same(fast(x), theirs(x))
        history.append([[v.read_value() for v in state] for state in (our_state, their_state)])
        if i == 1:
            for weight in (our_state[0], their_state[0]):
                weight.assign_add(tf.ones((4, 4)))
    for got, want in history:
        assert_same(got, want)


def test_a_write_before_a_failure_lasts():
    count = tf.Variable(0)

    @headrace.jit
    def f(x):
        count.assign_add(1)
        tf.debugging.assert_less(count + x, 2, "too many")

    assert f(tf.constant(0)) is None
    with pytest.raises(headrace.InvalidArgumentError, match="too many"):
        f(tf.constant(0))
    assert count.numpy() == 2


def test_variables_as_arguments_and_of_strings():
    a, b, text = tf.Variable([1.0]), tf.Variable([10.0]), tf.Variable(["x"])

    @headrace.jit
    def f(target, source):
        target.assign_add(source)
        text.assign(text + "y")

    for pair in [(a, b), (b, a), (a, a)]:
        f(*pair)
    text.assign(text + "z")
    f(b, a)
    assert (a.numpy(), b.numpy(), text.numpy()) == ([22], [43], [b"xyyyzy"])


def test_tables():
    fixed = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [5]), -1)
    seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0)

    @headrace.jit
    def f(keys):
        seen.insert(keys, seen.lookup(keys) + fixed.lookup(keys))
        return seen.size()

    seen.insert(["b"], [10])
    assert f(tf.constant(["a", "b"])) == 2
    assert seen.lookup(["a", "b"]).numpy().tolist() == [5, 9]


def test_tables_whose_keys_or_values_are_vectors():
    rows = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [0.0, 1.0])
    pairs = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, 7.0, [0, 0], [0, 1])
    keys = tf.constant([[1, 2], [3, 4], [5, 6]], tf.int64)
    rows.insert(keys[0], [[2.0, 3.0], [4.0, 5.0]])
    pairs.insert(keys[1:2], [9.0])
    for table in rows, pairs:
        fast = headrace.jit(lambda keys, table=table: table.lookup(keys) * 2)
        np.testing.assert_equal(fast(keys).numpy(), table.lookup(keys).numpy() * 2, strict=True)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_keras(package):
    keras = pytest.importorskip(package)
    keras.utils.set_random_seed(0)
    layers = keras.layers
    image, ids = keras.Input((6, 6, 2)), keras.Input((3,), dtype="int32")
    x = layers.BatchNormalization()(layers.Conv2D(4, 3)(image))
    parts = [layers.Flatten()(x), layers.Flatten()(layers.Embedding(5, 2)(ids))]
    model = keras.Model([image, ids], {"y": layers.Dense(2)(layers.Concatenate()(parts))})
    fast = headrace.jit(model)
    for batch in range(1, 6):
        inputs = [normal(batch, 6, 6, 2), np.ones((batch, 3), np.int32)]
        assert_same(fast(inputs), model(inputs))
    assert len(fast.compilations) <= 3

    start = model.get_weights()
    got, after = fast(inputs, training=True), model.get_weights()
    model.set_weights(start)
    assert_same(got, model(inputs, training=True))
    assert_same(*([*map(tf.constant, x)] for x in (after, model.get_weights())))
    assert any((a != b).any() for a, b in zip(start, after))


def test_methods_that_make_variables_and_call_each_other():
    class Counter(tf.Module):
        total = None

        @headrace.jit
        def add(self, x):
            if self.total is None:
                self.total = tf.Variable(tf.ones(()))
            return self.total.assign_add(self.twice(x))

        @headrace.jit
        def twice(self, x):
            return 2 * x

    first, second = Counter(), Counter()
    assert [float(c.add(tf.ones(()))) for c in (first, first, second)] == [3, 5, 3]


def test_concrete_and_restored_functions(tmp_path):
    module = tf.Module()
    module.v = tf.Variable([1.0, 2.0])
    module.f = tf.function(lambda x: {"y": x * module.v}, [tf.TensorSpec([2])])
    tf.saved_model.save(module, str(tmp_path), module.f)
    restored, x = tf.saved_model.load(str(tmp_path)), tf.constant([3.0, 4.0])
    for f in (module.f.get_concrete_function(), restored.f, restored.signatures["serving_default"]):
        assert_same(headrace.jit(f)(x=x), module.f(x))


@pytest.mark.parametrize("functions", [1, 3])
def test_threads_lose_no_write(functions):
    count = tf.Variable(0)
    bumps = [headrace.jit(lambda: count.assign_add(1)) for _ in range(functions)] * 3

    def work(bump):
        for _ in range(200):
            bump()

    threads = [threading.Thread(target=work, args=[bump]) for bump in bumps[:3]]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert count.numpy() == 600


@pytest.mark.parametrize("shape", [(), (300,)])
def test_a_write_by_tensorflow_during_a_call_is_not_lost(shape, monkeypatch):
    shared, own, read = (tf.Variable(tf.zeros(shape)) for _ in range(3))

    @headrace.jit
    def step():
        tf.print("running")
        shared.assign_add(tf.ones(shape) + 0 * read)
        own.assign_add(tf.ones(shape))

    def while_it_runs(action):
        monkeypatch.setattr(printing, "_write", lambda *_: action())

    while_it_runs(lambda: shared.assign_add(tf.fill(shape, 10.0)))
    with pytest.raises(headrace.FailedPreconditionError, match="TensorFlow wrote"):
        step()
    assert (shared.numpy().min(), own.numpy().max()) == (10, 0)
    while_it_runs(lambda: (read.assign_add(tf.ones(shape)), shape and shared.sparse_read([0])))
    step()
    assert (shared.numpy().min(), own.numpy().max()) == (11, 1)


@pytest.mark.parametrize("dtype", [tf.int64, tf.float32])
def test_a_tally_loses_no_write_however_they_fall(dtype):
    count, done = tf.Variable(0, dtype=dtype), threading.Event()
    bump, ours, theirs = headrace.jit(lambda: count.assign_add(1)), [], []

    def work():
        while not done.wait(0.0005):
            theirs.append(count.assign_add(1))

    ours.append(bump())
    (thread := threading.Thread(target=work)).start()
    try:
        for _ in range(1000):
            with contextlib.suppress(headrace.FailedPreconditionError):
                ours.append(bump())
    finally:
        done.set()
        thread.join()
    assert count == len(ours) + len(theirs)


def test_summaries_are_written(tmp_path):
    def events(wrap, folder):
        writer = tf.summary.create_file_writer(str(folder))

        @wrap
        def step(x, n):
            with writer.as_default(), tf.summary.record_if(lambda: n != 1):
                tf.summary.write("loss", x * 2, step=n)
                tf.summary.write("note", "text", step=n)
            image = {"tensor": tf.ones([2, 2, 2, 1]) * x, "bad_color": np.uint8([0, 0, 0])}
            tf.raw_ops.WriteImageSummary(
                writer=writer._resource, step=n, tag="image", max_images=1, **image
            )

        for n in range(3):
            step(tf.constant(n / 2), tf.constant(n, tf.int64))
        writer.close()
        records = tf.data.TFRecordDataset(list(map(str, folder.iterdir()))).as_numpy_iterator()
        return sorted((x.step, str(x.summary)) for x in map(tf.compat.v1.Event.FromString, records))

    expected = events(tf.function, tmp_path / "theirs")
    assert len(expected) == 8
    assert events(headrace.jit, tmp_path / "ours") == expected


def test_setting_the_seed_starts_the_numbers_again():
    def draws(wrap):
        draw, found = wrap(lambda: tf.random.uniform([], seed=2)), []
        for _ in range(2):
            tf.random.set_seed(1)
            found += [float(draw()), float(draw())]
        return found

    assert draws(headrace.jit) == draws(tf.function)


def test_refusals():
    square, x = headrace.jit(lambda x: x * x), tf.constant(2.0)
    with pytest.raises(headrace.InvalidArgumentError, match="not int"):
        headrace.jit(3)
    with pytest.raises(headrace.FailedPreconditionError, match="outermost"):
        tf.function(lambda x: square(x), autograph=False)(x)
    with pytest.raises(headrace.UnimplementedError, match="EagerPyFunc"):
        headrace.jit(lambda x: tf.py_function(abs, [x], x.dtype))(x)
    with tf.GradientTape() as tape:
        assert square(x) == 4
        tape.watch(x)
        with pytest.raises(headrace.FailedPreconditionError, match="tape"):
            square(x)
    with (
        tf.autodiff.ForwardAccumulator(x, x),
        pytest.raises(headrace.FailedPreconditionError, match="tape"),
    ):
        square(x)
