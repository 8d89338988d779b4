"""Python's signal handlers run during a compiled loop."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import headrace

BACKSTOP = 120  # seconds; it turns a hang into a failure


@contextlib.contextmanager
def signalled(*actions):
    """Sends SIGINT again and again. Once the main thread is stuck, each runs the next action."""
    done, places, remaining = threading.Event(), [], list(actions)

    def handler(_, frame):
        places.append((frame, frame.f_lasti))
        is_stuck = places[-3:] == places[-1:] * 3 and "headrace" in frame.f_globals["__name__"]
        if remaining and is_stuck:
            signal.signal(signal.SIGINT, lambda *_: None)
            remaining.pop(0)()
            signal.signal(signal.SIGINT, handler)

    def send():
        while not done.wait(0.01):
            signal.raise_signal(signal.SIGINT)

    previous, sender = signal.signal(signal.SIGINT, handler), threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        done.set()
        sender.join()
        signal.signal(signal.SIGINT, previous)


def interrupt():
    raise KeyboardInterrupt


def filled(size, *values):
    return np.float32(values).repeat(size).reshape(len(values), size)


@pytest.mark.parametrize(
    ("fetch", "feed", "endless"),
    [
        ("loop", "x", filled(1, -1)[0]),
        ("loop", "x", filled(1 << 22, -1)[0]),
        ("loops", "rows", filled(1 << 14, -1, -1, -1)),
        ("loops", "rows", filled(1 << 14, 20_000, -1)),
    ],
    ids=["quick turns", "slow turns", "on every thread", "on a worker alone"],
)
def test_ctrl_c_stops_an_endless_loop_and_the_model_lives_on(graph, fetch, feed, endless):
    model, finite = headrace.load(graph, threads=2, timeout=BACKSTOP), np.full_like(endless, 3)
    for _ in range(2):
        assert not model.run([fetch], {feed: finite})[0].any()
        with pytest.raises(KeyboardInterrupt), signalled(interrupt):
            model.run([fetch], {feed: endless})


def test_a_timeout_stops_loops_on_worker_threads(graph):
    with pytest.raises(headrace.DeadlineExceededError):
        headrace.load(graph, threads=2, timeout=0.5).run(
            ["loops"], {"rows": filled(1 << 14, 9, -1, -1)}
        )


def test_a_handler_that_does_not_raise_lets_the_call_go_on(graph):
    model, seen, small = headrace.load(graph, timeout=BACKSTOP), [], np.float32(1e-20)
    model.run(["loop"], {"x": [1]})
    actions = (
        lambda: seen.append(small * small > 0),  # in Python's own floating-point mode
        lambda: seen.append(model.run(["loop"], {"x": [5]})[0] == 0),
        lambda: {}["its own error"],
    )
    with pytest.raises(KeyError, match="its own error"), signalled(*actions):
        model.run(["loop"], {"x": [-1]})
    assert seen == [True, True]


def test_calls_on_other_threads_are_not_stopped(graph):
    model, done = headrace.load(graph), threading.Event()  # no timeout, so they share one flag
    model.run(["loop"], {"x": [1]})

    def work():
        while not done.is_set():
            assert model.run(["loop"], {"x": [1e6]})[0] == 0

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(work)
        try:
            with pytest.raises(KeyboardInterrupt), signalled(interrupt):
                model.run(["loop"], {"x": [-1]})
        finally:
            done.set()
        other.result()


def test_an_interrupted_call_keeps_its_earlier_writes_and_frees_the_lock(graph):
    model = headrace.load(graph, timeout=BACKSTOP)
    model.run([], {"x": [10]}, ["set"])
    model.run([], {"x": [1]}, ["add_and_undo"])
    with pytest.raises(KeyboardInterrupt), signalled(interrupt):
        model.run([], {"x": [-1]}, ["add_and_undo"])
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(model.variables.get, "total").result(BACKSTOP) == 9
