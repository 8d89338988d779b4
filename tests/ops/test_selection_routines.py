"""The routines of suppression and of `Unique`, on random data with ties and odd numbers."""

import numpy as np
import pytest
import tensorflow as tf

from headrace.backends.cpu.routines.direct import run_compiled
from headrace.ops.arrays import distinct
from headrace.ops.images import greedy
from headrace.subnormals import flushing

ODD = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, np.finfo(np.float32).min])
SEEDS = range(60)


class Draw:
    def __init__(self, seed):
        self.seed, self.rng = seed, np.random.default_rng(seed)
        self.count, self.limit = self.rng.integers(0, 60, 2)
        self.overlap = np.float32(self.rng.choice([0, 0.25, 0.5, 1]))
        self.score = np.float32(self.rng.choice([-np.inf, -0.5, 0, 0.125]))

    def floats(self, *shape):
        x = self.rng.normal(size=shape).round(1).astype(np.float32)
        is_odd = self.rng.random(shape) < 0.05 * (self.seed % 3 == 0)
        return np.where(is_odd, self.rng.choice(ODD, shape), x)

    def run(self, routine, *operands):
        arrays = [*map(np.asarray, operands)]
        results = flushing(run_compiled)(routine, arrays)
        if self.seed % 10 == 0:
            np.testing.assert_equal(flushing(routine.run)(arrays), results)
        return results


@pytest.mark.parametrize("sigma", [0, 0.375])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_suppression(dtype, sigma):
    for draw in map(Draw, SEEDS):
        with np.errstate(over="ignore"):
            boxes, scores = (
                draw.floats(draw.count, 4).astype(dtype),
                draw.floats(draw.count).astype(dtype),
            )
        want = tf.raw_ops.NonMaxSuppressionV5(
            boxes=boxes,
            scores=scores,
            max_output_size=draw.limit,
            iou_threshold=dtype(draw.overlap),
            score_threshold=dtype(draw.score),
            soft_nms_sigma=dtype(sigma),
        )
        rules = draw.limit, draw.overlap, draw.score, np.float32(sigma), dtype is np.float16
        indices, kept = draw.run(greedy.suppress, np.float32(boxes), np.float32(scores), *rules)
        np.testing.assert_array_equal(indices, want.selected_indices)
        np.testing.assert_allclose(kept, want.selected_scores, 1e-6)


def test_suppression_by_a_table():
    for draw in map(Draw, SEEDS):
        overlaps, scores = draw.floats(draw.count, draw.count), draw.floats(draw.count)
        rules = draw.limit, draw.overlap + 1, draw.score
        want = tf.image.non_max_suppression_overlaps(overlaps, scores, *rules)
        (indices,) = draw.run(greedy.suppress_by_table, overlaps, scores, *rules)
        np.testing.assert_array_equal(indices, want)


def test_suppression_by_class_orders_ties_as_tensorflow():
    for draw in map(Draw, SEEDS):
        classes, total = draw.rng.integers(1, [9, 200])
        boxes = draw.floats(2, draw.count, draw.rng.choice([1, classes]), 4)
        scores = draw.floats(2, draw.count, classes)
        rules = int(draw.limit) + 1, int(total), draw.overlap, draw.score
        want = tf.image.combined_non_max_suppression(boxes, scores, *rules, clip_boxes=False)
        got = draw.run(greedy.suppress_by_class, boxes, scores, scores.shape, *rules)
        for ours, theirs in zip(got, want, strict=True):
            np.testing.assert_array_equal(ours, np.ravel(theirs))


@pytest.mark.parametrize("row", [(), (2,)])
def test_groups_of_floats(row):
    for draw in map(Draw, SEEDS):
        x = draw.floats(5 * draw.count, *row).round()
        want = tf.raw_ops.UniqueV2(x=x, axis=[0])
        firsts, which = draw.run(distinct.group_rows, x, len(x))
        np.testing.assert_array_equal(which, want.idx)
        np.testing.assert_array_equal(x[firsts], want.y)


def test_elements_chosen_to_collide_take_few_steps(monkeypatch):
    count, steps = 2000, []
    x = np.arange(count, dtype=np.uint64) * np.uint64(pow(distinct._GOLDEN_RATIO, -1, 2**64))
    read = distinct.Span.__getitem__
    monkeypatch.setattr(distinct.Span, "__getitem__", lambda *a: steps.append(1) or read(*a))
    _, which = Draw(0).run(distinct.group_rows, np.tile(x, 2), 2 * count)
    assert which.tolist() == [*range(count)] * 2
    assert 40 < len(steps) / len(which) < 100  # a list would take thousands
