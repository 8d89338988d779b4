"""Slices that move with a loop's counter: compiled where they stay whole, and right everywhere."""

import tensorflow as tf
from op_cases import Program, normal


def sweep(label, start, goes_on, advance, window, host=False):
    def build(x):
        def turn(i, total):
            part = window(x, i)
            return advance(i), total / 2 + tf.reduce_sum(part) + tf.cast(tf.size(part), x.dtype)

        return tf.while_loop(lambda i, _: goes_on(x, i), turn, (start, 0.0))

    return Program("StatelessWhile", label, build, [(normal(12),), (normal(15),)], host=host)


def length(x):
    return tf.shape(x)[0]


def three(x, i):
    return x[i : i + 3]


def up(i):
    return i + 1


def chunk(x, i):
    return x[4 * i : (i + 1) * 4]


def nested(x, i):
    def turn(j, total):
        return j + 1, total + x[i : i + 2] * x[j : 2 + j]

    shapes = tf.TensorShape([]), tf.TensorShape([None])
    return tf.while_loop(lambda j, _: j < 5, turn, (0, tf.zeros(2)), shapes)[1]


CASES = [
    sweep("window", 0, lambda x, i: i <= length(x) - 3, up, three),
    sweep("window_behind", 2, lambda x, i: i < length(x), up, lambda x, i: x[i - 2 : i + 1]),
    sweep("window_backwards", 9, lambda x, i: i >= 0, lambda i: i - 2, three),
    sweep("window_from_the_end", 0, lambda x, i: i < 9, up, lambda x, i: x[9 - i : 12 - i]),
    sweep("chunks", 0, lambda x, i: i < length(x) // 4, up, chunk),
    sweep("chunks_by_stride", 0, lambda x, i: i < 12, lambda i: i + 3, three),
    sweep("windows_of_two_loops", 0, lambda x, i: i < 11, up, nested),
    sweep("window_past_the_end", 0, lambda x, i: i <= length(x) - 2, up, three),
    sweep("window_before_the_start", -1, lambda x, i: i < 5, up, three),
    sweep("short_last_chunk", 0, lambda x, i: 4 * i < length(x), up, chunk),
    sweep("window_that_jumps", 1, lambda x, i: i < 12, lambda i: i * 2 + 9, three),
]
