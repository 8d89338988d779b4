"""String tensors in the IR: offsets and lengths into one vector of bytes.

Each element is a *span*, an int64 with the offset in its low half and the length in its high half.
So gathering, slicing and reshaping strings are the same primitives on the spans, and move no bytes.
Back ends never see a string.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from headrace import dtypes
from headrace.errors import ResourceExhaustedError
from headrace.ir import primitives, spans
from headrace.ir.core import SIZE_LIMIT, NotCompilable, Value
from headrace.ir.routine import Span, Vector, int8, routine, uint8
from headrace.ir.simplify import splat

if TYPE_CHECKING:
    from headrace.ir.builder import Builder

_JOINING = frozenset({"concat", "pad", "select", "dynamic_update_slice", "scatter"})


class Strings(Value):
    """`is_compact` says that `data` holds little else, so that it is cheap to pass on."""

    __slots__ = ("data", "is_compact", "spans")

    def __init__(self, spans: Value, data: Value, *, is_compact: bool = True) -> None:
        super().__init__(spans.builder, dtypes.STRING, spans.shape, max(spans.depth, data.depth))
        self.spans, self.data, self.is_compact = spans, data, is_compact

    @property
    def op(self) -> str:
        return "strings"

    @property
    def lengths(self) -> Value:
        return self.spans >> 32


def span_of(start: int, end: int) -> int:
    """For routines, as are the next three."""
    return start + ((end - start) << 32)


def span_since(start: int, text: Vector[uint8]) -> int:
    """Of the bytes that were appended last."""
    if len(text) >= SIZE_LIMIT:
        raise ResourceExhaustedError(f"a tensor's strings are over the limit of {SIZE_LIMIT} bytes")
    return span_of(start, len(text))


def start_of(span: int) -> int:
    return span & 0xFFFFFFFF


def text_of(span: int, data: Span[uint8]) -> Span[uint8]:
    return data[start_of(span) : start_of(span) + (span >> 32)]


def unpacked(b: Builder, x: Value) -> Strings:
    """Any value of strings. A constant is an array of `bytes` until it is needed in this form."""
    if isinstance(x, Strings):
        return x
    if x.constant is None:  # only its shape is known
        raise NotCompilable("it works on strings")
    if (found := b.encoded.get(x)) is None:
        found = b.encoded[x] = spans.encode(x.constant)
    return Strings(*map(b.constant, found))


def packed(b: Builder, found: Value, data: Value, *, is_compact: bool = True) -> Value:
    """The strings that spans select from bytes: a constant, if both are."""
    if found.constant is not None and data.constant is not None:
        return b.constant(spans.decode(found.constant, data.constant))
    return Strings(found, data, is_compact=is_compact)


@routine
def copy_texts(given: Span[int], data: Span[uint8], out: Vector[int], text: Vector[uint8]) -> None:
    for span in given:
        start = len(text)
        text.extend(text_of(span, data))
        out.append(span_since(start, text))


def compacted(b: Builder, x: Value) -> Strings:
    strings = unpacked(b, x)
    if strings.is_compact:
        return strings
    found = b.routine(copy_texts, strings.spans, strings.data, shapes=[x.shape, None])
    return Strings(*found)


def flattened(b: Builder, values: Iterable[Value]) -> list[Value]:
    """With two numeric values for each one of strings, as loops, branches and callers take them."""
    flat: list[Value] = []
    for x in values:
        strings = compacted(b, x) if x.dtype == dtypes.STRING else None
        flat += [x] if strings is None else [strings.spans, strings.data]
    return flat


def unflattened(like: Iterable[Value], flat: Iterable[Value]) -> list[Value]:
    rest = iter(flat)
    return [
        Strings(next(rest), next(rest)) if x.dtype == dtypes.STRING else next(rest) for x in like
    ]


def emit(b: Builder, op: str, operands: Sequence[Value], attrs: dict[str, Any]) -> Value:
    """A primitive, some of whose operands are strings."""
    if op in primitives.VIEWS or op in ("gather", "copy"):
        x = unpacked(b, operands[0])
        keeps_all = x.is_compact and op not in ("slice", "dynamic_slice", "gather")
        return Strings(b.emit(op, [x.spans, *operands[1:]], **attrs), x.data, is_compact=keeps_all)
    if op in _JOINING and attrs.get("kind", "set") == "set":
        numbers, data, is_compact = _in_one_buffer(b, operands)
        return Strings(b.emit(op, numbers, **attrs), data, is_compact=is_compact and op != "select")
    if op not in primitives.COMPARISONS and op != "add":
        raise NotCompilable(f"the primitive {op} does not take strings")
    x, y = (unpacked(b, each) for each in operands)
    if op == "add":
        parts = b.routine(_join_pairs, x.spans, x.data, y.spans, y.data, shapes=[x.shape, None])
        return Strings(*parts)
    if 0 in (splat(x.spans), splat(y.spans)):  # beside the empty string, only lengths count
        return b.elementwise(op, x.lengths, y.lengths)
    (order,) = b.routine(_compare_pairs, x.spans, x.data, y.spans, y.data, shapes=[x.shape])
    return b.elementwise(op, order, 0)


def _in_one_buffer(b: Builder, operands: Sequence[Value]) -> tuple[list[Value], Value, bool]:
    """The operands with spans for strings. The first one's bytes come first, to be appended to."""
    given = {x: unpacked(b, x) for x in operands if x.dtype == dtypes.STRING}
    filled = [x for x in given.values() if splat(x.spans) != 0] or [*given.values()][:1]
    if len({x.data for x in filled}) == 1:
        numbers = [given[x].spans if x in given else x for x in operands]
        return numbers, filled[0].data, all(x.is_compact for x in filled)
    given = {x: compacted(b, strings) for x, strings in given.items()}
    starts, end = {}, b.const(0, dtypes.INT64)
    for data in dict.fromkeys(x.data for x in given.values()):
        starts[data], end = end, end + data.size
    numbers = [given[x].spans + starts[given[x].data] if x in given else x for x in operands]
    return numbers, b.emit("concat", list(starts), axis=0), True


@routine
def _join_pairs(
    left: Span[int],
    left_data: Span[uint8],
    right: Span[int],
    right_data: Span[uint8],
    out: Vector[int],
    text: Vector[uint8],
) -> None:
    for i in range(len(left)):
        start = len(text)
        text.extend(text_of(left[i], left_data))
        text.extend(text_of(right[i], right_data))
        out.append(span_since(start, text))


def compare(a: Span[uint8], b: Span[uint8]) -> int:
    """For routines: -1, 0 or 1, by the order of the bytes."""
    for i in range(min(len(a), len(b))):
        if a[i] != b[i]:
            return -1 if a[i] < b[i] else 1
    return min(max(len(a) - len(b), -1), 1)


@routine
def _compare_pairs(
    left: Span[int],
    left_data: Span[uint8],
    right: Span[int],
    right_data: Span[uint8],
    out: Vector[int8],
) -> None:
    for i in range(len(left)):
        out.append(compare(text_of(left[i], left_data), text_of(right[i], right_data)))
