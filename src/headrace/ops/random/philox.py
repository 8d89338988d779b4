"""The Philox 4x32-10 generator (Salmon et al., 2011), and the ways in which ops get one.

Words of 32 bits are held in uint64, where one multiplication gives both halves of a product.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from headrace.forking import in_each_child
from headrace.ir.core import Operand, Value
from headrace.ir.routine import Span, uint64
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.state.resources import fresh_seed

PHILOX, _THREEFRY, _AUTO_SELECT = 1, 2, 3  # the values of an `alg` input

WORD = 0xFFFFFFFF
BLOCKS_PER_OUTPUT = 256
"""How far TensorFlow moves a stateful generator for each element, however few it used."""

_FIRST_FACTOR, _SECOND_FACTOR = 0xD2511F53, 0xCD9E8D57
_FIRST_KEY_STEP, _SECOND_KEY_STEP = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10
_SCRAMBLING_KEY = 0x02461E29_3EC8F720

W = TypeVar("W", Value, np.uint64)


def block_at(key: W, low: W, high: W) -> tuple[W, W, W, W]:
    """The four words at a counter. For lowerings and routines alike."""
    p, q, r, s = low & WORD, low >> 32, high & WORD, high >> 32
    first_key, second_key = key & WORD, key >> 32
    for _ in range(_ROUNDS):
        first, second = p * _FIRST_FACTOR, r * _SECOND_FACTOR
        p, q = (second >> 32) ^ q ^ first_key, second & WORD
        r, s = (first >> 32) ^ s ^ second_key, first & WORD
        first_key = (first_key + _FIRST_KEY_STEP) & WORD
        second_key = (second_key + _SECOND_KEY_STEP) & WORD
    return p, q, r, s


def word_at(state: Span[uint64], position: int) -> uint64:
    """For routines: a word of the stream whose state is laid out as by `initial_state`."""
    low = state[0] + uint64(position >> 2)
    p, q, r, s = block_at(state[2], low, state[1] + uint64(low < state[0]))
    if position & 2:
        return s if position & 1 else r
    return q if position & 1 else p


@dataclass(frozen=True)
class Stream:
    """A key and the halves of a 128-bit counter, all uint64. A count gives a block of 4 words."""

    b: OpBuilder
    key: Value
    low: Value
    high: Value

    @property
    def state(self) -> Value:
        return self.b.stack([self.low, self.high, self.key])

    def skip(self, blocks: Operand) -> Stream:
        """With a tensor of distances, a stream for each of them."""
        if isinstance(blocks, int) and blocks >> 64:
            raise ResourceExhaustedError("out of memory: there are too many random numbers")
        distance = self.b.convert(self.b.operand(blocks, dtypes.UINT64), dtypes.UINT64)
        low = self.low + distance
        carry = self.b.convert(low < distance, dtypes.UINT64)
        return Stream(self.b, self.key, low, self.high + carry)

    def block(self) -> list[Value]:
        """The four words at the counter."""
        return list(block_at(self.key, self.low, self.high))

    def blocks(self, count: Size) -> list[Value]:
        """Four vectors: each word of the next `count` blocks."""
        return self.skip(self.b.iota(count, dtypes.INT64)).block()


def initial_state(seed: int, seed2: int) -> Array:
    """The counter's halves and the key. Two zeros ask for a seed from the operating system."""
    return np.array([0, seed2, seed], np.int64).view(np.uint64) if seed or seed2 else fresh_seed()


class SingleWords:
    """For host kernels: an iterator of a seeded stream's words."""

    def __init__(self, seed: int, seed2: int) -> None:
        self._seeds = seed, seed2
        self._start()
        if not (seed or seed2):
            in_each_child(self._start)

    def __reduce__(self) -> tuple[object, ...]:
        return SingleWords, self._seeds  # a copy starts anew, as the random ops of one do

    def _start(self) -> None:
        self._state, self._position = initial_state(*self._seeds).tolist(), 0

    def __next__(self) -> int:
        (low, high, key), (block, word) = self._state, divmod(self._position, 4)
        self._position += 1
        return int(block_at(key, low + block, high)[word])


def reserve(b: OpBuilder, seed: int, seed2: int, blocks: Size) -> Stream:
    """The node's own stream, whose next call starts `blocks` further on."""
    initial = partial(initial_state, seed, seed2) if seed or seed2 else fresh_seed
    variable = b.context.private_variable(dtypes.UINT64, initial)
    state = b.read(variable)
    stream = Stream(b, state[2], state[0], state[1])
    b.write(variable, stream.skip(blocks).state)
    return stream


def from_seed(b: OpBuilder, seed: Value) -> Stream:
    """The stream of a stateless op. The seed is scrambled, so that near seeds are unrelated."""
    if seed.rank != 1 or seed.shape[0] != 2:
        raise InvalidArgumentError(f"the seed must have shape [2], not {list(seed.shape)}")
    halves = b.bitcast(b.convert(seed, dtypes.INT64), dtypes.UINT64)
    mix = Stream(b, b.const(_SCRAMBLING_KEY, dtypes.UINT64), halves[0], halves[1]).block()
    return Stream(b, mix[0] | mix[1] << 32, b.const(0, dtypes.UINT64), mix[2] | mix[3] << 32)


def from_key(b: OpBuilder, key: Value, counter: Value, algorithm: Value) -> Stream:
    if key.rank != 1 or key.shape[0] != 1 or counter.rank != 1 or counter.shape[0] < 2:
        shapes = f"{list(key.shape)} and {list(counter.shape)}"
        raise InvalidArgumentError(
            f"the key and counter must have shapes [1] and [2], not {shapes}"
        )
    require_philox(b, algorithm)
    return Stream(b, key[0], counter[0], counter[1])


def require_philox(b: OpBuilder, algorithm: Value) -> None:
    if algorithm.rank:
        raise InvalidArgumentError(f"the algorithm must be a scalar, but is {algorithm}")
    not_threefry = b.not_equal(algorithm, _THREEFRY)
    b.check(not_threefry, "ThreeFry exists only under XLA; use Philox", error=UnimplementedError)
    is_philox = b.equal(algorithm, PHILOX) | b.equal(algorithm, _AUTO_SELECT)
    b.check(is_philox, "algorithm {} is unknown", algorithm)
