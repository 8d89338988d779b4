"""Lists, arrays and stacks whose lengths and shapes depend on data stay in one program."""

import numpy as np
import pytest
import tensorflow as tf
from oracle import plain_session
from random_programs import control_flow_style
from saved_models import assert_close, normal

import headrace
from headrace.backends.cpu.compiler import plan_of
from headrace.backends.cpu.schedule.loops import Copy, While, all_steps
from headrace.backends.cpu.target import host_target
from headrace.backends.interface import Numerics
from headrace.ir import sizes
from headrace.lower.builder import ProgramBuilder

v1, raw = tf.compat.v1, tf.raw_ops

ROWS = [normal(9, 4), -np.abs(normal(9, 4)), np.abs(normal(9, 4)), normal(9, 4) - 1]
FLOATS = {"element_dtype": tf.float32}


def count(x, column=0):
    return tf.reduce_sum(tf.cast(x[:, column] > 0, tf.int32))


def positive(row):
    return tf.boolean_mask(row, row > 0)


def repeat(turns, step, start, shape=None):
    shapes = None if shape is None else (tf.TensorShape([]), tf.TensorShape(shape))
    body = lambda i, state: (i + 1, step(i, state))  # noqa: E731
    return tf.while_loop(lambda i, _: i < turns, body, (0, start), shapes)[1]


def growing(**options):
    return tf.TensorArray(tf.float32, 0, dynamic_size=True, **options)


def collects(x):
    return repeat(count(x) * 3, lambda i, a: a.write(i, tf.sin(x[i % 9])), growing()).stack()


def collects_some(x):
    def step(i, array):
        return tf.cond(x[i, 0] > 0, lambda: array.write(array.size(), x[i]), lambda: array)

    return repeat(9, step, growing(element_shape=[4])).stack()


def leaves_gaps(x):
    return repeat(count(x) + 1, lambda i, a: a.write(2 * i + 1, x[i % 9]), growing()).stack()


def reads_its_last(x):
    def step(i, array):
        last = tf.cond(i > 0, lambda: array.read(i - 1), lambda: x[0])
        return array.write(i, tf.tanh(last) + x[i % 9])

    return repeat(count(x) * 2 + 1, step, growing(clear_after_read=False)).stack()


def masked_rows(x):
    start = tf.TensorArray(tf.float32, 9, infer_shape=False, element_shape=[None])
    return repeat(9, lambda i, a: a.write(i, positive(x[i]) * 2), start).concat()


def uneven_and_unbounded(x):
    start = growing(infer_shape=False, element_shape=[None, 4])
    return repeat(count(x) + 1, lambda i, a: a.write(i, tf.sin(x[: i % 3])), start).concat()


def stacks_if_even(x):
    start = tf.TensorArray(tf.float32, 2, infer_shape=False)
    return repeat(2, lambda i, a: a.write(i, positive(x[i])), start).stack()


def maps_masked_rows(x):
    return tf.map_fn(lambda row: row * tf.reduce_sum(positive(row)), x[: count(x) + 1])


def splits_by_data(x):
    lengths = tf.cast([count(x), 0, 9 - count(x)], tf.int64)
    pieces = tf.TensorArray(tf.float32, 3, infer_shape=False).split(x, lengths)
    return tf.concat([pieces.read(2) * 2, pieces.read(0)], 0)


def scatters_by_data(x):
    return growing().scatter((tf.range(9) + count(x)) % 9, x).stack()


def unbounded_loop(x):
    return repeat(count(x) * 2, lambda i, y: tf.sin(y) * x / 4 + x[0], x)


def nested_loops(x):
    def step(i, y):
        return repeat(i + count(x, 1) % 3, lambda j, z: tf.sin(z * x / 4), y) + x

    return repeat(count(x), step, x)


def state_grows(x):
    def step(i, rows):
        return tf.concat([rows, tf.tanh(rows[-1:] * x[i] + tf.reduce_mean(rows, 0))], 0)

    return repeat(count(x), step, x[:1], [None, 4])


def broadcasts_at_first(x):
    def step(i, rows):
        return tf.concat([tf.sin(rows * x[: i + 1]), x[:1]], 0)[: i + 2]

    return repeat(count(x) % 8, step, x[:1], [None, 4]) * x[: count(x) % 2 * count(x) % 8 + 1]


def starts_empty(x):
    def step(i, rows):
        last = tf.cond(i > 0, lambda: rows[-1], lambda: x[0])
        return tf.concat([rows, [tf.sin(last) + x[i]]], 0)

    return repeat(count(x), step, tf.zeros([0, 4]), [None, 4])


def branches_differ(x):
    return tf.cond(x[0, 0] > 0, lambda: tf.sin(positive(x[1])) * x[0, 1], lambda: tf.exp(x[2]))


def branches_in_loop(x):
    def step(i, y):
        return tf.cond(x[i, 1] > 0, lambda: tf.concat([y, tf.sin(y[:1])], 0), lambda: y * y[0])

    return repeat(count(x), step, x[0], [None])


DIFFERENTIABLE = [
    *(collects, collects_some, leaves_gaps, reads_its_last, masked_rows, uneven_and_unbounded),
    *(stacks_if_even, maps_masked_rows, splits_by_data, scatters_by_data, unbounded_loop),
    *(nested_loops, state_grows, broadcasts_at_first, starts_empty, branches_differ),
    branches_in_loop,
]


def work_list(x):
    """Pops a vector, and pushes its halves until they are short."""

    def step(work, total):
        work, top = raw.TensorListPopBack(input_handle=work, element_shape=[-1], **FLOATS)
        half = tf.size(top) // 2

        def halves():
            longer = raw.TensorListPushBack(input_handle=work, tensor=top[:half])
            return raw.TensorListPushBack(input_handle=longer, tensor=top[half:] + 1)

        return tf.cond(half > 0, halves, lambda: work), total * 0.9 + tf.reduce_sum(top)

    work = raw.EmptyTensorList(element_shape=[-1], max_num_elements=-1, **FLOATS)
    work = raw.TensorListPushBack(input_handle=work, tensor=positive(tf.reshape(x, [-1])))
    goes_on = lambda work, _: raw.TensorListLength(input_handle=work) > 0  # noqa: E731
    return tf.while_loop(goes_on, step, (work, 0.0))[1]


def rewrites_elements(x):
    def step(i, array):
        return array.write(i % 2, tf.concat([array.read(i % 2), positive(x[i % 9])], 0))

    start = tf.TensorArray(tf.float32, 2, infer_shape=False).write(0, x[0]).write(1, x[1, :1])
    return repeat(count(x) * 4, step, start).concat()


def collects_in_a_callee(x):
    @tf.function(autograph=False)
    def collect(x):
        start = tf.TensorArray(tf.float32, count(x) + 1, infer_shape=False)
        return repeat(count(x) + 1, lambda i, a: a.write(i, x[:i]), start).concat()

    return tf.concat([collect(x), collect(-x)], 0)


def words(x):
    start = tf.TensorArray(tf.string, 0, dynamic_size=True, element_shape=[])
    table = tf.constant(["a", "", "ccc"])
    found = repeat(count(x), lambda i, a: a.write(i, table[i % 3]), start).stack()
    return tf.cast(tf.equal(found, "ccc"), tf.float32)


def with_gradient(forward):
    def both(x):
        y = forward(x)
        (gradient,) = tf.gradients(tf.reduce_sum(tf.sin(y)), x)
        return tf.concat([tf.reshape(z, [-1]) for z in (y, gradient)], 0)

    both.__name__ = f"{forward.__name__}_gradient"
    return both


CASES = [
    *((f, style) for f in DIFFERENTIABLE for style in ("tf1", "tf2")),
    *((with_gradient(f), style) for f in DIFFERENTIABLE for style in ("tf1", "tf2")),
    *((f, "tf2") for f in (work_list, rewrites_elements, collects_in_a_callee, words)),
]


def written(folder, function, style="tf2"):
    graph = tf.Graph()
    with graph.as_default(), control_flow_style(style):
        tf.identity(function(v1.placeholder(tf.float32, [9, 4], "x")), "out")
    (path := folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return graph, path


def call_of(model):
    return model._call_for(["out:0"], {"x:0": None}, [])[0]


@pytest.mark.parametrize(("function", "style"), CASES, ids=lambda x: getattr(x, "__name__", x))
def test_one_program_serves_all_data(tmp_path, function, style, monkeypatch):
    monkeypatch.setenv("HEADRACE_GUARD", "after" if style == "tf1" else "before")
    graph, path = written(tmp_path, function, style)
    models = [headrace.load(path, backend=backend) for backend in ("reference", "native")]
    successes = 0
    with plain_session(graph) as session:
        for x in ROWS:
            try:
                want = session.run("out:0", {"x:0": x})
            except tf.errors.OpError as error:
                for model in models:
                    with pytest.raises(getattr(headrace, type(error).__name__)):
                        model.run(["out:0"], {"x:0": x})
            else:
                successes += 1
                for model in models:
                    assert_close(model.run(["out:0"], {"x:0": x})[0], want)
    assert successes
    for model in models:
        assert not call_of(model).log.on_host
        assert len(call_of(model).log.compilations) == 1


IN_PLACE = [collects, collects_some, reads_its_last, uneven_and_unbounded, unbounded_loop]


@pytest.mark.parametrize("style", ["tf1", "tf2"])
@pytest.mark.parametrize("forward", IN_PLACE, ids=lambda f: f.__name__)
def test_a_step_copies_no_list(tmp_path, forward, style):
    model = headrace.load(written(tmp_path, with_gradient(forward), style)[1], backend="reference")
    model._session.settings.keep_programs = True
    model.run(["out:0"], {"x:0": ROWS[2]})
    (program,) = call_of(model).log.programs
    plan, _ = plan_of(program, host_target(), Numerics())
    bodies = [step.body for step in plan.steps if isinstance(step, While)]
    copies = [step for body in bodies for step in all_steps(body) if isinstance(step, Copy)]
    assert len(bodies) >= 2
    assert not any(sizes.computed(copy.source.size) for copy in copies)


def test_lists_that_a_gradient_saves_and_never_reads_take_no_room(tmp_path):
    def collects_many(x):
        start = growing(infer_shape=False, element_shape=[None, 4])
        return repeat(count(x) * 5000, lambda i, a: a.write(i, x[: i % 2]), start).concat()

    x = ROWS[2]
    model = headrace.load(written(tmp_path, with_gradient(collects_many))[1])
    (got,) = model.run(["out:0"], {"x:0": x})
    assert_close(got[:-36], np.tile(x[0], 22500))
    np.testing.assert_allclose(got[-36:-32], 22500 * np.cos(x[0]), rtol=1e-3)


def test_a_callee_that_takes_a_list_is_lowered_once(tmp_path, monkeypatch):
    def doubles_rows(x):
        @tf.function(autograph=False)
        def doubled(rows, i):
            row = raw.TensorListGetItem(input_handle=rows, index=i, element_shape=[4], **FLOATS)
            return raw.TensorListSetItem(input_handle=rows, index=i, item=row * 2)

        rows = raw.TensorListFromTensor(tensor=x, element_shape=[4])
        for column in range(4):
            rows = doubled(rows, count(x, column) % 9)
        return raw.TensorListStack(input_handle=rows, element_shape=[4], **FLOATS)

    lowered, call = [], ProgramBuilder.call
    monkeypatch.setattr(
        ProgramBuilder, "call", lambda *all: lowered.append(all[1].name) or call(*all)
    )
    graph, path = written(tmp_path, doubles_rows)
    with plain_session(graph) as session:
        want = session.run("out:0", {"x:0": ROWS[0]})
    assert_close(headrace.load(path).run(["out:0"], {"x:0": ROWS[0]})[0], want)
    assert len(lowered) == 1


def test_an_array_is_made_in_the_program_that_uses_it(tmp_path):
    """The axis ends the first program, by when the array could have been made."""
    with tf.Graph().as_default() as graph, control_flow_style("tf1"):
        array = tf.TensorArray(tf.float32, 4)
        x = v1.placeholder(tf.float32, [4, 4], "x")
        axis = tf.cast(x[0, 0] > 0, tf.int32)
        rows = array.unstack(tf.expand_dims(x, axis + 1))
        step = lambda i, total: (i + 1, total * 2 + tf.reduce_sum(rows.read(i)))  # noqa: E731
        tf.identity(tf.while_loop(lambda i, _: i < 4, step, (0, 0.0))[1], "out")
    model = headrace.load(tf.io.write_graph(graph, str(tmp_path), "graph.pb", as_text=False))
    with plain_session(graph) as session:
        feeds = {"x:0": normal(4, 4)}
        assert_close(model.run(["out:0"], feeds)[0], session.run("out:0", feeds))
    assert len(call_of(model).log.compilations) == 2
    assert not call_of(model).log.on_host
