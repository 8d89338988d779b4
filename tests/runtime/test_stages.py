import numpy as np
import pytest
import tensorflow as tf

import headrace
from headrace.lower import region
from headrace.runtime import stages


def save_chain(folder, layers):
    """Host kernels and programs take turns, with values that skip many of them, and writes."""
    module = tf.Module()
    module.total = tf.Variable(0)

    def f(x):
        kept = [x]
        for i in range(layers):
            x = tf.strings.to_number(tf.as_string(x + module.total), tf.int32) % 1000 + kept[i // 2]
            kept.append(x % 7)
            if i % 3 == 0:
                module.total.assign_add(x[0] % 5)
        return {"last": x, "early": kept[1], "text": tf.as_string(kept[2])}

    module.f = tf.function(f, [tf.TensorSpec([None], tf.int32)], autograph=False)
    tf.saved_model.save(module, str(folder), module.f)
    return module


@pytest.mark.parametrize("length", [1, 2, 5])
def test_sections_keep_values_and_the_order_of_writes(tmp_path, monkeypatch, length):
    monkeypatch.setattr(stages, "_STAGES_IN_A_SECTION", length)
    module = save_chain(tmp_path, 12)
    for _ in ("cold", "warm"):
        module.total.assign(0)
        model = headrace.load(tmp_path)
        for x in ([1, 2], [3, 4, 5]):
            want = {key: tensor.numpy() for key, tensor in module.f(x).items()}
            np.testing.assert_equal(model(x=x), want)


def test_a_stage_looks_at_no_more_nodes_in_a_longer_chain(tmp_path, monkeypatch):
    looked_at, lower = [], region.lower_region
    monkeypatch.setattr(region, "lower_region", lambda *x: looked_at.append(len(x[2])) or lower(*x))
    monkeypatch.setattr(stages, "_STAGES_IN_A_SECTION", 4)
    most = []
    for layers in (10, 40):
        save_chain(tmp_path / str(layers), layers)
        headrace.load(tmp_path / str(layers))(x=[1])
        most.append(max(looked_at))
    assert most[1] < 2 * most[0]
