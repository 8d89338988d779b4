"""What the lowerings for tf.Example and tf.SequenceExample share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from headrace.dtypes import FLOAT32, INT64, STRING, DType
from headrace.errors import InvalidArgumentError, ResourceExhaustedError
from headrace.graph.model import PartialShape
from headrace.ir import sizes, strings
from headrace.ir.core import SIZE_LIMIT, Value
from headrace.ir.routine import Routine
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import vector
from headrace.ops.parsing import wire
from headrace.ops.words import from_words

LIST_KINDS = {STRING: wire.BYTES_LIST, FLOAT32: wire.FLOAT_LIST, INT64: wire.INT64_LIST}

GivenKeys = Value | Sequence[Value] | Sequence[bytes]
"""As the versions of the ops take them: a vector, a list of scalars, or an attr."""


class Wanted(NamedTuple):
    """The features that an op gives in one form. Only dense ones have shapes."""

    keys: GivenKeys = ()
    types: Sequence[DType] = ()
    shapes: Sequence[PartialShape] = ()
    split_types: Sequence[DType] = ()


def key_vector(b: OpBuilder, keys: GivenKeys, count: int) -> Value:
    if not isinstance(keys, Value):
        if scalars := [require_rank(x, 0, "a key") for x in keys if isinstance(x, Value)]:
            keys = b.stack(scalars)
        else:
            keys = b.constant(vector(keys))
    if keys.size != count:
        raise InvalidArgumentError(f"{keys.size} keys do not match the op's {count} types")
    return b.reshape(keys, [count])


def known_sizes(shape: PartialShape, name: str) -> tuple[int, ...]:
    if shape is None or None in shape:
        raise InvalidArgumentError(f"the shape of feature {name} is not known well enough")
    known = tuple(size or 0 for size in shape)
    if math.prod(max(size, 1) for size in known) >= SIZE_LIMIT:
        raise ResourceExhaustedError(f"out of memory: feature {name} has shape {list(known)}")
    return known


def transposed(rows: Iterable[Sequence[Value]], width: int) -> list[Sequence[Value]]:
    """From the parts of each feature to the op's outputs, each of which has one part of all."""
    return list(zip(*rows)) or [()] * width


def check_records(b: OpBuilder, serialized: Value, names: Value) -> None:
    if serialized.rank > 1:
        shape = list(serialized.shape)
        raise InvalidArgumentError(f"the records must be a scalar or a vector, not {shape}")
    if not sizes.same(names.size, 0):
        have, wanted = (b.const(x.size, INT64) for x in (names, serialized))
        fits = b.equal(have, 0) | b.equal(have, wanted)
        b.check(fits, "there are {} names for {} records", have, wanted)


class Columns:
    """One map of features in all the records. A single record's results have no batch axis."""

    def __init__(self, b: OpBuilder, serialized: Value, *wanted: Wanted) -> None:
        self._b, self.batch_shape, self.batch = b, serialized.shape, serialized.size
        self._records = strings.unpacked(b, serialized)
        self._data = self._records.data
        self._keys = b.concat([key_vector(b, x.keys, len(x.types)) for x in wanted])
        known = self._keys.constant
        self.names = [
            f"number {i}" if known is None else repr(known[i].decode(errors="replace"))
            for i in range(sum(len(x.types) for x in wanted))
        ]

    def read(
        self,
        reader: Routine,
        plan: Sequence[Sequence[int]],
        *operands: Value,
        field: int,
        is_sequence: bool,
        blank_from: int,
        extents: int,
    ) -> None:
        """`extents` is how many the reader gives for each feature."""
        b, records = self._b, self._records
        keys = strings.unpacked(b, self._keys)
        options = map(b.const, (np.int64(field), is_sequence, np.int64(blank_from)))
        where = records.spans, records.data, keys.spans, keys.data
        (found,) = b.routine(wire.locate, *where, *options)
        given = found, records.data, b.const(self.batch, INT64), b.const(plan, INT64), *operands
        shapes = [None, (len(plan), extents)]
        self._words, self._extents = b.routine(reader, *given, shapes=shapes, names=self.names)

    def adopt(self, texts: Value) -> Value:
        """Spans for other strings, whose bytes it puts after those of the records."""
        b, added = self._b, strings.compacted(self._b, texts)
        if sizes.same(added.data.size, 0):
            return added.spans
        spans = added.spans + b.const(self._data.size, INT64)
        self._data = b.concat([self._data, added.data])
        return spans

    def extent(self, feature: int, position: int, hint: Size) -> Size:
        return self._b.as_size(self._extents[feature, position], hint=max(sizes.hint(hint), 2))

    def words(self, start: Size, *shape: Size) -> Value:
        """The reader has put them there, so there is nothing to check."""
        b, count = self._b, sizes.product(shape)
        flat = b.emit("slice", [self._words], starts=(start,), shape=(count,), steps=(1,))
        return b.emit("reshape", [flat], shape=shape)

    def values(self, dtype: DType, start: Size, *shape: Size) -> Value:
        b, words = self._b, self.words(start, *shape)
        if dtype != STRING:
            return from_words(b, words, dtype)
        return strings.packed(b, words, self._data, is_compact=False)

    def sparse(self, feature: int, dtype: DType, rank: int) -> tuple[Value, Value, Value]:
        """`rank` counts the axes after that of the batch."""
        start, count = (self.extent(feature, i, self.batch) for i in range(2))
        shape = [*self.batch_shape, *(self.extent(feature, 2 + i, 4) for i in range(rank))]
        indices = self.words(start + count, count, 1 + rank)
        indices = indices if self.batch_shape else self._b.slice_axis(indices, 1, 1, rank)
        return indices, self.values(dtype, start, count), self._b.from_sizes(shape, INT64)
