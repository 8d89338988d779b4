"""Sparse embedding lookups and bags of words are fused, and keep their values and errors."""

import numpy as np
import pytest
import tensorflow as tf
from saved_models import assert_close, ints, normal, serving

import headrace
from headrace.backends.cpu.passes.bags import look_up_bags

TABLE = normal(12, 5)
SPARSE = {
    "indices": tf.TensorSpec([None, 2], tf.int64),
    "ids": tf.TensorSpec([None], tf.int64),
    "shape": tf.TensorSpec([2], tf.int64),
}


def sparse(rows, ids, row_count):
    indices = np.int64([rows, range(len(rows))]).T
    return {"indices": indices, "ids": np.int64(ids), "shape": np.int64([row_count, 9])}


REQUESTS = [
    sparse([0, 0, 0, 2, 3, 3], [4, 11, 4, -1, -5, 7], 5),
    sparse([2, 0, 2, 1], [1, 2, 3, 0], 3),  # out of order
    sparse([], [], 2),
    sparse([], [], 0),
    sparse([7, 0], [-1, 3], 1),  # the entry outside is dropped before anything looks at it
]


def safe(table, x, **options):
    return tf.nn.safe_embedding_lookup_sparse(table, x, **options)


def through_unique(table, x, combine=tf.sparse.segment_mean, also=lambda *_: 0.0):
    """As TensorFlow wrote it until 2.14, and as Keras' feature columns still come out."""
    filled, _ = tf.sparse.fill_empty_rows(tf.sparse.retain(x, x.values >= 0), 3)
    distinct, which = tf.unique(filled.values)
    rows = tf.gather(table, distinct)
    return combine(rows, which, tf.cast(filled.indices[:, 0], tf.int32)) + also(rows, which)


def weights_of(x):
    return x.with_values(tf.cast(x.values, tf.float32) / 4 + 1)


FUSED, UNFILLED = {"Unique", "SparseFillEmptyRows", "Where", "Select"}, {"Unique"}
LOOKUPS = {
    "mean": (safe, FUSED),
    "sum": (lambda t, x: safe(t, x, combiner="sum"), FUSED),
    "root_with_default": (lambda t, x: safe(t, x, combiner="sqrtn", default_id=2), FUSED),
    "unique": (through_unique, FUSED),
    "constant_table": (lambda _, x: through_unique(TABLE, x, tf.sparse.segment_sum), FUSED),
    "weighted": (lambda t, x: safe(t, x, sparse_weights=weights_of(x)), UNFILLED),
    "clipped": (lambda t, x: safe(t, x, max_norm=1.0), set()),
    "rows_used_again": (
        lambda t, x: through_unique(t, x, also=lambda y, _: tf.reduce_sum(y)),
        set(),
    ),
}


def lookup(tmp_path, name, options=None):
    table = tf.Variable(TABLE)

    def function(indices, ids, shape):
        return LOOKUPS[name][0](table, tf.SparseTensor(indices, ids, shape))

    return function, serving(tmp_path, function, options, [table], **SPARSE)


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_sparse_lookup_is_fused(tmp_path, name, backend):
    function, signature = lookup(tmp_path, name, {"backend": backend})
    for request in REQUESTS:
        assert_close(signature(**request)["out"], function(**request))
    assert not signature._log.on_host
    assert not LOOKUPS[name][1] & {node.op for node in signature._log.compiled.values()}


def test_a_fused_lookup_blames_the_node_that_tensorflow_does(tmp_path):
    _, signature = lookup(tmp_path, "unique")
    with pytest.raises(headrace.InvalidArgumentError, match=r"\(ResourceGather\).*12 is not in"):
        signature(**sparse([0, 0], [1, 12], 1))
    with pytest.raises(headrace.InvalidArgumentError, match=r"\(SparseFillEmptyRows\).*4 is not"):
        signature(**sparse([4], [1], 2))
    with pytest.raises(headrace.InvalidArgumentError, match="no index"):
        signature(**sparse([0], [1, 1], 2))


WORDS = 300
SCALES = normal(WORDS)


def counts(ids, **options):
    bounds = {"minlength": WORDS, "maxlength": WORDS, "dtype": tf.float32}
    return tf.math.bincount(ids, axis=-1, **bounds, **options)


def ragged(ids):
    return tf.RaggedTensor.from_tensor(ids, padding=0)


def joined(ids):
    hot = tf.one_hot(ids[:, 0] - 1, WORDS - 6)
    return tf.concat([tf.cast(ids[:, :2], tf.float32) / 99, hot, tf.one_hot(ids[:, 1], 4)], 1)


BAGS = {
    "one_hot": lambda ids: tf.one_hot(ids[:, 0] - 1, WORDS),
    "indicators": lambda ids: tf.reduce_sum(tf.one_hot(ids - 1, WORDS), 1),
    "counts": counts,
    "weighted": lambda ids: counts(ids, weights=tf.cast(ids, tf.float32) / 7),
    "multi_hot": lambda ids: counts(ids, binary_output=True),
    "tf_idf": lambda ids: counts(ragged(ids)) * SCALES,
    "joined": joined,
}


@pytest.mark.parametrize("is_finite", [True, False])
@pytest.mark.parametrize("name", BAGS)
def test_a_bag_of_words_times_a_matrix_is_a_lookup(tmp_path, name, is_finite):
    weights = normal(WORDS, 20)
    weights[[5, 200], [1, 2]] = (1, 2) if is_finite else (np.inf, np.nan)
    matrix = tf.Variable(weights)

    def function(ids):
        return BAGS[name](ids) @ matrix

    signature = serving(tmp_path, function, state=[matrix], ids=ints(None, 4))
    signature._session.settings.keep_programs = True
    ids = np.int32([[5, 5, 299, 0], [0, 0, 0, 0], [400, 2, 6, 2], [6, 1, 1, 300]])
    for rows in ids, ids[:3], ids[:1]:
        np.testing.assert_allclose(signature(ids=rows)["out"], function(rows), 1e-5, 1e-4)
    for program in signature._log.programs:
        assert "dot" not in [x.op for x in look_up_bags(program).body.instructions]
