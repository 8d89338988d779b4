"""Runs the optimiser on a TensorFlow graph, and the result in TensorFlow and in headrace."""

from collections import Counter

import numpy as np
import tensorflow as tf
from oracle import plain_session

import headrace
from headrace.export.whole_model import Request, optimize_model
from headrace.formats.saved_model.model_file import read_model

v1 = tf.compat.v1

FAILED = "the call failed"


def names(tensors):
    return [getattr(each, "name", each) for each in tensors]


def count_ops(graph_def):
    """Without constants and placeholders, and with the functions."""
    nodes = [*graph_def.node, *(n for f in graph_def.library.function for n in f.node_def)]
    return Counter(node.op for node in nodes if node.op not in ("Const", "Placeholder"))


def assert_same(actual, expected, message="", tolerance=0.0):
    """With no tolerance, also in the sign of each zero."""
    assert (actual is FAILED) == (expected is FAILED), f"{message}: {actual} != {expected}"
    for got, wanted in () if expected is FAILED else zip(actual, expected, strict=True):
        got, wanted = (
            np.asarray(x, object if isinstance(x, bytes) else None) for x in (got, wanted)
        )
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got, wanted, message, strict=True)
            continue
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=message, strict=True)
        if not tolerance:
            zeros = wanted == 0
            np.testing.assert_array_equal(
                np.signbit(got)[zeros], np.signbit(wanted)[zeros], message
            )


def in_tensorflow(graph_def):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    session = plain_session(graph)

    def run(fetches, feeds, targets):
        try:
            return session.run((fetches, targets), feeds)[0]
        except tf.errors.InvalidArgumentError:
            return FAILED

    return run


def in_headrace(path):
    model = headrace.load(path, backend="reference")

    def run(fetches, feeds, targets):
        try:
            return model.run(fetches, feeds, targets)
        except headrace.InvalidArgumentError:
            return FAILED

    return run


class Optimised:
    """The graph before and after. Each of the three engines keeps its own state."""

    def __init__(self, graph, folder, outputs, inputs=None, **options):
        self.outputs = names(outputs)
        source, self.path = folder / "before.pb", folder / "after.pb"
        original = graph.as_graph_def()
        source.write_bytes(original.SerializeToString())
        request = Request(inputs and names(inputs), self.outputs, **options)
        self.report = optimize_model(read_model(source), self.path, request)
        self.graph_def = v1.GraphDef.FromString(self.path.read_bytes())
        self.nodes = {node.name: node for node in self.graph_def.node}
        self.ops = count_ops(self.graph_def)
        self._before = in_tensorflow(original)
        self._after = {
            "TensorFlow": in_tensorflow(self.graph_def),
            "headrace": in_headrace(self.path),
        }

    def run(self, feeds=None, fetches=None, targets=(), tolerance=0.0):
        """What all of them give."""
        feeds = dict(zip(names(feeds or {}), (feeds or {}).values()))
        call = self.outputs if fetches is None else names(fetches), feeds, names(targets)
        expected = self._before(*call)
        for engine, run in self._after.items():
            assert_same(run(*call), expected, f"{engine} on {feeds}", tolerance)
        return expected
