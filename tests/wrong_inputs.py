"""A valid case of an op, made wrong in one way: a rank, a size, an element or an attr."""

import numpy as np

_NUMBERS = 0, -1, -9, 77


def wrong_calls(call):
    """Pairs of a label and the inputs."""
    for position, x in enumerate(call):
        for label, wrong in (*_other_ranks(x), *_other_sizes(x), *_other_elements(x)):
            yield f"input {position}, {label}", [*call[:position], wrong, *call[position + 1 :]]
    # Inputs that change together get past the checks that they fit each other.
    for size in sorted({n for x in call for n in x.shape} - {0}):
        for new in 0, 1, size + 1:
            yield f"every size {size} as {new}", [_resized(x, size, new) for x in call]


def _other_ranks(x):
    yield "with a first axis", np.stack([x, x])
    yield "with a last axis", x[..., None]
    if x.ndim and x.size:
        yield "as a scalar", x.ravel()[:1].reshape(())
    if x.ndim != 1:
        yield "flat", x.ravel()


def _other_sizes(x):
    for axis, size in enumerate(x.shape):
        for new in sorted({0, size - 1, size + 1}) if size else ():
            yield f"axis {axis} of {new}", x.take(np.arange(new) % size, axis)


def _other_elements(x):
    values = {"i": _NUMBERS, "f": (0, -1), "O": (b"", b"\xff\0{")}.get(x.dtype.kind, ())
    for value in values if x.size else ():
        wrong = x.copy()
        wrong.flat[-1] = value
        yield f"ending in {value}", wrong


def _resized(x, size, new):
    for axis in (axis for axis, n in enumerate(x.shape) if n == size):
        x = x.take(np.arange(new) % size, axis)
    return x


def wrong_graphs(graph_def, op):
    """Pairs of a label and a GraphDef, in which an attr of the node of `op` is changed."""
    position = [node.op for node in graph_def.node].index(op)
    for name, value in sorted(graph_def.node[position].attr.items()):
        for label, wrong in _other_attrs(value):
            changed = type(graph_def)()
            changed.CopyFrom(graph_def)
            changed.node[position].attr[name].CopyFrom(type(value)(**wrong))
            yield f"attr {name} {label}", changed


def _other_attrs(value):
    kind = value.WhichOneof("value")
    for new in {"i": _NUMBERS, "f": (0, -1), "s": (b"", b"?"), "b": (not value.b,)}.get(kind, ()):
        yield f"of {new}", {kind: new}
    for field, items in value.list.ListFields():
        yield "shorter", {"list": {field.name: items[:-1]}}
        yield "longer", {"list": {field.name: [*items, items[0]]}}
        for new in _NUMBERS if field.name == "i" else ():
            yield f"ending in {new}", {"list": {"i": [*items[:-1], new]}}
