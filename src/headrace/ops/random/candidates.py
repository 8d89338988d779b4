"""Candidate samplers, which draw the classes that a sampled softmax sets against the true ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from headrace import dtypes
from headrace.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array
from headrace.errors import InvalidArgumentError
from headrace.ir.core import NeedsLibrary, Value
from headrace.ir.routine import Routine, Span, Vector, exp, float32, log, routine, uint64
from headrace.ir.sizes import Shape
from headrace.ops.arrays.checks import check_range, require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.parsing.files import content_of
from headrace.ops.random import philox
from headrace.ops.random.philox import word_at
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import count_up_to

K = TypeVar("K")
Sampled = tuple[Value, Value, Value]

_BLOCKS_PER_CANDIDATE = 512
_SPARE_TRIES = 1 << 24
_SCATTER = 0x2545F4914F6CDD1D
_MOST_LEARNED = 1 << 30


def _make_slots(count: int, slots: Vector[int]) -> None:
    size = 4
    while size < 2 * count:
        size *= 2
    slots.resize(size, -1)


def _slot_of(value: int, values: Span[int] | Vector[int], slots: Vector[int]) -> int:
    """In a hash table of positions in `values`: the slot of this one, or else a free slot."""
    slot = (value * _SCATTER >> 32) & (len(slots) - 1)
    while slots[slot] >= 0 and values[slots[slot]] != value:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


def _below(state: Span[uint64], at: int, limit: int, is_wide: bool) -> tuple[int, int]:
    """An unbiased number from one word or two, and the next position in the stream."""
    n, most = uint64(limit), ~uint64(0) if is_wide else uint64(philox.WORD)
    while True:
        number, at = word_at(state, at), at + 1
        if is_wide:
            number, at = number | word_at(state, at) << 32, at + 1
        if limit & (limit - 1) == 0 or number > most % n:
            return int(number % n), at


def _draw(
    state: Span[uint64],
    count: int,
    unique: bool,
    pick: Callable[[Span[uint64], int, K], tuple[int, int]],
    table: K,
    drawn: Vector[int],
    tries: Vector[int],
) -> None:
    slots: Vector[int] = Vector(INT64)
    _make_slots(count if unique else 0, slots)
    at = made = 0
    while len(drawn) < count:
        if made > _SPARE_TRIES + 4 * _BLOCKS_PER_CANDIDATE * count:
            raise InvalidArgumentError(f"{made} tries gave only {len(drawn)} distinct classes")
        value, at = pick(state, at, table)
        made += 1
        if unique:
            slot = _slot_of(value, drawn, slots)
            if slots[slot] >= 0:
                continue
            slots[slot] = len(drawn)
        drawn.append(value)
    tries.append(made)


def _pick_uniform(state: Span[uint64], at: int, limit: int) -> tuple[int, int]:
    return _below(state, at, limit, True)


def _pick_log_uniform(state: Span[uint64], at: int, limit: int) -> tuple[int, int]:
    unit = float((word_at(state, at) & 0xFFFFF) << 32 | word_at(state, at + 1)) / float(1 << 52)
    return (int(exp(unit * log(float(limit) + 1))) - 1) % limit, at + 2


def _pick_by_totals(state: Span[uint64], at: int, totals: Span[int]) -> tuple[int, int]:
    number, at = _below(state, at, totals[len(totals) - 1], False)
    return count_up_to(totals, number), at


def _pick_by_alias(
    state: Span[uint64], at: int, table: tuple[Span[float32], Span[int]]
) -> tuple[int, int]:
    shares, aliases = table
    unit = float32(word_at(state, at) & 0x7FFFFF) / float32(1 << 23)
    index, at = _below(state, at + 1, len(shares), False)
    return (index if unit < shares[index] else aliases[index]), at


@routine
def _uniform(
    state: Span[uint64], count: int, unique: bool, limit: int, out: Vector[int], tries: Vector[int]
) -> None:
    _draw(state, count, unique, _pick_uniform, limit, out, tries)


@routine
def _log_uniform(
    state: Span[uint64], count: int, unique: bool, limit: int, out: Vector[int], tries: Vector[int]
) -> None:
    _draw(state, count, unique, _pick_log_uniform, limit, out, tries)


@routine
def _by_totals(
    state: Span[uint64],
    count: int,
    unique: bool,
    totals: Span[int],
    out: Vector[int],
    tries: Vector[int],
) -> None:
    _draw(state, count, unique, _pick_by_totals, totals, out, tries)


@routine
def _by_alias(
    state: Span[uint64],
    count: int,
    unique: bool,
    shares: Span[float32],
    aliases: Span[int],
    out: Vector[int],
    tries: Vector[int],
) -> None:
    _draw(state, count, unique, _pick_by_alias, (shares, aliases), out, tries)


def _require_classes(b: OpBuilder, true: Value, limit: int | None = None) -> None:
    columns = b.context.node.attrs["num_true"]
    if true.rank != 2 or true.shape[1] != columns:
        raise InvalidArgumentError(f"true_classes must be [batch, {columns}], but is {true}")
    if limit is not None:
        check_range(b, true, limit, "class")


def _sample(
    b: OpBuilder, true: Value, draw: Routine, table: list[Value], chance: Callable[[Value], Value]
) -> Sampled:
    attrs = b.context.node.attrs
    count, unique = attrs["num_sampled"], attrs["unique"]
    _require_classes(b, true, attrs["range_max"])
    if count >= 1 << 31 or (unique and count > attrs["range_max"]):
        raise InvalidArgumentError(f"cannot draw {count} of {attrs['range_max']} classes")
    stream = philox.reserve(b, attrs["seed"], attrs["seed2"], _BLOCKS_PER_CANDIDATE * count)
    operands = stream.state, b.const(count, INT64), b.const(unique), *table
    drawn, tries = b.routine(draw, *operands, shapes=[[count], []])

    def expected(classes: Value) -> Value:
        p = b.broadcast_to(b.convert(chance(classes), FLOAT32), classes.shape)
        at_least_once = -b.expm1(b.convert(tries, FLOAT32) * b.log1p(-p))
        return b.select(b.equal(tries, count), p * count, at_least_once)

    return drawn, expected(true), expected(drawn)


@lowering("UniformCandidateSampler")
def uniform(b: OpBuilder, true: Value, *, range_max: int) -> Sampled:
    return _sample(b, true, _uniform, [b.const(range_max, INT64)], lambda _: b.const(1 / range_max))


@lowering("LogUniformCandidateSampler")
def log_uniform(b: OpBuilder, true: Value, *, range_max: int) -> Sampled:
    def chance(classes: Value) -> Value:
        x = b.convert(classes, FLOAT64)
        return b.log((x + 2) / (x + 1)) / math.log1p(range_max)

    return _sample(b, true, _log_uniform, [b.const(range_max, INT64)], chance)


@lowering("LearnedUnigramCandidateSampler", "ThreadUnsafeUnigramCandidateSampler")
def learned_unigram(b: OpBuilder, true: Value, *, range_max: int) -> Sampled:
    """A class weighs one more than the times that it was true, until the total fills an int32."""
    if range_max > _MOST_LEARNED:
        raise InvalidArgumentError(f"range_max must be at most {_MOST_LEARNED}")
    variable = b.context.private_variable(INT64, partial(np.ones, range_max, INT64), "counts")
    counts = b.read(variable)
    totals = b.cumulative("add", counts, 0)

    def chance(classes: Value) -> Value:
        return b.convert(b.gather(counts, classes), FLOAT32) / b.convert(totals[-1], FLOAT32)

    sampled = _sample(b, true, _by_totals, [totals], chance)
    has_room = b.iota(true.size, INT64) < dtypes.highest(INT32) - totals[-1]
    seen = b.reshape(true, [true.size])
    b.write(variable, b.scatter("add", counts, b.convert(has_room, INT64), seen))
    return sampled


def _alias_table(weights: Array) -> tuple[Array, Array]:
    """Vose's: the share of its own draws that each class keeps, and who gets the rest."""
    total = weights.astype(float).cumsum()[-1]
    shares = ((weights * np.float32(len(weights))).astype(float) / total).tolist()
    aliases = list(range(len(shares)))
    light, heavy = ([i for i in aliases if (shares[i] < 1) == side] for side in (True, False))
    while light and heavy:
        small, large = light.pop(), heavy.pop()
        aliases[small] = large
        shares[large] -= 1 - shares[small]
        (light if shares[large] < 1 else heavy).append(large)
    return np.array(shares, FLOAT32), np.array(aliases, INT64)


def _counts_in(b: OpBuilder, path: bytes) -> list[float]:
    """The last field of each line."""
    lines = bytes(content_of(b.context, np.array(path, object))).splitlines()
    try:
        return [float(line.rpartition(b",")[2]) for line in lines if line]
    except ValueError:
        raise InvalidArgumentError("a line of the vocabulary does not end in a number") from None


def _shapes(b: OpBuilder, true: Value, *, num_sampled: int) -> tuple[Shape, ...]:
    return (num_sampled,), true.shape, (num_sampled,)


@lowering("FixedUnigramCandidateSampler", shapes=_shapes)
def fixed_unigram(
    b: OpBuilder,
    true: Value,
    *,
    num_sampled: int,
    unique: bool,
    range_max: int,
    vocab_file: bytes,
    unigrams: Sequence[float],
    distortion: float,
    num_reserved_ids: int,
    num_shards: int,
    shard: int,
) -> Sampled:
    if bool(vocab_file) == bool(unigrams):
        raise InvalidArgumentError("give either vocab_file or unigrams")
    if vocab_file and not b.eager:
        raise NeedsLibrary("it reads a file")

    def make_table() -> tuple[Array, Array, Array]:
        counts = np.array(unigrams or _counts_in(b, vocab_file), FLOAT32)
        reserved = len(range(shard, num_reserved_ids, num_shards))
        own = counts[(np.arange(len(counts)) + reserved) % num_shards == shard]
        if shard >= num_shards or reserved + len(own) != range_max:
            raise InvalidArgumentError(f"{reserved + len(own)} weights for {range_max} classes")
        powers = (own.astype(float) ** distortion).astype(FLOAT32)
        weights = np.concatenate([np.zeros(reserved, FLOAT32), powers])
        usable = np.count_nonzero(weights > 0)
        if not (np.isfinite(weights) & (weights >= 0)).all() or usable < max(
            unique * num_sampled, 1
        ):
            raise InvalidArgumentError("the weights must be finite, and enough of them positive")
        return weights / weights.cumsum()[-1], *_alias_table(weights)

    chances, *table = map(b.constant, b.context.private(make_table))
    return _sample(b, true, _by_alias, table, lambda classes: b.gather(chances, classes))


@lowering("AllCandidateSampler")
def every_class(b: OpBuilder, true: Value, *, num_sampled: int) -> Sampled:
    _require_classes(b, true, num_sampled)
    ones = (b.full(shape, 1, FLOAT32) for shape in (true.shape, [num_sampled]))
    return b.iota(num_sampled, INT64), next(ones), next(ones)


@routine
def _hits(true: Span[int], sampled: Span[int], found: Vector[int], places: Vector[int]) -> None:
    """A class that was drawn twice is found at its last place."""
    slots: Vector[int] = Vector(INT64)
    _make_slots(len(sampled), slots)
    for place, value in enumerate(sampled):
        slots[_slot_of(value, sampled, slots)] = place
    for position, value in enumerate(true):
        place = slots[_slot_of(value, sampled, slots)]
        if place >= 0:
            found.append(position)
            places.append(place)


@lowering("ComputeAccidentalHits")
def accidental_hits(b: OpBuilder, true: Value, sampled: Value, *, num_true: int) -> Sampled:
    _require_classes(b, true)
    found, places = b.routine(_hits, true, require_rank(sampled, 1, "sampled_candidates"))
    weights = b.full(found.shape, dtypes.finite_lowest(FLOAT32), FLOAT32)
    return b.convert(found // num_true, INT32), b.shaped(places, found.shape), weights
