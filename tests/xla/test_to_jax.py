import jax
import numpy as np
import pytest
import tensorflow as tf

import headrace

X = np.float32([[1, 2], [3, -4], [0.5, 0]]) / 4


@pytest.fixture
def model(saved):
    return headrace.load(saved)


@pytest.mark.parametrize("name", ["serving_default", "recurrent"])
def test_jit_vmap_and_grad(model, functions, name):
    function, original = model.signatures[name].to_jax(), functions[name][0]

    def y(x):
        return function(x=x)["y"]

    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        expected = original(x)["y"]
    close = {"rtol": 1e-5, "atol": 1e-6}
    np.testing.assert_allclose(jax.jit(y)(X), expected, **close)
    np.testing.assert_allclose(y(X), expected, **close)
    np.testing.assert_allclose(y(X[:2]), expected[:2], **close)
    np.testing.assert_allclose(jax.vmap(y)(np.stack([-X, X]))[1], expected, **close)
    gradient = jax.jit(jax.grad(lambda x: y(x).sum()))(X)
    np.testing.assert_allclose(gradient, tape.gradient(expected, x), **close)


def test_64_bit_types_work_in_a_32_bit_program(model):
    lookup, scaled = (model.signatures[name].to_jax() for name in ("lookup", "scaled"))
    ids, far = np.int32([1, 0]), np.int64([1 + (1 << 40), 1 << 40])
    np.testing.assert_array_equal(jax.jit(lookup)(ids=ids)["far"], far, strict=True)
    np.testing.assert_array_equal(jax.vmap(lookup)(ids=ids[None])["far"][0], far, strict=True)
    gradient = jax.grad(lambda x, ids: scaled(x=x, ids=ids)["y"].sum())
    for each in gradient, jax.jit(gradient):
        np.testing.assert_allclose(each(X[0], ids), [-2, 1])


def test_a_loop_that_data_ends_is_mapped(model):
    halve = jax.jit(jax.vmap(model.signatures["halve"].to_jax()))
    assert halve(x=np.float32([0.5, 3, 40]))["y"].tolist() == [0.5, 0.75, 0.625]


def test_checks_raise(model):
    lookup = model.signatures["lookup"].to_jax()
    with pytest.raises(headrace.InvalidArgumentError, match="77"):
        lookup(ids=[77])
    for function, ids in (jax.jit(lookup), [77]), (jax.jit(jax.vmap(lookup)), [[0], [77]]):
        with pytest.raises(Exception, match=r"InvalidArgumentError.*77"):
            jax.block_until_ready(function(ids=np.int32(ids)))


def test_it_follows_the_variables(model):
    function = model.signatures["serving_default"].to_jax()
    assert function(x=X)["y"].any()
    model.variables["weights"] = np.zeros((2, 2))
    assert not function(x=X)["y"].any()


def test_an_input_that_gives_a_shape_must_be_static(model):
    fill = model.signatures["fill"].to_jax()
    assert [jax.jit(fill, static_argnames="n")(n=n)["y"].tolist() for n in (1, 2)] == [
        [-2],
        [-2, -2],
    ]
    with pytest.raises(headrace.InvalidArgumentError, match="value of input 'n'"):
        jax.jit(fill)(n=2)


@pytest.mark.parametrize(
    ("name", "inputs", "error", "message"),
    [
        ("checked", {"x": X[0]}, headrace.UnimplementedError, "changes 'steps', 'total'"),
        ("unique", {"x": X[0]}, headrace.UnimplementedError, r"distinct' \(Unique\)"),
        ("lookup", {"ids": X[0]}, headrace.InvalidArgumentError, "traced float32"),
        ("recurrent", {"x": X[0]}, headrace.InvalidArgumentError, r"got shape \[2\]"),
        ("recurrent", {"z": X}, headrace.InvalidArgumentError, "no input 'z'"),
    ],
)
def test_refusals(model, name, inputs, error, message):
    with pytest.raises(error, match=message):
        jax.jit(model.signatures[name].to_jax())(**inputs)


def test_products_are_exact_unless_the_user_asks(model):
    def text():
        return jax.jit(model.signatures["serving_default"].to_jax()).lower(x=X).as_text()

    assert "HIGHEST" in text()
    with jax.default_matmul_precision("bfloat16"):
        assert "HIGHEST" not in text()
