"""Tensors from their bytes, raw, serialised or compressed."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError
from headrace.formats import tensor_proto
from headrace.formats.filesystem.streams import WINDOW_BITS, require_inflatable
from headrace.ir.core import SIZE_LIMIT, Value
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.sizes import Shape, Size
from headrace.ir.strings import text_of
from headrace.ops import host_shapes
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import map_elements, scalar
from headrace.ops.maths.casts import bitcast
from headrace.ops.registry import host_kernel, lowering
from headrace.ops.strings.operands import integer, parts

_STEP = 1 << 14  # bytes of compressed data, which become at most a thousand times as many


@routine
def _equal_rows(
    spans: Span[int], data: Span[uint8], out: Vector[uint8], width: Vector[int]
) -> None:
    width.append(spans[0] >> 32 if len(spans) else 0)
    for span in spans:
        if span >> 32 != width[0]:
            raise InvalidArgumentError(f"one string has {width[0]} bytes, and another {span >> 32}")
        out.extend(text_of(span, data))


@routine
def _padded_rows(spans: Span[int], data: Span[uint8], width: int, out: Vector[uint8]) -> None:
    if len(spans) * width >= SIZE_LIMIT:
        raise ResourceExhaustedError(f"out of memory for {len(spans)} rows of {width} bytes")
    for row, span in enumerate(spans):
        out.extend(text_of(span, data)[: min(span >> 32, width)])
        out.resize((row + 1) * width)


def _numbers(
    b: OpBuilder, data: Value, shape: Shape, width: Size, dtype: DType, little_endian: bool
) -> Value:
    length, problem = integer(b, width), f"{{}} bytes are no whole number of {dtypes.name(dtype)}"
    b.check(b.equal(length % dtype.itemsize, 0), problem, length)
    shape, part = (*shape, width // dtype.itemsize), dtypes.real_part(dtype).itemsize
    if dtype.itemsize == 1:
        data = b.shaped(data, shape)
        return b.convert(data, dtype) if dtype == dtypes.BOOL else b.bitcast(data, dtype)
    data = b.shaped(data, (*shape, dtype.itemsize // part, part))
    if not little_endian:  # the parts of a complex number stay in their order
        data = b.reverse(data, [-1])
    return bitcast(b, b.emit("reshape", [data], shape=(*shape, dtype.itemsize)), type=dtype)


@lowering("DecodeRaw")
def decode_raw(b: OpBuilder, x: Value, *, out_type: DType, little_endian: bool) -> Value:
    data, width = b.routine(_equal_rows, *parts(b, x), shapes=[None, ()])
    return _numbers(b, data, x.shape, b.as_size(width), out_type, little_endian)


@lowering("DecodePaddedRaw")
def decode_padded_raw(
    b: OpBuilder, x: Value, fixed_length: Value, *, out_type: DType, little_endian: bool
) -> Value:
    if (width := b.size(require_rank(fixed_length, 0, "fixed_length"))) < 1:
        raise InvalidArgumentError(f"fixed_length must be positive, not {width}")
    (data,) = b.routine(_padded_rows, *parts(b, x), integer(b, width))
    return _numbers(b, data, x.shape, width, out_type, little_endian)


def parse_tensor_of(dtype: DType, serialized: bytes) -> Array:
    tensor = tensor_proto.parse_tensor(serialized)
    if tensor.dtype != dtype:
        types = f"{dtypes.name(tensor.dtype)}, not {dtypes.name(dtype)}"
        raise InvalidArgumentError(f"the serialised tensor is {types}")
    return tensor


@host_kernel("ParseTensor")
def parse_tensor(serialized: Array, *, out_type: DType) -> Array:
    return parse_tensor_of(out_type, scalar(serialized, "serialized"))


@host_kernel(
    "SerializeTensor",
    types={"T": lambda T: T not in (dtypes.VARIANT, dtypes.RESOURCE)},
    shapes=host_shapes.scalar,
)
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


@host_kernel("DecodeCompressed", validate=_check_compression, shapes=host_shapes.like_first)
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
