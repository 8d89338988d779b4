"""Queues and critical sections between threads, and a dequeue that nothing satisfies."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import headrace
from headrace.ops.queues import storage

v1 = tf.compat.v1


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with tf.Graph().as_default() as graph:
        x, count = v1.placeholder(tf.int32, [None], "x"), v1.placeholder(tf.int32, [], "count")
        queue = tf.queue.FIFOQueue(3, [tf.int32], [[]])
        queue.enqueue_many([x], "put")
        queue.close(cancel_pending_enqueues=True, name="close")
        tf.multiply(queue.dequeue_many(count), 1, "taken")
        tf.identity(queue.size(), "size")

        table, section = (
            tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 0),
            tf.CriticalSection(),
        )
        total = v1.get_variable("total", initializer=[0])

        def count_in_table():
            seen = table.lookup(0) + 1
            with tf.control_dependencies([table.insert(0, seen)]):
                return tf.identity(seen)

        def add(axis):  # a computed axis makes the rest wait for a second program
            return total.assign(tf.reduce_sum(total + x[None], axis))

        tf.identity(section.execute(count_in_table), "counted")
        added = [section.execute(lambda n=n: add(n)) for n in (tf.reduce_max(x * 0), 0)]
        with tf.control_dependencies(added):
            tf.identity(total.read_value(), "added")
    found = tmp_path_factory.mktemp("queues") / "graph.pb"
    found.write_bytes(graph.as_graph_def().SerializeToString())
    return found


def put(model, *values):
    model.run([], {"x:0": np.int32(values)}, targets=["put"])


def take(model, count):
    return model.run(["taken:0"], {"count:0": count})[0].tolist()


def test_more_than_the_capacity_passes_between_threads(path):
    model = headrace.load(path, timeout=120)
    with ThreadPoolExecutor(1) as pool:
        taken = pool.submit(take, model, 50)
        put(model, *range(52))
        assert taken.result() + take(model, 2) == [*range(52)]


def test_closing_ends_a_wait(path):
    model = headrace.load(path, timeout=120)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(put, model, *range(9))
        assert take(model, 2) == [0, 1]
        model.run([], targets=["close"])
        with pytest.raises(headrace.CancelledError):
            waiting.result()


@pytest.mark.parametrize("timeout", [None, 0.2])
def test_a_wait_in_vain_raises_and_loses_nothing(path, monkeypatch, timeout):
    monkeypatch.setattr(storage, "PATIENCE_SECONDS", 0.01)
    model, expected = (
        headrace.load(path, timeout=timeout),
        "its timeout" if timeout else "changed it",
    )
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(headrace.DeadlineExceededError, match=expected):
            pool.submit(put, model, 5, 6, 7, 8).result()
        with pytest.raises(headrace.DeadlineExceededError, match=expected):
            pool.submit(take, model, 4).result()
    assert take(pickle.loads(pickle.dumps(model)), 3) == [5, 6, 7]


def test_a_lone_thread_is_refused_at_once(path):
    code = f"import headrace; headrace.load({str(path)!r}).run(['taken:0'], {{'count:0': 1}})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert "too few elements to give 1, and there is no other thread" in done.stderr


def test_a_program_from_the_cache_finds_its_queue(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path))
    for value in 1, 2:
        model = headrace.load(path)
        put(model, value, 9)
        assert (take(model, 1), model.run(["size:0"])[0]) == ([value], 1)


def test_a_critical_section_keeps_threads_apart(path):
    model, interval = headrace.load(path), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            counts = pool.map(lambda _: int(model.run(["counted:0"])[0]), range(300))
            assert sorted(counts) == [*range(1, 301)]
    finally:
        sys.setswitchinterval(interval)


def test_a_section_that_spans_two_programs_ends_before_the_next_starts(path):
    model = headrace.load(path)
    model.run([], targets=["total/Assign"])
    assert model.run(["added:0"], {"x:0": [5]})[0].tolist() == [10]
