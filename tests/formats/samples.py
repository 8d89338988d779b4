"""Arrays and models for the tests of file formats."""

import math

import numpy as np
import tensorflow as tf

from headrace import dtypes

tf1 = tf.compat.v1

DTYPE_NAMES = [
    *("bool", "string", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
]


def sample(dtype_name, shape):
    counting = np.arange(math.prod(shape))
    if dtype_name == "string":
        return np.array([b"\xff\0" * (70 * n) for n in counting], object).reshape(shape)
    scaled = counting * (1 + 2j) if "complex" in dtype_name else counting
    return scaled.astype(dtypes.from_name(dtype_name)).reshape(shape)


def assert_same(actual, expected):
    assert isinstance(actual, np.ndarray)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype == object:
        assert actual.tolist() == expected.tolist()
    else:
        assert actual.tobytes() == expected.tobytes()


def save_tf2_model(folder):
    """A variable, a table that is filled from an asset, and signatures with composite outputs."""
    vocabulary = folder.with_name("vocabulary.txt")
    vocabulary.write_text("zero\none\n")
    module = tf.Module()
    module.scale = tf.Variable([2.0, 3.0])
    line = tf.lookup.TextFileIndex
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(
            str(vocabulary), tf.string, line.WHOLE_LINE, tf.int64, line.LINE_NUMBER
        ),
        default_value=-1,
    )
    rows = tf.TensorSpec([None, 2])

    @tf.function(input_signature=[rows, tf.TensorSpec([], tf.string)], autograph=False)
    def serve(x, word):
        return {"y": x * module.scale, "id": module.table.lookup(word)}

    @tf.function(input_signature=[rows], autograph=False)
    def composites(x):
        ragged = tf.RaggedTensor.from_tensor(x, padding=0.0)
        return {"ragged": ragged, "sparse": tf.sparse.from_dense(x)}

    signatures = {"serving_default": serve, "composites": composites}
    tf.saved_model.save(module, str(folder), signatures)


def save_tf1_model(folder, tag_sets=(["serve"],), as_text=False, main_op=True):
    """`y = x * scale`, and a table that is filled from an asset."""
    vocabulary = folder.with_name("vocabulary.txt")
    vocabulary.write_text("zero\none\n")
    with tf.Graph().as_default(), tf1.Session() as session:
        x = tf1.placeholder(tf.float32, [None, 2], name="x")
        scale = tf1.Variable([2.0, 3.0], name="scale", use_resource=False)
        y = tf.multiply(x, scale, name="y")
        asset = tf.constant(str(vocabulary), name="asset")
        table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64)
        fill = tf.raw_ops.InitializeTableFromTextFileV2(
            table_handle=table, filename=asset, key_index=-2, value_index=-1, name="fill"
        )
        tf1.add_to_collection(tf1.GraphKeys.TABLE_INITIALIZERS, fill)
        session.run(scale.initializer)
        contents = {
            "signature_def_map": {
                "predict": tf1.saved_model.predict_signature_def({"x": x}, {"y": y})
            },
            "assets_collection": [asset],
            "main_op": fill if main_op else None,
        }
        builder = tf1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, tag_sets[0], **contents)
        for tags in tag_sets[1:]:
            builder.add_meta_graph(tags)
        builder.save(as_text=as_text)
