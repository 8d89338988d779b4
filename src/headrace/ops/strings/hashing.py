"""Ops that hash strings."""

from __future__ import annotations

from collections.abc import Sequence

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ops.host_arrays import map_elements, scalar, vector
from headrace.ops.registry import host_kernel
from headrace.ops.routines import Routines
from headrace.ops.strings.hashes import hashes


@host_kernel("StringToHashBucketFast")
def hash_bucket_fast(x: Array, *, num_buckets: int, routines: Routines | None) -> Array:
    return hashes("farm", x, routines, num_buckets)


@host_kernel("_TensorToHashBucketFast")
def hash_bucket_of_integers(x: Array, *, num_buckets: int, routines: Routines | None) -> Array:
    """What TensorFlow's optimiser makes of AsString and StringToHashBucketFast."""
    return hashes("farm", map_elements(b"%d".__mod__, x), routines, num_buckets)


@host_kernel("StringToHashBucket")
def hash_bucket(x: Array, *, num_buckets: int, routines: Routines | None) -> Array:
    return hashes("murmur", x, routines, num_buckets)


def _check_key(*, key: Sequence[int]) -> None:
    if len(key) != 2:
        raise InvalidArgumentError(f"the key must have 2 elements, not {len(key)}")


@host_kernel("StringToHashBucketStrong", validate=_check_key)
def hash_bucket_strong(
    x: Array, *, num_buckets: int, key: Sequence[int], routines: Routines | None
) -> Array:
    return hashes("sip", x, routines, num_buckets, key)


@host_kernel("Fingerprint")
def fingerprint(data: Array, method: Array, *, routines: Routines | None) -> Array:
    if (name := scalar(method, "method")) != b"farmhash64":
        raise InvalidArgumentError(f"the only method is farmhash64, not {name!r}")
    if not data.ndim:
        raise InvalidArgumentError("the data must have at least one axis")
    is_text = data.dtype == dtypes.STRING
    if is_text:
        data = hashes("farm", data, routines)
    if not (is_text and data.size == len(data)):
        data = hashes("farm", vector(row.tobytes() for row in data), routines)
    return data.reshape(-1).view(dtypes.UINT8).reshape(-1, 8)
