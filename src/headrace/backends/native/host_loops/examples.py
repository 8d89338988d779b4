"""Reads tf.Example records that are in the form that protobuf writes. Any other is refused.

A span is the first and the last address of a serialised Feature, or zeros if a record lacks it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.backends.native.host_loops import FEATURE_TAGS
from headrace.backends.native.llvm.assembler import Number, Reg
from headrace.backends.native.llvm.python import Builtin, Cell, repeat
from headrace.dtypes import FLOAT32, INT64, STRING, DType

_FIRST_FIELD, _SECOND_FIELD = 0x0A, 0x12


class _Message:
    """Reads forwards, and never beyond its end."""

    def __init__(self, f: Builtin, start: Reg, end: Reg) -> None:
        self._f, self._position, self.start, self.end = f, Cell(f, start), start, end

    @property
    def data(self) -> Reg:
        return self._f.cast("inttoptr", self.start, "ptr")

    @property
    def length(self) -> Reg:
        return self.end - self.start

    def has_more(self) -> Reg:
        return self._position.get() < self.end

    def byte(self) -> Reg:
        f, position = self._f, self._position.get()
        f.require(position < self.end)
        self._position.set(position + 1)
        return f.cast("zext", f.load(f.cast("inttoptr", position, "ptr"), "i8"), "i64")

    def varint(self) -> Reg:
        f, first = self._f, self.byte()
        latest, number, shift = Cell(f, first), Cell(f, first & 0x7F), Cell(f, 7)
        with repeat(f, lambda: latest.get() > 0x7F):
            f.require(shift.get() < 64)
            latest.set(self.byte())
            number.set(number.get() | (latest.get() & 0x7F) << shift.get())
            shift.set(shift.get() + 7)
        return number.get()

    def field(self, tag: Number, *, is_last: bool = False) -> _Message:
        f = self._f
        f.require(f.compare("eq", self.byte(), tag))
        length, start = self.varint(), self._position.get()
        f.require(f.compare("eq" if is_last else "le", length, self.end - start, signed=False))
        self._position.set(start + length)
        return _Message(f, start, start + length)

    @contextmanager
    def each_field(self) -> Iterator[_Message]:
        with repeat(self._f, self.has_more):
            yield self.field(_FIRST_FIELD)


def locate(f: Builtin) -> int:
    """Takes the records, a dict that numbers the keys, and zeroed spans by key and record."""
    records, spans, record_count = f.elements(0), f.elements(2), f.size(0)
    with f.loop(0, record_count) as record:
        data, length = f.content(f.get(records, "ptr", record.index))
        start = f.cast("ptrtoint", data, "i64")
        example = _Message(f, start, start + length)
        with example.each_field() as features, features.each_field() as entry:
            name, feature = entry.field(_FIRST_FIELD), entry.field(_SECOND_FIELD, is_last=True)
            key = f.new("PyBytes_FromStringAndSize", name.data, name.length)
            hidden = Cell(f, 0)
            with f.number_in(f.argument(1), key) as number:
                position = 2 * (number * record_count + record.index)
                hidden.set(f.get(spans, "i64", position))
                f.put(spans, position, feature.start)
                f.put(spans, position + 1, feature.end)
            f.release(key)
            f.require((feature.length > 0) | f.compare("eq", hidden.get(), 0))
    return 0


def _feature(f: Builtin, key: Reg, record: Reg) -> _Message:
    position = 2 * (key * f.size(0, 1) + record)
    return _Message(f, *(f.get(f.elements(0), "i64", position + i) for i in (0, 1)))


@contextmanager
def _each_run(f: Builtin, items: _Message, tag: Reg, dtype: DType) -> Iterator[_Message]:
    """Each string, or each run of packed numbers, if the list is of this dtype."""
    with f.when(f.compare("eq", tag, FEATURE_TAGS[dtype])), items.each_field() as run:
        yield run


def count(f: Builtin) -> int:
    """Takes the spans, each key's tag, and two results: each feature's count or -1, and for each
    key the total, the least and the most.
    """
    (tags, _), counts, summaries = f.content(f.argument(1)), f.elements(2), f.elements(3)
    with f.loop(0, f.size(0)) as key:
        tag = f.cast("zext", f.get(tags, "i8", key.index), "i64")
        total, least, most = Cell(f, 0), Cell(f, 1 << 62), Cell(f, 0)
        with f.loop(0, f.size(0, 1)) as record:
            feature, found = _feature(f, key.index, record.index), Cell(f, -1)
            with f.when(feature.has_more()):
                items = feature.field(tag, is_last=True)
                found.set(0)
                with _each_run(f, items, tag, STRING):
                    found.set(found.get() + 1)
                with _each_run(f, items, tag, FLOAT32) as run:
                    f.require(f.compare("eq", run.length & 3, 0))
                    found.set(found.get() + (run.length >> 2))
                with _each_run(f, items, tag, INT64) as run, repeat(f, run.has_more):
                    run.varint()
                    found.set(found.get() + 1)
                total.set(total.get() + found.get())
            f.put(counts, key.index * f.size(0, 1) + record.index, found.get())
            least.set(f.intrinsic("smin", least.get(), found.get()))
            most.set(f.intrinsic("smax", most.get(), found.get()))
        for position, cell in enumerate([total, least, most]):
            f.put(summaries, 3 * key.index + position, cell.get())
    return 0


def read(f: Builtin) -> int:
    """Takes the spans, a key's number, its tag, and a result of the size that `count` gave."""
    key, tag, out, done = f.integer(1), f.integer(2), f.elements(3), Cell(f, 0)

    def append(value: Reg) -> None:
        f.put(out, done.get(), value)
        done.set(done.get() + 1)

    with f.loop(0, f.size(0, 1)) as record:
        feature = _feature(f, key, record.index)
        with f.when(feature.has_more()):
            items = feature.field(tag)
            with _each_run(f, items, tag, STRING) as run:
                none = f.get(out, "ptr", done.get())
                append(f.new("PyBytes_FromStringAndSize", run.data, run.length))
                f.release(none)
            with _each_run(f, items, tag, FLOAT32) as run, f.loop(0, run.length >> 2) as each:
                append(f.get(run.data, "i32", each.index))
            with _each_run(f, items, tag, INT64) as run, repeat(f, run.has_more):
                append(run.varint())
    return 0
