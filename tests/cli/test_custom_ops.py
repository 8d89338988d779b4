import re
from pathlib import Path

import manual
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2

import headrace

MANUAL = manual.DOCS / "custom-ops.md"
EXAMPLES = "\n".join(manual.code(MANUAL, "python"))

FLOAT = 'attr { key: "T" value { type: DT_FLOAT } }'
PLACEHOLDER = (
    'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }'
    "versions { producer: 1000 }"
)
X = np.float32([[1, -2, 3], [4, 5, -6]])

# It uses the second output first, so the order cannot be guessed from the uses.
RANGE = f"""{PLACEHOLDER}
node {{ name: "y" op: "range" input: "x" }}
library {{ function {{
  signature {{ name: "range" input_arg {{ name: "x" type: DT_FLOAT }}
               output_arg {{ name: "y" type: DT_FLOAT }} }}
  node_def {{ name: "ends" op: "MinMax" input: "x" {FLOAT} }}
  node_def {{ name: "sub" op: "Sub" input: "ends:high:0" input: "ends:low:0" {FLOAT} }}
  ret {{ key: "y" value: "sub:z:0" }}
}} }}"""
MIN_MAX = """op { name: "MinMax" input_arg { name: "x" type_attr: "T" }
  output_arg { name: "low" type_attr: "T" } output_arg { name: "high" type_attr: "T" }
  attr { name: "T" type: "type" } attr { name: "margin" type: "float" default_value { f: 0.5 } }
}"""


def node(name, op, *inputs, attrs=FLOAT):
    edges = " ".join(f'input: "{source}"' for source in inputs)
    return f'node {{ name: "{name}" op: "{op}" {edges} {attrs} }}'


@pytest.fixture
def load(tmp_path):
    def load(*parts, **options):
        (tmp_path / "graph.pbtxt").write_text("\n".join(parts))
        return headrace.load(tmp_path / "graph.pbtxt", **options)

    return load


@pytest.fixture
def examples():
    exec(EXAMPLES, {})


def with_definition(folder):
    text = f"""meta_graphs {{ meta_info_def {{ tags: "serve" stripped_op_list {{ {MIN_MAX} }} }}
      graph_def {{ {RANGE} }} }}"""
    stored = text_format.Parse(text, saved_model_pb2.SavedModel())
    (folder / "saved_model.pb").write_bytes(stored.SerializeToString())
    return headrace.load(folder)


def test_a_numpy_function(load, examples):
    index = 'attr { key: "preserve_index" value { i: 4 } }'
    model = load(PLACEHOLDER, node("a", "ZeroOut", "x"), node("b", "ZeroOut", "x", attrs=index))
    a, b = model.run(["a", "b"], {"x": X})
    assert (a.tolist(), b.tolist()) == ([[1, 0, 0], [0, 0, 0]], [[0, 0, 0], [0, 5, 0]])


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_lowering_serves_many_sizes(load, examples, backend):
    model = load(PLACEHOLDER, node("y", "RmsNorm", "x", "x"), backend=backend)
    for length in (3, 5, 9):
        x = np.linspace(1, 2, 2 * length, dtype=np.float32).reshape(2, -1)
        want = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * x
        np.testing.assert_allclose(model.run(["y"], {"x": x})[0], want, 1e-6)


def test_a_plugin_s_lowering_joins_its_neighbours_program(cli):
    Path("ops.py").write_text(EXAMPLES)
    nodes = node("a", "Neg", "x"), node("b", "RmsNorm", "a", "x"), node("c", "Tanh", "b")
    Path("g.pbtxt").write_text("\n".join([PLACEHOLDER, *nodes]))
    assert "register_op" in cli("run", "g.pbtxt", "--shape", "2,3", status=1).err
    report = cli("explain", "g.pbtxt", "--shape", "2,3", "--plugin", "ops.py", "--json").json
    assert ([p["nodes"] for p in report["programs"]], report["host"]) == ([3], [])
    assert "unsupported" not in cli("show", "g.pbtxt", "--plugin", "ops.py").out


def test_the_manual(cli, tmp_path):
    [command], _ = manual.examples("custom-ops.md", tmp_path)
    Path("my_ops.py").write_text(EXAMPLES)
    assert "digit" in cli(*command).out


def test_a_broken_plugin(cli, digits):
    Path("ops.py").write_text("import headrace\n@headrace.register_op\ndef f(x): ...")
    said = cli("show", digits / "model", "--plugin", "ops.py", status=1).err
    assert "ops.py failed at line 2" in said
    assert "does not exist" in cli("show", digits / "model", "--plugin", "no.py", status=1).err


def test_outputs_named_by_the_registration(load, examples):
    assert load(RANGE).run(["y"], {"x": X}) == [11]


def test_outputs_and_defaults_from_the_model(tmp_path):
    @headrace.register_op("MinMax")
    def min_max(x, *, margin):
        return float(x.min()) - margin, float(x.max()) + margin

    [y] = with_definition(tmp_path).run(["y"], {"x": X})
    assert (y.dtype, y) == (np.float32, 12)


def test_the_order_of_outputs_is_never_guessed(load):
    headrace.register_op("MinMax")(lambda x: (x.min(), x.max()))
    with pytest.raises(headrace.InvalidArgumentError, match=r"outputs=\[\.\.\.\]"):
        load(RANGE).run(["y"], {"x": X})


@pytest.mark.parametrize("lowering", [False, True])
@pytest.mark.parametrize("frames", [False, True])
def test_inside_a_branch_of_a_loop(write_graph, frames, lowering):
    def step(i, x):
        return i + 1, tf.cond(i > 0, lambda: tf.tanh(x), lambda: x * 2)

    def build():
        x = tf.compat.v1.placeholder(tf.float32, [2, 3], name="x")
        tf.identity(tf.while_loop(lambda i, _: i < 3, step, (0, x))[1], name="out")

    if frames:
        tf.compat.v1.disable_control_flow_v2()
    try:
        path = write_graph(build)
    finally:
        tf.compat.v1.enable_control_flow_v2()
    path.write_bytes(path.read_bytes().replace(b"Tanh", b"Mine"))
    function = (lambda b, x: b.sin(x)) if lowering else (lambda x: np.sin(x))
    headrace.register_op("Mine", lowering=lowering)(function)
    [got] = headrace.load(path).run(["out"], {"x": X})
    np.testing.assert_allclose(got, np.sin(np.sin(2 * X)), 1e-5)


def test_a_list_output(load):
    headrace.register_op("Rows", outputs=["rows[N]", "count"])(lambda x, *, N: (*x, N))
    model = load(PLACEHOLDER, node("y", "Rows", "x", attrs='attr { key: "N" value { i: 2 } }'))
    row, count = model.run(["y:1", "y:2"], {"x": X})
    assert (row.tolist(), count) == ([4, 5, -6], 2)


def test_an_op_of_tensorflow_that_headrace_lacks(load):
    early = load(PLACEHOLDER, node("y", "CrossReplicaSum", "x", "x"))
    headrace.register_op("CrossReplicaSum")(lambda x, groups: x.astype(np.float64) * 2)
    headrace.register_op("Neg")(lambda x: x)
    model = load(PLACEHOLDER, node("y", "CrossReplicaSum", "x", "x"), node("z", "Neg", "y"))
    np.testing.assert_array_equal(model.run(["z"], {"x": X})[0], -2 * X, strict=True)
    with pytest.raises(headrace.UnimplementedError, match="before loading"):
        early.run(["y"], {"x": X})


def test_a_stateful_op_runs_each_time_and_its_results_last(load):
    count = np.zeros(())

    @headrace.register_op("Count", stateful=True)
    def tick():
        count[...] += 1
        return count

    model = load(node("y", "Count"), node("z", "Count"))
    assert [model.run(["y"])[0] for _ in range(3)] == [1, 2, 3]
    assert sorted(model.run(["y", "z"])) == [4, 5]


@pytest.mark.parametrize(
    ("function", "lowering", "message"),
    [
        (lambda x: {}["key"], False, "raised KeyError"),
        (lambda x: x.fill(0), False, "read-only"),
        (lambda x: None, False, "returned 0 outputs, not 1"),
        (lambda x: {"y": x}, False, "must return"),
        (lambda x, *, absent: x, False, "absent"),
        (lambda b, x: 1.0, True, "not a value"),
        (lambda b, x: x if x > 0 else -x, True, "no truth value"),
        (lambda b, x: (b.check(b.all(x > 0), "not positive"), x)[1], True, "not positive"),
    ],
)
def test_faults_name_the_node(load, function, lowering, message):
    headrace.register_op("Mine", lowering=lowering)(function)
    with pytest.raises(headrace.InvalidArgumentError, match=rf"node 'y' \(Mine\).*{message}"):
        load(PLACEHOLDER, node("y", "Mine", "x")).run(["y"], {"x": X.copy()})


@pytest.mark.parametrize(
    "options", [{"outputs": "y"}, {"outputs": ["a", "a"]}, {"lowering": True, "stateful": True}]
)
def test_bad_registrations(options):
    with pytest.raises(headrace.InvalidArgumentError):
        headrace.register_op("Mine", **options)


# The part of the builder that is promised to users. Entries may be added, and never changed.
PUBLIC = [
    ("(-x + 1) * 2 - x / 4", (-X + 1) * 2 - X / 4),
    ("x @ b.transpose(x, [1, 0])", X @ X.T),
    ("x[..., 1:, None] * x.rank * x.shape[0]", X[..., 1:, None] * 4),
    ("(x < 0) | ~(x <= 3) & (x > 4) & (x >= 5)", (X < 0) | (X == 5)),
    ("b.sqrt(b.abs(x)) + b.log(b.exp(x))", np.sqrt(abs(X)) + X),
    ("b.tanh(x) + b.sin(x) + b.cos(x)", np.tanh(X) + np.sin(X) + np.cos(X)),
    ("b.floor(b.minimum(b.maximum(x, -1.5), 3))", np.floor(X.clip(-1.5, 3))),
    ("b.select(b.equal(x, 5), 0, x)", np.where(X == 5, 0, X)),
    ("b.convert(x, np.dtype('int32')) / 4", (X / 4).astype(np.int32)),
    ("b.sum(x, [1], keep_dims=True) + b.reduce('max', x, [0])", X.sum(1)[:, None] + X.max(0)),
    ("b.reduce('min', x, [1]) * b.reduce('mul', x, [1])", X.min(1) * X.prod(1)),
    ("b.broadcast_to(b.reshape(x, [-1]), [2, 6])", np.broadcast_to(X.ravel(), (2, 6))),
    ("b.concat([x, b.const(np.ones((2, 1), x.dtype))], 1)", np.insert(X, 3, 1, 1)),
    ("b.take(x, b.const(np.int32([1, 9])), 1)", X[:, [1, 2]]),
    ("b.check(b.all(x < 9), 'too large') or x", X),
]


@pytest.mark.parametrize(("expression", "want"), PUBLIC, ids=[text for text, _ in PUBLIC])
def test_the_public_builder(load, expression, want):
    headrace.register_op("Mine", lowering=True)(eval(f"lambda b, x: {expression}"))
    [got] = load(PLACEHOLDER, node("y", "Mine", "x")).run(["y"], {"x": X})
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_allclose(got, want, 1e-5)


def test_the_manual_promises_what_is_pinned():
    methods = re.compile(r"\bb\.(\w+)\(").findall
    assert set(methods(MANUAL.read_text())) == {
        name for text, _ in PUBLIC for name in methods(text)
    }
