"""Elementwise ops, reductions, products and Fourier transforms."""

import math

import numpy as np
import tensorflow as tf
from tensorflow import raw_ops as ops

from random_graphs import bounds
from random_graphs.bounds import require
from random_graphs.drawing import ANY, BOOL, COMPLEX, FLOATS, INTEGERS, NUMBERS, REALS, family

_GENTLE = "Tanh Sigmoid Erf Erfc Sin Cos Atan Asinh Softplus Softsign Elu Selu"


def raw(name, **attrs):
    """The op as a function of its inputs, in order."""
    op = getattr(ops, name)
    return lambda *inputs: op.__wrapped__(*inputs, **attrs)


def one_of(g, names):
    return raw(g.choice(names.split()))


@family(9)
def arithmetic(g):
    x = g.pick(NUMBERS)
    operands = g.rng.sample([x, g.partner(x)], 2)
    if g.chance(0.6):
        g.op(one_of(g, "AddV2 Sub"), operands, bounds.summed())
    else:
        g.op(raw("Mul"), operands, bounds.multiplied())


@family(2)
def division(g):
    x = g.pick(NUMBERS)
    y = g.partner(x)
    if g.chance(0.9):
        y = g.op(lambda y: tf.where(tf.equal(y, 0), tf.ones_like(y), y), [y], bounds.exact)
    if bounds.is_rounded(x.dtype) and g.chance(0.6):
        g.op(raw("RealDiv"), [x, y], bounds.divided)
        return
    if x.dtype.kind == "i":  # the processor traps on the least integer divided by -1
        x = g.op(lambda x: tf.maximum(x, x.dtype.min + 1), [x])
    g.op(one_of(g, "FloorDiv FloorMod TruncateDiv TruncateMod"), [x, y], bounds.whole)


@family(4)
def piecewise_linear(g):
    x = g.pick(REALS)
    if g.chance(0.5):
        g.op(one_of(g, "Maximum Minimum"), [x, g.partner(x)], bounds.ordered)
    else:
        g.op(one_of(g, "Relu Relu Relu6 Abs Neg"), [x], bounds.ordered)


@family(4)
def smooth_function(g):
    x = g.pick(FLOATS)
    if g.chance(0.6):
        g.op(one_of(g, _GENTLE), [x], bounds.smooth(lambda _: 2, domain=60))
    elif g.chance(0.4):
        rule = bounds.smooth(lambda y: 2 * (y.magnitude + 1), domain=10)
        g.op(one_of(g, "Exp Expm1 Sinh Cosh"), [x], rule)
    else:
        x = g.op(lambda x: tf.maximum(tf.abs(x), 1), [x], bounds.ordered)
        g.op(one_of(g, "Log Log1p Sqrt Rsqrt Reciprocal"), [x], bounds.smooth(lambda _: 2))


@family(2)
def steps(g):
    x = g.pick(REALS)
    g.op(one_of(g, "Floor Ceil Round Rint Sign IsNan IsFinite IsInf"), [x], bounds.exact)


@family(4)
def selection(g):
    x = g.pick()
    compare = one_of(g, "Less LessEqual Greater GreaterEqual Equal NotEqual")
    mask = (
        g.op(compare, [x, g.partner(x)], bounds.exact) if g.chance(0.7) else g.partner(x, BOOL[0])
    )
    if g.chance(0.3):
        mask = g.op(one_of(g, "LogicalAnd LogicalOr"), [mask, g.partner(mask)])
    if g.chance(0.8):
        g.op(raw("SelectV2"), [mask, *g.rng.sample([x, g.partner(x)], 2)])


@family(2)
def bits(g):
    x = g.pick(INTEGERS)
    if g.chance(0.6):
        function = one_of(g, "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift")
        g.op(function, [x, g.partner(x)])
    elif g.chance(0.5):
        g.op(one_of(g, "Invert PopulationCount"), [x])
    else:
        g.op(raw("Bitcast", type=g.choice(INTEGERS)), [x])


@family(4)
def cast(g):
    g.cast(g.pick(), g.choice(ANY))


@family()
def complex_parts(g):
    x = g.pick(COMPLEX)
    if g.chance(0.3):
        g.op(tf.abs, [x], bounds.smooth(lambda _: 1))
    else:
        g.op(g.choice((tf.math.real, tf.math.imag, tf.math.conj)), [x])


@family(7)
def reduction(g):
    x = g.pick(ranks=range(1, 6))
    axes = g.rng.sample(range(x.rank), g.choice((1, 1, g.between(0, x.rank))))
    name = g.choice(("All", "Any") if x.dtype in BOOL else ("Sum", "Sum", "Max", "Min", "Mean"))
    if x.dtype in INTEGERS and g.chance(0.15):
        name = "Prod"

    def terms():
        return math.prod(x.shape[axis] for axis in axes)

    def mean(y, x):
        if x.dtype in INTEGERS:  # how wide TensorFlow's sum is depends on the type
            require(terms() and x.magnitude * terms() < 2**31)
        return bounds.summed(terms, lambda: 1 / max(terms(), 1))(y, x)

    rule = {"Sum": bounds.summed(terms), "Mean": mean}.get(name, bounds.ordered)
    reduce = raw(name, keep_dims=g.chance(0.5))
    g.op(lambda x: reduce(x, np.array(axes, np.int32)), [x], rule)


@family(2)
def normalisation(g):
    x = g.pick(FLOATS, range(1, 6))
    if g.chance(0.6):
        rule = bounds.smooth(lambda _: 2, domain=40, roundings=lambda: x.shape[-1] + x.magnitude)
        g.op(one_of(g, "Softmax Softmax LogSoftmax"), [x], rule)
        return
    row = bounds.summed(lambda: x.shape[-1], lambda: 1 / max(x.shape[-1], 1))
    mean = g.op(lambda x: tf.reduce_mean(x, -1, True), [x], row)
    centred = g.op(tf.subtract, [x, mean], bounds.summed())
    squares = g.op(tf.multiply, [centred, centred], bounds.multiplied())
    variance = g.op(lambda x: tf.reduce_mean(x, -1, True), [squares], row)
    scale = g.op(lambda x: tf.math.rsqrt(x + 1), [variance], bounds.smooth(lambda _: 1))
    g.op(tf.multiply, [centred, scale], bounds.multiplied())


@family(2)
def position_of_extreme(g):
    x = g.pick(REALS, range(1, 6))
    find, axis = (
        raw(g.choice(("ArgMax", "ArgMin")), output_type=g.choice(("int32", "int64"))),
        g.axis(x),
    )

    def rule(y, x):
        require(x.magnitude < 1e30)  # TensorFlow's search starts from the largest finite value
        return bounds.ranked(y, x)

    g.op(lambda x: find(x, axis), [x], rule)


@family(2)
def cumulative(g):
    x = g.pick(NUMBERS, range(1, 6))
    name = "Cumprod" if x.dtype in INTEGERS and g.chance(0.3) else "Cumsum"
    scan, axis = raw(name, exclusive=g.chance(0.3), reverse=g.chance(0.3)), g.axis(x)
    g.op(lambda x: scan(x, axis), [x], bounds.summed(lambda: x.shape[axis]))


@family(2)
def sorting(g):
    x = g.pick(REALS, range(1, 6))
    if g.chance(0.25):
        select, n = raw("NthElement", reverse=g.chance(0.5)), g.between(0, x.shape[-1] - 1)
        g.op(lambda x: select(x, n), [x], bounds.ordered)
        return
    k = None if g.chance(0.4) else g.between(0, g.choice((3, x.shape[-1])))

    def top(x):
        return tuple(ops.TopKV2(input=x, k=tf.shape(x)[-1] if k is None else k))

    g.op(top, [x], bounds.ranked)


def _terms(x, count):
    return lambda: count() * (2 if x.dtype in COMPLEX else 1)


@family(6)
def matrix_product(g):
    x = g.pick(NUMBERS, range(2, 5))
    flips_x, flips_w, columns = g.chance(0.2), g.chance(0.3), g.varying(g.size())
    batch = [g.chance(0.8) for _ in range(g.choice((0, x.rank - 2)))]

    def depth():
        return x.shape[-2 if flips_x else -1]

    def shape():
        leading = [n if keep else 1 for n, keep in zip(x.shape, batch)]
        return [*leading, *([columns(), depth()] if flips_w else [depth(), columns()])]

    w = g.fresh(x.dtype, shape, fixed=0.2 if batch else 0.7)
    if x.rank == 2:
        product = raw("MatMul", transpose_a=flips_x, transpose_b=flips_w)
    else:
        product = raw("BatchMatMulV2", adj_x=flips_x, adj_y=flips_w)
    epilogue(g, g.op(product, [x, w], bounds.multiplied(_terms(x, depth))))


def epilogue(g, y):
    """Perhaps a scale and a bias for each channel, as after batch normalisation."""
    for name, rule in ("Mul", bounds.multiplied()), ("AddV2", bounds.summed()):
        if g.chance(0.3):
            y = g.op(raw(name), [y, g.fresh(y.dtype, lambda y=y: y.shape[-1:], fixed=0.9)], rule)


@family(2)
def einsum(g):
    x = g.pick(NUMBERS, range(1, 5))
    left, own = "abcd"[: x.rank], {label: g.between(1, 9) for label in "yz"[: g.between(0, 2)]}
    right = [*g.rng.sample(left, g.between(0, x.rank)), *own]
    g.rng.shuffle(right)
    kept = [
        c
        for c in dict.fromkeys([*left, *right])
        if g.chance(0.4 if c in left and c in right else 0.9)
    ]
    g.rng.shuffle(kept)

    def sizes():
        return dict(zip(left, x.shape)) | own

    def terms():
        return math.prod(n for label, n in sizes().items() if label not in kept)

    require(x.size * math.prod(own.values()) < 10**6)
    w = g.fresh(x.dtype, lambda: [sizes()[label] for label in right], fixed=0.4)
    equation = f"{left},{''.join(right)}->{''.join(kept)}"
    g.only_if(lambda: w.shape == tuple(map(sizes().get, right)))  # it overlooks a misfit of 0
    rule = bounds.multiplied(_terms(x, terms))
    g.op(lambda *both: ops.Einsum(inputs=both, equation=equation), [x, w], rule)


@family(2)
def fourier(g):
    axes, name = g.choice((1, 1, 1, 2, 3)), g.choice(("FFT", "IFFT", "RFFT", "IRFFT"))
    reals = np.dtype(np.float32), np.dtype(np.float64)
    x = g.pick(reals if name == "RFFT" else COMPLEX, range(axes, 5))
    require(x.size)
    lengths = [g.choice((n, g.between(1, n))) for n in x.shape[-axes:]]
    wide, attrs = x.dtype in (reals[1], COMPLEX[1]), {}
    if name == "RFFT":
        attrs = {"fft_length": lengths, "Tcomplex": COMPLEX[wide]}
    elif name == "IRFFT":
        lengths[-1] = max(2 * lengths[-1] - g.between(1, 2), 1)
        attrs = {"fft_length": lengths, "Treal": reals[wide]}

    def rule(y, x):
        require(x.size and x.magnitude < 1e6)
        count = math.prod(lengths if attrs else x.shape[-axes:])
        gain = 1 if name.startswith("I") else count
        rounding = 4 * (math.log2(count) + 2) * bounds.epsilon(y.dtype) * x.magnitude
        return gain * (x.error + rounding)

    g.op(raw(name + ("", "2D", "3D")[axes - 1], **attrs), [x], rule)
