"""Small graphs for the passes: written by hand, or built by TensorFlow and checked against it."""

from collections import Counter
from dataclasses import replace

import numpy as np
import tensorflow as tf
from oracle import plain_session

import headrace
from headrace.formats.saved_model.graph_def import parse_graph
from headrace.graph.model import ARGUMENT, Function, Node
from headrace.graph.passes.functionalize import functionalize
from headrace.graph.passes.inline import inline_calls
from headrace.graph.passes.prune import extract
from headrace.graph.traversal import parse_port, reachable_nodes


def node(name, op, *edges, **attrs):
    """Edges are written as in a GraphDef: `a`, `a:1` or `^a`."""
    inputs = tuple(parse_port(edge) for edge in edges if not edge.startswith("^"))
    controls = tuple(edge[1:] for edge in edges if edge.startswith("^"))
    return Node(name, op, inputs, controls, attrs)


def function(name, arguments, nodes, results=(), control_results=()):
    nodes = [*(Node(argument, ARGUMENT) for argument in arguments), *nodes]
    by_name = {each.name: each for each in nodes}
    ports = tuple(map(parse_port, results))
    return Function(name, by_name, tuple(arguments), ports, tuple(control_results))


def library_of(*functions):
    library = parse_graph(b"").library
    for each in functions:
        library.define(replace(each))
    return library


def converted(graph, fetches, feeds=(), targets=()):
    """What one call of a TensorFlow graph needs, inlined and functionalized; and its library."""
    parsed = parse_graph(graph.as_graph_def().SerializeToString())
    fed, fetched = [parse_port(name) for name in feeds], [parse_port(name) for name in fetches]
    needed = extract(parsed, fed, fetched, targets)
    flat = inline_calls(needed, parsed.library, lambda callee, sites: False)
    return functionalize(flat, parsed.library), parsed.library


def op_counts(body, library):
    return Counter(each.op for _, each in reachable_nodes(body, library))


class Twins:
    """One graph in TensorFlow and in headrace, each with its own state."""

    def __init__(self, graph, folder):
        path = folder / "graph.pb"
        path.write_bytes(graph.as_graph_def().SerializeToString())
        self._model = headrace.load(path, backend="reference")
        self._session = plain_session(graph)

    def run(self, fetches, feeds=None, targets=()):
        """The values that both give, or None if both fail."""
        try:
            expected = self._session.run((list(fetches), list(targets)), feeds)[0]
        except tf.errors.InvalidArgumentError:
            expected = None
        try:
            actual = self._model.run(fetches, feeds, targets)
        except headrace.InvalidArgumentError:
            if expected is not None:
                raise
            return None
        assert expected is not None, f"TensorFlow fails on {feeds}"
        for got, wanted in zip(actual, expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-5, strict=True, err_msg=str(feeds))
        return actual
