"""What the back end makes of common patterns: the shape of the plan, and the answer."""

import itertools

import numpy as np
import pytest
from native_programs import everything_in, normal, planned, run

from headrace.backends.cpu.backend import NativeBackend
from headrace.backends.cpu.guard_pages import GuardedBackend
from headrace.backends.cpu.microkernels.epilogues import row_condition
from headrace.backends.cpu.schedule.loops import Copy, Nest, Rows, Slabs, While
from headrace.backends.cpu.schedule.vectorize import with_simple_loops
from headrace.backends.interface import Deadline
from headrace.dtypes import INT32
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.builder import Builder
from headrace.ir.core import Role
from headrace.ir.guards import Guards


def softmax(b, x):
    e = b.exp(x - b.reduce("max", x, [-1], True))
    return e / b.sum(e, [-1], True)


def test_scale_bias_residual_and_activation_join_the_convolution():
    def block(b, x, w, scale, shift):
        return b.maximum(b.conv(x, w, [1, 1], [1, 1]) * scale + shift + x, 0)

    (nest,) = planned(block, [normal(1, 9, 7, 20)], [normal(1, 1, 20, 20), normal(20), normal(20)])
    assert nest.matmul


def test_thin_products_of_one_input_are_one_product():
    def gates(b, x, *weights):
        first, second, third = (x @ w for w in weights)
        return b.tanh(first) * second, third

    weights = [normal(40, 24), normal(40, 24, seed=1), normal(40, 7)]
    steps = planned(gates, [normal(2, 40)], weights)
    assert [step.loops[-1].extent for step in steps if step.matmul] == [55]


def test_softmax_is_one_pass_with_no_stored_temporary():
    (rows,) = planned(softmax, [normal(600, 70)])
    assert isinstance(rows, Rows)
    assert sorted(buffer.size for buffer in rows.private) == [1, 1, 70]


def test_results_that_share_work_share_a_loop():
    def both(b, x, y):
        shared = b.tanh(x * y)
        return shared + x, shared - y

    (nest,) = planned(both, [normal(50, 3), normal(50, 3, seed=1)])
    assert [x.op for x in nest.expressions()].count("tanh") == 1


def test_attention_never_stores_all_its_scores():
    def attention(b, q, k, v):
        return softmax(b, q @ b.transpose(k, [0, 2, 1])) @ v

    steps = planned(attention, [normal(8, 144, 48, seed=i) / 3 for i in range(3)])
    (slabs,) = (step for step in steps if isinstance(step, Slabs))
    assert sum(isinstance(step, Nest) and bool(step.matmul) for step in slabs.steps) == 2
    assert max(buffer.size for buffer in slabs.private) == 144 * 144


def scan(b, xs, w, u, *, in_branch=False):
    def step(i, h, outputs):
        x = b.dynamic_slice(xs, [i, 0, 0], (1, *xs.shape[1:]))[0]
        h = b.tanh(x @ w + h @ u)
        previous = b.dynamic_slice(outputs, [i - 1, 0, 0], (1, *h.shape))

        def write():
            return [b.dynamic_update_slice(outputs, h[None] + previous, [i, 0, 0])]

        return i + 1, h, *(b.case(i % 2, [write, lambda: [outputs]]) if in_branch else write())

    h, outputs = b.zeros((2, 32), xs.dtype), b.zeros((50, 2, 32), xs.dtype)
    return b.while_loop(lambda i, *_: i < 50, step, [b.const(0, INT32), h, outputs])[2]


@pytest.mark.parametrize("in_branch", [False, True])
def test_a_scan_writes_in_place_and_projects_its_inputs_ahead(in_branch):
    weights = [normal(24, 32) / 5, normal(32, 32) / 8]
    steps = planned(lambda *all: scan(*all, in_branch=in_branch), [normal(50, 2, 24)], weights)
    (loop,) = (step for step in steps if isinstance(step, While))
    inside = list(everything_in(loop.body))
    assert all(step.source.size <= 64 for step in inside if isinstance(step, Copy))
    assert sum(isinstance(step, Nest) and bool(step.matmul) for step in inside) == 1


@pytest.mark.parametrize(
    ("image", "window"),
    [((2, 21, 18), (3, 3)), ((1, 30, 30), (5, 5)), ((1, 40, 33), (1, 3)), ((3, 500), (3,))],
)
def test_winograd_multiplies_less_unless_the_user_wants_exactness(image, window):
    def multiplications(steps):
        products = [x for x in everything_in(steps) if isinstance(x, Nest) and x.matmul]
        products = [x for x in products if not row_condition(x)]
        slabs = [x.loop.extent for x in steps if isinstance(x, Slabs)]
        return sizes.product(
            [*slabs, *(x.extent for p in products for x in p.loops + p.matmul.contracted)]
        )

    def convolve(b, x, w):
        return b.conv(x, w, [1] * len(window), [1] * len(window))

    arguments = convolve, [normal(*image, 160)], [normal(*window, 160, 136)]
    fast, exact = (multiplications(planned(*arguments, exact=flag)) for flag in (False, True))
    assert fast < 0.6 * exact


def test_the_turns_of_a_map_share_out_and_the_first_failure_is_reported():
    def halvings(b, xs):
        def turn(i, counts):
            x = b.dynamic_slice(xs, [i], [1])
            b.check(x[0] > 0, "row {} is not positive", i)
            _, count = b.while_loop(lambda x, _: x[0] > 1, lambda x, n: (x / 2, n + 1), [x, x * 0])
            return i + 1, b.dynamic_update_slice(counts, count, [i])

        return b.while_loop(lambda i, _: i < 5000, turn, [b.const(0, INT32), xs])[1]

    xs = np.exp(3 * normal(5000))
    assert any(isinstance(step, Slabs) and step.is_map for step in planned(halvings, [xs]))
    xs[[2400, 2501]] = 0
    with pytest.raises(InvalidArgumentError, match="row 2400 "):
        run(halvings, [xs], backend=NativeBackend(2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
@pytest.mark.parametrize("shape", [(16, 24), (3, 37, 19), (300, 2, 211)])
def test_a_transpose_in_blocks_handles_every_remainder(shape, dtype):
    x = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    for order in itertools.permutations(range(x.ndim)):
        (got,) = run(lambda b, x, order=order: b.transpose(x, order) + 1, [x])
        np.testing.assert_array_equal(got, x.transpose(order) + 1, strict=True)


def test_a_depthwise_filter_on_few_channels_runs_along_whole_rows():
    def blur(b, x, w):
        return b.conv(x, w, [1, 1], [1, 2])

    (nest,) = planned(blur, [normal(2, 20, 45, 3)], [normal(5, 3, 1, 3)])
    assert with_simple_loops(nest).loops[-1].extent == 41 * 3


@pytest.mark.parametrize(("depth", "columns"), [(40, 96), (1100, 70)])
def test_a_product_with_an_open_batch_is_right_for_every_fill_of_its_tiles(depth, columns):
    b, guards, weights = Builder(), Guards(), normal(depth, columns)
    x = b.parameter(weights.dtype, (guards.new_symbol(2), depth))
    result = b.maximum(x @ b.parameter(weights.dtype, weights.shape, Role.WEIGHT), 0)
    guards.freeze()
    executable = GuardedBackend("after").compile(b.finish([result], ["s0"]))
    prepared = executable.prepare([weights])
    for rows in range(42):
        batch = normal(rows, depth)
        (got,) = executable.specialize({"s0": rows})(prepared, [batch], Deadline(), None)
        np.testing.assert_allclose(got, np.maximum(batch.astype(float) @ weights, 0), atol=3e-4)
