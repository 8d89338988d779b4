"""A forked child draws its own numbers wherever no seed is set, and only there."""

import multiprocessing

import numpy as np
import pytest
import tensorflow as tf
from saved_models import save

import headrace

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
Dataset = tf.data.Dataset


def in_children(draw):
    """The distinct answers of two children and their parent, which has drawn before."""
    draw(), draw()
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    for _ in range(2):
        child = context.Process(target=lambda: answers.put(draw()))
        child.start()
        child.join()
        assert child.exitcode == 0
    return {answers.get(), answers.get(), draw()}


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(("seed", "count"), [(None, 3), (1, 1)])
def test_a_random_op(tmp_path, backend, seed, count):
    def noisy(x):
        return x + tf.random.uniform([4], seed=seed)

    save(tmp_path / "m", serving_default=(noisy, {"x": tf.TensorSpec([])}))
    x = np.zeros((), np.float32)
    for _ in "compiled", "from the cache":
        model = headrace.load(tmp_path / "m", backend=backend)
        assert len(in_children(lambda model=model: model(x=x)["out"].tobytes())) == count


@pytest.mark.parametrize(
    ("stage", "count"),
    [
        (lambda rows: rows.shuffle(50), 3),
        (lambda rows: rows.map(lambda _: tf.random.uniform([])), 3),
        (lambda rows: rows.shuffle(50, seed=1), 1),
        (lambda rows: rows.shuffle(50, reshuffle_each_iteration=False), 1),
    ],
)
def test_a_pipeline(stage, count):
    pipeline = headrace.data.from_tensorflow(stage(Dataset.range(50)).batch(50))
    assert len(in_children(lambda: np.concatenate(list(pipeline)).tobytes())) == count


def test_a_models_iterator_in_the_middle_of_a_shuffle(tmp_path):
    with tf.Graph().as_default() as graph:
        batches = Dataset.range(1000).shuffle(1000).batch(20)
        tf.identity(tf.compat.v1.data.make_one_shot_iterator(batches).get_next(), "next")
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    model = headrace.load(tmp_path / "graph.pb")
    assert len(in_children(lambda: model.run(["next"])[0].tobytes())) == 3


def test_a_child_cannot_go_on_with_its_parents_pass():
    elements = iter(headrace.data.from_tensorflow(Dataset.counter().batch(1 << 15)))

    def step():
        try:
            next(elements)
        except headrace.FailedPreconditionError:
            return "refused"
        return "went on"

    assert in_children(step) == {"refused", "went on"}
