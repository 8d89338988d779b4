"""Ops whose results have sizes that depend on data. Later steps then meet those sizes."""

import tensorflow as tf
from tensorflow import raw_ops as ops

from random_graphs.bounds import require
from random_graphs.drawing import BOOL, INDICES, REALS, family

_NOT_SCALAR = range(1, 6)


def _count(g, most):
    """A scalar from 0 to `most()` that the program has to compute."""
    flags = g.fresh(BOOL[0], lambda: [most()])
    return g.op(lambda flags: tf.reduce_sum(tf.cast(flags, tf.int32)), [flags])


@family(5)
def mask(g):
    x = g.pick(ranks=_NOT_SCALAR)
    axis = g.between(0, x.rank - 1)
    kept = g.fresh(BOOL[0], lambda: [x.shape[axis]])
    g.op(lambda x, kept: tf.gather(x, tf.where(kept)[:, 0], axis=axis), [x, kept])


@family(1)
def where(g):
    x = g.pick(BOOL + INDICES, ranks=_NOT_SCALAR)
    g.op(lambda x: ops.Where(condition=x), [x])


@family(1)
def unique(g):
    x = g.pick(INDICES, ranks=[1])
    g.op(lambda x: tuple(ops.UniqueWithCounts(x=x)), [x])


@family(3)
def slice_by_data(g):
    x = g.pick(ranks=_NOT_SCALAR)
    axis, step, shift = g.between(0, x.rank - 1), g.choice((1, 1, 2, -1)), g.choice((0, 0, 2))
    first, last = _count(g, lambda: 4), _count(g, lambda: 2 * x.shape[axis])
    before = (slice(None),) * axis
    g.op(lambda x, i, j: x[(*before, slice(i - shift, j, step))], [x, first, last])


@family(2)
def enlarge_by_data(g):
    x, kind = g.pick(ranks=range(1, 4)), g.choice(("tile", "pad", "outer"))
    axis, count = g.between(0, x.rank - 1), _count(g, lambda: 3)

    def enlarge(x, n):
        if kind == "tile":
            return tf.tile(x, [n if i == axis else 1 for i in range(len(x.shape))])
        if kind == "pad":
            return tf.pad(x, [[n, 1] if i == axis else [0, 0] for i in range(len(x.shape))])
        return tf.broadcast_to(x, tf.concat([[n], tf.shape(x)], 0))

    require(kind != "pad" or x.dtype in REALS)
    g.op(enlarge, [x, count])


@family(1)
def range_by_data(g):
    step = g.choice((1, 2, 3))
    g.op(lambda n: tf.range(1, n + 1, step), [_count(g, g.varying(40))])


@family(1)
def top_k_by_data(g):
    x = g.pick(INDICES, ranks=_NOT_SCALAR)
    g.op(lambda x, k: ops.TopKV2(input=x, k=k).values, [x, _count(g, lambda: x.shape[-1])])


@family(2)
def branches_of_two_sizes(g):
    x, flag = g.pick(ranks=_NOT_SCALAR), g.fresh(BOOL[0], list)

    def choose(x, flag):
        return tf.cond(flag, lambda: x[1:], lambda: tf.concat([x, x[:2]], 0))

    g.op(choose, [x, flag])
