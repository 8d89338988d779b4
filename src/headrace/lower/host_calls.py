"""Calls from a program to the host, for the nodes that cannot be compiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headrace import dtypes
from headrace.ir import strings
from headrace.ir.builder import Builder
from headrace.ir.core import HostFunction, Value
from headrace.ir.sizes import Size
from headrace.lower.executable import HostCall, Kind, Output, Source
from headrace.ops.host_arrays import frozen
from headrace.ops.schedule import OutputType, Step


@dataclass(frozen=True)
class HostValue:
    """A Python object, such as a table, or a tensor of unknown rank. It stays in a slot."""

    slot: int
    may_be_tensor: bool = False
    """Whether a later program, which sees it, might compile the nodes that take it."""


def source_of(b: Builder, item: Any, arrays: list[Value]) -> Source:
    """Appends to `arrays` what the program has to give for it."""
    if isinstance(item, HostValue):
        return Source(Kind.SLOT, item.slot)
    if not isinstance(item, Value):
        return Source(Kind.FIXED, item)
    if item.constant is not None:
        return Source(Kind.FIXED, frozen(item.constant))
    return array_source(b, item, arrays)


def array_source(b: Builder, value: Value, arrays: list[Value]) -> Source:
    source = Source(Kind.STRINGS if value.dtype == dtypes.STRING else Kind.ARRAY, len(arrays))
    arrays += strings.flattened(b, [value])
    return source


class HostCalls:
    def __init__(self, b: Builder, slots: int) -> None:
        self._b, self.slots = b, slots
        self.calls: list[tuple[HostCall, Step]] = []

    def add(
        self,
        step: Step,
        inputs: Sequence[Source],
        operands: Sequence[Value],
        types: Sequence[OutputType | None],
        reason: str,
    ) -> list[Any]:
        b, outputs, kinds = self._b, [self._output(x) for x in types], []
        for dtype, _ in filter(None, types):
            kinds += [dtypes.INT64, dtypes.UINT8] if dtype == dtypes.STRING else [dtype]
        unknown = sum(size is None for x in outputs for size in x.shape or ())
        given = tuple((x.dtype, x.rank) for x in operands)
        callee = HostFunction(len(self.calls), given, (*kinds, *[dtypes.INT64] * bool(unknown)))
        call = HostCall(step.node, step.context.scope, reason, tuple(inputs), tuple(outputs))
        self.calls.append((call, step))
        vectors = b.invoke(callee, operands)
        reported = b.shaped(vectors.pop(), [unknown]) if unknown else None
        positions, results = iter(range(unknown)), list[Any]()

        def size_of(size: Size | None, declared: int | None) -> Size:
            if declared is not None:
                return declared
            assert reported is not None
            scalar = reported[next(positions)]
            return b.as_size(scalar) if size is None else size

        for output, known, is_tensor in zip(outputs, types, step.tensor_outputs):
            if known is None:
                results.append(HostValue(output.slot, is_tensor))
                continue
            shaped = b.shaped(vectors.pop(0), [*map(size_of, known[1], output.shape or ())])
            is_strings = output.kind is Kind.STRINGS
            results.append(strings.Strings(shaped, vectors.pop(0)) if is_strings else shaped)
        return results

    def _output(self, known: OutputType | None) -> Output:
        if known is None:
            self.slots += 1
            return Output(Kind.SLOT, self.slots - 1)
        dtype, shape = known
        kind = Kind.STRINGS if dtype == dtypes.STRING else Kind.ARRAY
        return Output(kind, shape=tuple(n if isinstance(n, int) else None for n in shape))
