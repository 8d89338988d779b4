"""Tensors from their bytes, raw, serialised or compressed."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import DataLossError, InvalidArgumentError
from headrace.formats import tensor_proto
from headrace.formats.streams import WINDOW_BITS, require_inflatable
from headrace.ops.host_arrays import elements, map_elements, scalar
from headrace.ops.registry import host_kernel

_STEP = 1 << 14  # bytes of compressed data, which become at most a thousand times as many


def _numbers(
    texts: list[bytes], length: int, shape: tuple[int, ...], dtype: DType, little_endian: bool
) -> Array:
    if length % dtype.itemsize:
        raise InvalidArgumentError(f"{length} bytes are no whole number of {dtypes.name(dtype)}")
    data = np.frombuffer(bytearray().join(texts), np.uint8)
    if not little_endian:  # the parts of a complex number stay in their order
        data = data.reshape(-1, dtypes.real_part(dtype).itemsize)[:, ::-1].ravel()
    numbers = data != 0 if dtype == dtypes.BOOL else data.view(dtype)
    return numbers.reshape(*shape, length // dtype.itemsize)


@host_kernel("DecodeRaw")
def decode_raw(x: Array, *, out_type: DType, little_endian: bool) -> Array:
    texts = elements(x)
    if len(lengths := set(map(len, texts))) > 1:
        raise InvalidArgumentError(f"the strings have {min(lengths)} to {max(lengths)} bytes")
    return _numbers(texts, max(lengths, default=0), x.shape, out_type, little_endian)


@host_kernel("DecodePaddedRaw")
def decode_padded_raw(
    x: Array, fixed_length: Array, *, out_type: DType, little_endian: bool
) -> Array:
    if (length := scalar(fixed_length, "fixed_length")) < 1:
        raise InvalidArgumentError(f"fixed_length must be positive, not {length}")
    texts = [text[:length].ljust(length, b"\0") for text in elements(x)]
    return _numbers(texts, length, x.shape, out_type, little_endian)


def parse_tensor_of(dtype: DType, serialized: bytes) -> Array:
    tensor = tensor_proto.parse_tensor(serialized)
    if tensor.dtype != dtype:
        types = f"{dtypes.name(tensor.dtype)}, not {dtypes.name(dtype)}"
        raise InvalidArgumentError(f"the serialised tensor is {types}")
    return tensor


@host_kernel("ParseTensor")
def parse_tensor(serialized: Array, *, out_type: DType) -> Array:
    return parse_tensor_of(out_type, scalar(serialized, "serialized"))


@host_kernel("SerializeTensor", types={"T": lambda T: T not in (dtypes.VARIANT, dtypes.RESOURCE)})
def serialize_tensor(tensor: Array) -> bytes:
    return tensor_proto.serialize_tensor(tensor)


def _check_compression(*, compression_type: str) -> None:
    if compression_type and compression_type not in WINDOW_BITS:
        raise InvalidArgumentError(f"the compression is '', ZLIB or GZIP, not {compression_type!r}")


def _inflated_pieces(data: bytes, compression: str) -> Iterator[bytes]:
    """As in TensorFlow, a stream that is cut short gives what it has, and gzip may have several."""
    stream = zlib.decompressobj(WINDOW_BITS[compression])
    for start in range(0, len(data), _STEP):
        rest = data[start : start + _STEP]
        while rest:
            if stream.eof:
                if compression != "GZIP":
                    return
                stream = zlib.decompressobj(WINDOW_BITS[compression])
            yield stream.decompress(rest)
            rest = stream.unused_data


@host_kernel("DecodeCompressed", validate=_check_compression)
def decode_compressed(x: Array, *, compression_type: str) -> Array:
    total = 0

    def inflate(data: bytes) -> bytes:
        nonlocal total
        pieces = []
        for piece in _inflated_pieces(data, compression_type):
            require_inflatable(total := total + len(piece), "the data")
            pieces.append(piece)
        return b"".join(pieces)

    try:
        return map_elements(inflate, x) if compression_type else x
    except zlib.error as error:
        raise DataLossError(f"the data is not valid {compression_type}: {error}") from None
