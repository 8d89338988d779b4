"""Features that do not depend on each other are one loop, which threads share."""

import random
import re

import numpy as np
import pytest
import tensorflow as tf
from native_programs import treat_small_as_large
from saved_models import assert_close, normal, serving

import headrace
from headrace.backends.cpu.backend import NativeBackend
from headrace.backends.cpu.compiler import plan_of
from headrace.backends.cpu.schedule.loops import Fork
from headrace.backends.interface import Numerics

TEXT = tf.TensorSpec([None, None], tf.string)


def bag(text, size):
    words = tf.strings.split(text, " ")
    ids = tf.strings.to_hash_bucket_fast(words, size).to_sparse()
    return tf.nn.safe_embedding_lookup_sparse(normal(size, 3), ids)


def row_of_number(text, size):
    return tf.gather(normal(size, 2), tf.strings.to_number(tf.strings.substr(text, 0, 2), tf.int32))


def distinct(text, size):
    _, which, counts = tf.unique_with_counts(tf.strings.lower(text))
    return tf.cast(tf.gather(counts, which)[:, None] * size, tf.float32)


def crossed(text, size):
    ids = tf.sparse.cross_hashed([text[:, None], tf.strings.upper(text)[:, None]], size)
    return tf.one_hot(tf.sparse.to_dense(ids)[:, 0], size)


def masked(text, size):
    lengths = tf.strings.length(text, unit="UTF8_CHAR")
    kept = tf.boolean_mask(lengths, lengths > size % 7)
    return tf.cast(lengths * tf.reduce_sum(kept), tf.float32)[:, None]


FEATURES = [bag, bag, row_of_number, distinct, crossed, masked]


def request(rng, rows, columns, most=10):
    def cell():
        return " ".join([f"{rng.randrange(most):02}", *rng.choices("abcÉ", k=rng.randrange(4))])

    return np.array([[cell().encode() for _ in range(columns)] for _ in range(rows)], object)


def forks_of(signature):
    target = NativeBackend().target
    plan, _ = plan_of(signature._log.programs[-1], target, Numerics())
    return [step for step in plan.steps if isinstance(step, Fork)]


@pytest.mark.parametrize("seed", range(6))
def test_random_features_under_guard_pages(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    chosen = [(rng.choice(FEATURES), rng.randrange(10, 30), rng.randrange(4)) for _ in range(7)]

    def model(x):
        return tf.concat([feature(x[:, column], size) for feature, size, column in chosen], 1)

    treat_small_as_large(monkeypatch)
    monkeypatch.setenv("HEADRACE_GUARD", ["after", "before"][seed % 2])
    signature = serving(tmp_path, model, {"threads": 3}, x=TEXT)
    signature._session.settings.keep_programs = True
    for rows in 5, 1, 300, 2, 40:
        x = request(rng, rows, 4)
        assert_close(signature(x=x)["out"], model(tf.constant(x)))
    assert forks_of(signature)


def test_the_first_feature_that_fails_is_named(tmp_path, monkeypatch):
    def model(x):
        return tf.concat([row_of_number(x[:, i], 10 + i) for i in range(6)], 1)

    treat_small_as_large(monkeypatch)
    signature = serving(tmp_path, model, {"threads": 3}, x=TEXT)
    signature._session.settings.keep_programs = True
    x = request(random.Random(0), 200, 6)
    x[199, 2], x[0, 4] = b"77", b"no"
    for _ in range(20):
        with pytest.raises(headrace.InvalidArgumentError, match=r"77 is not in \[0, 12\)"):
            signature(x=x)


def test_equal_features_are_compiled_once(tmp_path):
    def count_strands(features):
        def model(x):
            return tf.concat([bag(x[:, i], 20 + i) for i in range(features)], 1)

        spec = tf.TensorSpec([None, features], tf.string)
        signature = serving(tmp_path / str(features), model, x=spec)
        signature._session.settings.keep_programs = True
        signature.compile()
        text = NativeBackend(2).generate(signature._log.programs[-1]).text
        return len(re.findall(r"^define .* @strand", text, re.M))

    assert count_strands(12) == count_strands(4) > 0
