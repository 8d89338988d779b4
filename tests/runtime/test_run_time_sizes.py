"""Sizes that depend on data: the call stays one program, whatever they turn out to be."""

import numpy as np
import pytest
import tensorflow as tf
from saved_models import assert_close, floats, ints, normal, serving

import headrace
from headrace.backends.cpu.compiler import plan_of
from headrace.backends.cpu.schedule.loops import Copy, While, all_steps
from headrace.backends.cpu.target import host_target
from headrace.backends.interface import Numerics
from headrace.ir import sizes

ROWS = [normal(9, 4), -np.abs(normal(9, 4)), np.abs(normal(9, 4)), normal(9, 4) - 1]
ROWS.append(np.where(np.arange(9)[:, None] == 3, ROWS[2], ROWS[1]))  # one row passes


def kept(x, column=0):
    return tf.boolean_mask(x, x[:, column] > 0)


def count(x, column=0):
    return tf.reduce_sum(tf.cast(x[:, column] > 0, tf.int32))


def loop(x, start, step, shape):
    turns = count(x) * 3
    invariants = tf.TensorShape([]), tf.nest.map_structure(lambda _: tf.TensorShape(shape), start)
    body = lambda i, state: (i + 1, step(i, state))  # noqa: E731
    return tf.while_loop(lambda i, _: i < turns, body, (0, start), invariants)[1]


def append(axis):
    def grow(x):
        def step(i, state):
            last = state[-1:] if axis == 0 else state[:, -1:]
            return tf.concat([state, tf.tanh(last + tf.reduce_mean(state))], axis)

        return loop(x, x, step, [None, None])

    return grow


def append_sometimes(x):
    def step(i, state):
        row = x[i % 9]
        return tf.cond(row[1] > 0, lambda: tf.concat([state, [row]], 0), lambda: state)

    return loop(x, x[:0], step, [None, 4])


def append_in_inner_loop(x):
    def step(i, state):
        return loop(x[:3], state, lambda j, s: tf.concat([s, [x[j % 9] + 1]], 0), [None, 4])

    return loop(x, x[:1], step, [None, 4])


def two_appends_to_one_state(x):
    def step(i, state):
        one, other = tf.concat([state, x[:1]], 0), tf.concat([state, x[1:2]], 0)
        return one + tf.reduce_mean(other, 0) - tf.reduce_mean(state)

    return loop(x, x[:2], step, [None, 4])


def caches(x):
    def step(i, state):
        keys, values = state
        query = x[i % 9][None]
        keys, values = tf.concat([keys, query], 0), tf.concat([values, query * 2], 0)
        mixed = tf.nn.softmax(tf.matmul(query, keys, transpose_b=True)) @ values
        return keys, tf.concat([values[:-1], mixed], 0)

    return tf.concat(loop(x, (x[:0], x[:0]), step, [None, 4]), 1)


def swap(x):
    return tf.concat(loop(x, (x[:2], x[3:]), lambda i, s: (s[1] * 2, s[0]), [None, 4]), 0)


def detect(x):
    rows = tf.concat([kept(x, column) for column in range(4)], 0)
    best = tf.gather(rows, tf.math.top_k(rows[:, 3], tf.shape(rows)[0]).indices)[:10]
    return tf.reshape(tf.pad(best, [[0, 10 - tf.shape(best)[0]], [0, 0]]), [10, 4])


FUNCTIONS = {
    "where": lambda x: tf.where(x > 0),
    "padded_to_a_length": lambda x: tf.squeeze(
        tf.pad(kept(x)[None], [[0, 0], [0, 9 - tf.shape(kept(x))[0]], [0, 0]])
    ),
    "mask": lambda x: tf.nn.softmax(tf.exp(kept(x)) @ normal(4, 5)),
    "sum_of_mask": lambda x: tf.reduce_sum(kept(x), 0),
    "outer_product": lambda x: tf.matmul(kept(x), kept(x, 1), transpose_b=True),
    "same_mask_twice": lambda x: kept(x) * tf.boolean_mask(x * 2, x[:, 0] > 0),
    "range": lambda x: tf.range(count(x)) * 2,
    "fill": lambda x: tf.fill([count(x), count(x, 1)], x[0, 0]),
    "tile": lambda x: tf.tile(x, [count(x), 2]),
    "top_k": lambda x: tf.math.top_k(x[:, 1], count(x)).values,
    "slice": lambda x: x[count(x, 1) - 3 : count(x)],
    "slice_backwards": lambda x: x[count(x) - 2 :: -2],
    "reshape": lambda x: tf.reshape(kept(x), [-1, 2]),
    "reshape_by_count": lambda x: tf.reshape(kept(x), [count(x), -1]),
    "pad": lambda x: tf.pad(x, [[count(x), 1], [0, count(x, 2)]]),
    "branches": lambda x: tf.cond(x[0, 0] > 0, lambda: x[:2], lambda: kept(x, 1)) + 1,
    "append_rows": append(0),
    "append_columns": append(1),
    "append_sometimes": append_sometimes,
    "append_in_inner_loop": append_in_inner_loop,
    "two_appends_to_one_state": two_appends_to_one_state,
    "caches": caches,
    "swap": swap,
    "shrink": lambda x: loop(x, x, lambda i, s: s[1:] + 1, [None, 4]),
    "filter": lambda x: loop(x, x, lambda i, s: kept(s - 0.1), [None, 4]),
    "prefixes": lambda x: loop(x, x[0], lambda i, s: s + tf.reduce_sum(x[:i], 0), [4]),
    "window_past_the_end": lambda x: loop(
        x, x[0], lambda i, s: s + tf.reduce_sum(x[i : i + 2], 0), [4]
    ),
    "detect": detect,
}


def ids(x):
    return tf.cast(tf.abs(kept(x)[:, 1]) * 3, tf.int32) % 9


def entries(x):
    return tf.sparse.from_dense(tf.nn.relu(x))


def rows(x):
    return tf.RaggedTensor.from_row_lengths(
        x[x > 0], tf.math.count_nonzero(x > 0, 1), validate=False
    )


def stitch(x):
    owners = tf.cast(x[:, 0] > 0, tf.int32)
    low, high = tf.dynamic_partition(x, owners, 2)
    return tf.dynamic_stitch(tf.dynamic_partition(tf.range(9), owners, 2), [-low, high * 2])


def dense(sparse):
    return tf.sparse.to_dense(sparse)


WITHOUT_BRANCHES = {
    "stitch": stitch,
    "segment_mean": lambda x: tf.math.segment_mean(kept(x), tf.sort(ids(x))),
    "segment_max": lambda x: tf.math.segment_max(kept(x), tf.sort(ids(x))),
    "sparse_segments": lambda x: tf.sparse.segment_sqrt_n(x, ids(x), tf.sort(ids(x))),
    "unsorted_segments": lambda x: tf.math.unsorted_segment_sum(x, [-1] * 9, count(x)),
    "bincount": lambda x: tf.math.bincount(ids(x), kept(x)[:, 2], maxlength=count(x, 1)),
    "float_range": lambda x: tf.range(0.5, 1 + tf.abs(x[0, 0]) * 9, 0.25),
    "repeat": lambda x: tf.repeat(kept(x), ids(x), 0),
    "sequence_mask": lambda x: tf.sequence_mask(ids(x), dtype=tf.float32),
    "gather_nd": lambda x: tf.gather_nd(kept(x), tf.where(kept(x)[:, 1:] > 0)),
    "fill_rows": lambda x: dense(tf.sparse.fill_empty_rows(entries(x), 7.0)[0]),
    "sparse_reshape": lambda x: dense(tf.sparse.reshape(entries(kept(x)), [-1, 2])),
    "sparse_transpose": lambda x: dense(tf.sparse.transpose(entries(kept(x)))),
    "sparse_add": lambda x: dense(tf.sparse.add(entries(x), entries(x[::-1]))),
    "sparse_product": lambda x: tf.sparse.sparse_dense_matmul(entries(kept(x)), x[:4]),
    "sets": lambda x: dense(tf.sets.difference(ids(x)[None], ids(x)[None] * 2)),
    "padded_rows": lambda x: rows(x).to_tensor(),
    "cropped_rows": lambda x: rows(x).to_tensor(shape=[count(x), 2]),
    "ragged_gather": lambda x: tf.gather(rows(x), ids(x)).values,
    "ragged_range": lambda x: tf.ragged.range(ids(x)).values,
    "ragged_sum": lambda x: tf.reduce_sum(rows(x), 1),
    "ragged_counts": lambda x: tf.math.bincount(tf.cast(rows(x) * 3, tf.int32), axis=-1),
}
FUNCTIONS |= WITHOUT_BRANCHES

MAY_FAIL = {
    "broadcast": lambda x: kept(x) + kept(x, 1),
    "first_row": lambda x: kept(x)[0],
    "fixed_reshape": lambda x: tf.reshape(kept(x), [4]) + x[0],
    "join": lambda x: tf.concat([kept(x), kept(x, 1)], 1),
    "negative_size": lambda x: tf.zeros([count(x) - 2]),
    "gather": lambda x: tf.gather(kept(x), [0, 1]),
}


@pytest.fixture(params=["reference", "native", "after", "before"])
def options(request, monkeypatch):
    if request.param in ("after", "before"):
        monkeypatch.setenv("HEADRACE_GUARD", request.param)
    return {"backend": "reference" if request.param == "reference" else "native"}


@pytest.mark.parametrize("name", FUNCTIONS | MAY_FAIL)
def test_one_program_serves_all_data(tmp_path, name, options):
    function, failures = (FUNCTIONS | MAY_FAIL)[name], 0
    signature = serving(tmp_path, function, options, x=floats(9, 4))
    for x in ROWS:
        try:
            want = function(tf.constant(x))
        except tf.errors.InvalidArgumentError:
            failures += 1
            with pytest.raises(headrace.InvalidArgumentError):
                signature(x=x)
        else:
            assert_close(signature(x=x)["out"], want)
    assert (0 < failures < len(ROWS)) == (name in MAY_FAIL)
    assert len(signature.compilations) == 1
    assert not signature._log.on_host


@pytest.mark.parametrize("name", WITHOUT_BRANCHES)
def test_sparse_and_ragged_ops_do_not_branch_on_sizes(tmp_path, name):
    signature = serving(tmp_path, FUNCTIONS[name], {"backend": "reference"}, x=floats(9, 4))
    signature._session.settings.keep_programs = True
    signature(x=ROWS[0])
    (program,) = signature._log.programs
    assert not [x.node for x in program.body.walk() if x.op == "case"]


def test_repeating_an_open_count_of_rows_does_not_branch(tmp_path):
    def function(x):
        return tf.repeat(tf.range(tf.size(x) - 1), x[1:] - x[:-1], 0)

    signature = serving(tmp_path, function, {"backend": "reference"}, x=ints(None))
    signature._session.settings.keep_programs = True
    for x in np.int32([0, 2, 2, 5]), np.int32([0, 1, 3]):
        assert_close(signature(x=x)["out"], function(x))
    assert not [x for p in signature._log.programs for x in p.body.walk() if x.op == "case"]


def test_an_error_gives_the_sizes_that_the_call_had(tmp_path):
    signature = serving(tmp_path, MAY_FAIL["fixed_reshape"], x=floats(9, 4))
    with pytest.raises(headrace.InvalidArgumentError, match=r"Reshape.*reshape \[9, 4\] to \[4\]"):
        signature(x=ROWS[2])


def test_branches_of_different_rank_get_a_program_each(tmp_path, options):
    def function(x):
        return tf.cond(count(x) > 4, lambda: tf.reduce_max(x, 0), lambda: x[None]) * 2

    signature = serving(tmp_path, function, options, x=floats(9, 4))
    for x in ROWS:
        assert_close(signature(x=x)["out"], function(tf.constant(x)))
    assert len(signature.compilations) == 3  # and one for the condition
    assert not signature._log.on_host


def test_an_absurd_size_is_refused(tmp_path):
    def fill(n):
        return tf.reduce_sum(tf.fill(tf.cast(tf.round(tf.cast(n, tf.float64)), tf.int64) ** 2, 1.0))

    signature = serving(tmp_path, fill, n=ints(2))
    for n in [2**16, 2**16], [2**31 - 1, 2], [0, 2**31 - 1]:
        with pytest.raises(headrace.ResourceExhaustedError):
            signature(n=n)
    assert signature(n=[2, 3])["out"] == 36


@pytest.mark.parametrize(
    "name", ["append_rows", "append_columns", "append_sometimes", "append_in_inner_loop", "swap"]
)
def test_a_loop_does_not_copy_its_growing_state(tmp_path, name):
    signature = serving(tmp_path, FUNCTIONS[name], {"backend": "reference"}, x=floats(9, 4))
    signature._session.settings.keep_programs = True
    signature(x=ROWS[0])
    plan, _ = plan_of(signature._log.programs[0], host_target(), Numerics())
    bodies = [step.body for step in plan.steps if isinstance(step, While)]
    copies = [step for body in bodies for step in all_steps(body) if isinstance(step, Copy)]
    assert bodies
    assert not any(sizes.computed(copy.source.size) for copy in copies)


@pytest.mark.parametrize(("dropped", "is_fixed"), [(0, True), (2, False)])
def test_the_last_row_of_state_that_cannot_empty_has_a_fixed_size(tmp_path, dropped, is_fixed):
    def model(x):
        def step(_, state):
            return tf.concat([state, tf.tanh(state[-1:] @ tf.ones([4, 4]))], 0)[dropped:]

        return loop(x, x[:5], step, [None, 4])

    signature = serving(tmp_path, model, x=floats(9, 4))
    signature._session.settings.keep_programs = True
    for x in ROWS:
        assert_close(signature(x=x)["out"], model(tf.constant(x)))
    (program,) = signature._log.programs
    products = [x.results[0] for x in program.body.walk() if x.op == "dot"]
    assert {sizes.is_static(x.shape) for x in products} == {is_fixed}
