"""Tensor maps."""

import tensorflow as tf
from op_cases import Program, i32, normal, strings
from tensorflow.python.ops import map_ops

raw = tf.raw_ops
KEYS, VALUES = i32([4, 9, 4]), normal(3, 2)


def filled(keys, values):
    def insert(i, handle):
        return i + 1, raw.TensorMapInsert(input_handle=handle, key=keys[i], value=values[i])

    return tf.while_loop(lambda i, _: i < tf.size(keys), insert, [0, raw.EmptyTensorMap()])[1]


def lookup(handle, key):
    return map_ops.tensor_map_lookup(handle, key, tf.float32)  # its module defines the gradients


def edited(keys, values):
    whole = filled(keys, values)
    less = raw.TensorMapErase(input_handle=whole, key=keys[1], value_dtype=tf.float32)
    return (
        lookup(whole, keys[0]),
        [raw.TensorMapSize(input_handle=handle) for handle in (whole, less)],
        [raw.TensorMapHasKey(input_handle=handle, key=keys[1]) for handle in (whole, less)],
        raw.TensorMapStackKeys(input_handle=less, key_dtype=keys.dtype),
    )


def gradient(values):
    handle = raw.EmptyTensorMap()
    for key in range(3):
        handle = raw.TensorMapInsert(input_handle=handle, key=key, value=values[key])
    return tf.gradients(lookup(handle, 0) * lookup(handle, 1) * lookup(handle, 0), values)


def missing(keys, values):
    return lookup(filled(keys, values), keys[0] + 1)


def no_keys(keys, values):
    return raw.TensorMapStackKeys(input_handle=filled(keys, values), key_dtype=keys.dtype)


OPS = """TensorMapInsert EmptyTensorMap TensorMapLookup TensorMapErase TensorMapSize
    TensorMapHasKey TensorMapStackKeys"""

CASES = [
    Program(OPS, "integers", edited, [(KEYS, VALUES)]),
    Program(OPS, "strings", edited, [(strings(["a", "b", "a"]), VALUES)]),
    Program("TensorMapLookup", "gradient", gradient, [(VALUES,)]),
    Program("TensorMapLookup", "missing", missing, [(KEYS, VALUES)], error=True),
    Program("TensorMapStackKeys", "empty", no_keys, [(KEYS[:0], VALUES)], error=True),
]
