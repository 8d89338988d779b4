"""The best columns of a product, found a few rows at a time."""

import numpy as np
import pytest
import tensorflow as tf
from saved_models import floats, normal, serving

from headrace.backends.cpu.passes import rankings

ITEMS, BIAS = normal(5, 300).round(), normal(300).round()  # whole numbers tie, and sum exactly


@pytest.mark.parametrize(("also", "blocked"), [(lambda _: 0.0, True), (tf.reduce_max, False)])
def test_any_number_of_rows(tmp_path, monkeypatch, also, blocked):
    def best(x):
        scores = tf.nn.relu(x @ ITEMS + BIAS) - x[:, :1]
        values, indices = tf.math.top_k(scores, 7)
        return tf.concat([values + also(scores), tf.cast(indices, tf.float32)], 1)

    monkeypatch.setattr(rankings, "_LARGE", 0)
    monkeypatch.setenv("HEADRACE_GUARD", "after")
    signature = serving(tmp_path, best, x=floats(None, 5))
    signature._session.settings.keep_programs = True
    for rows in 49, 1, 24, 25, 48, 100:
        x = (normal(rows, 5) * 3).round()
        np.testing.assert_array_equal(signature(x=x)["out"], best(x))
    programs = signature._log.programs
    assert [rankings.rank_in_blocks(x) is not x for x in programs] == [blocked] * 2
