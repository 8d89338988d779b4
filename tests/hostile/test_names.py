"""What a model says reaches no terminal as it is, and none of it is run."""

import absurd_graphs as g
import pytest
import tensorflow as tf
from absurd_graphs import FLOAT, STRING, const, graph, node

import headrace
from headrace.cli import main

# In text format: an escape sequence, its one-byte form, a carriage return, a reversal of the line.
SAID = r"\033[2J\302\233\r\342\200\256"
SHOWN = r"\x1b[2J\x9b\r\u202e"
TEXT = const("text", STRING, [], f'"{SAID}"')
FAILING = (
    TEXT,
    g.ONE,
    node("holds", "Greater", "x", "one", T=FLOAT),
    node(f"check{SAID}", "Assert", "holds", "text", T=[STRING]),
    node("y", "Identity", "x", f"^check{SAID}", T=FLOAT),
)


@pytest.mark.parametrize(
    "nodes",
    [
        FAILING,
        [node(SAID, "Neg", "x", T=FLOAT), node("y", "Neg", f"{SAID}:3", T=FLOAT)],
        [
            const("nan", FLOAT, [], "nan"),
            node("y", "CheckNumerics", "nan", T=FLOAT, message=f's: "{SAID}"'),
        ],
    ],
    ids=["assertion", "node", "message"],
)
def test_an_error_holds_only_escapes(tmp_path, nodes):
    with pytest.raises(headrace.InvalidArgumentError) as raised:
        headrace.load(g.as_saved_model(tmp_path, graph(*nodes)))(x=0.5)
    assert SHOWN in str(raised.value) and str(raised.value).isprintable()


def test_so_does_the_error_of_a_c_library(tmp_path):
    model = g.as_saved_model(tmp_path / "model", graph(*FAILING))
    with pytest.raises(SystemExit, match="0"):
        main(["compile", str(model), "-o", str(tmp_path / "c")])
    code = (tmp_path / "c/model.o").read_bytes()
    assert f"assertion failed: [{SHOWN}]".encode() in code and b"\x1b[2J" not in code


def test_so_does_what_a_model_prints(tmp_path, capsys):
    nodes = (
        node("print", "PrintV2", "text", output_stream='s: "stdout"', end=f's: "{SAID}\\n"'),
        node("y", "Print", "x", "text", "^print", T=FLOAT, U=[STRING], message=f's: "{SAID}\\t"'),
    )
    headrace.load(g.as_saved_model(tmp_path, graph(TEXT, *nodes)))(x=0.5)
    assert capsys.readouterr() == (f"{SHOWN}{SHOWN}\n", f"{SHOWN}\t[{SHOWN}]\n")


@pytest.mark.parametrize("stage", ["graph", "ir", "llvm", "asm"])
def test_a_name_adds_no_line_to_generated_text(tmp_path, capsys, stage):
    name = r"a\"\ndefine void @planted() { ret void }\n;" + SAID
    nodes = node(name, "Sin", "x", T=FLOAT), node("y", "Neg", name, T=FLOAT)
    model = g.as_saved_model(tmp_path, graph(*nodes))
    with pytest.raises(SystemExit, match="0"):
        main(["explain", str(model), "--emit", stage])
    lines = capsys.readouterr().out.split("\n")
    assert len(lines) > 2 and all(map(str.isprintable, lines))
    assert not any(line.startswith(("define void @planted", "planted")) for line in lines)


@pytest.mark.parametrize("wrap", [tf.numpy_function, tf.py_function])
def test_python_does_not_run_even_where_its_token_is_alive(tmp_path, wrap):
    calls = []
    with tf.Graph().as_default() as built:
        tf.identity(wrap(lambda: calls.append(1) or 1, [], tf.int64), "y")
    (tmp_path / "graph.pb").write_bytes(built.as_graph_def().SerializeToString())
    with pytest.raises(headrace.UnimplementedError, match="calls Python code"):
        headrace.load(tmp_path / "graph.pb").run(["y"])
    assert not calls


def test_an_error_that_is_also_a_key_error_is_not_quoted(tmp_path):
    with pytest.raises(KeyError, match=r"^the model has no signature"):
        headrace.load(g.as_saved_model(tmp_path, graph())).signatures["other"]
