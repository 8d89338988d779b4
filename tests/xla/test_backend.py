"""What is particular to the xla back end. The op cases and random programs cover its answers."""

import importlib.util

import jax
import numpy as np
import pytest
import tensorflow as tf

import headrace
from headrace.backends.xla import backend, elementwise, gradients, structured
from headrace.ir import primitives

X = np.float32([[1, 2], [3, -4], [0.5, 0]])
PAIR = np.float32([1, 2])


@pytest.fixture
def model(saved):
    return headrace.load(saved, backend="xla")


def test_every_primitive_has_a_rule():
    rules = elementwise.RULES.keys() | structured.RULES.keys() | gradients.RULES.keys()
    assert primitives.PURE - rules == {"constant", "copy", "mix"}  # the last two are native only


def test_sizes_vary_and_results_belong_to_the_caller(model, functions):
    for rows in (1, 3, 2, 0, 3):
        y = model(x=X[:rows])["y"]
        np.testing.assert_allclose(y, functions["serving_default"][0](X[:rows])["y"], rtol=1e-5)
        assert type(y) is np.ndarray
        y[...] = 0


def test_int64_stays_int64_and_jax_is_left_as_it_was(model):
    far = model.signatures["lookup"](ids=[1, 0])["far"]
    np.testing.assert_array_equal(far, np.int64([1 + (1 << 40), 1 << 40]), strict=True)
    assert jax.numpy.arange(2).dtype == np.int32


def test_a_division_is_no_product_with_a_reciprocal(model):
    multiples = np.arange(100, dtype=np.float32)
    np.testing.assert_array_equal(model.signatures["divide"](x=multiples * 41)["y"], multiples)


def test_xla_s_algebra_moves_no_infinity(model, functions):
    x = np.float32([-0.0, 100, 1e30])
    outputs = model.signatures["extremes"](x=x)
    for name, expected in functions["extremes"][0](tf.constant(x)).items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-6, err_msg=name)


def test_an_index_is_checked_and_not_clamped(model):
    with pytest.raises(headrace.InvalidArgumentError, match=str(1 << 35)):
        model.signatures["lookup"](ids=[0, 1 << 35])


def test_only_writes_before_a_failed_check_persist(model):
    model.signatures["checked"](x=PAIR)
    with pytest.raises(headrace.InvalidArgumentError, match="not positive"):
        model.signatures["checked"](x=-PAIR)
    assert model.variables["steps"] == (1 << 40) + 2
    np.testing.assert_array_equal(model.variables["total"], PAIR)


def test_a_failed_check_stops_the_loop_after_it(model):
    with pytest.raises(headrace.InvalidArgumentError, match="would never end"):
        model.signatures["spin"](x=0)


def test_a_late_loop_raises_once_it_has_ended(saved):
    model = headrace.load(saved, backend="xla", timeout=1e-4)
    with pytest.raises(headrace.DeadlineExceededError):
        model.signatures["spin"](x=1)


def test_weights_and_variables_are_uploaded_once(model, monkeypatch):
    uploads, device_put = [], jax.device_put

    def counted(array):
        uploads.extend([array.shape] if isinstance(array, np.ndarray) else [])
        return device_put(array)

    monkeypatch.setattr(backend.jax, "device_put", counted)
    for rows in (1, 2, 3):
        model(x=X[:rows])
        model.signatures["checked"](x=PAIR)
        np.testing.assert_array_equal(model.signatures["total"](x=PAIR)["y"], rows * PAIR * PAIR)
    assert sorted(uploads) == [(), (2,), (2, 2)]


def test_the_host_and_the_device_see_each_other_s_writes(model, tmp_path):
    model.signatures["checked"](x=PAIR)
    model.variables["total"] = model.variables["total"] * 10
    model.signatures["checked"](x=PAIR)
    model.signatures["checked"].compile()
    model.save(tmp_path / "saved")
    np.testing.assert_array_equal(headrace.load(tmp_path / "saved").variables["total"], 11 * PAIR)


def test_a_variable_does_not_share_an_input_s_memory(model):
    memory = np.zeros(64, np.float32)
    start = -memory.ctypes.data % 64 // 4  # JAX borrows only aligned memory
    x = memory[start : start + 2]
    x[:] = PAIR
    model.signatures["store"](x=x)
    x[:] = 0
    np.testing.assert_array_equal(model.variables["total"], PAIR)


@pytest.mark.parametrize(("count", "compiled"), [(3, 0), (200_000, 2)])
def test_xla_gets_the_large_parts_around_a_routine(saved, monkeypatch, count, compiled):
    monkeypatch.delattr("headrace.ir.routine.Routine.run")  # its Python form is far too slow
    unique = headrace.load(saved, backend="xla").signatures["unique"]
    traced, trace = [], backend.trace
    monkeypatch.setattr(backend, "trace", lambda *x: traced.append(x) or trace(*x))
    x = np.arange(count)[::-1] // 2 * 3
    for _ in range(2):
        np.testing.assert_array_equal(unique(x=x)["y"], np.unique(x)[::-1] * 2 + 1)
    assert len(traced) == compiled
    assert len(unique.compilations) == 1


def test_without_jax_the_error_names_the_extra(saved, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(headrace.UnimplementedError, match=r"headrace\[xla\]"):
        headrace.load(saved, backend="xla")
