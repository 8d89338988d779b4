"""Random graphs give the same results, errors and state before and after optimising.

HEADRACE_RANDOM_PROGRAMS=1000 tries that many of each kind, in place of a few.
"""

import itertools
import os
import random

import numpy as np
import pytest
import tensorflow as tf
from export.optimised import FAILED, Optimised
from random_programs import random_program

v1, raw = tf.compat.v1, tf.raw_ops

COUNT = os.environ.get("HEADRACE_RANDOM_PROGRAMS")
WORLDS = list(itertools.product([False, True], repeat=2))
EVERYWHERE = frozenset(WORLDS)
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 3.0, np.inf, np.nan, 1e8]


class Tangle:
    """Matrices of three columns, each with the worlds (values of two flags) in which it is live.

    So no Merge gets two live inputs, which would race.
    """

    def __init__(self, rng):
        self.rng = rng
        flags = [v1.placeholder(tf.bool, [], f"flag{k}") for k in range(2)]
        x = v1.placeholder(tf.float32, [None, 3], "x")
        self.predicates = [
            (flags[0], lambda world: world[0]),
            (flags[1], lambda world: world[1]),
            (tf.constant(2) > 1, lambda world: True),
            (raw.Shape(input=x)[1] < 3, lambda world: False),
        ]
        self.index = v1.placeholder(tf.int32, [], "index")
        self.total = v1.Variable(0, use_resource=True, name="total")
        self.values = [(x, EVERYWHERE), (self.row(), EVERYWHERE)]
        self.effects = []

    def row(self):
        count = self.rng.choice([1, 3])
        return tf.constant([self.rng.choices(SPECIAL, k=count) * (3 // count)])

    def pick(self):
        return self.rng.choice(self.values[-5:] if self.rng.random() < 0.7 else self.values)

    def unary(self):
        x, live = self.pick()
        number = self.rng.choice(SPECIAL[:4])
        forms = [
            lambda: x * number,
            lambda: x + number,
            lambda: x - number,
            lambda: number - x,
            lambda: x / number,
            lambda: tf.negative(-x),
            lambda: tf.abs(tf.abs(x)),
            lambda: tf.stop_gradient(x),
            lambda: tf.identity_n([x, x + 1])[self.rng.randrange(2)],
            lambda: tf.transpose(-tf.transpose(x)),
            lambda: (
                tf.reshape(tf.reshape(x, [-1]), [raw.Shape(input=x)[0], -1]) if number else x[:, :]
            ),
            lambda: tf.concat([tf.concat(tf.split(x, 3, 1)[:2], 1), x[:, 2:]], 1),
            lambda: x[:, ::-1],
            lambda: tf.fill([1, 3], tf.cast(raw.Shape(input=x)[1] + raw.Rank(input=x), tf.float32)),
            lambda: raw.ZerosLike(x=x),
            lambda: tf.where(self.rng.random() < 0.5, x, -x),
        ]
        self.values.append((self.rng.choice(forms)(), live))

    def binary(self):
        (a, live), (b, other) = self.pick(), self.pick()
        combine = self.rng.choice([tf.add, tf.subtract, tf.multiply, lambda a, b: a + -b])
        self.values += [(combine(a, b), live & other) for _ in range(self.rng.randint(1, 2))]

    def constant(self):
        source, live = self.pick()
        with tf.control_dependencies([tf.identity(source)]):
            self.values.append((self.row(), live))

    def risky(self):
        x, live = self.pick()
        index = self.rng.choice(
            [self.index, self.index, 0, 0, tf.constant(1) // self.rng.randrange(2)]
        )
        self.values.append((x + tf.gather([1.0, 2.0], index), live))

    def switch(self):
        (x, live), (predicate, truth) = self.pick(), self.rng.choice(self.predicates)
        for side, output in enumerate(raw.Switch(data=x, pred=predicate)):
            self.values.append((output, frozenset(w for w in live if truth(w) == side)))

    def merge(self):
        a, live = self.pick()
        if apart := [each for each in self.values if not each[1] & live]:
            b, other = max(reversed(apart), key=lambda each: len(each[1]))
            with tf.control_dependencies([self.pick()[0]] if self.rng.random() < 0.2 else []):
                value, index = raw.Merge(inputs=self.rng.sample([a, b], 2))
            if self.rng.random() < 0.3:
                value += tf.cast(index, tf.float32)
            self.values.append((value, live | other))

    def ordered(self):
        (x, live), (source, other) = self.pick(), self.pick()
        before = tf.identity(source)
        if self.rng.random() < 0.4:
            before = tf.group(before)
        if self.rng.random() < 0.15:
            with tf.control_dependencies([before]):
                before, other = raw.ControlTrigger(), EVERYWHERE
        with tf.control_dependencies([before]):
            self.values.append((tf.identity(x), live & other))

    def effect(self):
        x, live = self.pick()
        added = raw.AssignAddVariableOp(resource=self.total.handle, value=raw.Size(input=x))
        self.effects.append(added)
        with tf.control_dependencies([added]):
            self.values.append((tf.identity(x), live))


@pytest.mark.parametrize("seed", range(int(COUNT or 20)))
def test_dead_branches_and_control_edges(seed, graph, optimised):
    rng = random.Random(seed)
    t = Tangle(rng)
    moves = [t.unary, t.binary, t.constant, t.risky, t.switch, t.merge, t.ordered, t.effect]
    for move in rng.choices(moves, [7, 3, 2, 0.7, 4, 8, 2, 1.5], k=40):
        move()
    fetches = [value for value, live in t.values if live == EVERYWHERE][-3:]
    perhaps_dead = t.pick()[0]
    inner = rng.choice([value for value, live in t.values if live == EVERYWHERE])
    targets = [effect for effect in t.effects if rng.random() < 0.3]
    total, reset = t.total.read_value(), t.total.initializer
    inputs = ["x", "index", "flag0", "flag1", inner]
    model = optimised(*fetches, perhaps_dead, total, reset, *targets, inputs=inputs)
    for world in WORLDS:
        rows = rng.choice([1, 2])
        x = np.float32(rng.choices(SPECIAL, k=3 * rows)).reshape(rows, 3)
        feeds = {"x:0": x, "index:0": rng.choice([0, 1, 1, 2])}
        feeds |= {f"flag{k}:0": value for k, value in enumerate(world)}
        if rng.random() < 0.3 and inner.op.type != "Merge":
            feeds[inner.name] = np.float32([[4, 5, 6]]) if inner.name != "x:0" else x
        model.run(fetches=[], targets=[reset])
        if model.run(feeds, fetches, targets) is not FAILED:
            model.run(fetches=[total])
        model.run(feeds, [perhaps_dead])


@pytest.mark.parametrize("style", ["tf1", "tf2"])
@pytest.mark.parametrize("seed", range(int(COUNT or 2)))
def test_loops_branches_and_calls(seed, style, tmp_path):
    program = random_program(seed, style)
    graph, fixed = program.graph, {}
    if seed % 2:  # constants, for the passes to take inside
        fixed = {name: program.feeds[0][name] for name in ("n:0", "flag:0")}
        with tf.Graph().as_default() as graph:
            constants = {name: tf.constant(x, name=f"fixed_{name[0]}") for name, x in fixed.items()}
            tf.import_graph_def(program.graph.as_graph_def(), constants, name="")
    inputs = [name for name in program.feeds[0] if name not in fixed]
    model = Optimised(graph, tmp_path, [*program.fetches, *program.state, "init"], inputs)
    model.run(fetches=[], targets=["init"])
    for feeds in program.feeds:
        model.run({name: feeds[name] for name in inputs}, program.fetches, tolerance=1e-6)
        model.run(fetches=program.state)
