"""Ops that move elements: views, joins, and indexing with indices that may be wild."""

import math

import numpy as np
import tensorflow as tf
from tensorflow import raw_ops as ops

from random_graphs import bounds
from random_graphs.bounds import require
from random_graphs.drawing import ANY, NUMBERS, REALS, family
from random_graphs.maths import raw

_NOT_SCALAR = range(1, 6)


def _int32(values):
    return np.array(values, np.int32)


@family(4)
def transpose(g):
    x = g.pick(ranks=range(2, 6))
    order = _int32(g.rng.sample(range(x.rank), x.rank))
    g.op(lambda x: ops.Transpose(x=x, perm=order), [x])


@family(3)
def reshape(g):
    x = g.pick(ranks=_NOT_SCALAR)
    if x.rank > 1 and g.chance(0.5):
        g.merged(x, g.between(0, x.rank - 2))
        return
    factors, rest = [], x.size
    for _ in range(g.between(0, 3)):
        factors.append(g.choice([n for n in range(1, 34) if rest % n == 0]))
        rest //= factors[-1]
    factors.insert(g.between(0, len(factors)), -1)
    g.op(lambda x: tf.reshape(x, factors), [x])


def _slices(g, x):
    def bound(n):
        return g.choice((None, None, g.between(-n - 1, n + 1)))

    def one(n):
        if n and g.chance(0.1):
            return g.between(-n, n - 1)
        step = g.choice((1, 1, 1, 1, 2, 3, 5, -1, -1, -2))
        if g.chance(0.1):
            return slice(bound(n), bound(n), step)
        first, last = g.between(0, n // 2) or None, -g.between(0, n // 3) or None
        return slice(first, last, step) if step > 0 else slice(last, first, step)

    return tuple(one(n) if g.chance(0.7) else slice(None) for n in x.shape)


@family(5)
def strided_slice(g):
    x = g.pick(ranks=_NOT_SCALAR)
    key = _slices(g, x)
    g.op(lambda x: x[key], [x])


@family(2)
def slice_at_fed_position(g):
    x = g.pick(ranks=_NOT_SCALAR)
    sizes = [g.between(min(n, 1), n) for n in x.shape]
    # TensorFlow adds the size to an int32 start in 64 bits. An int64 start would overflow there.
    start = g.indices(lambda: np.subtract(x.shape, sizes) + 1, lambda: [x.rank], [np.dtype("i4")])
    g.op(lambda x, start: ops.Slice(input=x, begin=start, size=_int32(sizes)), [x, start])


@family(4)
def pad(g):
    x = g.pick(ranks=_NOT_SCALAR)
    mode = g.choice((None, None, None, "REFLECT", "SYMMETRIC"))
    most = [min(n - (mode == "REFLECT"), 3) if mode else 3 for n in x.shape]
    amounts = _int32([[g.choice((0, g.between(0, n))) for _ in range(2)] for n in most])
    if mode:
        g.op(lambda x: ops.MirrorPad(input=x, paddings=amounts, mode=mode), [x])
    else:
        fill = g.fresh(x.dtype, list, fixed=0.7)
        g.op(lambda x, fill: raw("PadV2")(x, amounts, fill), [x, fill])


@family(4)
def join(g):
    x = g.pick(ranks=range(1, 5))
    axis = g.axis(x)
    if g.chance(0.3):
        parts = [x, *(g.partner(x, broadcasts=False) for _ in range(g.between(0, 2)))]
        g.op(lambda *parts: ops.Pack(values=parts, axis=axis), parts)
        return

    def part():
        if g.chance(0.4):
            return g.partner(x, broadcasts=False)
        length = g.varying(g.size())
        return g.fresh(x.dtype, lambda: np.where(np.eye(x.rank)[axis], length(), x.shape), 0.2)

    parts = [x, *(part() for _ in range(g.between(1, 3)))]
    g.rng.shuffle(parts)
    g.op(lambda *parts: ops.ConcatV2(values=parts, axis=axis), parts)


@family(2)
def split(g):
    x = g.pick(ranks=_NOT_SCALAR)
    axis = g.axis(x)
    if g.chance(0.5):
        count = g.choice([n for n in (1, 2, 3, 4) if x.shape[axis] % n == 0])
        g.op(lambda x: tf.split(x, count, axis), [x])
    else:
        sizes = g.rng.sample([g.between(0, x.shape[axis]), -1], 2)
        g.op(lambda x: tf.split(x, sizes, axis), [x])


@family(3)
def rearrange(g):
    x = g.pick(ranks=range(1, 5))
    axis, shift = g.axis(x), g.between(-40, 40)
    repeats, extra = [g.choice((1, 1, 2, 3)) for _ in x.shape], g.between(0, 4)
    low, high = g.between(-1, 2), g.between(-1, 2)
    functions = (
        lambda x: tf.reverse(x, [axis]),
        lambda x: tf.roll(x, shift, axis),
        lambda x: tf.tile(x, repeats),
        lambda x: tf.broadcast_to(x, tf.concat([[extra], tf.shape(x)], 0)),
        lambda x: ops.MatrixBandPart(input=x, num_lower=low, num_upper=high),
        lambda x: ops.MatrixDiagPart(input=x),
    )
    g.op(g.choice(functions), [x])


@family()
def blocks(g):
    x, size = g.pick(ranks=[4]), g.between(2, 3)
    if g.chance(0.3):
        x = g.op(lambda x: tf.tile(x, [1, 1, 1, size * size]), [x])
        g.op(raw("DepthToSpace", block_size=size), [x])
        return
    amounts = _int32([[low := g.between(0, 2), -(n + low) % size] for n in x.shape[1:3]])
    y = g.op(lambda x: raw("SpaceToBatchND")(x, [size, size], amounts), [x])
    if g.chance(0.5):
        y = g.op(tf.negative, [y])
        g.op(lambda y: raw("BatchToSpaceND")(y, [size, size], amounts), [y])


@family()
def counting(g):
    x = g.pick(NUMBERS, _NOT_SCALAR)
    ramp = g.op(lambda x: tf.range(tf.shape(x)[-1]), [x])
    g.op(tf.add, [x, g.cast(ramp, x.dtype)], bounds.summed())


def _few(g):
    """The shape of some indices."""
    axes = [g.varying(min(g.size(), 17)) for _ in range(g.choice((0, 1, 1, 1, 2)))]
    return lambda: [axis() for axis in axes]


@family(4)
def gather(g):
    x, shape = g.pick(ranks=range(1, 5)), _few(g)
    axis = g.between(0, x.rank - 1)
    batch = g.choice((0, 0, g.between(0, axis)))
    at = g.indices(lambda: x.shape[axis], lambda: [*x.shape[:batch], *shape()])
    if g.chance(0.2):
        at = g.op(lambda at, x: at % tf.shape(x, at.dtype)[axis], [at, x])
    g.op(lambda x, at: raw("GatherV2", batch_dims=batch)(x, at, axis), [x, at])


@family(2)
def gather_nd(g):
    x, shape = g.pick(ranks=range(1, 5)), _few(g)
    depth = g.between(1, x.rank)
    g.op(raw("GatherNd"), [x, g.indices(lambda: x.shape[:depth], lambda: [*shape(), depth])])


@family(3)
def scatter(g):
    kind = g.choice(("Add", "Add", "Sub", "Max", "Min", "Update"))
    x = g.pick({"Update": ANY, "Max": REALS, "Min": REALS}.get(kind, NUMBERS), range(1, 5))
    depth, count = g.between(1, x.rank), g.varying(g.between(0, 9))
    at = g.indices(lambda: x.shape[:depth], lambda: [count(), depth])
    updates = g.fresh(x.dtype, lambda: [at.shape[0], *x.shape[depth:]])

    def overwritten(y, x, at, updates):
        require(len(np.unique(at.value, axis=0)) == at.shape[0])  # or any update may win
        return bounds.moved(y, x, updates)

    rules = {"Update": overwritten, "Max": bounds.ordered, "Min": bounds.ordered}
    rule = rules.get(kind, bounds.summed(lambda: at.shape[0]))
    g.op(raw(f"TensorScatter{kind}"), [x, at, updates], rule)


@family(3)
def segments(g):
    kind, count = g.choice(("Sum", "Sum", "Max", "Min")), g.size()
    x = g.pick(NUMBERS if kind == "Sum" else REALS, range(1, 5))
    depth = g.choice((1, 1, g.between(1, x.rank)))
    ids = g.indices(lambda: count, lambda: x.shape[:depth])
    if g.chance(0.4):  # negative ones are dropped
        wild = g.indices(lambda: count, lambda: x.shape[:depth], [ids.dtype], tolerated=True)
        ids = g.op(tf.minimum, [ids, wild])
    rule = bounds.summed(lambda: math.prod(x.shape[:depth])) if kind == "Sum" else bounds.ordered
    g.op(lambda x, ids: raw(f"UnsortedSegment{kind}")(x, ids, count), [x, ids], rule)


@family()
def one_hot(g):
    depth, dtype = g.size(), g.choice(ANY)
    at = g.indices(lambda: depth, g.shape(g.between(0, 2)), tolerated=True)
    require(at.size * depth < 10**6)
    on, off = (g.fresh(dtype, list, fixed=0.7) for _ in range(2))
    encode = raw("OneHot", axis=g.between(-1, at.rank))
    g.op(lambda at, on, off: encode(at, depth, on, off), [at, on, off])


@family()
def reverse_sequence(g):
    x = g.pick(ranks=range(2, 6))
    batch, axis = g.rng.sample(range(x.rank), 2)
    lengths = g.indices(lambda: x.shape[axis] + 1, lambda: [x.shape[batch]])
    g.op(raw("ReverseSequence", seq_dim=axis, batch_dim=batch), [x, lengths])
