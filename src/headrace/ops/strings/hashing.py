"""Ops that hash strings."""

from __future__ import annotations

from collections.abc import Sequence

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes, strings
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine, uint8, uint64
from headrace.ir.strings import span_of, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering
from headrace.ops.strings.hash_functions import farm, murmur, sip
from headrace.ops.strings.operands import integer, parts
from headrace.ops.strings.printing import decimal


def bucket_of(hashed: uint64, buckets: int) -> int:
    """For routines. With no buckets, all 64 bits."""
    return int(hashed % uint64(buckets) if buckets else hashed)


@routine
def _farm_hashes(spans: Span[int], data: Span[uint8], buckets: int, out: Vector[int]) -> None:
    for span in spans:
        out.append(bucket_of(farm(text_of(span, data)), buckets))


@routine
def murmur_hashes(spans: Span[int], data: Span[uint8], buckets: int, out: Vector[int]) -> None:
    for span in spans:
        out.append(bucket_of(murmur(text_of(span, data)), buckets))


@routine
def _sip_hashes(
    spans: Span[int], data: Span[uint8], buckets: int, key: Span[int], out: Vector[int]
) -> None:
    for span in spans:
        out.append(bucket_of(sip(text_of(span, data), uint64(key[0]), uint64(key[1])), buckets))


@lowering("StringToHashBucketFast")
def farm_hashes(b: OpBuilder, x: Value, *, num_buckets: int = 0) -> Value:
    return b.routine(_farm_hashes, *parts(b, x), integer(b, num_buckets), shapes=[x.shape])[0]


@lowering("_TensorToHashBucketFast")
def hash_bucket_of_integers(b: OpBuilder, x: Value, *, num_buckets: int) -> Value:
    """What TensorFlow's optimiser makes of AsString and StringToHashBucketFast."""
    return farm_hashes(b, decimal(b, x), num_buckets=num_buckets)


@lowering("StringToHashBucket")
def hash_bucket(b: OpBuilder, x: Value, *, num_buckets: int) -> Value:
    return b.routine(murmur_hashes, *parts(b, x), integer(b, num_buckets), shapes=[x.shape])[0]


def sip_hashes(b: OpBuilder, x: Value, key: Value, buckets: int = 0) -> Value:
    return b.routine(_sip_hashes, *parts(b, x), integer(b, buckets), key, shapes=[x.shape])[0]


def _check_key(*, key: Sequence[int]) -> None:
    if len(key) != 2:
        raise InvalidArgumentError(f"the key must have 2 elements, not {len(key)}")


@lowering("StringToHashBucketStrong", validate=_check_key)
def hash_bucket_strong(b: OpBuilder, x: Value, *, num_buckets: int, key: Sequence[int]) -> Value:
    return sip_hashes(b, x, b.const(key, dtypes.INT64), num_buckets)


def _bytes_of(b: OpBuilder, x: Value) -> Value:
    """Of each number, along a new last axis."""
    if dtypes.is_complex(x.dtype):
        return b.concat([_bytes_of(b, b.real(x)), _bytes_of(b, b.imag(x))], -1)
    if x.dtype == dtypes.BOOL:
        x = b.convert(x, dtypes.UINT8)
    kind = {1: dtypes.UINT8, 2: dtypes.UINT16, 4: dtypes.UINT32, 8: dtypes.UINT64}[x.dtype.itemsize]
    shifts = b.const(range(0, 8 * kind.itemsize, 8), kind)
    return b.convert(b.expand_dims(b.bitcast(x, kind), -1) >> shifts, dtypes.UINT8)


def rows_as_strings(b: OpBuilder, x: Value) -> Value:
    """A string for each row of numbers, of the bytes that it is stored in."""
    data = _bytes_of(b, x)
    width = integer(b, sizes.product(data.shape[1:]))
    spans = b.iota(x.shape[0], dtypes.INT64) * width + width * span_of(0, 1)
    return strings.packed(b, spans, b.reshape(data, [data.size]))


@lowering("Fingerprint")
def fingerprint(b: OpBuilder, data: Value, method: Value) -> Value:
    require_rank(0, method=method)
    b.check(b.equal(method, b"farmhash64"), "the only method is farmhash64")
    if not data.rank:
        raise InvalidArgumentError("the data must have at least one axis")
    if data.dtype != dtypes.STRING:
        return _bytes_of(b, farm_hashes(b, rows_as_strings(b, data)))
    each = farm_hashes(b, data)
    if sizes.product(data.shape[1:]) == 1:
        return _bytes_of(b, b.reshape(each, data.shape[:1]))
    return _bytes_of(b, farm_hashes(b, rows_as_strings(b, each)))
