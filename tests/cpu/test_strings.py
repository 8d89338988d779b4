"""Strings at the edge of a call."""

import sys

import numpy as np
import pytest
import tensorflow as tf
from saved_models import serving

import headrace
from headrace.backends.cpu.strings import native_strings
from headrace.ir import spans

TEXTS = tf.TensorSpec([None], tf.string)


@pytest.mark.parametrize(
    "strings",
    [
        np.array(b"ab", object),
        np.array([[b"a\0", b""], [np.bytes_(b"xyz"), b"q"]], object).T,
        np.broadcast_to(np.array(b"same", object), (3, 2)),
        np.empty((0, 3), object),
    ],
)
def test_the_codec_agrees_with_numpy(strings):
    codec = native_strings(None)
    for got, want in zip(codec.encode(strings), spans.encode(strings)):
        np.testing.assert_array_equal(got, want, strict=True)
    np.testing.assert_array_equal(codec.decode(*codec.encode(strings)), strings, strict=True)


def test_decoding_leaks_nothing_and_stays_inside_the_bytes():
    wild = np.array([1 + (2 << 32), 2 + (9 << 32), 7 + (1 << 32), -1])
    strings = native_strings(None).decode(wild, np.frombuffer(b"abcd", np.uint8))
    assert strings.tolist() == [b"bc", b"cd", b"", b""]
    first = strings[0]
    del strings
    count = sys.getrefcount(first)
    assert count == 2


def test_too_much_text_is_refused():
    strings = np.broadcast_to(np.array(b"x" * 2**20, object), 2**11)
    with pytest.raises(headrace.ResourceExhaustedError, match="over the limit"):
        native_strings(None).encode(strings)


def test_a_repeated_call_still_converts_and_checks_each_element(tmp_path):
    signature = serving(tmp_path, lambda x, unused: x + "!", x=TEXTS, unused=TEXTS)
    only = serving(tmp_path / "only", lambda x: x + "!", x=TEXTS)
    good, mixed, bad = (np.array([b"a", x], object) for x in ("é".encode(), "é", 1))
    for x in good, good, mixed, good:
        assert only(x=x)["out"].tolist() == [b"a!", "é!".encode()]
        assert signature(x=x, unused=x)["out"].tolist() == [b"a!", "é!".encode()]
    with pytest.raises(headrace.InvalidArgumentError, match=r"'x'.*got int"):
        only(x=bad)
    with pytest.raises(headrace.InvalidArgumentError, match=r"'unused'.*got int"):
        signature(x=good, unused=bad)
