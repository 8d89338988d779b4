"""Save models as people serve them, each with a stream of differing requests.

Sizes are open, features go missing, and the work on records, text and images is inside the graph.
It needs TensorFlow and tf-keras. The weights are seeded.
"""

from __future__ import annotations

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # Keras 3 has no feature columns

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras
from streams import Served
from tf_keras import layers

STRINGS = tf.TensorSpec([None], tf.string)
Generator = np.random.Generator


def strings(items: Iterable[bytes]) -> np.ndarray:
    return np.array([*items], object)


def batch_sizes(rng: Generator, count: int = 150) -> list[int]:
    """Mostly single rows, as online traffic is."""
    return [1, 7, 64, *rng.choice([1, 1, 1, 1, 1, 2, 5, 16, 50, 128], count - 3).tolist()]


def names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{i}" for i in range(count)]


class Clicks:
    """A click model's features, of five kinds in fixed shares, and the network behind them."""

    VOCABULARY, EDGES = names("v", 2000), (-1.0, -0.5, 0.0, 0.5, 1.0)
    INT_VALUES, ID_BUCKETS, CROSS_BUCKETS, WIDTH = 40, 100_000, 10_000, 16

    def __init__(self, features: int) -> None:
        eighth = features // 8
        self.ints, self.ids, self.lists = (names(kind, eighth) for kind in ("int", "id", "list"))
        self.words = names("word", 2 * eighth)
        self.numbers = names("number", features - 5 * eighth)
        self.bucketed = self.numbers[:eighth]
        self.crossed = [*zip(self.words[: eighth // 2], self.words[eighth // 2 :])]

    def record(self, rng: Generator) -> bytes:
        example = tf.train.Example()
        features = example.features.feature
        for key in self.numbers:
            features[key].float_list.value.append(rng.normal())
        for key in self.ints:
            features[key].int64_list.value.append(rng.integers(self.INT_VALUES))
        for key in self.words + self.lists:
            if count := rng.integers(12) if key in self.lists else int(rng.random() < 0.95):
                drawn = rng.integers(len(self.VOCABULARY) * 11 // 10, size=count)  # some unknown
                features[key].bytes_list.value.extend(b"v%d" % i for i in drawn)
        for key in self.ids:
            features[key].bytes_list.value.append(b"user-%d" % rng.integers(10**9))
        return example.SerializeToString(deterministic=True)

    def served(self, rng: Generator, encode: Callable[[Any], Any], *, is_ragged: bool) -> Served:
        spec = dict.fromkeys(self.numbers, tf.io.FixedLenFeature([1], tf.float32, [0.0]))
        spec |= dict.fromkeys(self.ints, tf.io.FixedLenFeature([1], tf.int64, [0]))
        spec |= dict.fromkeys(self.words + self.ids, tf.io.FixedLenFeature([1], tf.string, [""]))
        inputs = {key: keras.Input([1], dtype=x.dtype, name=key) for key, x in spec.items()}
        for key in self.lists:
            spec[key] = (tf.io.RaggedFeature if is_ragged else tf.io.VarLenFeature)(tf.string)
            form = {"ragged" if is_ragged else "sparse": True}
            inputs[key] = keras.Input([None], dtype=tf.string, name=key, **form)
        hidden = encode(inputs)
        for units in 256, 128, 64:
            hidden = layers.Dense(units, "relu")(hidden)
        model = keras.Model(inputs, layers.Dense(1)(hidden))
        return Served(
            lambda examples: {"click": model(tf.io.parse_example(examples, spec))},
            {"examples": STRINGS},
            model,
            [{"examples": strings(self.record(rng) for _ in range(n))} for n in batch_sizes(rng)],
        )


def clicks_by_columns(rng: Generator, features: int = 32) -> Served:
    """Through tf.feature_column, as Estimators exported them."""
    c, fc = Clicks(features), tf.feature_column
    columns = [*map(fc.numeric_column, c.numbers)]
    columns += [fc.bucketized_column(fc.numeric_column(key), c.EDGES) for key in c.bucketed]
    for key in c.ints:
        columns.append(fc.indicator_column(fc.categorical_column_with_identity(key, c.INT_VALUES)))
    categories = [
        fc.categorical_column_with_vocabulary_list(key, c.VOCABULARY, num_oov_buckets=1)
        for key in c.words + c.lists
    ]
    categories += [fc.categorical_column_with_hash_bucket(key, c.ID_BUCKETS) for key in c.ids]
    categories += [fc.crossed_column(pair, c.CROSS_BUCKETS) for pair in c.crossed]
    columns += [fc.embedding_column(column, c.WIDTH) for column in categories]
    return c.served(rng, layers.DenseFeatures(columns), is_ragged=False)


def clicks_by_layers(rng: Generator, features: int = 32) -> Served:
    """The same features through Keras' preprocessing layers."""
    c = Clicks(features)

    def embed(ids: Any, count: int) -> Any:
        return tf.reduce_sum(layers.Embedding(count, c.WIDTH)(ids), 1)

    def encode(x: dict[str, Any]) -> Any:
        parts = [layers.Normalization(mean=0.1, variance=2.0)(x[key]) for key in c.numbers]
        for key in c.bucketed:
            parts.append(embed(layers.Discretization([*c.EDGES])(x[key]), len(c.EDGES) + 1))
        for key in c.ints:
            one_hot = layers.IntegerLookup(vocabulary=[*range(1, 30)], output_mode="one_hot")
            parts.append(one_hot(x[key]))
        for key in c.words + c.lists:
            lookup = layers.StringLookup(vocabulary=c.VOCABULARY)
            parts.append(embed(lookup(x[key]), len(c.VOCABULARY) + 1))
        parts += [embed(layers.Hashing(c.ID_BUCKETS)(x[key]), c.ID_BUCKETS) for key in c.ids]
        for first, second in c.crossed:
            cross = layers.HashedCrossing(c.CROSS_BUCKETS)((x[first], x[second]))
            parts.append(embed(cross, c.CROSS_BUCKETS))
        return layers.Concatenate()(parts)

    return c.served(rng, encode, is_ragged=True)


def tf_idf(rng: Generator) -> Served:
    """Raw text through TextVectorization with bigrams."""
    letters = [*"abcdefghijklmnopé"]
    words = ["".join(rng.choice(letters, rng.integers(2, 9))) for _ in range(20_000)]

    def sentence() -> bytes:
        picked = (words[i % len(words)] for i in rng.zipf(1.2, rng.integers(5, 80)))
        return (" ".join(picked).capitalize() + ", OK!").encode()

    vectorize = layers.TextVectorization(10_000, ngrams=2, output_mode="tf_idf")
    vectorize.adapt(strings(sentence() for _ in range(3000)))
    network = [layers.Dense(64, "relu"), layers.Dense(3)]
    model = keras.Sequential([keras.Input((), dtype=tf.string), vectorize, *network])
    requests = [{"text": strings(sentence() for _ in range(n))} for n in batch_sizes(rng)]
    return Served(lambda text: {"logits": model(text)}, {"text": STRINGS}, model, requests)


def retrieval(rng: Generator) -> Served:
    """A user tower, and the best 100 of 100,000 items."""
    users = 200_000
    lookup, embed = (
        layers.StringLookup(vocabulary=names("u", users)),
        layers.Embedding(users + 1, 64),
    )
    tower = keras.Sequential([keras.Input((), dtype=tf.string), lookup, embed, layers.Dense(64)])
    items = tf.Variable(rng.standard_normal((100_000, 64), np.float32))
    ids = tf.Variable(names("item-", items.shape[0]))

    def serve(user: Any) -> dict[str, Any]:
        scores, best = tf.math.top_k(tf.matmul(tower(user), items, transpose_b=True), 100)
        return {"scores": scores, "first": tf.gather(ids, best[:, 0])}  # later ranks can tie

    drawn = (rng.integers(users, size=n) for n in batch_sizes(rng, 40))
    requests = [{"user": strings(b"u%d" % i for i in batch)} for batch in drawn]
    return Served(serve, {"user": STRINGS}, [tower, items, ids], requests)


def boxes_by_class(rng: Generator) -> Served:
    """An SSD's last stage: for each image and class a threshold, a gather and a suppression."""
    anchors, classes, most = 1917, 90, 100

    def of_class(boxes: Any, scores: Any, label: int) -> Any:
        at = tf.where(scores > 0.3)[:, 0]
        boxes, scores = tf.clip_by_value(tf.gather(boxes, at), 0, 1), tf.gather(scores, at)
        at = tf.image.non_max_suppression(boxes, scores, tf.minimum(most, tf.size(scores)), 0.6)
        scores = tf.gather(scores, at)[:, None]
        return tf.concat([tf.gather(boxes, at), scores, tf.zeros_like(scores) + label], 1)

    def of_image(pair: Any) -> Any:
        rows = tf.concat([of_class(pair[0], pair[1][:, i], i) for i in range(classes)], 0)
        rows = tf.gather(rows, tf.math.top_k(rows[:, 4], tf.shape(rows)[0]).indices)[:most]
        return tf.reshape(tf.pad(rows, [[0, most - tf.shape(rows)[0]], [0, 0]]), [most, 6])

    def serve(boxes: Any, scores: Any) -> dict[str, Any]:
        return {"found": tf.map_fn(of_image, (boxes, scores), fn_output_signature=tf.float32)}

    def request(images: int) -> dict[str, np.ndarray]:
        corners, shape = rng.random((images, anchors, 2), np.float32), (images, anchors, classes)
        scores = rng.permutation(np.prod(shape)).reshape(shape) / np.prod(shape)  # no ties
        scores = np.float32(scores * (rng.random(shape) < 0.002))
        return {"boxes": np.concatenate([corners, corners + 0.2], 2), "scores": scores}

    specs = {key: tf.TensorSpec([None, *x.shape[1:]]) for key, x in request(1).items()}
    return Served(serve, specs, [], [*map(request, (1, 1, 2) * 4)])


def jpeg_classifier(rng: Generator) -> Served:
    """JPEG files of four sizes, decoded and resized for a small network."""
    network = keras.applications.MobileNetV2(
        (128, 128, 3), 0.35, weights=None, classifier_activation=None
    )
    for layer in network.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0

    def decode(file: Any) -> Any:
        return tf.image.resize(tf.io.decode_jpeg(file, channels=3), (128, 128)) / 127.5 - 1

    def photo() -> bytes:
        size = [(480, 640), (375, 500), (640, 427), (720, 1280)][rng.integers(4)]
        smooth = tf.image.resize(rng.uniform(0, 255, (12, 16, 3)), size, "bicubic")
        pixels = tf.saturate_cast(smooth + rng.normal(0, 6, (*size, 3)), tf.uint8)
        return tf.io.encode_jpeg(pixels, quality=90).numpy()

    def serve(jpegs: Any) -> dict[str, Any]:
        return {"logits": network(tf.map_fn(decode, jpegs, fn_output_signature=tf.float32))}

    network(tf.stack([decode(photo()) for _ in range(8)]), training=True)  # real statistics
    requests = [{"jpegs": strings(photo() for _ in range(n))} for n in (1, 4, 2) * 6]
    return Served(serve, {"jpegs": STRINGS}, network, requests)


FAMILIES = {
    "features": [clicks_by_columns, clicks_by_layers, tf_idf, retrieval],
    "detection": [boxes_by_class, jpeg_classifier],
}


def save(folder: Path, build: Callable[..., Served], *sizes: int) -> None:
    """The same weights and requests, whichever models were built before."""
    keras.utils.set_random_seed(0)
    build(np.random.default_rng(0), *sizes).save(folder)


def main() -> None:
    models = {x.__name__: (family, x) for family, builds in FAMILIES.items() for x in builds}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(models)}")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.names) - set(models)):
        parser.error(f"there is no model {unknown[0]!r}; there are {', '.join(models)}")
    for name in arguments.names or models:
        family, build = models[name]
        save(arguments.folder / family / name, build)
        print("saved", name, flush=True)


if __name__ == "__main__":
    main()
