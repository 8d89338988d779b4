"""Modules from jax2tf. scripts/jax_harnesses.py has each primitive with all of its parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax import lax
from jax.experimental import jax2tf
from op_cases import Program, f32, i32, integers, normal


def module(label, function, shapes, *calls, platforms=None, **options):
    """`shapes` has a specification for each input, with letters for the open sizes."""

    def build(*inputs):
        declared = [[int(n) if n.isdigit() else None for n in x.split(",") if n] for x in shapes]
        converted = jax2tf.convert(
            function,
            polymorphic_shapes=shapes,
            with_gradient=False,
            native_serialization_platforms=platforms,
        )
        return converted(*map(tf.ensure_shape, inputs, declared))

    return Program("XlaCallModule", label, build, list(calls), **{"resize": False} | options)


def attention(x, w):
    q, k, v = jnp.split((x @ w).reshape(*x.shape[:2], 2, 12), 3, -1)
    y = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    return jax.nn.gelu(jax.nn.standardize(x + y), approximate=False)


def convolutions(x, w):
    layout = "NHWC", "HWIO", "NHWC"
    y = lax.conv_general_dilated(x, w, (2, 1), "SAME", None, (1, 2), layout, feature_group_count=2)
    y = lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")
    return y, lax.conv_transpose(y[..., :2], w, (2, 2), "VALID")


def pooling_gradient(x):
    return jax.grad(
        lambda y: (lax.reduce_window(y, -jnp.inf, lax.max, (1, 3), (1, 2), "SAME") ** 2).sum()
    )(x)


def indexing(x, i):
    taken = jnp.take(x, i, 0, mode="fill")
    return taken, x.at[i].add(1.0), x.at[i, 1].max(0.5), lax.dynamic_slice(x, (i[0], 1), (1, 2))


def ordering(x):
    return jnp.argsort(-x), jnp.sort(x, 0), lax.top_k(x, 2), x.argmin(1), jnp.cumsum(x, 1)


def recurrence(x, n):
    last, steps = lax.scan(lambda h, row: (jnp.tanh(h + row), h.sum()), jnp.zeros(3), x)
    doubled = lax.while_loop(lambda y: y < 100, lambda y: y * 2, n)
    return last, steps, doubled, lax.switch(n, [jnp.sin, jnp.cos, jnp.negative], x)


def random_numbers(seed):
    first, second = jax.random.split(jax.random.key(seed))
    other = jax.random.key(seed, impl="rbg")
    return (
        jax.random.normal(first, (5,)),
        jax.random.permutation(second, 7),
        jax.random.bits(other, (3,)),
    )


def integer_edges(x, y):
    return lax.div(x, y), lax.rem(x, y), x << y, x >> y, lax.clz(x), (x * 1e9).astype(jnp.int32)


def linear_algebra(x):
    positive = x @ x.T + jnp.eye(4)
    factor = jnp.linalg.cholesky(positive)
    return factor, jax.scipy.linalg.solve_triangular(factor, x, lower=True), jnp.fft.rfft(x)


def by_lapack(x):
    q, r = jnp.linalg.qr(x)
    values = jnp.linalg.eigvalsh(x + x.T), jnp.linalg.svd(x, compute_uv=False)
    return jnp.linalg.solve(x, x[0]), jnp.linalg.slogdet(x), q @ r, values


def as_numpy(x):
    q, r = np.linalg.qr(x)
    values = np.linalg.eigvalsh(x + x.T), np.linalg.svd(x, compute_uv=False)
    return [
        *map(f32, tf.nest.flatten((np.linalg.solve(x, x[0]), np.linalg.slogdet(x), q @ r, values)))
    ]


def calling_back(x):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax2tf.call_tf(tf.math.softplus, output_shape_dtype=shape, call_tf_graph=True)(x * 2) + 1


SEQUENCES = [(normal(*sizes, 8), normal(8, 24)) for sizes in [(2, 5), (1, 1), (3, 7)]]
SQUARE = normal(4, 4)

CASES = [
    module("attention", attention, ["b,t,8", "8,24"], *SEQUENCES),
    module(
        "convolutions",
        convolutions,
        ["b,9,8,4", "3,2,2,6"],
        *((normal(n, 9, 8, 4), normal(3, 2, 2, 6)) for n in (2, 1)),
    ),
    module("pooling_gradient", pooling_gradient, ["b,9"], (normal(2, 9),), (normal(3, 9),)),
    module(
        "indexing",
        indexing,
        ["n,3", "k"],
        (normal(4, 3), i32([1, -1, 9, 1])),
        (normal(1, 3), i32([0])),
    ),
    module("ordering", ordering, ["b,5"], (normal(3, 5).round(),), (normal(1, 5),)),
    module("loops", recurrence, ["t,3", ""], (normal(4, 3), i32(1)), (normal(1, 3), i32(7))),
    module("random", random_numbers, [""], (i32(1),), (i32(-7),)),
    module("integers", integer_edges, ["6", "6"], (integers(-9, 9, 6), i32([0, -1, 3, 32, 40, 1]))),
    module(
        "linear_algebra",
        linear_algebra,
        ["4,4"],
        (SQUARE,),
        platforms=["tpu", "cpu"],
        equivalent=lambda x: [tf.constant(np.asarray(y)) for y in linear_algebra(SQUARE)],
    ),
    module(
        "lapack",
        by_lapack,
        ["4,4"],
        (SQUARE,),
        rtol=1e-5,
        equivalent=lambda x: [*map(tf.constant, as_numpy(SQUARE))],
    ),
    module("platforms", jnp.cumsum, ["5"], (normal(5),), platforms=["tpu", "cpu", "cuda"]),
    module("other_platform", jnp.sin, ["5"], (normal(5),), platforms=["tpu"], error=True),
    module("calling_back", calling_back, ["3"], (normal(3),)),
    module(
        "shape_assertions",
        lambda x, y: (x.reshape(-1, 2) + y[:, None], x.shape[0]),
        ["2*b", "b"],
        *((normal(n), normal(m)) for n, m in [(4, 2), (5, 2), (6, 2), (0, 0), (2, 1)]),
        error=True,
    ),
]
