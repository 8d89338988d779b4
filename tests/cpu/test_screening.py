"""An argmax over a product with large weights, of which a copy in 8 bits rules out most columns."""

import numpy as np
import pytest
from native_programs import normal, program_of, run, runner

from headrace.backends.cpu.guard_pages import GuardedBackend
from headrace.backends.cpu.passes import screening
from headrace.backends.reference import ReferenceBackend

TERMS, COLUMNS = 128, 2000


@pytest.fixture(autouse=True)
def small_weights_count_as_large(monkeypatch):
    monkeypatch.setattr(screening, "_LEAST_WEIGHTS", 1)


def choice(b, x, banned, w, bias):
    return b.reduce("argmax", b.select(banned, -np.inf, (b.dot(x, w) + bias) / 0.7), [1])


def is_screened(build, inputs, weights):
    program = program_of(build, inputs, weights)
    return screening.screen_matmuls(program) is not program


def near_ties():
    """Groups of columns that 8 bits cannot tell apart, and float32 can."""
    groups = np.repeat(normal(TERMS, COLUMNS // 4), 4, 1)
    return groups + normal(TERMS, COLUMNS) * 2e-3


def worst_rounding():
    """For an input of ones, 8 bits round the best column down and the second best up."""
    w = np.zeros((TERMS, COLUMNS), "f")
    w[0], w[1:, 7], w[1:, 3], w[1, 3] = 127, 10.49, 10.51, 7
    return w


def with_a_nan():
    w = normal(TERMS, COLUMNS)
    w[3, 5], w[9, 1000] = np.nan, np.inf
    return w


@pytest.mark.parametrize("make", [near_ties, worst_rounding, with_a_nan])
def test_the_answer_is_the_full_products(make):
    weights, rng = [make(), np.zeros(COLUMNS, "f")], np.random.default_rng(0)
    like = [normal(3, TERMS), np.zeros((3, COLUMNS), bool)]
    assert is_screened(choice, like, weights)
    got, want = (
        runner(choice, like, weights, x) for x in (GuardedBackend("after"), ReferenceBackend())
    )
    for turn in range(60):
        x, banned = rng.normal(size=(3, TERMS)).astype("f"), rng.random((3, COLUMNS)) < turn / 59
        x[0] = 1
        x[1] *= [1, 1e-30, 1e30, 0][turn % 4]
        x[2, 0] = [1, 1, 300, np.nan, np.inf][turn % 5]
        np.testing.assert_array_equal(got(x, banned), want(x, banned))


def test_of_equal_columns_the_first_wins():
    weights = [np.tile(normal(TERMS, COLUMNS // 2), 2), np.zeros(COLUMNS, "f")]
    (found,) = run(choice, [normal(4, TERMS), np.zeros((4, COLUMNS), bool)], weights)
    np.testing.assert_array_equal(found, (normal(4, TERMS) @ weights[0][:, :1000]).argmax(1))


@pytest.mark.parametrize(
    "build",
    [
        lambda b, x, w: b.reduce("argmax", b.dot(x, w) * -1, [1]),
        lambda b, x, w: b.reduce("argmax", 1 - b.dot(x, w), [1]),
        lambda b, x, w: b.reduce("argmax", b.dot(x, w), [0]),
        lambda b, x, w: [b.reduce("argmax", b.dot(x, w), [1]), b.dot(x, w)],
    ],
)
def test_a_product_whose_other_columns_matter_is_computed_whole(build):
    assert not is_screened(build, [normal(2, TERMS)], [normal(TERMS, COLUMNS)])


def test_through_a_slice_of_the_rows():
    def last(b, x, w):
        return b.reduce("argmax", b.slice_axis(b.dot(x, w), 0, 1, 2), [1])

    inputs, weights = [normal(3, TERMS)], [near_ties()]
    assert is_screened(last, inputs, weights)
    got, want = (run(last, inputs, weights, x) for x in (None, ReferenceBackend()))
    np.testing.assert_array_equal(got, want)
