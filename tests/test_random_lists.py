"""Random sequences of list ops give TensorFlow's results and errors, with lengths from data.

HEADRACE_RANDOM_LISTS=500 tries that many, in place of a few.
"""

import os
import random

import numpy as np
import pytest
import tensorflow as tf
from oracle import plain_session

import headrace

v1, raw = tf.compat.v1, tf.raw_ops

SEEDS = range(int(os.environ.get("HEADRACE_RANDOM_LISTS", "8")))
FLOATS = {"element_dtype": tf.float32}
NUMBERS = 8


class Writer:
    """Each change takes a list and a counter. Indices are mostly in range."""

    def __init__(self, rng):
        self.rng, self.is_even = rng, rng.random() < 0.35
        self.x = v1.placeholder(tf.float32, [4, 2], "x")
        self.numbers = v1.placeholder(tf.int32, [NUMBERS], "numbers")
        self.declared = rng.choice([-1, [-1, -1], [-1, 2], *[[2, 2]] * self.is_even])

    def number(self, i, end=4):
        if self.rng.random() < 0.25:
            return tf.constant(self.rng.randrange(end))
        return (self.numbers[self.rng.randrange(NUMBERS)] + i) % end

    def item(self, i):
        rows = 2 if self.is_even or self.rng.random() < 0.3 else self.number(i)
        return self.x[:rows] + tf.cast(self.number(i), tf.float32)

    def index(self, rows, i):
        return self.number(i, 7) % tf.maximum(raw.TensorListLength(input_handle=rows), 1)

    def shape(self):
        return self.rng.choice([-1, [-1, 2], [2, 2]])

    def start(self):
        kind, shape = self.rng.randrange(3), {"element_shape": self.declared}
        if kind == 0:
            bound = self.rng.choice([-1, -1, 6, 1 << 30])
            return self.push(raw.EmptyTensorList(max_num_elements=bound, **shape, **FLOATS), 0)
        if kind == 1:
            return raw.TensorListReserve(num_elements=self.number(0) + 1, **shape, **FLOATS)
        return raw.TensorListFromTensor(tensor=tf.reshape(self.x, [2, 2, 2]), **shape)

    def push(self, rows, i):
        return raw.TensorListPushBack(input_handle=rows, tensor=self.item(i))

    def pop(self, rows, i):
        rest, last = raw.TensorListPopBack(input_handle=rows, element_shape=self.shape(), **FLOATS)
        if self.rng.random() < 0.5:
            return rest
        return raw.TensorListPushBack(input_handle=rest, tensor=last + 1)

    def set(self, rows, i):
        grows = self.rng.random() < 0.5
        at = self.number(i, 5) if grows else self.index(rows, i)
        return raw.TensorListSetItem(
            input_handle=rows, index=at, item=self.item(i), resize_if_index_out_of_bounds=grows
        )

    def get(self, rows, i):
        at = self.index(rows, i)
        return raw.TensorListGetItem(
            input_handle=rows, index=at, element_shape=self.shape(), **FLOATS
        )

    def move(self, rows, i):
        item = self.get(rows, i) + 1
        return raw.TensorListSetItem(input_handle=rows, index=self.index(rows, i), item=item)

    def resize(self, rows, i):
        return raw.TensorListResize(input_handle=rows, size=self.number(i) + 1)

    def scatter(self, rows, i):
        at = [self.index(rows, i)]
        return raw.TensorListScatterIntoExistingList(
            input_handle=rows, tensor=[self.item(i)], indices=at
        )

    def add(self, rows, i):
        other = self.rng.choice([rows, raw.ZerosLike(x=rows), self.move(rows, i)])
        return tf.add_n([rows, other])

    def changed(self, rows, i=0, depth=2):
        changes = [self.push, self.push, self.pop, self.set, self.set, self.move, self.resize]
        changes += [self.scatter, self.add, *["loop", "branch"] * depth]
        for change in self.rng.choices(changes, k=self.rng.randint(1, depth + 1)):
            if change == "loop":
                trips = self.number(i)
                step = lambda j, rows: (j + 1, self.changed(rows, j, depth - 1))  # noqa: E731
                rows = tf.while_loop(lambda j, _: j < trips, step, (0, rows))[1]  # noqa: B023
            elif change == "branch":
                side = lambda: self.changed(rows, i, depth - 1)  # noqa: B023, E731
                rows = tf.cond(self.number(i) < 2, side, side)
            else:
                rows = change(rows, i)
        return rows

    def result(self, rows):
        common = {"input_handle": rows, "element_shape": self.shape(), **FLOATS}
        kind = self.rng.randrange(4)
        if kind == 0:
            return self.get(rows, 0)
        if kind == 1 and self.is_even:
            return raw.TensorListStack(**common)
        if kind == 2:
            return raw.TensorListGather(indices=[self.index(rows, 0)] * 2, **common)
        leading = self.rng.choice([0, 0, 2, 9]) * [self.rng.randrange(3)]
        common["element_shape"] = self.rng.choice([-1, [-1, 2]])
        return raw.TensorListConcatV2(leading_dims=np.array(leading, np.int64), **common)[0]


@pytest.mark.parametrize("seed", SEEDS)
def test_matches_tensorflow(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_GUARD", "after" if seed % 2 else "before")
    rng = random.Random(seed)
    with tf.Graph().as_default() as graph:
        writer = Writer(rng)
        tf.identity(writer.result(writer.changed(writer.start())), "out")
    (path := tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    backends = os.environ.get("HEADRACE_TEST_MODES", "reference,native").split(",")
    models = [headrace.load(path, backend=x) for x in ("reference", "native") if x in backends]
    with plain_session(graph) as session:
        for _ in range(12):
            feeds = {
                "x:0": np.arange(1, 9, dtype=np.float32).reshape(4, 2),
                "numbers:0": np.array(rng.choices(range(28), k=NUMBERS), np.int32),
            }
            try:
                want = session.run("out:0", feeds)
            except tf.errors.InvalidArgumentError:
                want = None
            for model in models:
                if want is None:
                    with pytest.raises(headrace.InvalidArgumentError):
                        model.run(["out:0"], feeds)
                else:
                    np.testing.assert_array_equal(model.run(["out:0"], feeds)[0], want, strict=True)
