"""Inputs as people bring them."""

import numpy as np
import pytest

import headrace
from headrace import dtypes
from headrace.graph.model import Port
from headrace.runtime.feeds import Feed


class ByArray:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        if self.array is None:
            raise RuntimeError("it has a gradient")
        return self.array


class ByDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        if self.array is None:
            raise BufferError("it is on a GPU")
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def unaligned(x):
    return np.frombuffer(bytearray(1) + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def test_every_form_gives_the_same_answer_and_is_left_as_it_was(graph):
    model, x = headrace.load(graph), np.arange(40 * 33, dtype=np.float32).reshape(40, 33) % 7
    forms = [
        *(x, x.tolist(), x.astype(np.float64), x.astype(np.uint8), x.astype(object)),
        *(np.asfortranarray(x), x[::-1].copy()[::-1], x.repeat(2, 1)[:, ::2], x.astype(">f4")),
        *(
            read_only(x),
            unaligned(x),
            memoryview(x),
            ByArray(x),
            ByDLPack(x),
            ByDLPack(x.T.copy().T),
        ),
    ]
    want = x @ x.T
    for form in forms:
        np.testing.assert_array_equal(model.run(["product"], {"rows": form})[0], want, strict=True)
        assert not model.run(["loops"], {"rows": form})[0].max(axis=1).any()  # works in place
        np.testing.assert_array_equal(x @ x.T, want)


def convert(value, dtype):
    return Feed("x", Port("x"), np.dtype(dtype), None).convert(value)


@pytest.mark.parametrize(
    ("value", "dtype", "want"),
    [
        ([2**53 + 1, 1.0], "int64", [2**53 + 1, 1]),
        ([[2**63 + 1], [1]], "uint64", [[2**63 + 1], [1]]),
        ([2**64 - 1, np.int8(0)], "uint64", [2**64 - 1, 0]),
        (np.array([2**53 + 1, np.float32(2)], object), "int64", [2**53 + 1, 2]),
        (2**70, "float32", 2.0**70),
        ([0.0, 1.0], "bool", [False, True]),
        ([], "int32", []),
        (["é", b"\xff\0"], dtypes.STRING, [b"\xc3\xa9", b"\xff\0"]),
        (np.array(["é"]), dtypes.STRING, [b"\xc3\xa9"]),
        (bytearray(b"ab"), dtypes.STRING, b"ab"),
    ],
)
def test_values_are_kept(value, dtype, want):
    got = convert(value, dtype)
    assert (got.dtype, got.tolist()) == (dtype, want)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        ([2**63, 1], "int64", "cannot hold"),
        ([2**63, -1], "uint64", "cannot hold"),
        ([2**60, 0.5], "int64", "cannot hold"),
        ([2**60, np.nan], "int64", "cannot hold"),
        (2**70, "int64", "cannot hold"),
        (np.int8(-1), "uint64", "cannot hold"),
        (np.float32(2**31), "int32", "cannot hold"),
        (2, "bool", "cannot hold"),
        (1j, "float32", "got complex"),
        (1, dtypes.STRING, "got int"),
        (ByArray(None), "float32", "ByArray gives no array: it has a gradient"),
        (ByDLPack(None), "float32", "ByDLPack gives no array: it is on a GPU"),
    ],
)
def test_what_would_lose_a_value_is_refused(value, dtype, message):
    with pytest.raises(headrace.InvalidArgumentError, match=message):
        convert(value, dtype)


def test_an_input_too_large_to_convert():
    with pytest.raises(headrace.ResourceExhaustedError, match="'x'"):
        convert(np.broadcast_to(np.float64(1), [2**58]), "float32")
