"""What the tables of cases cannot show: messages, output, limits, and ops that TensorFlow lacks."""

import numpy as np
import pytest
import tensorflow as tf
from op_cases import MODES, assert_matches, f32, normal

import headrace
from headrace.ops.flow.sparse_vector import SparseVector

v1, raw = tf.compat.v1, tf.raw_ops

BACKENDS = sorted({mode.split("-")[0] for mode in MODES} - {"host"})


@pytest.fixture(params=BACKENDS)
def load(request, tmp_path, monkeypatch):
    """Takes a function of the placeholder "x", and an edit to its GraphDef. Gives a callable."""

    def load(build, dtype=tf.float32, edit=lambda graph_def: None):
        with tf.Graph().as_default() as graph:
            tf.identity(build(v1.placeholder(dtype, name="x")), name="y")
        edit(graph_def := graph.as_graph_def())
        (tmp_path / "graph.pb").write_bytes(graph_def.SerializeToString())
        model = headrace.load(tmp_path / "graph.pb", backend=request.param)
        return lambda x: model.run(["y:0"], {"x:0": x})[0]

    return load


def after(effect, x):
    with tf.control_dependencies([effect]):
        return tf.identity(x)


def test_assert_shows_its_strings_and_first_numbers(load):
    run = load(lambda x: after(raw.Assert(condition=x[0] > 0, data=["x is {bad}", x]), x))
    with pytest.raises(headrace.InvalidArgumentError) as failure:
        run(f32([-1, 2.5, 3, 4]))
    assert "assertion failed: [x is {bad}] [-1.0 2.5 3.0...]" in str(failure.value)


def test_assert_shows_computed_strings(load):
    def checked(x):
        data = [tf.strings.format("sum {}", tf.reduce_sum(x)), tf.as_string(x, width=200, fill="-")]
        return after(raw.Assert(condition=x[0] > 0, data=data), x)

    run = load(checked, tf.int32)
    assert run(np.int32([1, 2])).tolist() == [1, 2]
    with pytest.raises(headrace.InvalidArgumentError, match=r"\[sum 5\] \[-1 +\.\.\. 6 +\.\.\.\]"):
        run(np.int32([-1, 6]))


def test_an_error_quotes_the_text_that_is_no_number(load):
    run = load(tf.strings.to_number, tf.string)
    with pytest.raises(headrace.InvalidArgumentError, match=r"'1,5 €\?\{\}' is not a number"):
        run(np.array([b"1", "1,5 €\x1b{}".encode()], object))


def test_print_stops_after_first_n(load, capsys):
    run = load(lambda x: raw.Print(input=x, data=[x], message="x=", first_n=2, summarize=1))
    for i in range(3):
        run(f32([i, 9]))
    assert capsys.readouterr().err == "x=[0.0...]\nx=[1.0...]\n"


def test_print_writes_no_file(load, tmp_path):
    target = tmp_path / "printed.txt"
    run = load(lambda x: after(raw.PrintV2(input="a", output_stream=f"file://{target}"), x))
    with pytest.raises(headrace.PermissionDeniedError):
        run(f32(1))
    assert not target.exists()


def test_summary_writer_writes_no_file(load, tmp_path):
    def build(x):
        options = {"max_queue": 0, "flush_millis": 0, "filename_suffix": ""}
        logdir = str(tmp_path / "logs")
        return after(
            raw.CreateSummaryFileWriter(writer=raw.SummaryWriter(), logdir=logdir, **options), x
        )

    assert load(build)(f32(1)) == 1
    assert not (tmp_path / "logs").exists()


def test_recursion_runs_up_to_a_limit(load):
    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)])
    def stand_in(n):
        return n

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)])
    def total(n):
        return tf.cond(n > 0, lambda: n + stand_in(n - 1), lambda: 0)

    def tie_the_knot(graph_def):
        name = next(node.attr["f"].func.name for node in graph_def.node if "f" in node.attr)
        for function in graph_def.library.function:
            for node in function.node_def:
                if "f" in node.attr:
                    node.attr["f"].func.name = name

    run = load(total, tf.int32, tie_the_knot)
    assert run(np.int32(500)) == 500 * 501 // 2
    with pytest.raises(headrace.ResourceExhaustedError):
        run(np.int32(100_000))
    assert run(np.int32(3)) == 6


def test_map_defun_of_old_graphs_has_no_captures(load):
    def build(x):
        f = tf.function(tf.negative).get_concrete_function(tf.TensorSpec([2]))
        f.add_to_graph()
        return raw.MapDefun(
            arguments=[x], captured_inputs=[], output_types=[x.dtype], output_shapes=[[2]], f=f
        )[0]

    def drop_attr(graph_def):
        del next(node for node in graph_def.node if node.op == "MapDefun").attr["Tcaptured"]

    assert_matches(load(build, edit=drop_attr)(normal(3, 2)), -normal(3, 2))


@pytest.mark.parametrize(
    ("op", "reference", "dtype"),
    [
        ("FFTND", np.fft.fftn, np.complex64),
        ("IFFTND", np.fft.ifftn, np.complex64),
        ("RFFTND", np.fft.rfftn, np.float32),
        ("IRFFTND", np.fft.irfftn, np.complex64),
    ],
)
def test_transforms_over_any_axes_match_numpy(load, op, reference, dtype):
    """TensorFlow has these for the GPU alone."""
    x, lengths, axes = normal(5, 2, 6, dtype=dtype), [4, 7], [-1, 0]
    run = load(lambda x: getattr(raw, op)(input=x, fft_length=lengths, axes=axes), dtype)
    assert_matches(run(x), reference(x, lengths, axes))


def test_sparse_vector_keeps_its_old_versions():
    indices = [0, 63, 64, 4096, 2**31 - 1]
    versions = [SparseVector()]
    for index in indices:
        versions.append(versions[-1].put(index, index + 1))
    for count, version in enumerate(versions):
        assert sorted(version.entries()) == [(i, i + 1) for i in indices[:count]]
    total = versions[2].merge(versions[-1], lambda a, b: a + b)
    assert [total.get(i) for i in (63, 64, 65)] == [128, 65, None]
