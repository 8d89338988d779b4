"""Times `source.map(f).batch(256)` under tf.data, `vectorize` and `from_tensorflow`.

    python benchmarks/pipelines.py [NAME ...]

Each way's elements are first compared with tf.data's. The ways then take turns for three rounds of
one pass, and the figure is the median, in elements a second. tf.data gets the better of a serial
and a parallel map.
"""

from __future__ import annotations

import argparse
import collections
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

import headrace

Pipeline = tuple[tf.data.Dataset, Callable[..., Any]]
BATCH = 256
ROUNDS = 3
SCRATCH = tempfile.TemporaryDirectory()
rng = np.random.default_rng(0)


def arithmetic() -> Pipeline:
    return tf.data.Dataset.range(50_001), lambda i: tf.sin(tf.cast(i % 97, tf.float32)) * 2 + 1


def tabular() -> Pipeline:
    rows, kinds = rng.normal(size=(20_001, 24)).astype(np.float32), rng.integers(0, 12, 20_001)
    mean, deviation = tf.constant(rows.mean(0)), tf.Variable(rows.std(0))  # captured

    def prepare(row: tf.Tensor, kind: tf.Tensor) -> tf.Tensor:
        return tf.concat(
            [tf.clip_by_value((row - mean) / deviation, -2, 2), tf.one_hot(kind, 12)], 0
        )

    return tf.data.Dataset.from_tensor_slices((rows, kinds)), prepare


def records() -> Pipeline:
    path = f"{SCRATCH.name}/digits.tfrecord"
    with tf.io.TFRecordWriter(path) as writer:
        for label in range(10_001):
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(rng.bytes(784))
            example.features.feature["label"].int64_list.value.append(label % 10)
            writer.write(example.SerializeToString())
    kinds = {"image": tf.string, "label": tf.int64}
    schema = {name: tf.io.FixedLenFeature([], kind) for name, kind in kinds.items()}

    def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        fields = tf.io.parse_single_example(record, schema)
        image = tf.reshape(tf.io.decode_raw(fields["image"], tf.uint8), [28, 28])
        return tf.cast(image, tf.float32) / 255, fields["label"]

    return tf.data.TFRecordDataset(path), parse


def images() -> Pipeline:
    pixels = rng.integers(0, 256, (5_001, 32, 32, 3), np.uint8)
    corners = rng.integers(0, 9, (5_001, 2), np.int32)

    def augment(image: tf.Tensor, corner: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(tf.cast(image, tf.float32), [[4, 4], [4, 4], [0, 0]])
        crop = tf.slice(padded, [corner[0], corner[1], 0], [32, 32, 3])
        crop = tf.cond(corner[0] % 2 == 0, lambda: tf.reverse(crop, [1]), lambda: crop)
        return tf.image.per_image_standardization(crop)

    return tf.data.Dataset.from_tensor_slices((pixels, corners)), augment


def text() -> Pipeline:
    words = [f"w{i}" for i in range(5000)]
    lines = [" ".join(f"W{i}" for i in rng.integers(0, 6000, n % 20 + 1)) for n in range(10_001)]
    initial = tf.lookup.KeyValueTensorInitializer(words, np.arange(2, 5002))
    table = tf.lookup.StaticHashTable(initial, 1)

    def encode(line: tf.Tensor) -> tf.Tensor:
        ids = table.lookup(tf.strings.split(tf.strings.lower(line)))[:16]
        return tf.pad(ids, [[0, 16 - tf.size(ids)]])

    return tf.data.Dataset.from_tensor_slices(lines), encode


def loop() -> Pipeline:
    def collatz(start: tf.Tensor) -> tf.Tensor:
        def step(n: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return tf.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1

        return tf.while_loop(lambda n, _: n > 1, step, (start, 0))[1]

    return tf.data.Dataset.range(1, 1002), collatz


def pictures() -> Pipeline:
    """Decoding has no batched form, so most of the work stays in a loop."""
    pixels = rng.integers(0, 256, (2_001, 32, 32, 3), np.uint8)
    files = [tf.io.encode_png(image).numpy() for image in pixels]

    def decode(file: tf.Tensor) -> tf.Tensor:
        return tf.image.resize(tf.io.decode_png(file, 3), [24, 24]) / 255

    return tf.data.Dataset.from_tensor_slices(files), decode


def _jpegs() -> tf.data.Dataset:
    """Of several sizes and about 30 KB, each with a seed."""
    coarse = rng.random((513, 12, 16, 3), np.float32) * 255

    def photo(number: int) -> bytes:
        size = 300 + number % 3 * 37, 400 + number % 5 * 25
        pixels = tf.image.resize(coarse[number], size, "bicubic") + rng.normal(0, 8, (*size, 3))
        return tf.io.encode_jpeg(tf.saturate_cast(pixels, tf.uint8), quality=85).numpy()

    columns = [*map(photo, range(len(coarse)))], rng.integers(1 << 30, size=(len(coarse), 2))
    return tf.data.Dataset.from_tensor_slices(columns)


def thumbnails() -> Pipeline:
    """Most of the time goes into libjpeg, which is the same for all."""
    return _jpegs(), lambda file, _: tf.image.resize(tf.io.decode_jpeg(file, 3), [128, 128]) / 255


def photos() -> Pipeline:
    """A crop, a flip and colour jitter, as for training an image classifier."""

    def augment(file: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        image = tf.image.resize(tf.io.decode_jpeg(file, 3), [256, 256]) / 255
        image = tf.image.stateless_random_crop(image, [224, 224, 3], seed)
        image = tf.image.stateless_random_flip_left_right(image, seed + 1)
        image = tf.image.stateless_random_brightness(image, 0.2, seed + 2)
        image = tf.image.stateless_random_contrast(image, 0.8, 1.2, seed + 3)
        return (tf.clip_by_value(image, 0, 1) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]

    return _jpegs(), augment


PIPELINES = {
    f.__name__: f
    for f in (arithmetic, tabular, records, images, text, loop, pictures, thumbnails, photos)
}
OURS = {"vectorize": headrace.data.vectorize, "from_tensorflow": headrace.data.from_tensorflow}


def check(batches: Iterable[Any], expected: list[Any]) -> None:
    for got, wanted in zip(batches, expected, strict=True):
        for x, y in zip(tf.nest.flatten(got), tf.nest.flatten(wanted), strict=True):
            np.testing.assert_allclose(np.asarray(x), y.numpy(), 1e-4, 1e-4, strict=True)


def seconds(batches: Iterable[Any]) -> float:
    start = time.perf_counter()
    collections.deque(batches, maxlen=0)
    return time.perf_counter() - start


def rates(source: tf.data.Dataset, function: Callable[..., Any]) -> dict[str, float]:
    written = source.map(function).batch(BATCH)
    ways = {"serial": written, "parallel": source.map(function, tf.data.AUTOTUNE).batch(BATCH)}
    ways |= {name: convert(written) for name, convert in OURS.items()}
    expected = list(written)
    for batches in ways.values():
        check(batches, expected)
    count = sum(len(tf.nest.flatten(batch)[0]) for batch in expected)
    rounds = [[seconds(batches) for batches in ways.values()] for _ in range(ROUNDS)]
    found = {name: count / statistics.median(times) for name, times in zip(ways, zip(*rounds))}
    return {"tf.data": max(found.pop("serial"), found.pop("parallel"))} | found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PIPELINES))
    names = parser.parse_args().names or list(PIPELINES)
    if unknown := set(names) - set(PIPELINES):
        parser.error(f"there is no pipeline {unknown.pop()!r}")
    gains: dict[str, list[float]] = {way: [] for way in OURS}
    print("| Pipeline | tf.data | `vectorize` | `from_tensorflow` |\n|---|---|---|---|")
    for name in names:
        found = rates(*PIPELINES[name]())
        cells = [f"{found['tf.data']:,.0f}"]
        for way, ratios in gains.items():
            ratios.append(found[way] / found["tf.data"])
            cells.append(f"{found[way]:,.0f} ({ratios[-1]:.1f}x)")
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    means = (f"{statistics.geometric_mean(ratios):.1f}x" for ratios in gains.values())
    print(f"| Geometric mean | | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
