"""Loops, branches and variables. Their values stay small whole numbers, so all are exact."""

import numpy as np
import tensorflow as tf
from tensorflow import raw_ops as ops

from random_graphs import bounds
from random_graphs.bounds import require
from random_graphs.drawing import BOOL, INDICES, family

_TYPES = (np.dtype(np.float32),) * 3 + (np.dtype(np.float64), *INDICES)
_MODULUS = 7


def _small(y, *operands):
    require(
        all(x.grain == 0 and x.magnitude <= 100 and max(x.shape, default=0) < 700 for x in operands)
    )
    return 0.0


def _trips(g):
    return g.source(lambda: np.array(g.between(0, 4), np.int32), g.choice(("fed", "constant")))


def _repeat(trips, body, *state):
    shapes = [tf.TensorShape([]), *(tf.TensorShape([None] * len(x.shape)) for x in state)]

    def turn(i, *state):
        return i + 1, *body(i, *state)

    return tf.while_loop(lambda i, *_: i < trips, turn, (tf.constant(0), *state), tuple(shapes))[1:]


@family(2)
def stencil_loop(g):
    x = g.pick(_TYPES, range(1, 4))
    border, axis = g.choice(("CONSTANT", "SYMMETRIC", "roll")), g.axis(x)
    offsets = [[g.between(0, 2) for _ in x.shape] for _ in range(g.between(1, 4))]
    keeps_previous = g.chance(0.4)

    def step(_, now, before):
        if border == "roll":
            neighbours = [tf.roll(now, offset[axis] - 1, axis) for offset in offsets]
        else:
            padded = tf.pad(now, [[1, 1]] * x.rank, border)
            neighbours = [padded[tuple(slice(i, i - 2 or None) for i in at)] for at in offsets]
        return sum(neighbours, before) % _MODULUS, now if keeps_previous else before

    g.op(lambda x, trips: _repeat(trips, step, x, x), [x, _trips(g)], _small)


@family()
def growing_loop(g):
    x = g.pick(_TYPES, range(1, 4))
    axis, appends = g.axis(x), g.chance(0.7)

    def step(_, rows):
        new = tf.reduce_sum(rows, axis, True) % _MODULUS
        return (tf.concat([rows, new] if appends else [new, rows], axis),)

    g.op(lambda x, trips: _repeat(trips, step, x), [x, _trips(g)], _small)


@family()
def collected_rows(g):
    x, is_uneven = g.pick(_TYPES, range(1, 4)), g.chance(0.6)

    def collect(x, trips):
        def step(i, rows):
            return i + 1, rows.write(
                i, (x[:i] if is_uneven else x) * tf.cast(i, x.dtype) % _MODULUS
            )

        rows = tf.TensorArray(x.dtype, 0, dynamic_size=True, infer_shape=False)
        rows = tf.while_loop(lambda i, _: i <= trips, step, (0, rows))[1]
        rank = len(x.shape) + (not is_uneven)
        return tf.ensure_shape(rows.concat() if is_uneven else rows.stack(), [None] * rank)

    g.op(collect, [x, _trips(g)], _small)


@family()
def recurrence(g):
    x, units = g.pick(_TYPES, [3]), g.between(1, 20)
    w = g.fresh(x.dtype, lambda: [x.shape[2], units], fixed=0.8, plain=True)
    u = g.fresh(x.dtype, lambda: [units, units], fixed=0.8, plain=True)

    def scan(x, w, u):
        count = tf.shape(x)[0]
        state = tf.zeros([tf.shape(x)[1], units], x.dtype)
        rows = ops.TensorListReserve(
            element_shape=tf.shape(state), num_elements=count, element_dtype=x.dtype
        )

        def step(i, state, rows):
            state = (x[i] @ w + state @ u) % _MODULUS
            return i + 1, state, ops.TensorListSetItem(input_handle=rows, index=i, item=state)

        _, last, rows = tf.while_loop(lambda i, *_: i < count, step, (0, state, rows))
        stacked = ops.TensorListStack(
            input_handle=rows, element_shape=tf.shape(state), element_dtype=x.dtype
        )
        return tf.ensure_shape(stacked, [None] * 3), last

    require(x.shape[0] <= 17)
    g.op(scan, [x, w, u], _small)


@family()
def mapped_rows(g):
    x = g.pick(_TYPES, range(2, 5))
    functions = (
        lambda row: tf.cumsum(row, -1) - tf.reduce_sum(row),
        lambda row: tf.concat([row * row, tf.reverse(row, [0])], -1)[1:],
        lambda row: tf.reduce_max(tf.pad(row, [[1, 0]] * (x.rank - 1)), -1),
    )
    function = g.choice(functions)

    def rule(y, x):
        require(0 < x.shape[0] <= 17 and x.size * x.magnitude < 2**23)
        return _small(y, x)

    rule(None, x)
    g.op(lambda x: tf.map_fn(function, x), [x], rule)


@family()
def branch(g):
    x = g.pick(_TYPES, range(1, 5))
    sides = (
        lambda x: x,
        lambda x: x * x + 1,
        lambda x: tf.reverse(x, [-1]),
        lambda x: x - tf.reduce_sum(x, 0),
        lambda x: x[1:],
    )
    first, second = g.choice(sides), g.choice(sides)

    def choose(flag, x):
        return tf.cond(flag, lambda: first(x), lambda: second(x))

    g.op(choose, [g.fresh(BOOL[0], list), x], _small)


@family(2)
def updated_variable(g):
    x, count = g.pick(_TYPES, range(1, 4)), g.varying(g.between(0, 9))
    at = g.indices(lambda: x.shape[0], lambda: [count()])
    rows = g.fresh(x.dtype, lambda: [at.shape[0], *x.shape[1:]])
    name = f"state{len(g.steps)}_{x.dtype}"

    def update(x, at, rows):
        handle = ops.VarHandleOp(dtype=x.dtype, shape=None, shared_name=name)
        with tf.control_dependencies([ops.AssignVariableOp(resource=handle, value=x)]):
            added = ops.ResourceScatterAdd(resource=handle, indices=at, updates=rows)
        with tf.control_dependencies([added]):
            result = ops.ReadVariableOp(resource=handle, dtype=x.dtype)
        return tf.ensure_shape(result, [None] * len(x.shape))

    g.op(update, [x, at, rows], bounds.summed(lambda: at.shape[0]))
