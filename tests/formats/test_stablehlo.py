"""Every version of StableHLO's bytecode is read, and a damaged module gets an error."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from arrays import normal
from damage import mutated
from jax import lax
from jaxlib.mlir.dialects import stablehlo
from tensorflow.compiler.tf2xla.python import xla

import headrace
from headrace.errors import MODEL_ERRORS

X = normal(4, 6)
# Those at which the bytecode, or one of the ops below, has changed.
VERSIONS = ["0.9.0", "0.10.0", "0.12.0", "0.14.0", "0.15.0", "1.0.0", "1.1.0", "1.6.0", "1.10.0"]


def function(x):
    y = lax.fori_loop(0, 3, lambda i, y: y.at[i].add(jnp.exp(y[i + 1] / 9)), x @ x.T)
    y = lax.reduce_window(y, -jnp.inf, lax.max, (2, 1), (1, 1), "SAME")
    return jnp.sort(y[jnp.array([3, 0])], 1).astype(jnp.float16).astype(jnp.float32).sum(0)


@functools.cache
def serialized(version):
    text = jax.jit(function).lower(X).as_text()
    return stablehlo.serialize_portable_artifact_str(text, version)


def run(module, path, version=9):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, X.shape, "x")
        options = {"Tout": [tf.float32], "Sout": [[4]], "platforms": ["CPU"]}
        tf.identity(xla.call_module([x], module=module, version=version, **options)[0], "y")
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return headrace.load(path, backend="reference", timeout=5).run(["y"], {"x": X})[0]


@pytest.mark.parametrize("version", [*VERSIONS, stablehlo.get_current_version()])
def test_each_version(version, tmp_path):
    np.testing.assert_allclose(run(serialized(version), tmp_path / "g.pb"), function(X), 1e-3)


def test_what_is_too_new_says_so(tmp_path):
    module, path = serialized("1.10.0"), tmp_path / "g.pb"
    for newer in module[:4] + b"\x7f" + module[5:], module.replace(b"sort_v1", b"sort_v9"):
        with pytest.raises(headrace.UnimplementedError, match="upgrade headrace"):
            run(newer, path)
    with pytest.raises(headrace.UnimplementedError, match="version 99"):
        run(module, path, 99)


@pytest.mark.parametrize("version", ["0.9.0", "1.10.0"])
def test_damage_gives_an_answer_or_an_error(version, tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        try:
            run(mutated(serialized(version), rng), tmp_path / "g.pb")
        except MODEL_ERRORS:
            refused += 1
    assert refused > 100
