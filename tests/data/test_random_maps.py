"""Seeded random map functions, with captures, against the per-element result."""

import numpy as np
import pytest
import tensorflow as tf
from pipelines import assert_both_ways_match, ran_batched

import headrace

SEEDS = 16
STEPS = 7


class RandomMap:
    """Grows a pool of float tensors from a matrix and an index in 0..1. Most sizes are 3."""

    def __init__(self, seed):
        self.seed = seed
        rng = np.random.default_rng(seed)
        self.variable = tf.Variable(rng.normal(size=3).astype(np.float32))
        self.constant = tf.constant(rng.normal(size=(3, 3)).astype(np.float32))

    def __call__(self, x, index):
        self.rng, self.index = np.random.default_rng(self.seed), index
        self.pool = [x, tf.cast(index, tf.float32), self.variable + 0, self.constant, x[0]]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(STEPS):
            self.pool.append(self.pick(steps)(self.pick(self.pool[::-1][:4] + self.pool)))
        return tuple(self.pool[-STEPS:])

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def axis(self, x):
        return int(self.rng.integers(-x.shape.rank, x.shape.rank))

    def with_axis(self, x):
        return x if x.shape.rank and min(x.shape) > 1 else tf.reduce_sum(x) + self.variable

    def partner(self, x):
        def fits(y):
            return all(m == n or 1 in (m, n) for m, n in zip(x.shape[::-1], y.shape[::-1]))

        return self.pick(list(filter(fits, self.pool)))

    def step_unary(self, x):
        return self.pick([tf.tanh, tf.abs, tf.nn.relu, tf.sin, tf.zeros_like])(x)

    def step_binary(self, x):
        return self.pick([tf.add, tf.subtract, tf.multiply, tf.maximum])(self.partner(x), x)

    def step_where(self, x):
        return tf.where(self.index > 0, x, self.partner(x))

    def step_reduce(self, x):
        axis = self.axis(x) if x.shape.rank and self.rng.random() < 0.7 else None
        reduce = self.pick([tf.reduce_sum, tf.reduce_max, tf.reduce_mean])
        return reduce(x, axis, keepdims=self.pick([False, True]))

    def step_along(self, x):
        x = self.with_axis(x)
        return self.pick([tf.cumsum, tf.nn.softmax, lambda x, a: tf.reverse(x, [a])])(
            x, self.axis(x)
        )

    def step_shape(self, x):
        grown = x[..., None] if x.shape.rank < 3 else x
        return self.pick([tf.transpose(x), tf.squeeze(x), tf.reshape(x, [-1]), grown])

    def step_join(self, x):
        x = self.with_axis(x)
        join = tf.concat if x.shape.rank > 2 else self.pick([tf.stack, tf.concat])
        return join([x, self.pick([tf.ones_like(x), x * 2])], self.axis(x))

    def step_index(self, x):
        x = self.with_axis(x)
        return self.pick([x[self.index], x[..., 1:], tf.gather(x, self.index, axis=self.axis(x))])

    def step_matmul(self, x):
        if x.shape[-1:] != [3]:
            x = tf.reduce_mean(x) * self.constant
        return tf.tensordot(x, self.pick([self.constant, self.pool[0]]), 1)

    def step_branch(self, x):
        weights = self.variable
        return tf.cond(self.index > 0, lambda: x * weights[self.index + 1], lambda: x - 1)

    def step_loop(self, x):
        limit = self.pick([self.index * 2, 2])
        return tf.while_loop(lambda n, _: n < limit, lambda n, y: (n + 1, tf.cos(y)), (0, x))[1]

    def step_without_rule(self, x):
        return tf.reduce_sum(tf.range(tf.cast(self.index, tf.float32) + 2) * tf.reduce_max(x)) + x


@pytest.mark.parametrize("seed", range(SEEDS))
def test_matches_the_per_element_result(seed):
    rng, function = np.random.default_rng(seed), RandomMap(seed)
    columns = rng.normal(size=(7, 3, 3)).astype(np.float32), rng.integers(0, 2, 7, np.int32)
    source = tf.data.Dataset.from_tensor_slices(columns)
    # Batches of 3 match the other sizes, and 7 rows leave a batch of one.
    size = [3, 3, 2, 1][seed % 4]
    dataset = source.map(tf.autograph.experimental.do_not_convert(lambda x, i: function(x, i)))
    dataset = dataset.batch(size)
    pipeline, (_, error) = assert_both_ways_match(dataset)
    assert error is None
    assert ": vectorised" in headrace.data.explain(dataset)
    assert ran_batched(pipeline) or size == 1
