"""Each family's rules, run by TensorFlow and by headrace, against the per-element result."""

import numpy as np
import pytest
import tensorflow as tf
from arrays import normal
from pipelines import assert_both_ways_match, ran_batched

import headrace

ROWS, BATCH = 7, 3  # the batch size equals a row's first size, and the last batch has one row


MATRICES = normal(ROWS, 3, 4), np.array([2, 0, 1, 1, 0, 2, 1], np.int32)
IMAGES = np.random.default_rng(0).random((ROWS, 6, 5, 3), np.float32), MATRICES[1]
LINES = (["a b c", "", "C  d", "b", "a a a a a b", " e ", "d c"], MATRICES[1])
V3, V4, W, KERNEL = normal(3), normal(4), normal(4, 3), normal(2, 2, 3, 2)
VARIABLE = tf.Variable(W)
TABLE = tf.lookup.StaticHashTable(
    tf.lookup.KeyValueTensorInitializer(["a", "b", "c"], [1, 2, 3]), 9
)


def ids(line):
    return TABLE.lookup(tf.strings.split(line))


def fitted(x, size=4):
    return tf.pad(x[:size], [[0, size - tf.shape(x[:size])[0]]], constant_values=-1)


def count_down(x, i):
    """12 // n fails for a row that has stopped."""
    return tf.while_loop(lambda n, s: n > 0, lambda n, s: (n - 1, s + 12 // n), (i, 0))


def nested_loops(x, i):
    def step(n, total):
        return n + 1, tf.cond(
            n % 2 == 0, lambda: total + count_down(x, n + i)[1], lambda: total * 2
        )

    return tf.while_loop(lambda n, _: n <= i, step, (0, 1))


@tf.function
def helper(x):
    return tf.nn.softmax(x) + VARIABLE[0, 0]


def checked(x, i):
    tf.debugging.assert_less(i, 3)
    return tf.debugging.check_numerics(x, "x")


ON_MATRICES = {
    "scalar and captured vector": lambda x, i: tf.cast(i, tf.float32) + V3,
    "ranks": lambda x, i: x * x[0] - x[0, 0] + V4,
    "where": lambda x, i: tf.where(i > 0, x, V4),
    "old where": lambda x, i: tf.compat.v1.where(x[:, 0] > 0, x, -x),
    "add_n, bias": lambda x, i: tf.add_n([tf.nn.bias_add(x, x[1]), tf.ones([3, 4])]),
    "constant result": lambda x, i: (V3, 1, "s"),
    "reductions": lambda x, i: (tf.reduce_sum(x), tf.reduce_max(x, 0), tf.reduce_mean(x, -1, True)),
    "no axes": lambda x, i: (tf.reduce_sum(x, []), tf.reduce_sum(i)),
    "arg, scan, top": lambda x, i: (tf.argmax(x), tf.cumsum(x, -2), tf.sort(x), tf.argsort(x)),
    "reverse, roll": lambda x, i: (tf.reverse(x, [0]), tf.roll(x, 1, 1)),
    "squeeze": lambda x, i: (tf.squeeze(x[:1]), tf.squeeze(x), tf.squeeze(x[None], 0)),
    "reshape": lambda x, i: (tf.reshape(x, [-1, 2]), tf.expand_dims(x, -1), tf.transpose(x)),
    "shape": lambda x, i: (tf.raw_ops.Shape(input=x), tf.raw_ops.Size(input=x), x * 1),
    "broadcast": lambda x, i: (tf.broadcast_to(i, [3, 2]), tf.fill([3], i), tf.tile(x, [2, 1])),
    "joins": lambda x, i: (tf.stack([x[0], V4], -1), tf.concat([x, W.T], 0)),
    "cuts": lambda x, i: (*tf.unstack(x), *tf.split(x, 2, 1), *tf.split(x, [1, -1])),
    "pad": lambda x, i: (tf.pad(x, [[1, 0], [0, 2]]), tf.pad(x, [[1, 1], [0, 1]], "REFLECT")),
    "one hot": lambda x, i: (tf.one_hot(i, 3), tf.one_hot([i, 0, 1], 3, axis=0)),
    "slices": lambda x, i: (x[..., None, ::-2], x[-1], tf.slice(x, [1, 0], [-1, 2])),
    "index by row": lambda x, i: (x[i], x[1:, -1 - i], x[i, i], tf.constant(W)[i - 2]),
    "window by row": lambda x, i: (tf.slice(x, [0, i], [3, 2]), x[:, i : i + 2]),
    "gather": lambda x, i: (tf.gather(x, [i, 0], axis=1), tf.gather(x, [1, 1]), tf.gather(W, i)),
    "gather shared": lambda x, i: (tf.gather(W, [[i, 0]], axis=1), tf.gather(VARIABLE, [i])),
    "gather batched": lambda x, i: tf.gather(x, [[i], [0], [1]], batch_dims=1),
    "gather_nd": lambda x, i: (
        tf.gather_nd(x, [[i, 1]]),
        tf.gather_nd(W, [i]),
        tf.gather_nd(x, [0]),
    ),
    "scatter": lambda x, i: (
        tf.scatter_nd([[i], [0]], x[:2], [3, 4]),
        tf.tensor_scatter_nd_update(W, [[i, 1]], [5.0]),
    ),
    "segments": lambda x, i: tf.math.unsorted_segment_sum(x, [i, i - 1, 0], 3),
    "matmul": lambda x, i: (x @ W, W @ x, tf.matmul(x, x, True), tf.matmul(x, x, False, True)),
    "batch matmul": lambda x, i: (x @ tf.stack([W, W, W]), tf.einsum("ab,bc->ca", x, W)),
    "call": lambda x, i: helper(x),
    "checks": checked,
    "select": lambda x, i: tf.cond(i > 0, lambda: x + 1, lambda: tf.ones([3, 4])),
    "branch that can fail": lambda x, i: tf.cond(i > 0, lambda: 6 // i, lambda: -1),
    "branch never taken": lambda x, i: tf.cond(i > 5, lambda: x[i + 9], lambda: x[0]),
    "shared condition": lambda x, i: tf.cond(VARIABLE[0, 0] > 0, lambda: x, lambda: -x),
    "case": lambda x, i: tf.switch_case(i * 2 - 1, [lambda: x[0], lambda: x[i], lambda: V4 + 0]),
    "masked loop": count_down,
    "nested loops": nested_loops,
    "counted loop": lambda x, i: tf.while_loop(
        lambda n, s: n < 3, lambda n, s: (n + 1, s + x[n]), (0, tf.zeros(4))
    ),
    "growing loop": lambda x, i: (
        tf.shape(
            tf.while_loop(
                lambda s: tf.size(s) < 9,
                lambda s: (tf.tile(s, [2]),),
                (x[0],),
                (tf.TensorShape([None]),),
            )[0]
        )
        + i
    ),
    "bounded loop": lambda x, i: tf.while_loop(
        lambda n: n < 3, lambda n: (n + 1,), (i,), maximum_iterations=2
    )[0],
}
ON_IMAGES = {
    "convolution": lambda x, i: tf.nn.max_pool(
        tf.nn.conv2d(x[None], KERNEL, 1, "SAME"), 2, 1, "VALID"
    ),
    "resize": lambda x, i: (tf.image.resize(x, [3, 4]), tf.image.resize(x, [7, 7], "nearest")),
    "colour": lambda x, i: (tf.image.adjust_contrast(x, 2), tf.image.rgb_to_grayscale(x)),
    "contrast by row": lambda x, i: tf.image.adjust_contrast(x, tf.cast(i, tf.float32)),
    "geometry": lambda x, i: (tf.image.rot90(x), tf.image.central_crop(x, 0.5)),
    "standardise": lambda x, i: tf.image.per_image_standardization(x),
    "crop": lambda x, i: tf.image.crop_to_bounding_box(x, i, 1, 3, 3),
}
ON_LINES = {
    "edit": lambda s, i: tf.strings.regex_replace(tf.strings.upper(s), "A", "x") + "!",
    "join": lambda s, i: tf.strings.join([s, tf.strings.as_string([i, 1]), "-"]),
    "bytes": lambda s, i: tf.io.decode_raw(tf.strings.substr(s + "....", 0, 4), tf.int16),
    "csv": lambda s, i: tuple(tf.io.decode_csv(s + ",2", ["none", 0.0])),
    "lookup": lambda s, i: TABLE.lookup(s),
    "tokens": lambda s, i: fitted(ids(s)),
    "token slices": lambda s, i: (fitted(ids(s)[i:-1] * i), fitted(ids(s)[..., -2:])),
    "token sum": lambda s, i: tf.reduce_sum(tf.gather(tf.tile(W, [3, 1]), ids(s)), 0),
    "markers": lambda s, i: (fitted(tf.concat([[7], ids(s), [i]], 0), 5), ids(s + " z")[-1]),
    "separator": lambda s, i: tf.size(tf.strings.split(s, " ", maxsplit=2)),
}
PARTLY = {
    "no rule": (MATRICES, lambda x, i: tf.linalg.diag(x[0] * 2) + 1, ["MatrixDiagV3"]),
    "size from data": (MATRICES, lambda x, i: tf.reduce_sum(x[x > 0]) + x, ["Where"]),
    "size used twice": (
        MATRICES,
        lambda x, i: (lambda r: tf.reduce_sum(r * (tf.reduce_max(r) + 1)))(tf.range(i + 1)) * 2,
        ["Range"],
    ),
    "list": (
        MATRICES,
        lambda x, i: tf.map_fn(lambda row: row * 2, x + 1),
        ["TensorListFromTensor"],
    ),
    "seed by row": (
        MATRICES,
        lambda x, i: x + tf.random.stateless_normal([4], [i, 1]),
        ["Stateless"],
    ),
    "six axes": (MATRICES, lambda x, i: tf.reshape(x + 1, [1, 3, 2, 1, 2]), ["6 axes"]),
    "in a branch": (
        MATRICES,
        lambda x, i: tf.cond(i > 0, lambda: tf.reduce_sum(tf.range(6 // i)), lambda: i),
        ["Range"],
    ),
    "ragged rows": (LINES, lambda s, i: tf.size(tf.unique(ids(s))[0]), ["differ in length"]),
}


def pipeline_of(columns, function):
    return tf.data.Dataset.from_tensor_slices(columns).map(function).batch(BATCH)


def untraced(function):
    return tf.autograph.experimental.do_not_convert(lambda *element: function(*element))


@pytest.mark.parametrize("name", [*ON_MATRICES, *ON_IMAGES, *ON_LINES])
def test_is_vectorised_whole(name):
    columns = MATRICES if name in ON_MATRICES else IMAGES if name in ON_IMAGES else LINES
    dataset = pipeline_of(columns, untraced((ON_MATRICES | ON_IMAGES | ON_LINES)[name]))
    pipeline, (_, error) = assert_both_ways_match(dataset)
    assert error is None
    assert headrace.data.explain(dataset).endswith(": vectorised")
    assert ran_batched(pipeline)


@pytest.mark.parametrize("name", PARTLY)
def test_is_vectorised_around_a_loop(name):
    columns, function, words = PARTLY[name]
    dataset = pipeline_of(columns, untraced(function))
    pipeline, (_, error) = assert_both_ways_match(dataset)
    assert error is None
    said = headrace.data.explain(dataset)
    assert all(word in said for word in ["vectorised, but", *words]), said
    assert ran_batched(pipeline)


FAILING = {
    "division": lambda x, i: 6 // (i - 1),
    "index": lambda x, i: x[i + 1],
    "negative index": lambda x, i: x[-2 - i],
    "slice": lambda x, i: tf.slice(x, [i, 0], [3, 4]),
    "assertion": lambda x, i: checked(x, i + 1),
    "segment": lambda x, i: tf.math.unsorted_segment_sum(x, [i + 1, 0, 0], 3),
    "taken branch": lambda x, i: tf.cond(i < 2, lambda: 6 // i, lambda: i),
    "shapes that differ": lambda x, i: x[i : 2 * i] + 1,
}


@pytest.mark.parametrize("name", FAILING)
def test_errors_are_kept(name):
    _, (_, error) = assert_both_ways_match(pipeline_of(MATRICES, untraced(FAILING[name])))
    assert error == "InvalidArgumentError"


def record(i):
    example = tf.train.Example()
    example.features.feature["tags"].int64_list.value.extend(range(i % 4))
    example.features.feature["raw"].bytes_list.value.append(bytes([i, 1, 2, 3]))
    if i % 2:
        example.features.feature["x"].float_list.value.extend([i, 0.5])
    return example.SerializeToString()


@pytest.mark.parametrize("tags", [tf.io.VarLenFeature(tf.int64), tf.io.RaggedFeature(tf.int64)])
def test_parsing(tags):
    def parse(serialized):
        fixed = tf.io.FixedLenFeature
        schema = {"tags": tags, "raw": fixed([], tf.string), "x": fixed([2], tf.float32, [7, 8])}
        found = tf.io.parse_single_example(serialized, schema)
        values = getattr(found["tags"], "values", found["tags"])
        return (
            fitted(values),
            found["x"],
            tf.reshape(tf.io.decode_raw(found["raw"], tf.uint8), [2, 2]),
        )

    dataset = pipeline_of(list(map(record, range(ROWS))), untraced(parse))
    pipeline, _ = assert_both_ways_match(dataset)
    assert headrace.data.explain(dataset).endswith(": vectorised")
    assert ran_batched(pipeline)


def draw():
    return tf.random.uniform([], dtype=tf.float64)  # two float32 draws are equal too often


RANDOM = {
    "with a rule": lambda i: draw(),
    "seeded": lambda i: tf.random.normal([], seed=1),
    "without a rule": lambda i: (
        tf.random.gamma([], 2.0, dtype=tf.float64) + tf.cast(i * 0, tf.float64)
    ),
    "in a branch": lambda i: tf.cond(VARIABLE[0, 0] < 99, lambda: draw(), lambda: np.float64(0)),
    "in a loop": lambda i: tf.while_loop(
        lambda n, s: n < 2, lambda n, s: (n + 1, s + draw()), (0, np.float64(0))
    )[1],
}


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize("run", ["vectorize", "from_tensorflow"])
def test_each_element_draws_anew(name, run):
    dataset = tf.data.Dataset.range(12).map(untraced(RANDOM[name])).batch(4, drop_remainder=True)
    assert "vectorised" in headrace.data.explain(dataset)
    assert len(set(np.concatenate(list(getattr(headrace.data, run)(dataset))))) == 12
