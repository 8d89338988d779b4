"""Random nests of calls, loops, branches, variables, asserts and lists, as TensorFlow graphs.

Every program is free of races, so it has one right answer. Values stay small whole numbers, which
float32 holds exactly, so rounding cannot tip a predicate.
"""

import contextlib
import random
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1

MODULUS = 7.0


@contextlib.contextmanager
def control_flow_style(style):
    """Makes tf.cond and tf.while_loop emit Switch and Merge ("tf1"), or If and While ("tf2")."""
    was_tf2 = v1.control_flow_v2_enabled()
    (v1.enable_control_flow_v2 if style == "tf2" else v1.disable_control_flow_v2)()
    try:
        yield
    finally:
        (v1.enable_control_flow_v2 if was_tf2 else v1.disable_control_flow_v2)()


@dataclass(frozen=True)
class Program:
    graph: tf.Graph
    fetches: list
    state: list
    """A tensor for the value of each variable."""
    feeds: list
    """One mapping for each call."""


def random_program(seed, style):
    rng = random.Random(seed)
    graph = tf.Graph()
    with graph.as_default(), control_flow_style(style):
        x = v1.placeholder(tf.float32, [None], name="x")
        n = v1.placeholder(tf.int32, [], name="n")
        flag = v1.placeholder(tf.bool, [], name="flag")
        writer = _Writer(rng, style, n, flag, differentiable=rng.random() < 0.35)
        state = [_read(variable).name for variable in writer.variables]
        tf.group([v1.assign(each, rng.randrange(5)) for each in writer.variables], name="init")
        outputs = [writer.block(x, _Place(depth=3, visible=(x,)), length=4)]
        if writer.differentiable:
            outputs += [each for each in tf.gradients(outputs[0], x) if each is not None]
        fetches = [tf.identity(output).name for output in outputs]
    feeds = [
        {
            "x:0": np.array([rng.randrange(7) for _ in range(size)], np.float32),
            "n:0": np.int32(rng.randrange(4)),
            "flag:0": np.bool_(rng.random() < 0.5),
        }
        for size in (3, rng.choice([0, 1, 5]), 17, 3)
    ]
    return Program(graph, fetches, state, feeds)


def _read(variable):
    # The sum is a copy. A reference variable's own buffer would show later assignments.
    return variable + 0.0


def _weighted_sum(x):
    """One that depends on the order of the elements."""
    return tf.reduce_sum(tf.reshape(x, [-1]) * tf.cast(tf.range(tf.size(x)) % 3, tf.float32))


@dataclass(frozen=True)
class _Place:
    depth: int
    visible: tuple
    """Earlier vectors, from here and from the scopes around."""
    in_function: bool = False


class _Writer:
    """Each statement maps a vector to the next, and its effects come between the two."""

    def __init__(self, rng, style, n, flag, differentiable):
        self.rng, self.style, self.n, self.flag = rng, style, n, flag
        self.differentiable = differentiable
        self.variables = [
            v1.Variable(0.0, use_resource=True, name="a"),
            v1.Variable(0.0, use_resource=True, name="b"),
            tf.raw_ops.VariableV2(shape=[], dtype=tf.float32, name="reference"),
        ]

    def block(self, x, place, length=None):
        for _ in range(length or self.rng.randint(1, 2)):
            statements = [self.arithmetic, self.read, self.check]
            if not self.differentiable:
                statements += [self.write, self.write]
            if place.depth:
                statements += [self.branch, self.branch, self.loop, self.loop, self.scan]
                statements += [self.collect, self.grow]
                # TensorFlow cannot run its own gradients of these in a TF1 loop.
                if not (self.style == "tf1" and self.differentiable):
                    statements += [self.case, self.call]
            x = self.rng.choice(statements)(x, place)
            place = replace(place, visible=(*place.visible, x))
        return x

    def _inner(self, place, **changes):
        in_function = place.in_function or self.style == "tf2"
        return replace(place, **{"depth": place.depth - 1, "in_function": in_function, **changes})

    def _predicate(self, x):
        if self.rng.random() < 0.4:
            return self.flag
        return tf.reduce_sum(x) % 3.0 < float(self.rng.randint(1, 2))

    def _trips(self):
        return self.rng.choice([self.n, self.n, 0, 1, 2])

    def _variable(self, place):
        # Reference variables cannot be captured by functions.
        return self.variables[self.rng.randrange(2 if place.in_function else 3)]

    def arithmetic(self, x, place):
        other = self.rng.choice(place.visible)
        if self.differentiable:  # sums only, or gradients would outgrow exact floats
            return (x + other + 1.0) % MODULUS if self.rng.random() < 0.5 else tf.abs(x - other)
        return (x * other + float(self.rng.randrange(5))) % MODULUS

    def read(self, x, place):
        with tf.control_dependencies([tf.identity(x)]):
            return (x + _read(self._variable(place))) % MODULUS

    def write(self, x, place):
        variable = self._variable(place)
        value = tf.reduce_sum(x) % MODULUS
        assign = self.rng.choice([v1.assign, v1.assign_add])
        with tf.control_dependencies([assign(variable, value)]):
            return tf.identity(x)

    def check(self, x, place):
        holds = tf.not_equal(tf.reduce_sum(x) % 23.0, float(self.rng.randrange(1, 23)))
        with tf.control_dependencies([tf.Assert(holds, [x])]):
            return tf.identity(x)

    def branch(self, x, place):
        inner = self._inner(place)

        def side():
            return tf.identity(x) if self.rng.random() < 0.2 else self.block(x, inner)

        return tf.cond(self._predicate(x), side, side)

    def case(self, x, place):
        inner = replace(place, depth=0, in_function=True)
        return tf.switch_case(self.n, [lambda: self.block(x, inner)] * 3)

    def loop(self, x, place):
        trips = self._trips()

        def body(i, x):
            x = self.block(x, self._inner(place, visible=(*place.visible, x)))
            with tf.control_dependencies([tf.identity(x)]):
                return i + 1, x

        shapes = [tf.TensorShape([]), tf.TensorShape([None])]
        return tf.while_loop(lambda i, _: i < trips, body, [0, x], shapes)[1]

    def scan(self, x, place):
        """Collect a row for each step in a TensorArray, which is a list in TF2 style."""
        trips = self._trips() + 1
        grows = self.rng.random() < 0.4
        rows = tf.TensorArray(tf.float32, 0 if grows else trips, dynamic_size=grows)

        def body(i, x, rows):
            x = self.block(x, self._inner(place, visible=(*place.visible, x)))
            return i + 1, x, rows.write(i, x)

        _, last, rows = tf.while_loop(lambda i, *_: i < trips, body, [0, x, rows])
        return (last + tf.reduce_sum(rows.stack(), 0)) % MODULUS

    def _some(self, x, i):
        """A part of the vector whose length depends on the step or on the data."""
        return x[:i] if self.rng.random() < 0.5 else x[tf.cast(self._predicate(x), tf.int32) :]

    def collect(self, x, place):
        """Join vectors of different lengths, of which some steps may write none."""
        trips, grows = self._trips() + 1, self.rng.random() < 0.6
        skips = grows and self.rng.random() < 0.4
        pieces = tf.TensorArray(tf.float32, 1 if grows else trips + 1, grows, infer_shape=False)

        def body(i, x, pieces):
            x = self.block(x, self._inner(place, visible=(*place.visible, x)))
            write = lambda: pieces.write(pieces.size() if grows else i + 1, self._some(x, i))  # noqa: E731
            return (
                i + 1,
                x,
                tf.cond(self._predicate(x), write, lambda: pieces) if skips else write(),
            )

        _, last, pieces = tf.while_loop(lambda i, *_: i < trips, body, [0, x, pieces.write(0, x)])
        return (last + _weighted_sum(pieces.concat())) % MODULUS

    def grow(self, x, place):
        """Append to a vector that starts empty, and use its end once it has one."""
        trips = self._trips()

        def body(i, x, seen):
            x = tf.cond(tf.size(seen) > 0, lambda: (x + seen[-1]) % MODULUS, lambda: tf.identity(x))
            x = self.block(x, self._inner(place, visible=(*place.visible, x)))
            return i + 1, x, tf.concat([seen, self._some(x, i)], 0)

        shapes = [tf.TensorShape([]), tf.TensorShape([None]), tf.TensorShape([None])]
        _, last, seen = tf.while_loop(lambda i, *_: i < trips, body, [0, x, x[:0]], shapes)
        return (last + _weighted_sum(seen)) % MODULUS

    def call(self, x, place):
        @tf.function(autograph=False, input_signature=[tf.TensorSpec([None], tf.float32)])
        def function(x):
            return self.block(x, self._inner(place, visible=(*place.visible, x), in_function=True))

        for _ in range(self.rng.randint(1, 2)):
            # TensorFlow moves a call's constants into a TF1 frame only if it has a control input.
            with tf.control_dependencies([tf.identity(x)] if self.style == "tf1" else []):
                x = function(x)
        return x
