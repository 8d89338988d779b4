"""A graph written as text, for the tests that run where TensorFlow is not installed."""

from pathlib import Path

DIGITS = Path(__file__).parents[1] / "examples" / "digits"

_FLOAT = "type: DT_FLOAT"
_FLOATS = "list { type: DT_FLOAT }"


def _node(name, op, *inputs, **attrs):
    edges = "".join(f' input: "{each}"' for each in inputs)
    listed = "".join(f' attr {{ key: "{key}" value {{ {x} }} }}' for key, x in attrs.items())
    return f'{{ name: "{name}" op: "{op}"{edges}{listed} }}'


def _shape(*sizes):
    return f"shape {{ {' '.join(f'dim {{ size: {n} }}' for n in sizes)} }}"


def _constant(name, value, dtype="DT_FLOAT", field="float_val"):
    tensor = f"tensor {{ dtype: {dtype} tensor_shape {{}} {field}: {value} }}"
    return _node(name, "Const", dtype=f"type: {dtype}", value=tensor)


def _function(name, result, *nodes, gives="DT_FLOAT"):
    arguments = f'input_arg {{ name: "x" {_FLOAT} }} output_arg {{ name: "y" type: {gives} }}'
    body = "".join(f" node_def {each}" for each in nodes)
    signature = f'signature {{ name: "{name}" {arguments} }}'
    return f'function {{ {signature}{body} ret {{ key: "y" value: "{result}" }} }}'


def _count_down(name, *inputs):
    functions = {"cond": 'func { name: "is_not_zero" }', "body": 'func { name: "less_one" }'}
    return _node(name, "While", *inputs, T=_FLOATS, **functions)


_FUNCTIONS = (
    _function(
        "is_not_zero",
        "test:z:0",
        _constant("zero", 0),
        _constant("axis", 0, "DT_INT32", "int_val"),
        _node("largest", "Max", "x", "axis:output:0", T=_FLOAT),
        _node("test", "NotEqual", "largest:output:0", "zero:output:0", T=_FLOAT),
        gives="DT_BOOL",
    ),
    _function(
        "less_one",
        "less:z:0",
        _constant("one", 1),
        _node("less", "Sub", "x", "one:output:0", T=_FLOAT),
    ),
    _function("count_down", "loop:output:0", _count_down("loop", "x")),
)
_NODES = (
    _node("x", "Placeholder", dtype=_FLOAT, shape=_shape(-1)),
    _node("rows", "Placeholder", dtype=_FLOAT, shape=_shape(-1, -1)),
    _count_down("loop", "x"),
    _node(
        "loops",
        "MapDefun",
        "rows",
        Targuments=_FLOATS,
        output_types=_FLOATS,
        output_shapes=f"list {{ {_shape(-1)} }}",
        f='func { name: "count_down" }',
    ),
    _node("product", "MatMul", "rows", "rows", T=_FLOAT, transpose_b="b: true"),
    _node("square", "Square", "x", T=_FLOAT),
    _node("total", "VarHandleOp", dtype=_FLOAT, shape=_shape(-1), shared_name='s: "total"'),
    _node("set", "AssignVariableOp", "total", "x", dtype=_FLOAT),
    _node("add", "AssignAddVariableOp", "total", "x", dtype=_FLOAT),
    _count_down("later_loop", "x", "^add"),
    _node("less", "Sub", "later_loop", "x", T=_FLOAT),
    _node("add_and_undo", "AssignAddVariableOp", "total", "less", dtype=_FLOAT),
)


def write_graph(folder):
    """`loop` counts `x` down until its largest element is 0, so from -1 it never ends.

    `loops` does so for each of `rows`. `add_and_undo` adds `x` to a variable, loops, and takes
    it away again.
    """
    nodes = "\n".join(f"node {each}" for each in _NODES)
    text = f"{nodes}\nlibrary {{ {' '.join(_FUNCTIONS)} }}\nversions {{ producer: 1000 }}"
    (path := folder / "graph.pbtxt").write_text(text)
    return path
