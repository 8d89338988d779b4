"""`verify` tells rounding from faults."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from saved_models import floats, normal, save

from headrace.ops.registry import definitions


@pytest.fixture
def skew(monkeypatch):
    """Makes an op's results too large by a share."""

    def make(op, share):
        right = definitions()[op][0]
        wrong = dataclasses.replace(right, function=lambda b, x: right.function(b, x) * (1 + share))
        monkeypatch.setitem(definitions()._found, op, [wrong])

    return make


def model(tmp_path, function, *shape):
    return save(tmp_path / "m", serving_default=(function, {"x": floats(*shape)}))


def test_the_tolerance_follows_the_coarsest_type_on_the_way(cli, tmp_path, skew):
    def function(x):
        y = tf.nn.softplus(x)
        return {"fine": y, "coarse": tf.cast(tf.cast(y, tf.float16), tf.float32)}

    skew("Softplus", 2e-3)
    outputs = cli("verify", model(tmp_path, function, 50), "--json", status=1).json["outputs"]
    assert {key: bool(x["problem"]) for key, x in outputs.items()} == {
        "fine": True,
        "coarse": False,
    }


def test_noise_around_zero_is_not_blamed(cli, tmp_path, skew):
    def function(x):
        noise = tf.nn.softplus(x) - tf.nn.softplus(-x) - x
        return tf.nn.softsign(x + noise, name="guilty")

    skew("Softplus", 1e-6)
    skew("Softsign", 0.1)
    found = cli("verify", model(tmp_path, function, 50), "--json", status=1).json[
        "first_difference"
    ]
    assert (found["op"], found["note"]) == ("Softsign", None)


def test_a_tie_is_called_one(cli, tmp_path, skew):
    def function(x):
        return tf.argmax(tf.stack([x, tf.nn.softplus(x)], 1), 1)

    skew("Softplus", 1e-6)
    np.save(tmp_path / "x.npy", np.float32([40, 50]))
    out = cli("verify", model(tmp_path, function, 2), "-i", "x.npy", status=1).out
    assert "(ArgMax)" in out
    assert "a tie that rounding decided" in out


def test_the_cost_of_a_precision(cli, tmp_path):
    path = model(tmp_path, lambda x: x @ normal(1024, 1024), 4, 1024)
    report = cli("verify", path, "--precision", "int8", "--json").json
    assert report["agrees"]
    assert 0.999 < report["loss"]["out"]["cosine"] < 0.999999
    assert "cosine 0.9999" in cli("verify", path, "--precision", "bfloat16").out
