import numpy as np
import tensorflow as tf

from headrace.ops.strings.hashes import fingerprints


def test_a_lone_string_of_any_length_hashes_as_in_tensorflow():
    rng = np.random.default_rng(0)
    texts = [text for length in range(80) for text in (rng.bytes(length), b"\xff" * length)]
    want = tf.fingerprint(texts).numpy().view(np.uint64).ravel()
    assert [fingerprints([text])[0] for text in texts] == want.tolist()
