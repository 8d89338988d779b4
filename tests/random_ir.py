"""Random IR programs on small whole numbers, so that every back end must agree exactly."""

import math
import random

import numpy as np

from headrace import dtypes
from headrace.ir import sizes
from headrace.ir.builder import Builder
from headrace.ir.core import Role
from headrace.ir.guards import Guards
from headrace.ir.rewrite import Rewriter

SIZES = [1, 2, 3, 3, 4, 5, 8, 9, 16, 17, 24, 33]
MAX_ELEMENTS = 30_000
DTYPES = [dtypes.FLOAT32] * 6 + [dtypes.FLOAT64, dtypes.INT32, dtypes.INT64]


class RandomProgram:
    """`program` serves every value of its symbols for which `guards` hold."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.b, guards, self.dtype = Builder(), Guards(), rng.choice(DTYPES)
        self.sizes = rng.sample(SIZES, 3)
        self.sizes += [
            guards.new_symbol(rng.choice(SIZES)) for _ in range(rng.choice([0, 0, 1, 2]))
        ]
        self.states = [self.parameter(self.shape(), Role.STATE) for _ in range(rng.randrange(3))]
        self.values = [self.parameter(self.shape()) for _ in range(2)]
        self.depth = 0
        self.grow(rng.randint(4, 16))
        results = [*self.values[-2:], *rng.sample(self.values, rng.randrange(3))]
        draft = self.b.finish(results, [symbol.key for symbol in guards.symbols])
        self.guards = list(guards.recorded.values())
        self.hints = {symbol.key: symbol.hint for symbol in guards.symbols}
        self.program = Rewriter(draft.body, solved=guards.freeze()).run(draft)

    def symbol_values(self):
        other = ({name: self.rng.choice([0, 1, 7, 40]) for name in self.hints} for _ in range(3))
        valid = [x for x in other if x and all(guard.holds(x) for guard in self.guards)]
        return [self.hints, *valid]

    def arguments(self, symbols):
        rng = np.random.default_rng(self.rng.getrandbits(32))
        shapes = (
            [sizes.evaluate(n, symbols) for n in x.shape] for x in self.program.body.parameters
        )
        return [np.asarray(rng.integers(-3, 4, shape)).astype(self.dtype) for shape in shapes]

    def shape(self):
        shape = [self.rng.choice(self.sizes) for _ in range(self.rng.choice([0, 1, 2, 2, 3, 3, 4]))]
        return tuple(shape) if math.prod(map(sizes.hint, shape)) <= 5000 else self.shape()

    def parameter(self, shape, role=None):
        if role is None:
            is_weight = sizes.is_static(shape) and self.rng.random() < 0.4
            role = Role.WEIGHT if is_weight else Role.INPUT
        return self.b.parameter(self.dtype, tuple(shape), role)

    def pick(self, min_rank=0):
        fitting = [x for x in self.values if x.rank >= min_rank]
        if not fitting:
            return self.parameter([self.rng.choice(self.sizes) for _ in range(min_rank)])
        return self.rng.choice(fitting[-3:] if self.rng.random() < 0.7 else fitting)

    def like(self, shape):
        fitting = [x for x in self.values if sizes.same_shape(x.shape, shape)]
        if fitting and self.rng.random() < 0.75:
            return self.rng.choice(fitting[-4:])
        small = [size if self.rng.random() < 0.7 else 1 for size in shape]
        return self.b.broadcast_to(self.parameter(small), shape)

    def bounded(self, x):
        return self.b.clip(x, -4, 4)

    def indices(self, shape):
        return self.b.convert(self.like(shape) + 1, self.rng.choice([dtypes.INT32, dtypes.INT64]))

    def grow(self, count):
        moves = [self.arithmetic] * 5 + [self.view] * 4 + [self.reduction, self.normalise] * 2
        moves += [self.join, self.pad, self.gather, self.update, self.product, self.product]
        moves += [self.convolution, self.scan, self.effect, self.effect, self.stencil]
        moves += [self.loop, self.branch, self.map] * (self.depth < 2)
        for _ in range(count):
            x = self.rng.choice(moves)()
            if x is not None and sizes.hint(x.size) <= MAX_ELEMENTS and x.rank <= 5:
                self.values.append(x)

    def arithmetic(self):
        b, x = self.b, self.pick()
        y = self.like(x.shape)
        return self.rng.choice(
            [
                lambda: self.bounded(x + y),
                lambda: self.bounded(x * y - 1),
                lambda: b.maximum(x, -y),
                lambda: b.select(x < y, y, self.like(x.shape)),
                lambda: self.bounded(b.positions(x.shape, -1, x.dtype) - x) if x.rank else -x,
            ]
        )()

    def view(self):
        b, rng, x = self.b, self.rng, self.pick(1)
        axis = rng.randrange(x.rank)
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        cut = slice(rng.choice([None, 1, -2]), rng.choice([None, -1, 7]), rng.choice([1, 1, 2, -1]))
        return rng.choice(
            [
                lambda: b.transpose(x, rng.sample(range(x.rank), x.rank)),
                lambda: b.reshape(x, rng.sample(x.shape, x.rank)),
                lambda: b.reshape(x, (*before, sizes.product(x.shape[axis:]))),
                lambda: b.broadcast_to(b.expand_dims(x, axis), (*before, 3, x.shape[axis], *after)),
                lambda: x[(*[slice(None)] * axis, cut)],
                lambda: b.windows(x, [2], [rng.choice([1, 2])]) if x.rank > 1 else x,
                lambda: b.dynamic_slice(x, [self.indices(()) for _ in x.shape], self.part_of(x)),
            ]
        )()

    def part_of(self, x):
        return [self.rng.choice([n, sizes.minimum(n, 1), n // 2]) for n in x.shape]

    def reduction(self):
        x, kind = self.pick(1), self.rng.choice(["add", "add", "max", "min", "argmax", "argmin"])
        count = 1 if kind.startswith("arg") else self.rng.randint(1, x.rank)
        result = self.b.reduce(
            kind, x, self.rng.sample(range(x.rank), count), self.rng.random() < 0.5
        )
        return self.bounded(self.b.convert(result, self.dtype))

    def normalise(self):
        x = self.pick(2)
        shifted = x - self.b.reduce("max", x, [-1], True)
        return self.bounded(shifted * 2 - self.b.sum(shifted, [-1], True))

    def join(self):
        x = self.pick(1)
        parts = [x, *(self.like(x.shape) for _ in range(self.rng.randint(1, 3)))]
        return self.rng.choice([self.b.concat, self.b.stack])(parts, self.rng.choice([0, -1]))

    def pad(self):
        x = self.pick(1)
        low, high, gaps = ([self.rng.choice([0, 0, 1, 2]) for _ in x.shape] for _ in range(3))
        return self.b.pad(x, low, high, self.like(()), gaps if self.rng.random() < 0.2 else None)

    def stencil(self, x=None):
        x = self.pick(1) if x is None else x

        def shifted(x):
            low, high = ([self.rng.choice([0, 1, 2]) for _ in x.shape] for _ in range(2))
            whole = self.b.pad(x, low, high, self.like(()))
            if x.rank and self.rng.random() < 0.5:
                axis = self.rng.randrange(x.rank)
                whole = self.b.concat([self.b.reverse(x, [axis]), x], axis)
                low = [sizes.minimum(n, 2) * (i == axis) for i, n in enumerate(x.shape)]
            starts = [self.rng.choice([0, start]) for start in low]
            return whole[tuple(slice(a, a + n) for a, n in zip(starts, x.shape))]

        return self.bounded(shifted(x) - self.rng.choice([x, shifted(x), shifted(shifted(x))]))

    def gather(self):
        x = self.pick(1)
        return self.b.take(
            x, self.indices([self.rng.choice(self.sizes)]), self.rng.randrange(x.rank)
        )

    def update(self, x=None):
        b, x = self.b, self.pick(1) if x is None else x
        if not x.rank or self.rng.random() < 0.5:
            return b.dynamic_update_slice(
                x, self.like(self.part_of(x)), [self.indices(()) for _ in x.shape]
            )
        count, kind = self.rng.choice(self.sizes), self.rng.choice(["set", "add", "max"])
        result = b.scatter(kind, x, self.like((count, *x.shape[1:])), self.indices([count]))
        return self.bounded(result) if kind == "add" else result

    def product(self):
        x = self.pick(1)
        batch = self.rng.randrange(x.rank) if self.rng.random() < 0.4 else 0
        shape = [*x.shape[:batch], self.rng.choice([*self.sizes, 48]), x.shape[-1]]
        y = self.b.move_axis(self.like(shape), -1, -2)
        y = y if self.rng.random() < 0.4 else self.like(y.shape)
        z = self.b.dot(x, y, batch)
        return self.bounded(z * self.parameter(z.shape[-1:]) + self.like(z.shape))

    def convolution(self):
        rng, x = self.rng, self.pick(3)
        if not isinstance(channels := x.shape[-1], int) or not 0 < channels <= 64:
            return None
        groups = rng.choice([1, 1, channels, 2 if channels % 2 == 0 else 1])
        window = [rng.choice([1, 2, 3]) for _ in x.shape[2:]]
        filters = self.parameter((*window, channels // groups, groups * rng.choice([1, 1, 2, 9])))
        strides, dilations = ([rng.choice([1, 1, 2]) for _ in window] for _ in range(2))
        border = (0, *[rng.randrange(2)] * len(window), 0)
        return self.bounded(self.b.conv(self.b.pad(x, border, border), filters, strides, dilations))

    def scan(self):
        x = self.pick(1)
        if self.rng.random() < 0.4:
            order = self.b.argsort(x, self.part_of(x)[-1])
            return self.bounded(self.b.convert(order, self.dtype))
        kind = self.rng.choice(["add", "max"])
        return self.bounded(self.b.cumulative(kind, x, self.rng.randrange(x.rank)))

    def effect(self):
        if not self.states or self.rng.random() < 0.1:
            x = self.like(())
            self.b.check(self.b.not_equal(x, 3), f"check {len(self.values)} got {{}}", x)
            return None
        state = self.rng.choice(self.states)
        old = self.b.read_state(state)
        self.b.write_state(state, self.next_of(old))
        return self.rng.choice([old, self.b.read_state(state)])

    def next_of(self, x):
        return self.rng.choice(
            [
                lambda: self.update(x),
                lambda: self.stencil(x),
                lambda: self.bounded(x + self.like(x.shape)),
                lambda: self.bounded(x - self.b.reverse(x, range(x.rank))),
                lambda: self.like(x.shape),
                lambda: x,
            ]
        )()

    def block(self, carried):
        outer, self.values = self.values, [*self.values, *carried]
        self.depth += 1
        self.grow(self.rng.randrange(4))
        results = [self.next_of(x) for x in carried]
        self.values, self.depth = outer, self.depth - 1
        return results

    def loop(self):
        first = self.pick()
        start = [self.b.const(0, dtypes.INT32), first, self.like(first.shape), self.pick()]
        trips = self.rng.randrange(4)
        _, *ends = self.b.while_loop(
            lambda i, *_: i < trips, lambda i, *state: [i + 1, *self.block(state)], start
        )
        self.values += ends[1:]
        return ends[0]

    def map(self):
        b, x = self.b, self.pick(1)
        if not x.shape[0] > 0:
            return None
        corner, count = [0] * (x.rank - 1), b.const(x.shape[0], dtypes.INT32)
        states, self.states = self.states, self.states if self.rng.random() < 0.2 else []

        def turn(i, rows):
            (row,) = self.block([b.dynamic_slice(x, [i, *corner], (1, *x.shape[1:]))])
            return i + 1, b.dynamic_update_slice(rows, row, [i, *corner])

        turns, rows = b.while_loop(
            lambda i, _: i < count, turn, [b.const(0, dtypes.INT32), self.like(x.shape)]
        )
        self.states = states
        return self.bounded(rows + b.convert(turns % 3, self.dtype))

    def branch(self):
        carried = [self.pick(), self.pick()]
        index = self.b.convert(self.like(()), dtypes.INT32)
        first, second = self.b.case(index, [lambda: self.block(carried)] * self.rng.randint(2, 3))
        self.values.append(second)
        return first
