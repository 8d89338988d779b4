import numpy as np
import pytest
import tensorflow as tf

from headrace.backends.native.host_loops import NativeRoutines
from headrace.ops.host_arrays import vector
from headrace.ops.strings.hashes import hashes

RNG = np.random.default_rng(0)
TEXTS = vector(text for n in range(270) for text in (RNG.bytes(n), b"\xff" * n))
BUCKETS, KEY = 2**63 - 25, [-3, 2**62 + 1]
ORACLES = {
    "farm": lambda: tf.strings.to_hash_bucket_fast(TEXTS, BUCKETS),
    "murmur": lambda: tf.strings.to_hash_bucket(TEXTS, BUCKETS),
    "sip": lambda: tf.strings.to_hash_bucket_strong(TEXTS, BUCKETS, KEY),
}


@pytest.mark.parametrize("function", ORACLES)
def test_strings_of_any_length_hash_as_in_tensorflow(function):
    want = ORACLES[function]().numpy()
    alone = [hashes(function, text, None, BUCKETS, KEY)[0] for text in TEXTS[:, None]]
    np.testing.assert_equal(alone, want)
    in_vectors = hashes(function, TEXTS.repeat(20), None, BUCKETS, KEY)
    np.testing.assert_equal(in_vectors, want.repeat(20))
    in_generated_code = NativeRoutines(None).hashes(function, TEXTS[::-1], BUCKETS, KEY)
    np.testing.assert_equal(in_generated_code, want[::-1])


def test_generated_code_reads_nothing_but_bytes():
    assert NativeRoutines(None).hashes("farm", vector([b"a", "b"]), 0, KEY) is None
