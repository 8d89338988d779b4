"""Edits that leave a GraphDef well-formed, but wrong."""

from headrace.formats import schema

_NUMBERS = 0, 1, -1, 2, 3, -7, 100, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)
_TYPES = 0, 1, 2, 3, 4, 7, 8, 9, 10, 11, 19, 20, 21, 101


def damaged_graph(data, rng):
    graph = schema.new("GraphDef").FromString(data)
    for _ in range(rng.choice([1, 1, 2, 3])):
        function = rng.choice([None, *graph.library.function])
        nodes = function.node_def if function else graph.node
        if function and (not nodes or rng.random() < 0.2):
            _edit_function(function, rng)
        else:
            rng.choice([_edit_edges, _edit_attr, _edit_attr, _edit_op])(
                rng.choice(nodes), nodes, rng
            )
    return graph.SerializeToString(deterministic=True)


def _edit_function(function, rng):
    arguments = rng.choice([function.signature.input_arg, function.signature.output_arg])
    if function.ret and rng.random() < 0.3:
        names = [each.name for each in function.signature.input_arg]
        function.ret[rng.choice(sorted(function.ret))] = rng.choice([*names, "nothing"])
    elif arguments and rng.random() < 0.5:
        rng.choice(arguments).type = rng.choice(_TYPES)
    elif arguments:
        del arguments[rng.randrange(len(arguments))]


def _edit_edges(node, nodes, rng):
    edges = [*(edge for each in nodes for edge in each.input), *(each.name for each in nodes)]
    new = rng.choice(edges)
    new = rng.choice([[new]] * 6 + [[], [new, new], [f"{new}:1"], ["^" + new.partition(":")[0]]])
    at = rng.randrange(len(node.input) or 1)
    node.input[:] = [*node.input[:at], *new, *node.input[at + 1 :]]


def _edit_op(node, nodes, rng):
    other = rng.choice(nodes)
    node.op = other.op
    for key in sorted(other.attr) if other is not node and rng.random() < 0.8 else ():
        node.attr[key].CopyFrom(other.attr[key])


def _edit_attr(node, nodes, rng):
    if not node.attr:
        return
    value = node.attr[key := rng.choice(sorted(node.attr))]
    kind = value.WhichOneof("kind")
    if kind == "tensor":
        _edit_tensor(value.tensor, rng)
    elif kind == "shape":
        _edit_shape(value.shape, rng)
    elif kind in ("i", "f", "b", "type"):
        setattr(value, kind, rng.choice({"type": _TYPES, "b": [not value.b]}.get(kind, _NUMBERS)))
    elif kind == "list" and value.list.i and rng.random() < 0.7:
        value.list.i[rng.randrange(len(value.list.i))] = rng.choice(_NUMBERS)
    elif kind == "list" and (fields := value.list.ListFields()):
        items = fields[0][1]
        items.pop() if rng.random() < 0.5 else items.extend(items[:1])
    elif others := [x.attr[name] for x in nodes for name in sorted(x.attr) if x is not node]:
        value.CopyFrom(rng.choice(others))
    else:
        del node.attr[key]


def _edit_tensor(tensor, rng):
    tensor.ClearField("tensor_content")
    if rng.random() < 0.5:
        _edit_shape(tensor.tensor_shape, rng)
    else:
        tensor.int_val[:] = rng.choices(_NUMBERS[:-3], k=2)
        tensor.int64_val[:] = tensor.float_val[:] = rng.choices(_NUMBERS, k=2)


def _edit_shape(shape, rng):
    if shape.dim and rng.random() < 0.3:
        del shape.dim[-1]
    else:
        axis = rng.choice(shape.dim) if shape.dim and rng.random() < 0.6 else shape.dim.add()
        axis.size = rng.choice([0, 1, 2, 5, -1, 2**50])
