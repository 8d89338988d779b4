"""A small language model, decoded by graphs of the shapes that Hugging Face's `generate` exports.

The cache has room for every token from the start. A step appends its key and value to the cache,
attends over all of that, and then moves the last position to the first one that is free.
"""

import tensorflow as tf
from arrays import normal
from tensorflow.compiler.tf2xla.python import xla

HEADS, DEPTH, WORDS = 2, 16, 50
WIDTH = HEADS * DEPTH


class Decoder:
    """`layout` is how a cache is held and read: "stacked" as by GPT-2, "apart" as by T5, or "flat"
    as by Whisper. Each step also attends over the prompt's embeddings, as over an encoder's.
    """

    def __init__(self, layout):
        self.layout, self.batch_axis = layout, int(layout == "stacked")
        self.table = tf.Variable(normal(WORDS, WIDTH))
        self.weights = [tf.Variable(normal(WIDTH, WIDTH, seed=i) / 4) for i in range(6)]

    def _heads(self, x, weights):
        y = tf.tensordot(x, self.weights[weights], 1)
        return tf.transpose(tf.reshape(y, [tf.shape(x)[0], -1, HEADS, DEPTH]), [0, 2, 1, 3])

    def _attend(self, query, keys, values, bias):
        if self.layout == "flat":
            shape = tf.shape(query)
            query, keys, values = (
                tf.reshape(x, [shape[0] * HEADS, -1, DEPTH]) for x in (query, keys, values)
            )
            scores = tf.reshape(query @ tf.transpose(keys, [0, 2, 1]), [*tf.unstack(shape)[:3], -1])
            shares = tf.reshape(tf.nn.softmax(scores / 4 + bias), [shape[0] * HEADS, shape[2], -1])
            mixed = tf.reshape(shares @ values, shape)
        else:
            mixed = tf.nn.softmax(tf.einsum("bhqd,bhkd->bhqk", query, keys) / 4 + bias) @ values
        return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [tf.shape(bias)[0], -1, WIDTH])

    def _forward(self, ids, mask, cache, context):
        """The last position's logits, and the cache with the new positions at its end."""
        x = tf.gather(self.table, ids)
        query, keys, values = (self._heads(x, i) for i in range(3))
        bias = (tf.cast(mask, tf.float32)[:, None, None] - 1) * 1e9
        if cache is not None:
            old = tf.unstack(cache[0], num=2) if self.layout == "stacked" else cache
            keys, values = (tf.concat(pair, 2) for pair in zip(old, (keys, values)))
            if self.layout == "apart":
                bias += self._position_bias(old[0], tf.shape(keys)[2])
        x += self._attend(query, keys, values, bias)
        x += self._attend(self._heads(x, 3), *context, tf.zeros([tf.shape(x)[0], 1, 1, 1]))
        logits = tf.tensordot(tf.sin(3 * x), self.table, [[2], [1]])[:, -1]
        return logits, [tf.stack([keys, values])] if self.layout == "stacked" else [keys, values]

    def _position_bias(self, keys, length):
        """One row of a table for all pairs of positions: that of the first free one."""
        gaps = tf.range(length)[:, None] - tf.range(length)
        table = tf.transpose(tf.gather(self.table[:, :HEADS], gaps % WORDS), [2, 0, 1])
        free = tf.cast(tf.reduce_max(tf.where(keys[0, 0, :, 0] != 0)), tf.int32) + 1
        return xla.dynamic_slice(table, [0, free, 0], [HEADS, 1, length])

    def _reordered(self, x, parents, axis=0):
        """Each beam takes over its parent's row. `parents` is [batch, beams]."""
        shape = tf.unstack(tf.shape(x))
        split = tf.reshape(x, [*shape[:axis], -1, parents.shape[1], *shape[axis + 1 :]])
        order = [*range(axis, len(shape) + 1), *range(axis)]
        taken = tf.gather(tf.transpose(split, order), parents, axis=1, batch_dims=1)
        return tf.reshape(tf.transpose(taken, tf.math.invert_permutation(order)), shape)

    def generate(self, ids, count, *, beams=1, seed=None):
        """The prompt and `count` more tokens, with the sum of their log probabilities."""
        batch, length = tf.unstack(tf.shape(ids))
        ids, rows = tf.repeat(ids, beams, 0), batch * beams

        def step(at, tokens, scores, context, inputs, mask, cache):
            logits, cache = self._forward(inputs, mask, cache, context)
            totals = tf.nn.log_softmax(logits) + scores[:, None]
            if beams > 1:
                scores, best = tf.math.top_k(tf.reshape(totals, [batch, beams * WORDS]), beams)
                parents, chosen = best // WORDS, tf.reshape(best % WORDS, [rows])
                tokens, *context = (self._reordered(x, parents) for x in (tokens, *context))
                cache = [self._reordered(x, parents, self.batch_axis) for x in cache]
            else:
                chosen = _choice(logits, seed, at)
                scores = tf.gather(totals, chosen, batch_dims=1)
            places = tf.stack([tf.range(rows), tf.fill([rows], at)], 1)
            tokens = tf.tensor_scatter_nd_update(tokens, places, chosen)
            return at + 1, tokens, tf.reshape(scores, [rows]), context, cache

        def later_step(at, tokens, scores, context, mask, cache):
            *state, cache = step(at, tokens, scores, context, tokens[:, at - 1, None], mask, cache)
            mask = xla.dynamic_update_slice(mask, tf.ones([rows, 1], tf.int32), [0, at - 1])
            start = tf.constant([0] * (2 + self.batch_axis) + [1, 0]) * (at - 1)
            moved = [xla.dynamic_update_slice(x[..., :-1, :], x[..., -1:, :], start) for x in cache]
            return *state, mask, moved

        tokens, mask = tf.pad(ids, [[0, 0], [0, count]]), tf.ones_like(ids)
        scores = tf.tile([0.0] + [-1e9] * (beams - 1), [batch])
        context = [self._heads(tf.gather(self.table, ids), i) for i in (4, 5)]
        *state, cache = step(length, tokens, scores, context, ids, mask, None)
        room = [[0, 0]] * (2 + self.batch_axis) + [[0, count - 1], [0, 0]]
        mask = tf.concat([mask, tf.zeros([rows, count - 1], tf.int32), mask[:, :1]], 1)
        state = (*state, mask, [tf.pad(x, room) for x in cache])
        ranks = tf.nest.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), state)
        _, tokens, scores, *_ = tf.while_loop(
            lambda at, *_: at < length + count, later_step, state, ranks
        )
        return {"tokens": tokens, "scores": scores}


def _choice(logits, seed, at):
    if seed is None:
        return tf.argmax(logits, 1, tf.int32)
    least = tf.math.top_k(logits, 10).values[:, -1:]
    kept = tf.where(logits < least, -float("inf"), logits) / 4
    return tf.random.stateless_categorical(kept, 1, [seed, at], tf.int32)[:, 0]
