"""Ops that hash strings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ops.host_arrays import elements, scalar
from headrace.ops.registry import host_kernel
from headrace.ops.strings.hashes import fingerprints, keyed_hashes, murmur_hashes


def buckets_of(hashes: Array, count: int) -> Array:
    return (hashes % np.uint64(count)).view(dtypes.INT64)


@host_kernel("StringToHashBucketFast")
def hash_bucket_fast(x: Array, *, num_buckets: int) -> Array:
    return buckets_of(fingerprints(elements(x)), num_buckets).reshape(x.shape)


@host_kernel("_TensorToHashBucketFast")
def hash_bucket_of_integers(x: Array, *, num_buckets: int) -> Array:
    """What TensorFlow's optimiser makes of AsString and StringToHashBucketFast."""
    return buckets_of(fingerprints([b"%d" % n for n in elements(x)]), num_buckets).reshape(x.shape)


@host_kernel("StringToHashBucket")
def hash_bucket(x: Array, *, num_buckets: int) -> Array:
    return buckets_of(murmur_hashes(elements(x)), num_buckets).reshape(x.shape)


def _check_key(*, key: Sequence[int]) -> None:
    if len(key) != 2:
        raise InvalidArgumentError(f"the key must have 2 elements, not {len(key)}")


@host_kernel("StringToHashBucketStrong", validate=_check_key)
def hash_bucket_strong(x: Array, *, num_buckets: int, key: Sequence[int]) -> Array:
    return buckets_of(keyed_hashes(elements(x), key), num_buckets).reshape(x.shape)


@host_kernel("Fingerprint")
def fingerprint(data: Array, method: Array) -> Array:
    if (name := scalar(method, "method")) != b"farmhash64":
        raise InvalidArgumentError(f"the only method is farmhash64, not {name!r}")
    if not data.ndim:
        raise InvalidArgumentError("the data must have at least one axis")
    is_text = data.dtype == dtypes.STRING
    if is_text:
        data = fingerprints(elements(data)).reshape(data.shape)
    if not (is_text and data.size == len(data)):
        data = fingerprints([row.tobytes() for row in data])
    return data.reshape(-1).view(dtypes.UINT8).reshape(-1, 8)
