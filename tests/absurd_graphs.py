"""Small text GraphDefs that describe something impossible or enormous.

Each takes the float scalar `x` and gives `y`.
"""

FLOAT, INT, LONG, BOOL, STRING = "DT_FLOAT", "DT_INT32", "DT_INT64", "DT_BOOL", "DT_STRING"
HUGE = [1 << 25, 1 << 25]


def node(name, op, *inputs, **attrs):
    edges = "".join(f' input: "{each}"' for each in inputs)
    values = "".join(f' attr {{ key: "{k}" value {{ {_value(v)} }} }}' for k, v in attrs.items())
    return f'node {{ name: "{name}" op: "{op}"{edges}{values} }}\n'


def _value(value):
    if isinstance(value, list):
        return f"list {{ {' '.join(map(_value, value))} }}"
    if isinstance(value, int):
        return f"i: {value}"
    return f"type: {value}" if value.startswith("DT_") else value


def shape(sizes):
    return " ".join(f"dim {{ size: {size} }}" for size in sizes)


def const(name, dtype, sizes, *values):
    field = {FLOAT: "float", INT: "int", LONG: "int64", BOOL: "bool", STRING: "string"}[dtype]
    listed = " ".join(f"{field}_val: {value}" for value in values)
    tensor = f"tensor {{ dtype: {dtype} tensor_shape {{ {shape(sizes)} }} {listed} }}"
    return node(name, "Const", dtype=dtype, value=tensor)


def longs(name, *values):
    return const(name, LONG, [len(values)], *values)


def func(name, attrs=""):
    return f'func {{ name: "{name}" {attrs} }}'


def call(name, callee, argument, attrs=""):
    return node(name, "PartitionedCall", argument, f=func(callee, attrs), Tin=[FLOAT], Tout=[FLOAT])


def function(name, body, result, dtype=FLOAT, attrs=""):
    """Of the float `x`."""
    ends = f'input_arg {{ name: "x" type: {FLOAT} }} output_arg {{ name: "y" type: {dtype} }}'
    return (
        f'function {{ signature {{ name: "{name}" {ends} {attrs} }}\n'
        f'{body.replace("node {", "node_def {")} ret {{ key: "y" value: "{result}" }} }}\n'
    )


def graph(*nodes, functions=()):
    x = node("x", "Placeholder", dtype=FLOAT, shape="shape {}")
    return f"{x}{''.join(nodes)} library {{ {''.join(functions)} }} versions {{ producer: 1000 }}"


def summed(*nodes):
    """y is x plus the sum of the matrix `big`."""
    total = node("total", "Sum", "big", "axes", T=FLOAT, Tidx=LONG)
    return graph(*nodes, longs("axes", 0, 1), total, node("y", "AddV2", "x", "total", T=FLOAT))


def returned(*nodes, dtype=FLOAT):
    return graph(*nodes, node("y", "Identity", "big", T=dtype))


ONE = const("one", FLOAT, [], 1)
SINE = node("a", "Sin", "x", T=FLOAT), "a:y:0"
THROUGH_TEXT = (
    node("a", "AsString", "x", T=FLOAT) + node("b", "StringToNumber", "a:output:0"),
    "b:output:0",
)
BELOW_ONE = function("below", ONE + node("a", "Less", "x", "one:output:0", T=FLOAT), "a:z:0", BOOL)


def nest(depth, level, leaf=SINE):
    """`level(name)` is the body and the result of a function that uses the one of that name."""
    functions = [function(f"f{i}", *level(f"f{i + 1}")) for i in range(depth)]
    last = function(f"f{depth}", *leaf)
    return graph(call("y", "f0", "x"), functions=[*functions, last, BELOW_ONE])


def calls_once(inner):
    return call("a", inner, "x"), "a:output:0"


def calls_twice(inner):
    return call("a", inner, "x") + call("b", inner, "a:output:0"), "b:output:0"


def branches(inner, other=None):
    arms = {"then_branch": func(inner), "else_branch": func(other or inner)}
    return node("a", "If", "x", "x", Tcond=FLOAT, Tin=[FLOAT], Tout=[FLOAT], **arms), "a:output:0"


def loops(inner):
    return node("a", "While", "x", T=[FLOAT], cond=func("below"), body=func(inner)), "a:output:0"


PLUS_ONE = ONE + node("a", "AddV2", "x", "one:output:0", T=FLOAT), "a:z:0"


def growing_attrs(copies):
    """A function that calls itself with an attr that holds its own."""
    held = " ".join(f'attr {{ key: "g{i}" value {{ placeholder: "g" }} }}' for i in range(copies))
    body = call("a", "f", "x", f'attr {{ key: "g" value {{ {func("f", held)} }} }}')
    definition = function("f", body, "a:output:0", attrs='attr { name: "g" type: "func" }')
    first = call("y", "f", "x", f'attr {{ key: "g" value {{ {func("f")} }} }}')
    return graph(first, functions=[definition])


def nested_conds(depth):
    """In TensorFlow 1's form."""
    nodes, inner = [ONE, node("p", "Less", "x", "one", T=FLOAT)], "x"
    for i in range(depth):
        nodes.append(node(f"p{i}", "Less", inner, "one", T=FLOAT))
        nodes.append(node(f"s{i}", "Switch", inner, f"p{i}", T=FLOAT))
        inner = f"s{i}:1"
    for i in reversed(range(depth)):
        nodes.append(node(f"m{i}", "Merge", f"s{i}", inner, T=FLOAT, N=2))
        inner = f"m{i}"
    return graph(*nodes, node("y", "Identity", inner, T=FLOAT))


def doubling_text(times):
    nodes = [const("s0", STRING, [], '"abcdefgh"')]
    nodes += [node(f"s{i + 1}", "StringJoin", f"s{i}", f"s{i}", N=2) for i in range(times)]
    return graph(*nodes, node("y", "StringLength", f"s{times}"))


def nested_frames(depth):
    nodes, inner = [], "x"
    for i in range(depth):
        nodes.append(node(f"in{i}", "Enter", inner, T=FLOAT, frame_name=f's: "frame{i}"'))
        inner = f"in{i}"
    for i in range(depth):
        nodes.append(node(f"out{i}", "Exit", inner, T=FLOAT))
        inner = f"out{i}"
    return graph(*nodes, node("y", "Identity", inner, T=FLOAT))


def shuffling_attrs(count):
    """A function that calls itself with its attrs rotated, and with two of them swapped."""

    def given(values):
        return " ".join(f'attr {{ key: "n{i}" value {{ {x} }} }}' for i, x in enumerate(values))

    own = [f'placeholder: "n{i}"' for i in range(count)]
    body = call("a", "f", "x", given([*own[1:], own[0]]))
    body += call("b", "f", "a:output:0", given([own[1], own[0], *own[2:]]))
    declared = " ".join(f'attr {{ name: "n{i}" type: "int" }}' for i in range(count))
    first = call("y", "f", "x", given(f"i: {i}" for i in range(count)))
    return graph(first, functions=[function("f", body, "b:output:0", attrs=declared)])


def filled(sizes, value):
    return longs("s", *sizes), ONE, node("big", "Fill", "s", value, T=FLOAT, index_type=LONG)


def as_saved_model(folder, graph_text, init_op=None):
    """With the signature that `x` and `y` make."""
    ends = "".join(
        f'{side} {{ key: "{name}" value {{ name: "{name}:0" dtype: {FLOAT} tensor_shape {{}} }} }}'
        for side, name in (("inputs", "x"), ("outputs", "y"))
    )
    parts = f'signature_def {{ key: "serving_default" value {{ {ends} }} }}'
    if init_op:
        listed = f'node_list {{ value: "{init_op}" }}'
        parts += f'collection_def {{ key: "saved_model_main_op" value {{ {listed} }} }}'
    meta = f'meta_info_def {{ tags: "serve" }} graph_def {{ {graph_text} }} {parts}'
    folder.mkdir(exist_ok=True)
    (folder / "saved_model.pbtxt").write_text(f"meta_graphs {{ {meta} }}")
    return folder
