"""Slices of a partitioned variable: their text, their message and their key in a checkpoint."""

from __future__ import annotations

import re
from dataclasses import dataclass

from headrace.errors import InvalidArgumentError
from headrace.formats import schema
from headrace.formats.schema import Message
from headrace.formats.tensor_proto import checked_shape

WHOLE_AXIS = (0, -1)

_EXTENT = r"(?:-|[0-9]{1,18},[0-9]{1,18})"
_SPEC = re.compile(rf"((?:[0-9]{{1,18}} )+)({_EXTENT}(?::{_EXTENT})*)")


@dataclass(frozen=True)
class TensorSlice:
    full_shape: tuple[int, ...]
    extents: tuple[tuple[int, int], ...]
    """A start and a length for each axis, or `WHOLE_AXIS`."""

    def __post_init__(self) -> None:
        fits = len(self.extents) == len(self.full_shape) and all(
            0 <= axis.start <= axis.stop <= size for axis, size in zip(self.ranges, self.full_shape)
        )
        if not fits:
            raise InvalidArgumentError(
                f"the slice {list(self.extents)} does not fit the shape {list(self.full_shape)}"
            )

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> TensorSlice:
        return cls(shape, (WHOLE_AXIS,) * len(shape))

    @classmethod
    def parse(cls, spec: str) -> TensorSlice:
        """`4 2 1,2:-` is rows 1 and 2 of a 4 by 2 tensor."""
        if not (match := _SPEC.fullmatch(spec)):
            raise InvalidArgumentError(f"{spec!r} is not a shape and a slice, like '4 2 1,2:-'")
        pairs = (extent.partition(",") for extent in match[2].split(":"))
        return cls(
            checked_shape([int(size) for size in match[1].split()]),
            tuple(
                (int(start), int(length)) if length else WHOLE_AXIS for start, _, length in pairs
            ),
        )

    @classmethod
    def decode(cls, message: Message, full_shape: tuple[int, ...]) -> TensorSlice:
        extents = (
            (extent.start, extent.length) if extent.HasField("length") else WHOLE_AXIS
            for extent in message.extent
        )
        return cls(full_shape, tuple(extents))

    @property
    def spec(self) -> str:
        """What `parse` takes, or the empty string for the whole."""
        if self == self.whole(self.full_shape):
            return ""
        extents = ("-" if each == WHOLE_AXIS else f"{each[0]},{each[1]}" for each in self.extents)
        return " ".join([*map(str, self.full_shape), ":".join(extents)])

    def encode(self) -> Message:
        extents = [
            {} if (start, length) == WHOLE_AXIS else {"start": start, "length": length}
            for start, length in self.extents
        ]
        return schema.new("Slice", extent=extents)

    @property
    def ranges(self) -> tuple[range, ...]:
        return tuple(
            range(size) if (start, length) == WHOLE_AXIS else range(start, start + length)
            for (start, length), size in zip(self.extents, self.full_shape)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    def overlap(self, other: TensorSlice) -> tuple[slice, ...]:
        """The index, into this slice's values, of the elements that `other` holds too."""
        index = []
        for mine, theirs in zip(self.ranges, other.ranges):
            start = max(mine.start, theirs.start)
            stop = max(start, min(mine.stop, theirs.stop))
            index.append(slice(start - mine.start, stop - mine.start))
        return tuple(index)

    def key(self, name: bytes) -> bytes:
        """Where a checkpoint keeps the values. The encoding sorts as (name, extents) does."""
        escaped = b"".join(_ESCAPES.get(byte, bytes([byte])) for byte in name)
        rank = bytes([1, len(self.extents)]) if self.extents else b"\0"
        numbers = (_ordered_integer(number) for extent in self.extents for number in extent)
        return b"\0" + escaped + b"\0\1" + rank + b"".join(numbers)


_ESCAPES = {0x00: b"\x00\xff", 0xFF: b"\xff\x00"}


def _ordered_integer(number: int) -> bytes:
    """n bytes hold n one bits, then the number in 7n bits. Negative numbers are complemented."""
    if number < 0:
        return bytes(byte ^ 0xFF for byte in _ordered_integer(~number))
    length = number.bit_length() // 7 + 1
    return (((1 << length) - 1) << (7 * length) | number).to_bytes(length, "big")
