"""Keras's preprocessing layers and feature columns, which chain string, table and sparse ops."""

import tensorflow as tf
from op_cases import Program, f32, i64, strings

columns, layers = tf.feature_column, tf.keras.layers

TEXTS = strings(["The cat, the HAT!", "", "a dog"])
ANIMALS = strings([["cat", "eel"], ["", "dog"], ["cat", "cat"]])
VOCABULARY = ["the", "cat", "the cat", "dog"]
PADDED = {"max_tokens": 8, "pad_to_max_tokens": True}  # in a graph, the width must be given


def layer(op, label, make, *inputs):
    def build(*placeholders):
        for placeholder, x in zip(placeholders, inputs):
            placeholder.set_shape([None, *x.shape[1:]])
        result = make()(placeholders if len(inputs) > 1 else placeholders[0])
        return tf.nest.flatten(result, expand_composites=True)

    return Program(op, label, build, [inputs])


def vectorization(**options):
    return lambda: layers.TextVectorization(vocabulary=VOCABULARY, **options)


def lookup(**options):
    return lambda: layers.StringLookup(vocabulary=VOCABULARY, **options)


def feature_columns(animals, ages):
    animals.set_shape([None, 2])
    ages.set_shape([None, 1])
    kind = columns.categorical_column_with_vocabulary_list("animal", VOCABULARY, num_oov_buckets=2)
    age = columns.bucketized_column(columns.numeric_column("age"), [2, 5])
    hashed = columns.categorical_column_with_hash_bucket("animal", 7)
    weights = tf.compat.v1.constant_initializer([i / 7 for i in range(21)])
    wanted = [
        columns.indicator_column(kind),
        columns.indicator_column(columns.crossed_column([kind, age], 11)),
        columns.embedding_column(hashed, 3, initializer=weights),
    ]
    return tf.compat.v1.feature_column.input_layer({"animal": animals, "age": ages}, wanted)


IDS = i64([[1, 3], [0, 0], [2, 1]])

CASES = [
    layer("StringSplitV2", "keras_token_ids", vectorization(output_sequence_length=3), TEXTS),
    layer(
        "StringNGrams",
        "keras_counts",
        vectorization(output_mode="count", ngrams=2, **PADDED),
        TEXTS,
    ),
    layer("UnicodeDecode", "keras_characters", vectorization(split="character"), TEXTS),
    layer("LookupTableFindV2", "keras_oov", lookup(num_oov_indices=3, mask_token=""), ANIMALS),
    layer(
        "LookupTableFindV2", "keras_multi_hot", lookup(output_mode="multi_hot", **PADDED), ANIMALS
    ),
    layer("LookupTableFindV2", "keras_inverse", lookup(invert=True), IDS),
    layer("StringToHashBucketStrong", "keras_salted", lambda: layers.Hashing(9, salt=4), IDS),
    layer(
        "SparseCross", "keras_crossing", lambda: layers.HashedCrossing(9), ANIMALS[:, 0], IDS[:, 0]
    ),
    Program("SparseCross", "feature_columns", feature_columns, [(ANIMALS, f32([[1], [3], [9]]))]),
]
