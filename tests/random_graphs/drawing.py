"""Draws a random graph, op by op, while TensorFlow's own kernels compute its values.

A step is a function of tensors, so it can run eagerly on the data of each call, and once more to
build the graph. Closures that read a `Tensor`'s shape see that of the call at hand.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import tensorflow as tf

from random_graphs import bounds
from random_graphs.bounds import Tensor, Unsound, require


def _dtypes(names):
    return tuple(np.dtype(tf.as_dtype(name).as_numpy_dtype) for name in names.split())


# A type that is listed more than once is drawn more often.
FLOATS = _dtypes("float32 " * 6 + "float64 float64 float16 bfloat16")
INTEGERS = _dtypes("int32 int32 int32 int64 int64 int8 int16 uint8 uint16 uint32 uint64")
COMPLEX, BOOL = _dtypes("complex64 complex128"), _dtypes("bool")
INDICES = _dtypes("int32 int64")
REALS = 2 * FLOATS + INTEGERS
NUMBERS = REALS + COMPLEX
ANY = NUMBERS + 2 * BOOL

_SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33)
_LONG_SIZES = (40, 63, 64, 65, 100, 128, 129, 257, 600, 1025)
_SMALL, _LARGE = 4000, 150_000  # elements of an input
_ATTEMPTS = 30

# How TensorFlow says that an op has no kernel for these types or attrs, or that data are bad.
_REFUSALS = (tf.errors.OpError, TypeError, ValueError)

FAMILIES = []
"""Functions that add a few steps to a `Drawing`. Some are listed more than once."""


def family(weight=1):
    return lambda function: FAMILIES.extend([function] * weight) or function


@dataclass
class Source:
    make: Callable
    result: Tensor
    kind: str
    """ "fed", "constant" or "variable". Only the first changes from call to call."""


@dataclass
class Op:
    function: Callable
    operands: tuple
    results: list
    rules: tuple


@dataclass
class Condition:
    holds: Callable


@dataclass
class Expected:
    """One call, with TensorFlow's error or else with each result and its bound."""

    arguments: list
    results: list | tf.errors.OpError


class Drawing:
    def __init__(self, seed):
        self.rng, self.data = random.Random(seed), np.random.default_rng(seed)
        self.is_large, self.is_symbolic = self.chance(0.06), self.chance(0.45)
        self.is_exact = self.chance(0.3)
        self.steps, self.families = [], []
        self._pool, self._eager = [], {}
        self._is_first_call, self._is_wild = True, False
        length = self.choice((2, 2, 3, 3, 3, 4, 4, 7))
        for _ in range(_ATTEMPTS):
            if len(self.families) < length:
                self._attempt(self.choice(FAMILIES))
        ops = [step for step in self.steps if isinstance(step, Op)]
        used = {x for op in ops for x in op.operands}
        self.fetched = [y for op in ops for y in op.results if y not in used or self.chance(0.12)]
        self.fed = [x.result for x in self.steps if isinstance(x, Source) and x.kind == "fed"]
        self.calls = [self._expected()]
        self._is_first_call = False
        for _ in range(2 if self.is_symbolic else 1):
            self._add_call()

    def chance(self, probability):
        return self.rng.random() < probability

    def choice(self, options):
        return self.rng.choice(options)

    def between(self, low, high):
        return self.rng.randint(low, max(low, high))

    def size(self):
        if self.chance(0.03):
            return 0
        return self.choice(_LONG_SIZES if self.chance(0.5 if self.is_large else 0.04) else _SIZES)

    def axis(self, x):
        return self.rng.randrange(-x.rank, x.rank)

    def varying(self, size, least=0):
        """A function that gives `size` in the first call, and perhaps others later."""
        varies = self.is_symbolic and self.chance(0.5)

        def now():
            if self._is_first_call or not varies:
                return size
            others = size - 1, size + 1, size + 3, 2 * size + 1, size // 2, self.choice((0, 1, 9))
            return max(self.choice(others), least)

        return now

    def shape(self, rank):
        """A function that gives each call's."""
        sizes = [self.size() for _ in range(rank)]
        while math.prod(max(n, 1) for n in sizes) > (_LARGE if self.is_large else _SMALL):
            sizes[sizes.index(max(sizes))] //= 2
        axes = [self.varying(size) for size in sizes]
        return lambda: [axis() for axis in axes]

    def source(self, make, kind="fed"):
        step = Source(make, Tensor(), kind)
        self._run(step)
        self.steps.append(step)
        return step.result

    def fresh(self, dtype, shape, fixed=0.0, plain=False):
        """New data: a weight with probability `fixed`, and small whole numbers if `plain`."""
        kind = self.choice(("constant", "constant", "variable")) if self.chance(fixed) else "fed"
        style = 0 if plain else self.rng.random()
        return self.source(lambda: self._values(dtype, tuple(shape()), style), kind)

    def indices(self, limit, shape, dtypes=INDICES, tolerated=False):
        """Below `limit()`, but for wild ones in some calls: in most, if they are `tolerated`."""
        dtype = self.choice(dtypes)
        extremes = np.iinfo(dtype)

        def make():
            limits = np.asarray(limit())
            values = np.array(self.data.integers(0, np.maximum(limits, 1), tuple(shape())))
            edge = int(limits.max(initial=0))
            wild = -1, -edge - 1, edge, edge + 1, extremes.min, extremes.max, 2**32, 2**30
            for _ in range(
                self.between(0, 3) if values.size and (tolerated or self._is_wild) else 0
            ):
                values.flat[self.rng.randrange(values.size)] = self.choice(wild)
            return values.astype(dtype)

        return self.source(make, "constant" if self.chance(0.15) else "fed")

    def pick(self, dtypes=ANY, ranks=range(6)):
        """An earlier result if possible, cast and reshaped if need be, so that chains form."""
        if not self._pool or self.chance(0.08):
            rank = self.choice([n for n in (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5) if n in ranks])
            return self.fresh(self.choice(dtypes), self.shape(rank))
        x = self._pool[-1] if self.chance(0.7) else self.choice(self._pool)
        if x.dtype not in dtypes:
            x = self.cast(x, self.choice(dtypes))
        while x.rank < min(ranks):
            x = self.op(partial(tf.expand_dims, axis=self.between(0, x.rank)), [x])
        while x.rank > max(ranks):
            x = self.merged(x, self.between(0, x.rank - 2))
        return x

    def partner(self, x, dtype=None, broadcasts=True):
        """A second operand for an elementwise op."""
        dtype = dtype or x.dtype
        alike = [y for y in self._pool if (y.dtype, y.shape) == (dtype, x.shape)]
        if alike and self.chance(0.35):
            return self.choice(alike)
        if not broadcasts or self.chance(0.3):
            return self.fresh(dtype, lambda: x.shape)
        kept = [self.chance(0.6) for _ in range(self.between(0, x.rank))]
        spread = self.choice((1, 1, 1, 3))

        def shape():
            sizes = x.shape[x.rank - len(kept) :]
            return [(spread if n == 1 else n) if keep else 1 for n, keep in zip(sizes, kept)]

        return self.fresh(dtype, shape, fixed=0.5)

    def cast(self, x, dtype):
        return self.op(lambda x: tf.raw_ops.Cast(x=x, DstT=dtype), [x], bounds.converted)

    def merged(self, x, axis):
        def merge(x):
            sizes = tf.unstack(tf.shape(x), len(x.shape))
            return tf.reshape(x, [*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :]])

        return self.op(merge, [x])

    def op(self, function, operands, *rules):
        """Add a step, and give its first result. The last rule serves all further results."""
        step = Op(function, tuple(operands), [], rules or (bounds.moved,))
        self._run(step)
        self.steps.append(step)
        self._pool += reversed(step.results)
        return step.results[0]

    def last_op(self, function, operands, rule):
        """Add a step whose result is only fetched, so that `rule` may bound each element apart."""
        self._pool.remove(self.op(function, operands, rule))

    def only_if(self, holds):
        """Keep to calls in which this is true here, since TensorFlow is no oracle for others."""
        require(holds())
        self.steps.append(Condition(holds))

    def _attempt(self, draw):
        steps, pool = len(self.steps), len(self._pool)
        try:
            draw(self)
            self.families.append(draw.__name__)
        except (Unsound, *_REFUSALS):
            del self.steps[steps:], self._pool[pool:]

    def _values(self, dtype, shape, style):
        require(math.prod(shape) <= 4 * _LARGE)
        if dtype.kind == "b":
            return np.array(self.data.random(shape) < 0.5)
        if dtype.kind in "iu" and style > 0.8:
            limits = np.iinfo(dtype)
            return np.array(self.data.integers(limits.min, limits.max, shape, dtype, True))
        values = np.array(self.data.integers(0 if dtype.kind == "u" else -3, 5, shape), float)
        if dtype.kind == "c":
            values = values + 1j * self.data.integers(-3, 4, shape)
        elif style > 0.96:
            odd = self.data.choice([np.nan, np.inf, -np.inf, -0.0], shape)
            values = np.where(self.data.random(shape) < 0.2, odd, values)
        elif style > 0.82:
            values = values + self.data.uniform(0.01, 0.99, shape)
        elif style > 0.7:
            values = values / 4
        return np.array(values).astype(dtype)

    def _run(self, step):
        if isinstance(step, Condition):
            require(step.holds())
            return
        if isinstance(step, Source):
            if self._is_first_call or step.kind == "fed":
                step.result.hold(step.make())
                self._eager[step.result] = tf.constant(step.result.value)
            return
        results = tf.nest.flatten(step.function(*(self._eager[x] for x in step.operands)))
        step.results = step.results or [Tensor() for _ in results]
        for position, (y, result) in enumerate(zip(step.results, results, strict=True)):
            value = np.asarray(result.numpy())
            require(value.size <= (4 * _LARGE if self.is_large else 16 * _SMALL))
            require(self._is_first_call or value.ndim == y.rank)
            y.hold(value)
            y.error = step.rules[min(position, len(step.rules) - 1)](y, *step.operands)
            bounds.check_bound(y)
            self._eager[y] = result

    def _expected(self, error=None):
        results = error or [(y.value, y.error) for y in self.fetched]
        return Expected([x.value for x in self.fed], results)

    def _add_call(self):
        """New data and sizes. Most draws that TensorFlow refuses are replaced."""
        for _ in range(3):
            self._is_wild, error = self.chance(0.3), None
            try:
                for step in self.steps:
                    try:
                        self._run(step)
                    except tf.errors.OpError as refusal:
                        # Later steps might fail in another class, and first. It would be a race.
                        require(isinstance(refusal, tf.errors.InvalidArgumentError))
                        error = refusal
                        break
            except (Unsound, ValueError):
                continue
            if not error or self._is_wild:
                self.calls.append(self._expected(error))
                return

    def graph(self):
        """The graph, and the names of its feeds, its fetches and its variables' initialisers."""
        graph, tensors, initializers = tf.Graph(), {}, []
        shapes = zip(*([x.shape for x in call.arguments] for call in self.calls))
        declared = {
            x: [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*seen)]
            for x, seen in zip(self.fed, shapes)
        }
        with graph.as_default():
            for step in self.steps:
                if isinstance(step, Condition):
                    continue
                if isinstance(step, Op):
                    results = step.function(*(tensors[x] for x in step.operands))
                    tensors.update(zip(step.results, tf.nest.flatten(results), strict=True))
                elif (x := step.result) in declared:
                    tensors[x] = tf.raw_ops.Placeholder(dtype=x.dtype, shape=declared[x])
                elif step.kind == "constant":
                    tensors[x] = tf.constant(x.value)
                else:
                    name = f"weight{len(initializers)}"
                    handle = tf.raw_ops.VarHandleOp(dtype=x.dtype, shape=x.shape, shared_name=name)
                    assign = tf.raw_ops.AssignVariableOp(resource=handle, value=x.value)
                    initializers.append(assign.name)
                    tensors[x] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=x.dtype)
        feeds, fetches = ([tensors[x].name for x in xs] for xs in (self.fed, self.fetched))
        return graph.as_graph_def(), feeds, fetches, initializers
