"""Time the optimiser on graphs of 10,000 and 100,000 nodes, beside Grappler.

    python benchmarks/optimizer.py [--sizes 10000,100000] [--graphs chain] [--no-grappler]

Both are timed from a serialized GraphDef to a serialized GraphDef, in processor seconds. The exit
status is 1 if headrace's time grows more than 1.5 times as fast as the graph.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.grappler import tf_optimizer

from headrace.export.whole_model import Request, optimize_model
from headrace.formats.saved_model.model_file import read_model

WIDTH = 8
FLOAT = tf.float32.as_datatype_enum


class Writer:
    """Writes nodes directly: TensorFlow's own functions would take minutes."""

    def __init__(self) -> None:
        self.graph = tf.GraphDef(versions={"producer": tf.GRAPH_DEF_VERSION})
        self.rng = np.random.default_rng(0)
        x = self.graph.node.add(name="x", op="Placeholder")
        x.attr["dtype"].type = FLOAT
        x.attr["shape"].shape.CopyFrom(tf.TensorShape([None, WIDTH]).as_proto())

    def op(self, op: str, *inputs: str, **integers: int) -> str:
        node = self.graph.node.add(name=f"n{len(self.graph.node)}", op=op, input=inputs)
        node.attr["T"].type = FLOAT
        for name, value in integers.items():
            node.attr[name].i = value
        return node.name

    def const(self, value: np.ndarray, *controls: str) -> str:
        node = self.graph.node.add(name=f"n{len(self.graph.node)}", op="Const", input=controls)
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
        node.attr["dtype"].type = node.attr["value"].tensor.dtype
        return node.name

    def random(self, *shape: int) -> str:
        return self.const(self.rng.uniform(0.5, 1.5, shape).astype(np.float32))


def chain(w: Writer, x: str) -> str:
    """One path through all the nodes."""
    return w.op("Tanh", w.op("Identity", w.op("AddV2", w.op("Neg", x), w.random())))


def constants(w: Writer, x: str) -> str:
    """The same, but all of it folds."""
    return chain(w, w.random(WIDTH) if x == "x" else x)


def layers(w: Writer, x: str) -> str:
    """Dense layers with a scale, a duplicate, a needless reshape and a branch on a constant."""
    y = w.op("MatMul", x, w.op("Identity", w.random(WIDTH, WIDTH)))
    y = w.op("AddV2", w.op("Mul", y, w.op("Rsqrt", w.random(WIDTH))), w.random(WIDTH))
    y = w.op("Reshape", w.op("AddV2", w.op("Tanh", y), w.op("Tanh", y)), w.op("Shape", y))
    switch = w.op("Switch", y, w.const(np.array(False), f"^{x}"))
    return w.op("Merge", w.op("Relu", switch), w.op("Neg", f"{switch}:1"), N=2)


GRAPHS = {"chain": chain, "constants": constants, "layers": layers}


def build(kind: str, size: int) -> tf.GraphDef:
    w, x = Writer(), "x"
    while len(w.graph.node) < size:
        x = GRAPHS[kind](w, x)
    w.op("Identity", x)
    w.graph.node[-1].name = "y"
    return w.graph


def with_headrace(content: bytes) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.pb"), Path(folder, "out.pb")
        source.write_bytes(content)
        start = time.process_time()
        report = optimize_model(read_model(source), target, Request(["x"], ["y"]))
        return time.process_time() - start, report.after


def with_grappler(content: bytes) -> tuple[float, int]:
    config = tf.ConfigProto()
    rewriting = config.graph_options.rewrite_options
    rewriting.remapping, rewriting.meta_optimizer_timeout_ms = rewriting.OFF, -1
    start = time.process_time()
    meta = tf.MetaGraphDef(graph_def=tf.GraphDef.FromString(content))
    meta.collection_def["train_op"].node_list.value.extend(["x", "y"])
    result = tf_optimizer.OptimizeGraph(config, meta)
    result.SerializeToString()
    return time.process_time() - start, len(result.node)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", default="10000,100000")
    parser.add_argument("--graphs", default=",".join(GRAPHS))
    parser.add_argument("--no-grappler", action="store_true")
    args = parser.parse_args()
    sizes = [int(size) for size in args.sizes.split(",")]
    engines = {"headrace": with_headrace} | (
        {} if args.no_grappler else {"Grappler": with_grappler}
    )
    is_linear = True
    print("graph      engine    " + "".join(f"{size:>14,} nodes" for size in sizes) + "  growth")
    for kind in args.graphs.split(","):
        contents = [build(kind, size).SerializeToString() for size in (100, *sizes)]
        for name, engine in engines.items():
            _, *results = map(engine, contents)  # the first run pays for imports
            growth = results[-1][0] / results[0][0]
            cells = "".join(f"{seconds:8.2f} s {left:>9,}" for seconds, left in results)
            print(f"{kind:11}{name:10}{cells}{growth:7.1f}x", flush=True)
            is_linear &= name != "headrace" or growth <= 1.5 * sizes[-1] / sizes[0]
    return 0 if is_linear else 1


if __name__ == "__main__":
    sys.exit(main())
