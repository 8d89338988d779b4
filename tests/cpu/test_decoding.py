"""Decoding loops: TensorFlow's tokens from one program, which never copies the cache."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from decoders import WIDTH, WORDS, Decoder
from native_programs import everything_in, normal, planned, run
from saved_models import assert_close, ints, serving

from headrace.backends.cpu import compiler
from headrace.backends.cpu.guard_pages import GuardedBackend
from headrace.backends.cpu.schedule.arena import Arena
from headrace.backends.cpu.schedule.loops import Copy, Nest, Rows, While, accesses, iterations
from headrace.backends.reference import ReferenceBackend
from headrace.ir import sizes

SEARCHES = {"greedy": {}, "sampling": {"seed": 7}, "beams": {"beams": 3}}
TOKENS = 40


@pytest.fixture
def plans(monkeypatch):
    """The steps of each program that gets compiled."""
    found, plan_of = [], compiler.plan_of

    def recording(*arguments, **options):
        found.append((result := plan_of(*arguments, **options))[0].steps)
        return result

    monkeypatch.setattr(compiler, "plan_of", recording)
    return found


def writes_in_loop(steps):
    """How many elements each step of the loop writes."""
    *_, loop = (step for step in steps if isinstance(step, While))
    for step in everything_in(loop.body):
        if isinstance(step, Copy):
            yield sizes.hint(step.source.size)
        elif isinstance(step, Nest):
            yield sizes.hint(iterations(step.loops))
        elif isinstance(step, Rows):
            yield from (sizes.hint(iterations(step.loops + nest.loops)) for nest in step.nests)


@pytest.mark.parametrize(
    ("layout", "search"),
    [("stacked", "sampling"), ("stacked", "beams"), ("apart", "beams"), ("flat", "greedy")],
)
def test_one_program_serves_every_prompt_and_updates_its_cache_in_place(
    layout, search, plans, tmp_path
):
    decoder, options = Decoder(layout), SEARCHES[search]
    generate = tf.function(lambda ids: decoder.generate(ids, TOKENS, **options), autograph=False)
    signature = serving(tmp_path, generate, ids=ints(None, None))
    oracle = generate.get_concrete_function(ints(None, None))
    for shape in (2, 9), (3, 8), (1, 1):
        ids, count = np.random.default_rng(0).integers(WORDS, size=shape, dtype="i4"), len(plans)
        got, want = signature(ids=ids), oracle(ids)
        np.testing.assert_array_equal(got["tokens"], want["tokens"])
        assert_close(got["scores"], want["scores"])
        for steps in plans[count:]:  # less than the keys of the prompt alone
            assert max(writes_in_loop(steps)) < ids.size * options.get("beams", 1) * WIDTH
    assert len(plans) == len(signature.compilations) == 2


@pytest.mark.parametrize("is_flattened", [False, True])
def test_only_the_rows_that_are_used_are_multiplied(is_flattened):
    def last_logits(b, x, w, bias):
        y = b.reshape(b.reshape(x, [-1, 32]) @ w, [3, 20, 70]) if is_flattened else x @ w
        return b.tanh(y + bias)[:, -1]

    steps = planned(last_logits, [normal(3, 20, 32)], [normal(32, 70), normal(70)])
    assert [iterations(step.loops) for step in steps if step.matmul] == [3 * 70]


@pytest.mark.parametrize("axis", [1, 2])
def test_a_thin_product_reads_the_parts_of_a_concat_where_they_lie(axis):
    def product(b, x, *parts):
        return x @ b.transpose(b.concat(parts, axis), [0, 2, 1])

    parts = np.split(normal(3, 40, 40), [1, 30], axis)
    steps = planned(product, [normal(3, 1, 40), *map(np.ascontiguousarray, parts)])
    assert max(x.size for step in steps for x in accesses(step)[1]) == 3 * 40


def test_a_loop_computes_its_row_of_a_large_table():
    def sweep(b, table):
        gaps = b.iota(600)[:, None] - b.iota(600)
        bias = b.gather(table, b.abs(gaps) // 20)

        def step(i, total):
            return [i + 1, total / 2 + b.dynamic_slice(bias, [i * 7 - 9, 0, 0], (1, 600, 2))]

        start = [b.const(0, gaps.dtype), b.zeros((1, 600, 2), table.dtype)]
        return b.while_loop(lambda i, _: i < 90, step, start)[1]

    nests = [x for x in everything_in(planned(sweep, [normal(30, 2)])) if isinstance(x, Nest)]
    assert max(load.memory.size for nest in nests for load in nest.loads()) == 1200


def test_memory_grows_no_faster_than_the_cache(plans, tmp_path):
    decoder, ids = Decoder("apart"), np.ones((1, 2), np.int32)
    for count in 150, 1500:
        generate = functools.partial(decoder.generate, count=count)
        serving(tmp_path / str(count), generate, ids=ints(1, 2))(ids=ids)
    short, long = (Arena(steps).starts()[-1] for steps in plans)
    assert 5 * short < long < 10 * short


def random_search(rng):
    """A loop that reorders, reads and updates a cache of a random layout, on whole numbers."""
    shape = [*rng.permutation([6, rng.integers(2, 5), rng.integers(1, 4)]).tolist(), 48]
    rows = shape.index(6)
    along = int(rng.choice([axis for axis in range(3) if axis != rows]))
    is_appended, is_updated, is_batched = rng.random(3) < 0.6
    room, new = shape[along], [1 if axis == along else n for axis, n in enumerate(shape)]

    def reordered(b, x, parents):
        front = b.move_axis(x, rows, 0)
        if not is_batched:
            return b.move_axis(b.gather(front, parents), 0, rows)
        split = b.reshape(front, [2, 3, *front.shape[1:]])
        taken = b.gather(split, b.positions([2, 3], 0), b.reshape(parents, [2, 3]))
        return b.move_axis(b.reshape(taken, front.shape), 0, rows)

    def search(b, cache, parts, parents, turns):
        def step(i, cache, total):
            part, seen = b.gather(parts, i), b.sum(cache[-1:, :1])
            whole = b.concat([cache, part], along) if is_appended else cache
            keys = b.move_axis(b.move_axis(whole, along, 2), 2, 3)
            query = b.move_axis(part, along, 2)
            total += b.sum(b.dot(query, keys, batch=2) * b.iota(keys.shape[-1], part.dtype))
            cache = reordered(b, whole, b.gather(parents, i))
            if is_appended:
                cache, part = (b.slice_axis(cache, along, *x) for x in [(0, room), (room, 1)])
            if is_updated:
                cache = b.dynamic_update_slice(cache, part, [2 * i - 1] * 4)
            return [i + 1, cache, total + seen]

        start = [b.const(0, turns.dtype), cache, b.const(0, cache.dtype)]
        return b.while_loop(lambda i, x, _: (i < turns) & (b.sum(x[0]) < 60), step, start)

    cache, parts = (rng.integers(-2, 3, x).astype("f") for x in (shape, [5, *new]))
    parents = rng.integers(-1, 7, [5, 6], "i4")
    return search, [cache, parts, parents, np.array(rng.integers(6), "i4")]


@pytest.mark.parametrize("seed", range(24))
def test_a_reordered_cache_holds_what_a_copied_one_would(seed):
    search, inputs = random_search(np.random.default_rng(seed))
    backends = GuardedBackend(["after", "before"][seed % 2]), ReferenceBackend()
    for got, want in zip(*(run(search, inputs, backend=each) for each in backends), strict=True):
        np.testing.assert_array_equal(got, want)
