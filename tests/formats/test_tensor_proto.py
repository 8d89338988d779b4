import numpy as np
import pytest
import tensorflow as tf
from formats.samples import DTYPE_NAMES, assert_same, sample
from google.protobuf import text_format
from tensorflow.core.framework.tensor_pb2 import TensorProto

from headrace import dtypes, errors
from headrace.formats.tensor_proto import parse_tensor, serialize_tensor


def serialized(dtype, shape, fields):
    dims = " ".join(f"dim {{ size: {size} }}" for size in shape)
    text = f"dtype: {dtype} tensor_shape {{ {dims} }} {fields}"
    return text_format.Parse(text, TensorProto()).SerializeToString()


@pytest.mark.parametrize("name", DTYPE_NAMES)
def test_round_trips_with_tensorflow(name):
    for shape in [(), (0, 3), (1,), (2, 3)]:
        array = sample(name, shape)
        assert serialize_tensor(array) == tf.io.serialize_tensor(tf.constant(array)).numpy()
        assert_same(parse_tensor(serialize_tensor(array)), array)
        assert_same(parse_tensor(tf.make_tensor_proto(array).SerializeToString()), array)


@pytest.mark.parametrize(
    ("dtype", "fields"),
    [
        ("DT_FLOAT", ""),
        ("DT_FLOAT", "float_val: [1, nan]"),
        ("DT_FLOAT", "float_val: [1, 2, 3, 4, 5]"),
        ("DT_DOUBLE", "double_val: [-0.0]"),
        ("DT_HALF", "half_val: [15360, 49152]"),
        ("DT_BFLOAT16", "half_val: [16256, 49152]"),
        ("DT_INT8", "int_val: [-3, 4]"),
        ("DT_UINT16", "int_val: [65535]"),
        ("DT_UINT32", "uint32_val: [4294967295, 1]"),
        ("DT_UINT64", "uint64_val: [18446744073709551615]"),
        ("DT_INT64", "int64_val: [-9223372036854775808, 1]"),
        ("DT_BOOL", "bool_val: [false, true]"),
        ("DT_COMPLEX64", "scomplex_val: [1, 2, 3, 4]"),
        ("DT_COMPLEX128", "dcomplex_val: [1, 2]"),
        ("DT_STRING", ""),
        ("DT_STRING", r"string_val: ['a\000']"),
        ("DT_STRING", r"string_val: ['a', 'b\000']"),
        ("DT_STRING", r"tensor_content: '\001\000\002\001abcd'"),
        ("DT_UINT8", "tensor_content: 'abcd' int_val: 1"),
    ],
)
def test_every_encoding_reads_as_in_tensorflow(dtype, fields):
    data = serialized(dtype, [2, 2], fields)
    array = parse_tensor(data)
    assert_same(array, tf.io.parse_tensor(data, TensorProto.FromString(data).dtype).numpy())
    assert not array.flags.writeable


def test_quantized_types_keep_their_name():
    for fields in ["int_val: [1, 2]", "int_val: 1", "", "tensor_content: 'abc'"]:
        assert dtypes.name(parse_tensor(serialized("DT_QINT8", [3], fields)).dtype) == "qint8"


def test_a_splat_takes_no_memory():
    array = parse_tensor(serialized("DT_FLOAT", [10**4, 10**4], "float_val: 7"))
    assert array.strides == (0, 0)
    assert array[-1, -1] == 7


def test_but_it_must_be_one_that_memory_could_hold():
    with pytest.raises(errors.ResourceExhaustedError, match="out of memory"):
        parse_tensor(serialized("DT_FLOAT", [10**8, 10**8], "float_val: 7"))


def test_bools_are_zero_or_one():
    array = parse_tensor(serialized("DT_BOOL", [2], r"tensor_content: '\000\007'"))
    assert array.view(np.uint8).tolist() == [0, 1]


def test_big_endian_and_strided_arrays_serialize_by_value():
    array = np.arange(6, dtype=">i4").reshape(2, 3).T
    assert_same(parse_tensor(serialize_tensor(array)), array.astype(np.int32))


@pytest.mark.parametrize(
    ("dtype", "shape", "fields", "error"),
    [
        ("DT_FLOAT", [2], "tensor_content: 'abcd'", errors.InvalidArgumentError),
        ("DT_FLOAT", [-1], "", errors.InvalidArgumentError),
        ("DT_FLOAT", [2**40, 2**40], "", errors.InvalidArgumentError),
        ("DT_FLOAT", [0, 2**40, 2**40], "", errors.InvalidArgumentError),
        ("DT_FLOAT", [1] * 100, "", errors.InvalidArgumentError),
        ("DT_FLOAT", [10**11], "float_val: [1, 2]", errors.ResourceExhaustedError),
        ("DT_STRING", [10**11], "tensor_content: 'a'", errors.InvalidArgumentError),
        ("DT_STRING", [1], r"tensor_content: '\005a'", errors.InvalidArgumentError),
        ("DT_INVALID", [], "", errors.InvalidArgumentError),
        ("DT_INT4", [], "", errors.UnimplementedError),
        ("DT_VARIANT", [], "", errors.UnimplementedError),
    ],
)
def test_absurd_tensors_are_refused(dtype, shape, fields, error):
    with pytest.raises(error):
        parse_tensor(serialized(dtype, shape, fields))


def test_garbage_is_an_invalid_argument():
    with pytest.raises(errors.InvalidArgumentError):
        parse_tensor(b"\xff\xff")
