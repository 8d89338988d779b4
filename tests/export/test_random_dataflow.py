"""Random tangles of Switch, Merge and control edges, such as no library call would make."""

import itertools
import os
import random

import numpy as np
import pytest
import tensorflow as tf
from export.graphs import Twins

v1, raw = tf.compat.v1, tf.raw_ops

SEEDS = range(int(os.environ.get("HEADRACE_RANDOM_PROGRAMS", "25")))
WORLDS = list(itertools.product([False, True], repeat=3))
EVERYWHERE = frozenset(WORLDS)


class Tangle:
    """Knows in which worlds, or values of the predicates, each tensor is live.

    So no Merge gets two live inputs, which would race.
    """

    def __init__(self, rng):
        self.rng = rng
        self.predicates = [v1.placeholder(tf.bool, [], f"p{k}") for k in range(3)]
        self.total = v1.Variable(0, use_resource=True, name="total")
        self.values = [(v1.placeholder(tf.int32, [], "x"), EVERYWHERE)]
        self.effects = []

    def pick(self):
        return self.rng.choice(self.values[-6:] if self.rng.random() < 0.7 else self.values)

    def switch(self):
        (data, live), k = self.pick(), self.rng.randrange(3)
        for side, output in enumerate(raw.Switch(data=data, pred=self.predicates[k])):
            self.values.append((output, frozenset(w for w in live if w[k] == side)))

    def step(self):
        data, live = self.pick()
        self.values.append((data * 3 + 1, live))

    def add(self):
        a, live = self.pick()
        b, other = self.rng.choice([each for each in self.values if each[1] >= live])
        if self.rng.random() < 0.1:
            b, other = self.pick()
        self.values.append((a - b, live & other))

    def ordered(self):
        (data, live), (source, other) = self.pick(), self.pick()
        with tf.control_dependencies([tf.identity(source)]):
            self.values.append((tf.identity(data), live & other))

    def triggered(self):
        data, live = self.pick()
        with tf.control_dependencies([self.pick()[0]]):
            trigger = raw.ControlTrigger()
        with tf.control_dependencies([trigger]):
            self.values.append((tf.identity(data), live))

    def effect(self):
        data, live = self.pick()
        added = raw.AssignAddVariableOp(resource=self.total.handle, value=data)
        self.effects.append(added.name)
        with tf.control_dependencies([added]):
            self.values.append((tf.identity(data), live))

    def merge(self):
        a, live = self.pick()
        apart = [each for each in self.values if not each[1] & live]
        if apart:
            b, other = max(reversed(apart), key=lambda each: len(each[1]) == len(live))
            with tf.control_dependencies([self.pick()[0]] if self.rng.random() < 0.15 else []):
                value, index = raw.Merge(inputs=[a, b])
            self.values.append((value + index if self.rng.random() < 0.3 else value, live | other))


@pytest.mark.parametrize("seed", SEEDS)
def test_matches_tensorflow(seed, graph, tmp_path):
    rng = random.Random(seed)
    tangle = Tangle(rng)
    moves = [tangle.switch, tangle.step, tangle.add, tangle.merge, tangle.effect, tangle.ordered]
    for move in rng.choices([*moves, tangle.triggered], [4, 3, 3, 8, 2, 1, 1], k=40):
        move()
    fetches = [value.name for value, live in tangle.values if live == EVERYWHERE][-3:]
    if rng.random() < 0.2:
        fetches.append(tangle.pick()[0].name)
    targets = [name for name in tangle.effects if rng.random() < 0.3]
    total = tangle.total.read_value().name

    twins = Twins(graph, tmp_path)
    for world in WORLDS:
        feeds = {"x:0": np.int32(2)} | {f"p{k}:0": value for k, value in enumerate(world)}
        twins.run([], targets=[tangle.total.initializer.name])
        if twins.run(fetches, feeds, targets) is not None:
            twins.run([total])
