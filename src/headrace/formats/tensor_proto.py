"""Arrays and shapes, to and from their messages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import (
    DataLossError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnimplementedError,
)
from headrace.formats import schema
from headrace.formats.encoding import Buffer, read_varints, varint
from headrace.formats.messages import parse_binary
from headrace.formats.schema import Message
from headrace.graph.model import PartialShape
from headrace.memory import with_room

MAX_RANK = 64
"""NumPy's limit."""

MAX_PADDED_BYTES = 1 << 31
"""A few values may stand for a whole tensor. Unless they are all equal, it takes real memory."""

_MAX_ELEMENTS = 1 << 58  # times the widest element, it still fits a signed 64-bit size

# Where a dtype's values are listed, and as what type. The other integers share `int_val`.
_TYPED_FIELDS: dict[str, tuple[str, DType]] = {
    "float32": ("float_val", dtypes.FLOAT32),
    "float64": ("double_val", dtypes.FLOAT64),
    "float16": ("half_val", dtypes.INT32),
    "bfloat16": ("half_val", dtypes.INT32),
    "complex64": ("scomplex_val", dtypes.FLOAT32),
    "complex128": ("dcomplex_val", dtypes.FLOAT64),
    "int64": ("int64_val", dtypes.INT64),
    "uint32": ("uint32_val", dtypes.UINT32),
    "uint64": ("uint64_val", dtypes.UINT64),
    "bool": ("bool_val", dtypes.BOOL),
    "string": ("string_val", dtypes.STRING),
}


def parse_tensor(data: bytes) -> Array:
    """A read-only array, as TensorFlow's `ParseTensor` reads it."""
    try:
        return with_room(decode_tensor(parse_binary("Tensor", data, "the tensor")))
    except DataLossError:
        raise InvalidArgumentError("the bytes are not a serialized TensorProto") from None


def serialize_tensor(array: Array) -> bytes:
    """The same bytes as TensorFlow's `SerializeTensor` gives."""
    return bytes(encode_tensor(array).SerializeToString())


def serialize_as_content(array: Array) -> bytes:
    """As `SerializeSparse` writes its parts: strings too go in `tensor_content`."""
    tensor = encode_tensor(array)
    if texts := tensor.string_val[:]:
        tensor.tensor_content = b"".join([*(varint(len(text)) for text in texts), *texts])
        tensor.ClearField("string_val")
    return bytes(tensor.SerializeToString())


def encode_tensor(array: Array) -> Message:
    tensor = schema.new(
        "Tensor", dtype=dtypes.to_number(array.dtype), tensor_shape=encode_shape(array.shape)
    )
    if array.dtype == dtypes.STRING:
        tensor.string_val.extend(array.ravel().tolist())
    else:
        tensor.tensor_content = raw_bytes(array).tobytes()
    return tensor


def encode_compact_tensor(array: Array) -> Message:
    """A tensor whose elements are all the same lists one of them."""
    if not array.size or (any(array.strides) and not _is_uniform(array)):
        return encode_tensor(array)
    tensor = schema.new(
        "Tensor", dtype=dtypes.to_number(array.dtype), tensor_shape=encode_shape(array.shape)
    )
    list_values(tensor, np.array(array.flat[:1], array.dtype))
    return tensor


def list_values(tensor: Message, array: Array) -> None:
    """Adds the elements to the typed field for their dtype."""
    field, listed_dtype = _TYPED_FIELDS.get(dtypes.name(array.dtype), ("int_val", dtypes.INT32))
    if listed_dtype.kind == "f":  # a packed list of floats is their bytes
        tag = tensor.DESCRIPTOR.fields_by_name[field].number << 3 | 2
        tensor.MergeFromString(b"".join([varint(tag), varint(array.nbytes), raw_bytes(array).data]))
    else:
        values = array.view(np.uint16) if dtypes.is_half(array.dtype) else array
        getattr(tensor, field).extend(values.ravel().tolist())


def _is_uniform(array: Array) -> bool:
    if array.dtype == dtypes.STRING:
        return len(set(array.flat)) == 1
    rows = raw_bytes(array).reshape(array.size, -1)
    return bool((rows[-1] == rows[0]).all() and (rows == rows[0]).all())


def decode_tensor(tensor: Message) -> Array:
    """A read-only array. One value that stands for many becomes a view with zero strides."""
    dtype = decode_array_dtype(tensor.dtype)
    shape = decode_full_shape(tensor.tensor_shape)
    if math.prod(shape) == 0:
        return read_only(np.empty(shape, dtype))
    if content := tensor.tensor_content:
        if dtype != dtypes.STRING:
            return array_from_bytes(content, dtype, shape)
        try:
            lengths, start = read_varints(content, 0, math.prod(shape))
        except DataLossError:
            raise InvalidArgumentError("a string tensor has too few lengths") from None
        return split_strings(content[start:], lengths, shape)
    return _repeat_last(listed_values(tensor, dtype), shape)


def listed_values(tensor: Message, dtype: DType) -> Array:
    """The values in the typed field for `dtype`, however many there are."""
    field, listed_dtype = _TYPED_FIELDS.get(dtypes.name(dtype), ("int_val", dtypes.INT32))
    values = np.array(getattr(tensor, field), listed_dtype)
    if dtypes.is_half(dtype):
        return values.astype(np.uint16).view(dtype)
    if dtypes.is_complex(dtype):
        return values[: len(values) // 2 * 2].view(dtype)
    return values.astype(dtype, copy=False).view(dtype)


def _repeat_last(values: Array, shape: tuple[int, ...]) -> Array:
    size = math.prod(shape)
    if not len(values):
        values = dtypes.zeros((1,), values.dtype)
    if len(values) >= size:
        return read_only(values[:size].reshape(shape))
    if len(values) == 1:
        return np.broadcast_to(values.reshape(()), shape)
    if size * values.itemsize > MAX_PADDED_BYTES:
        raise ResourceExhaustedError(
            f"a tensor of shape {list(shape)} lists only {len(values)} values, and padding it "
            f"would take more than {MAX_PADDED_BYTES >> 30} GiB"
        )
    padded = np.empty(size, values.dtype)
    padded[: len(values)] = values
    padded[len(values) :] = values[-1:]
    return read_only(padded.reshape(shape))


def array_from_bytes(content: Buffer, dtype: DType, shape: tuple[int, ...]) -> Array:
    """A read-only view of `content`."""
    expected = math.prod(shape) * dtype.itemsize
    if len(content) != expected:
        raise InvalidArgumentError(
            f"a {dtypes.name(dtype)} tensor of shape {list(shape)} needs {expected} bytes, "
            f"but has {len(content)}"
        )
    raw = np.frombuffer(content, np.uint8)
    if dtype == dtypes.BOOL and raw.max(initial=0) > 1:
        raw = raw != 0  # generated code relies on a bool being 0 or 1
    return read_only(raw.view(dtype).reshape(shape))


def split_strings(content: bytes, lengths: Sequence[int], shape: tuple[int, ...]) -> Array:
    if sum(lengths) != len(content):
        raise InvalidArgumentError(
            f"a string tensor declares {sum(lengths)} bytes, but has {len(content)}"
        )
    strings = [content[end - length : end] for length, end in zip(lengths, accumulate(lengths))]
    return read_only(np.array(strings, dtypes.STRING).reshape(shape))


def raw_bytes(array: Array) -> Array:
    """The elements as little-endian bytes in row-major order, without a copy where possible."""
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def decode_dtype(number: int) -> DType:
    try:
        if 0 < number < 200:
            return dtypes.from_number(number)
    except UnimplementedError:
        raise UnimplementedError(
            f"data type {schema.data_type_label(number)} is not supported"
        ) from None
    raise InvalidArgumentError(f"{schema.data_type_label(number)} is not a data type")


def decode_stored_dtype(number: int) -> DType:
    """Of a value that is only passed along, so that its type need not be supported."""
    return decode_dtype(number) if (found := dtypes.opaque(number)) is None else found


def decode_array_dtype(number: int) -> DType:
    dtype = decode_dtype(number)
    if dtype in (dtypes.RESOURCE, dtypes.VARIANT):
        raise UnimplementedError(f"stored tensors of type {dtypes.name(dtype)} are not supported")
    return dtype


def encode_shape(shape: PartialShape) -> Message:
    if shape is None:
        return schema.new("Shape", unknown_rank=True)
    return schema.new("Shape", dim=[{"size": -1 if size is None else size} for size in shape])


def decode_shape(shape: Message) -> PartialShape:
    if shape.unknown_rank:
        return None
    return tuple([None if dim.size < 0 else dim.size for dim in shape.dim])


def decode_full_shape(shape: Message) -> tuple[int, ...]:
    """The shape of stored values, which NumPy must be able to represent."""
    if shape.unknown_rank:
        raise InvalidArgumentError("a stored tensor has an unknown rank")
    return checked_shape([dim.size for dim in shape.dim])


def checked_shape(sizes: Sequence[int]) -> tuple[int, ...]:
    if len(sizes) > MAX_RANK:
        raise InvalidArgumentError(f"a tensor has rank {len(sizes)}, but the limit is {MAX_RANK}")
    if min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) > _MAX_ELEMENTS:
        raise InvalidArgumentError(f"a stored tensor has the impossible shape {list(sizes)}")
    return tuple(sizes)
