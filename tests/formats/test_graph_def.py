import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

from headrace import dtypes, errors
from headrace.formats.saved_model.graph_def import parse_graph
from headrace.graph import op_table
from headrace.graph.model import ARGUMENT, Function, FunctionRef, Port

F32 = dtypes.FLOAT32


def graph_of(text):
    return parse_graph(text_format.Parse(text, tf.compat.v1.GraphDef()).SerializeToString())


def function_of(text, **attrs):
    return graph_of(f"library {{ function {{ {text} }} }}").library.instantiate(
        FunctionRef("f", attrs)
    )


def test_edges_defaults_and_ignored_attrs():
    node = graph_of("""
        node { name: "a" op: "Custom" }
        node { name: "m" op: "MatMul" input: ["a", "a:2", "^a"] device: "/GPU:0"
               attr { key: "T" value { type: DT_FLOAT_REF } }
               attr { key: "novel" value { i: 1 } }
               attr { key: "_hint" value { b: true } } }
    """).nodes["m"]
    assert (node.inputs, node.controls) == ((Port("a", 0), Port("a", 2)), ("a",))
    assert dict(node.attrs) == {**op_table.find("MatMul").defaults, "T": F32, "_hint": True}
    assert node.attrs["transpose_a"] is False


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"s: 'a\377'", "a\udcff"),
        ("i: 0", 0),
        ("f: 0.5", 0.5),
        ("b: false", False),
        ("shape {}", ()),
        ("shape { unknown_rank: true }", None),
        ("shape { dim { size: -1 } dim { size: 0 } }", (None, 0)),
        ("list {}", []),
        ("", []),
        ("list { type: [DT_FLOAT, DT_STRING] }", [F32, dtypes.STRING]),
        ("list { shape {} shape { unknown_rank: true } }", [(), None]),
    ],
)
def test_attr_values(text, expected):
    graph = graph_of(f"node {{ name: 'n' op: 'Custom' attr {{ key: 'a' value {{ {text} }} }} }}")
    value = graph.nodes["n"].attrs["a"]
    assert (value, type(value)) == (expected, type(expected))


def test_a_bad_tensor_fails_only_when_it_is_read():
    node = graph_of("""
        node { name: "c" op: "Const" attr { key: "dtype" value { type: DT_FLOAT } }
               attr { key: "value" value { i: 3 } } }
    """).nodes["c"]
    op_table.find("Const").validate(node, 2000)
    with pytest.raises(errors.InvalidArgumentError, match=r"node 'c'.*'value'.*type tensor"):
        node.attrs["value"]


@pytest.mark.parametrize(("producer", "shape"), [(21, None), (22, ())])
def test_an_empty_placeholder_shape_was_once_unknown(producer, shape):
    graph = graph_of(f"""
        node {{ name: "x" op: "Placeholder" attr {{ key: "shape" value {{ shape {{}} }} }} }}
        versions {{ producer: {producer} }}
    """)
    assert graph.nodes["x"].attrs["shape"] == shape


def test_a_producer_from_the_future_is_accepted():
    assert graph_of("versions { producer: 99999 }").producer == 99999


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("versions { producer: -1 }", "invalid version"),
        ("versions { min_consumer: 99999 }", "Upgrade"),
        ("versions { bad_consumers: 2474 }", "rules out"),
        ("node { name: 'a' op: 'NoOp' } node { name: 'a' op: 'NoOp' }", "two nodes"),
        ("node { name: 'a' op: 'Neg' input: 'b:1' }", "'b' is not in the graph"),
        ("node { name: 'a' op: 'NoOp' input: '^b' }", "'b' is not in the graph"),
        ("node { name: 'a' op: 'Neg' input: ['^a', 'a'] }", "after a control input"),
        (r"node { name: 'a' op: '\033[2J' }", "not the name of an op"),
        ("node { name: 'a' }", "lacks a name or an op"),
    ],
)
def test_malformed_graphs(text, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        graph_of(text)


def test_a_traced_function():
    variable = tf.Variable(0.0)

    @tf.function(autograph=False)
    def inner(x):
        variable.assign(1.0, name="write", read_value=False)
        return tf.math.top_k(tf.split(x, 3)[2]).indices

    outer = tf.function(lambda x: inner(x), autograph=False)
    traced = outer.get_concrete_function(tf.TensorSpec([6])).graph.as_graph_def()
    graph = parse_graph(traced.SerializeToString())
    function = graph.library.instantiate(graph.nodes["StatefulPartitionedCall"].attrs["f"])
    assert [function.nodes[name].op for name in function.arguments] == [ARGUMENT] * 2
    assert function.nodes["TopKV2"].inputs[0] == Port("split", 2)
    assert function.nodes[function.results[0].node].inputs == (Port("TopKV2", 1),)
    assert function.control_results == ("write",)


GENERIC = """
    signature { name: "f"
        input_arg { name: "xs" type_attr: "T" number_attr: "N" }
        output_arg { name: "total" type_attr: "T" }
        output_arg { name: "all" type_attr: "T" number_attr: "N" }
        attr { name: "T" type: "type" default_value { type: DT_FLOAT } }
        attr { name: "N" type: "int" } }
    node_def { name: "xs_0" op: "AddN" input: "xs"
        attr { key: "T" value { placeholder: "T" } } attr { key: "N" value { placeholder: "N" } } }
    node_def { name: "call" op: "Custom" input: ["xs:1", "^xs_0"]
        attr { key: "g" value { func { name: "g" attr { key: "U" value { placeholder: "T" } } } } }
    }
    ret { key: "total" value: "xs_0:sum" }
    ret { key: "all" value: "xs" }
"""


def test_lists_and_placeholders():
    function = function_of(GENERIC, N=2)
    arguments = tuple(map(Port, function.arguments))
    assert [function.nodes[name].op for name in set(function.arguments)] == [ARGUMENT] * 2
    assert function.nodes["xs_0"].inputs == arguments
    assert dict(function.nodes["xs_0"].attrs) == {"N": 2, "T": F32}
    assert function.nodes["call"].inputs == arguments[1:]
    assert function.nodes["call"].controls == ("xs_0",)
    assert function.nodes["call"].attrs["g"].attrs == {"U": F32}
    assert function.results == (Port("xs_0"), *arguments)


def test_a_few_bytes_cannot_ask_for_endless_arguments_or_edges(monkeypatch):
    monkeypatch.setattr("headrace.formats.saved_model.function_def.MAX_ARGUMENTS", 100)
    with pytest.raises(errors.ResourceExhaustedError, match="arguments"):
        function_of(GENERIC, N=1000)
    monkeypatch.setattr("headrace.formats.saved_model.function_def.MAX_EDGES", 15)
    with pytest.raises(errors.ResourceExhaustedError, match="edges"):
        function_of(GENERIC, N=10)


def test_instances_are_shared_by_name_and_attrs():
    library = graph_of(f"library {{ function {{ {GENERIC} }} }}").library

    def instance(**attrs):
        return library.instantiate(FunctionRef("f", {"N": 2, **attrs}))

    assert instance(T=F32) is instance(T=F32)
    assert instance(v=np.arange(3)) is instance(v=np.arange(3))
    assert instance() is not instance(N=3)
    assert instance(T=dtypes.INT8) is not instance(T=dtypes.from_name("qint8"))
    with pytest.raises(errors.NotFoundError, match="'g'"):
        library.instantiate(FunctionRef("g"))


def test_defined_functions_hide_no_function_and_no_op():
    library = graph_of(f"library {{ function {{ {GENERIC} }} }}").library
    references = [library.define(Function(name, {}, (), ())) for name in ["f", "f", "Relu", "g"]]
    names = [reference.name for reference in references]
    assert names == ["f_1", "f_2", "Relu_function", "g"]
    assert [library.instantiate(reference).name for reference in references] == names
    assert all(name in library for name in names)


def test_outputs_of_library_functions_and_unknown_ops():
    graph = graph_of("""library {
        function { signature { name: "Neg" output_arg { name: "p" } output_arg { name: "q" } } }
        function { signature { name: "f" }
            node_def { name: "call" op: "Neg" }
            node_def { name: "odd" op: "Custom" }
            node_def { name: "use" op: "Custom" input: ["call:q:0", "odd:a:1", "odd:b:0"] } } }
    """)
    node = graph.library.instantiate(FunctionRef("f")).nodes["use"]
    assert node.inputs == (Port("call", 1), Port("odd", 1), Port("odd", 2))


@pytest.mark.parametrize("reference", ["n", "n:0", "n:z:0", "n:y:1", "x:1", "x:y:0", "^m", "m:y:0"])
def test_malformed_references(reference):
    with pytest.raises(errors.InvalidArgumentError, match="function 'f': node 'use'"):
        function_of(f"""
            signature {{ name: "f" input_arg {{ name: "x" type: DT_FLOAT }} }}
            node_def {{ name: "n" op: "Neg" input: "x" }}
            node_def {{ name: "use" op: "Neg" input: "{reference}" }}
        """)
