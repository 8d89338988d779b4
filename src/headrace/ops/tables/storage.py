"""The kinds of table. Programs look keys up in them, and only the host changes them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT64, STRING, Array, DType
from headrace.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from headrace.graph.model import PartialShape
from headrace.ir import strings
from headrace.ir.core import NotCompilable, Value
from headrace.ir.sizes import Shape
from headrace.ops.builder import OpBuilder
from headrace.ops.tables import building, layout
from headrace.ops.tables.building import Entries, Words
from headrace.ops.words import from_words, to_words
from headrace.state.resources import KnownResource, Variable


class Table(KnownResource, ABC):
    """Those methods that take or give arrays get a builder that runs on the host."""

    @abstractmethod
    def require_dtypes(self, key: DType, value: DType) -> None: ...

    @abstractmethod
    def found_shape(self, keys: Value, default: Value) -> Shape | None:
        """Of what `find` gives, if that can be told."""

    @abstractmethod
    def find(self, b: OpBuilder, keys: Value, default: Value) -> Value: ...

    @abstractmethod
    def size(self, b: OpBuilder) -> Value: ...

    @abstractmethod
    def export(self, b: OpBuilder) -> tuple[Array, Array]: ...

    @abstractmethod
    def load(self, b: OpBuilder, keys: Array, values: Array) -> None:
        """Take these as all of the content."""

    def insert(self, b: OpBuilder, keys: Array, values: Array) -> None:
        raise UnimplementedError("this kind of table cannot be changed")

    def remove(self, b: OpBuilder, keys: Array) -> None:
        raise UnimplementedError("this kind of table cannot be changed")


@dataclass(frozen=True)
class NativeTable(Table):
    """All its state is in variables, so the runtime guards, locks, caches and ships it as those."""

    words: Variable
    """As `layout` describes them."""
    key_dtype: DType
    key_shape: tuple[int, ...]
    value_dtype: DType
    value_shape: tuple[int, ...]

    @property
    def is_anonymous(self) -> bool:
        return self.words.is_anonymous

    @abstractmethod
    def reading(self, b: OpBuilder) -> AbstractContextManager[Value]: ...

    def _empty(self) -> Array:
        return building.empty(self.key_dtype, self.key_shape, self.value_dtype, self.value_shape)

    def require_dtypes(self, key: DType, value: DType) -> None:
        if (key, value) != (self.key_dtype, self.value_dtype):
            have = f"{dtypes.name(self.key_dtype)} to {dtypes.name(self.value_dtype)}"
            got = f"{dtypes.name(key)} to {dtypes.name(value)}"
            raise InvalidArgumentError(f"the table maps {have}, not {got}")

    def _shape_for(self, keys: Array | Value) -> Shape:
        batch_rank = len(keys.shape) - len(self.key_shape)
        if batch_rank < 0 or keys.shape[batch_rank:] != self.key_shape:
            shapes = f"{list(keys.shape)} must end with {list(self.key_shape)}"
            raise InvalidArgumentError(f"the keys' shape {shapes}")
        return (*keys.shape[:batch_rank], *self.value_shape)

    def _entries(self, b: OpBuilder, keys: Array, values: Array) -> Entries:
        self.require_dtypes(keys.dtype, values.dtype)
        if values.shape != (wanted := self._shape_for(keys)):
            shapes = f"{list(wanted)}, not {list(values.shape)}"
            raise InvalidArgumentError(f"the values must have shape {shapes}")
        return Entries(Words.of(b, keys), Words.of(b, values))

    def found_shape(self, keys: Value, default: Value) -> Shape:
        self.require_dtypes(keys.dtype, default.dtype)
        shape = self._shape_for(keys)
        if not any(
            default.rank == len(x) and default.shape == x for x in (self.value_shape, shape)
        ):
            shapes = f"{list(self.value_shape)} or {list(shape)}, not {list(default.shape)}"
            raise InvalidArgumentError(f"the default value must have shape {shapes}")
        return shape

    def _usable_default(self, default: Value) -> Value:
        return default

    def find(self, b: OpBuilder, keys: Value, default: Value) -> Value:
        shape = self.found_shape(keys, default)
        with self.reading(b) as table:
            return self._find_in(b, table, keys, self._usable_default(default), shape)

    def _find_in(
        self, b: OpBuilder, table: Value, keys: Value, default: Value, shape: Shape
    ) -> Value:
        operands = table, *_as_words(b, keys), *_as_words(b, default)
        words, text = b.routine(layout.find, *operands, shapes=[shape, None])
        is_text = self.value_dtype == STRING
        return strings.packed(b, words, text) if is_text else from_words(b, words, self.value_dtype)

    def size(self, b: OpBuilder) -> Value:
        with self.reading(b) as table:
            count = b.emit("slice", [table], starts=(layout.COUNT,), shape=(1,), steps=(1,))
            return b.emit("copy", [b.reshape(count, [])])

    def exported_shapes(self) -> tuple[PartialShape, PartialShape]:
        return (None, *self.key_shape), (None, *self.value_shape)

    def export(self, b: OpBuilder) -> tuple[Array, Array]:
        with self.reading(b) as table:
            keys, values = building.entries_of(b, b.unwrap(table))
            count = b.unwrap(table)[layout.COUNT]
        return (
            keys.to_array(b, self.key_dtype).reshape(count, *self.key_shape),
            values.to_array(b, self.value_dtype).reshape(count, *self.value_shape),
        )


def _as_words(b: OpBuilder, x: Value) -> tuple[Value, Value]:
    if x.dtype != STRING:
        return to_words(b, x), b.constant(building.NO_DATA)
    texts = strings.unpacked(b, x)
    return texts.spans, texts.data


class StaticTable(NativeTable):
    """Filled once. To a program it is a weight."""

    @contextmanager
    def reading(self, b: OpBuilder) -> Iterator[Value]:
        if not b.is_initialized(self.words):
            raise FailedPreconditionError("the table is not initialised")
        yield b.read(self.words)

    def _usable_default(self, default: Value) -> Value:
        """TensorFlow reads no further than the first."""
        return default[(slice(1),) * default.rank] if default.rank else default

    def size(self, b: OpBuilder) -> Value:
        if b.is_initialized(self.words):
            return super().size(b)
        if not b.eager:
            raise NotCompilable("its table is not initialised yet")
        return b.const(0, INT64)

    def load(self, b: OpBuilder, keys: Array, values: Array) -> None:
        entries = self._entries(b, keys, values)
        if not keys.size:
            raise InvalidArgumentError("the keys and values must not be empty")
        is_new = self.words.content is None and self.fill(self.built(b, entries))
        if not is_new and keys.size != self.words.content[layout.COUNT]:  # all that TensorFlow asks
            raise FailedPreconditionError("the table is already initialised with other data")

    def built(self, b: OpBuilder, entries: Entries) -> Array:
        table = building.built(b, self._empty(), entries, will_grow=False)
        if table[layout.COUNT] < entries.keys.words.size:
            keys = entries.keys.to_array(b, self.key_dtype).ravel()
            values = entries.values.to_array(b, self.value_dtype).ravel()
            found = self._find_in(b, b.wrap(table), b.wrap(keys), b.wrap(values), keys.shape)
            kept = b.unwrap(found)
            both_nan = (kept != kept) & (values != values)
            if (clashes := (kept != values) & ~both_nan).any():
                key = keys.item(clashes.argmax())
                raise FailedPreconditionError(f"the key {key!r} has two different values")
        return table

    def fill(self, table: Array) -> bool:
        """False if it is filled already."""
        with self.words.lock:
            if is_new := self.words.content is None:
                self.words.restore(table)
        return is_new


@dataclass(frozen=True)
class MutableTable(NativeTable):
    """It is changed in place, and rebuilt only when it is full."""

    length: Variable
    """Of `words`, for the programs that must outlast its growth."""

    is_mutable = True

    def _start(self) -> None:
        self.words.start_with(table := self._empty())
        self.length.start_with(np.array(len(table)))

    def reading(self, b: OpBuilder) -> AbstractContextManager[Value]:
        if self.length.content is None:
            self._start()
        return b.borrowing(self.words, self.length)

    def _replace(self, table: Array) -> None:
        with self.words.lock:
            self.words.restore(table)
            self.length.assign(np.array(len(table)))

    def load(self, b: OpBuilder, keys: Array, values: Array) -> None:
        entries = self._entries(b, keys, values)
        self._replace(building.built(b, self._empty(), entries, will_grow=False))

    def insert(self, b: OpBuilder, keys: Array, values: Array) -> None:
        entries = self._entries(b, keys, values)
        with self.words.lock:
            if self.length.content is None:
                self._start()
            if building.has_room(table := self.words.content, entries):
                building.update(b, self.words.buffer(), entries)
            else:
                old = building.entries_of(b, table)
                self._replace(building.built(b, table, old, entries, will_grow=True))

    def remove(self, b: OpBuilder, keys: Array) -> None:
        self.require_dtypes(keys.dtype, self.value_dtype)
        self._shape_for(keys)
        with self.words.lock:
            if self.length.content is not None:
                building.update(b, self.words.buffer(), Entries(Words.of(b, keys)), removes=True)
