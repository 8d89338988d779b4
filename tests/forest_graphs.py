"""A graph of the bare `SimpleML*` ops, and the small forests that were recorded with it."""

from pathlib import Path

import numpy as np
from absurd_graphs import FLOAT, INT, LONG, STRING, node

RECORDED = Path(__file__).parent / "forests" / "recorded"
INPUTS = {
    "numbers": FLOAT,
    "booleans": FLOAT,
    "categories": INT,
    "members": INT,
    "set_starts": LONG,
    "row_starts": LONG,
}


def graph(width):
    """`load`, `load_leaves` and `load_named` take `path`, and come before the op of that name."""
    fed = INPUTS | {"path": STRING}
    leaves = {"output_types": ['s: "LEAVES"']}
    named = {"model_identifier": 's: "named"'}
    nodes = [
        *(node(name, "Placeholder", dtype=dtype) for name, dtype in fed.items()),
        node("one", "SimpleMLCreateModelResource", shared_name='s: "one"'),
        node("load", "SimpleMLLoadModelFromPathWithHandle", "one", "path"),
        node("predict", "SimpleMLInferenceOpWithHandle", *INPUTS, "one", dense_output_dim=width),
        node("other", "SimpleMLCreateModelResource", shared_name='s: "other"'),
        node("load_leaves", "SimpleMLLoadModelFromPathWithHandle", "other", "path", **leaves),
        node("leaves", "SimpleMLInferenceLeafIndexOpWithHandle", *INPUTS, "other"),
        node("load_named", "SimpleMLLoadModelFromPath", "path", **named),
        node("named", "SimpleMLInferenceOp", *INPUTS, dense_output_dim=width, **named),
    ]
    return "".join(nodes)


class Recording:
    def __init__(self, name):
        with np.load(RECORDED / f"{name}.npz") as archive:
            arrays = dict(archive)
        self.inputs = {key: arrays.pop(key) for key in INPUTS}
        self.predictions, self.leaves = arrays.pop("predictions"), arrays.pop("leaves")
        self.labels = arrays.pop("labels").tolist()
        self.files = {key: x.tobytes() for key, x in arrays.items()}

    def rows(self, chosen):
        """The inputs of those rows alone."""
        given, chosen = self.inputs, np.asarray(chosen, int)
        inputs = {key: x[chosen] if x.size else x for key, x in given.items() if x.ndim == 2}
        starts, rows = given["set_starts"], given["row_starts"]
        numbers = [i for row in chosen for i in range(rows[row], rows[row + 1])]
        sets = [given["members"][starts[i] : starts[i + 1]] for i in numbers]
        return inputs | {
            "members": np.concatenate([np.zeros(0, np.int32), *sets]),
            "set_starts": np.cumsum([0, *map(len, sets)]),
            "row_starts": np.arange(len(chosen) + 1) * rows[1],
        }

    def write(self, folder):
        """Gives the graph's file, which has the forest's files beside it."""
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        (path := folder / "graph.pbtxt").write_text(graph(len(self.labels)))
        return path
