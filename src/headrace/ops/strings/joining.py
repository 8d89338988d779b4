"""Joining strings: elementwise, along axes, by segment and into n-grams."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError, OutOfRangeError
from headrace.ops.host_arrays import (
    elements,
    flatten_rows,
    require_below,
    require_rank,
    row_lengths,
    scalar,
    splits_of,
    vector,
)
from headrace.ops.registry import host_kernel


@host_kernel("StringJoin")
def string_join(inputs: list[Array], *, separator: bytes) -> Array:
    shapes = {x.shape for x in inputs if x.ndim}
    if len(shapes) > 1:
        raise InvalidArgumentError(f"inputs must be scalars or of one shape, not {sorted(shapes)}")
    if not inputs:
        return dtypes.zeros((), dtypes.STRING)
    shape = shapes.pop() if shapes else ()
    columns = [elements(x) if x.ndim else [x.item()] * math.prod(shape) for x in inputs]
    return vector(map(separator.join, zip(*columns))).reshape(shape)


@host_kernel("ReduceJoin")
def reduce_join(x: Array, indices: Array, *, keep_dims: bool, separator: bytes) -> Array:
    if any(not -x.ndim <= axis < x.ndim for axis in elements(indices)):
        raise OutOfRangeError(f"the axes {elements(indices)} do not suit rank {x.ndim}")
    axes = [axis % x.ndim for axis in elements(indices)]
    if len(set(axes)) < len(axes):
        raise InvalidArgumentError(f"the axes {elements(indices)} hold a duplicate")
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [
        1 if axis in axes else n for axis, n in enumerate(x.shape) if keep_dims or axis in kept
    ]
    # The axis that is listed first is joined first, so it varies fastest.
    rows = x.transpose(kept + axes[::-1]).reshape(
        math.prod(shape), math.prod(x.shape[axis] for axis in axes)
    )
    return vector(map(separator.join, rows.tolist())).reshape(shape)


@host_kernel("UnsortedSegmentJoin")
def unsorted_segment_join(x: Array, ids: Array, segments: Array, *, separator: bytes) -> Array:
    count = scalar(segments, "num_segments")
    if count < 0:
        raise InvalidArgumentError(f"num_segments is {count}, but must not be negative")
    if x.shape[: ids.ndim] != ids.shape:
        raise InvalidArgumentError(f"shape {list(x.shape)} must start with {list(ids.shape)}")
    require_below(count, ids, "segment id")
    inner = x.shape[ids.ndim :]
    columns = x.reshape(ids.size, math.prod(inner))[ids.ravel().argsort(kind="stable")].T.tolist()
    bounds = itertools.pairwise(splits_of(np.bincount(ids.ravel(), minlength=count)).tolist())
    joined = (separator.join(column[start:end]) for start, end in bounds for column in columns)
    return vector(joined).reshape(count, *inner)


@host_kernel("StringNGrams")
def string_ngrams(
    data: Array,
    splits: Array,
    *,
    separator: bytes,
    ngram_widths: Sequence[int],
    left_pad: bytes,
    right_pad: bytes,
    pad_width: int,
    preserve_short_sequences: bool,
) -> tuple[Array, Array]:
    if min(ngram_widths, default=1) < 1:
        raise InvalidArgumentError(f"ngram_widths must be positive, not {list(ngram_widths)}")
    require_rank(1, data=data, data_splits=splits)
    if splits.size:
        row_lengths(splits, data.size)
    if not data.size or not splits.size:
        return vector(()), np.zeros_like(splits)

    def ngrams_of(tokens: list[bytes]) -> list[bytes]:
        ngrams: list[bytes] = []
        for width in ngram_widths:
            pad = width - 1 if pad_width < 0 else min(pad_width, width - 1)
            padded = [left_pad] * pad + tokens + [right_pad] * pad
            if width <= len(padded):
                ngrams += map(separator.join, zip(*(padded[i:] for i in range(width))))
        if preserve_short_sequences and tokens and not ngrams:
            if pad_width < 0:
                raise InvalidArgumentError("a short sequence needs a pad_width of 0 or more")
            return [separator.join([left_pad] * pad_width + tokens + [right_pad] * pad_width)]
        return ngrams

    tokens = elements(data)
    rows = [ngrams_of(tokens[start:end]) for start, end in itertools.pairwise(splits.tolist())]
    ngrams, lengths = flatten_rows(rows, dtypes.STRING)
    return ngrams, splits_of(lengths, splits.dtype)
