"""What a long-running service needs: no stalls, deadlines, and memory that goes back."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from saved_models import assert_close, floats, ints, normal, save, serving

import headrace
from headrace.backends import interface
from headrace.backends.cpu import workspace
from headrace.backends.cpu.backend import NativeBackend


def test_warm_calls_go_on_while_another_compiles(tmp_path, monkeypatch):
    count = tf.Variable(0)

    def f(x):
        return tf.tanh(x) + tf.cast(count.assign_add(1) * 0, tf.float32)

    signature = serving(tmp_path, f, x=tf.TensorSpec(None))
    for rows in 1, 2:
        signature(x=normal(rows))
    compile_, answers = NativeBackend.compile, []

    def compile_beside_calls(*arguments):
        # Sizes that were called before, and one that was not.
        calls = (pool.submit(signature, x=normal(rows)) for rows in (1, 2, 5))
        answers.extend(call.result(timeout=60)["out"] for call in calls)
        return compile_(*arguments)

    monkeypatch.setattr(NativeBackend, "compile", compile_beside_calls)
    with ThreadPoolExecutor(1) as pool:
        assert_close(signature(x=normal(2, 2))["out"], np.tanh(normal(2, 2)))
    assert [answer.shape for answer in answers] == [(1,), (2,), (5,)]


def test_compiling_is_not_charged_to_the_timeout(tmp_path, monkeypatch):
    def f(x):  # the second program is compiled in the middle of the call
        return tf.reduce_sum(x * 2, tf.argmax(x[0], output_type=tf.int32))

    signature = serving(tmp_path, f, {"timeout": 1000}, x=floats(2, 2))
    now, compile_, hours = interface._now, NativeBackend.compile, [0]
    monkeypatch.setattr(interface, "_now", lambda: now() + hours[0] * 3600 * 10**9)

    def slow_compile(*arguments):
        hours[0] += 1
        return compile_(*arguments)

    monkeypatch.setattr(NativeBackend, "compile", slow_compile)
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("it started a thread"))
    assert signature(x=[[1, 2], [3, 4]])["out"].tolist() == [6, 14]
    assert hours == [2]


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_deadline_stops_a_call_between_kernels(tmp_path, backend):
    finished = tf.Variable(0.0, name="finished")

    def f(x):
        for _ in range(4):
            x = tf.tanh(x @ x)
        return finished.assign(tf.reduce_sum(x))

    path = save(tmp_path, serving_default=(f, {"x": floats(256, 256)}))
    model = headrace.load(path, timeout=1e-9, backend=backend)
    for _ in range(2):
        with pytest.raises(headrace.DeadlineExceededError):
            model(x=np.ones((256, 256), "f"))
    assert model.variables["finished"] == 0


@pytest.mark.parametrize("from_data", [False, True])
def test_the_memory_of_a_large_call_goes_back(tmp_path, monkeypatch, from_data):
    def f(x):
        x = tf.boolean_mask(x, x[:, 0] > -100) if from_data else x
        return tf.reduce_sum(tf.sort(tf.matmul(x, x, transpose_b=True), 0)[:1])

    monkeypatch.setattr(workspace.Workspaces, "_start_timer", lambda _: None)
    monkeypatch.setattr(workspace, "_SECONDS_KEPT", 0)
    signature = serving(tmp_path, f, x=floats(None, 2))
    for rows in 2, 3, 2100, 3:
        signature(x=normal(rows, 2))
    spaces = signature._session.backend.workspaces
    assert spaces.large
    spaces.sweep()
    signature(x=normal(3, 2))
    assert not spaces.large
    assert 0 < sum(space.size() for space in spaces.small) < 1 << 20


@pytest.mark.parametrize("first", ["get", "update"])
def test_reading_a_row_does_not_make_a_write_copy_the_table(tmp_path, first):
    table = tf.Variable(tf.zeros((5000, 64)), name="table")

    def update(x):
        table.scatter_add(tf.IndexedSlices(tf.ones((1, 64)), x))
        return x

    specs = {"x": ints(1)}
    path = save(
        tmp_path, [table], update=(update, specs), get=(lambda x: tf.gather(table, x), specs)
    )
    model = headrace.load(path)
    (variable,) = model._session.variables.values()
    model.signatures[first](x=[0])
    addresses = []
    for turn in range(1, 6):
        model.signatures["update"](x=[7])
        assert model.signatures["get"](x=[7])["out"][0, 0] == turn
        addresses.append(variable.content.ctypes.data)
    assert len(set(addresses[1:])) == 1


def test_close_frees_a_model_at_once(tmp_path):
    w = tf.Variable(normal(4, 4), name="w")
    path = save(tmp_path, serving_default=(lambda x: x @ w, {"x": floats(1, 4)}))
    gc.disable()
    try:
        with headrace.load(path) as model:
            signature = model.signatures["serving_default"]
            result = signature(x=normal(1, 4))["out"]
            parts = [weakref.ref(x) for x in (model._session, model._session.backend)]
    finally:
        gc.enable()
    assert [part() for part in parts] == [None, None]
    assert_close(result, normal(1, 4) @ w.numpy())
    uses = (
        lambda: signature(x=normal(1, 4)),
        lambda: model(x=normal(1, 4)),
        lambda: model.run(["x"]),
        lambda: model.variables["w"],
        lambda: model.save(tmp_path / "again"),
        signature.compile,
    )
    for use in uses:
        with pytest.raises(headrace.FailedPreconditionError, match="closed"):
            use()
    model.close()
    assert len(signature.compilations) == 1
