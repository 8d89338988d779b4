"""Calls from a program to the host, for the nodes that cannot be compiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headrace import dtypes
from headrace.artifact.executable import HostCall, Kind, Output, Source
from headrace.dtypes import DType
from headrace.ir import counting, strings
from headrace.ir.builder import Builder
from headrace.ir.core import HostFunction, Value
from headrace.ir.sizes import Size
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


def _as_argument(x: Value) -> Value:
    """Without the run-time sizes that a generic program gives it, which may never be computed."""
    if isinstance(x, strings.Strings):
        return strings.Strings(_as_argument(x.spans), x.data)
    return counting.under(x, "reshape")


class HostCalls:
    def __init__(self, b: Builder, slots: int) -> None:
        self.b, self.slots = b, slots
        self.calls: list[tuple[HostCall, Step]] = []
        self.heavy: dict[int, list[Value]] = {}
        """By their numbers, the inputs of the calls that are worth another thread."""

    def add(
        self,
        step: Step,
        given: Sequence[Any],
        inputs: Sequence[Source],
        operands: Sequence[Value],
        types: Sequence[OutputType | None],
        reason: str,
    ) -> list[Any]:
        """`inputs` and `operands` are what `source_of` has made of `given`."""
        b, outputs, kinds = self.b, [self._output(x) for x in types], []
        for dtype, _ in filter(None, types):
            kinds += [dtypes.INT64, dtypes.UINT8] if dtype == dtypes.STRING else [dtype]
        unknown = sum(size is None for x in outputs for size in x.shape or ())
        call = HostCall(step.node, step.context.scope, reason, tuple(inputs), tuple(outputs))
        if (
            step.heavy_from
            and all(isinstance(x, Value) for x in given)
            and given[0].constant is None
        ):
            self.heavy[len(self.calls)] = [
                _as_argument(x) if source.kind is Kind.SLOT else x
                for x, source in zip(given, inputs)
            ]
        vectors = self._invoke(b, call, step, operands, [*kinds, *[dtypes.INT64] * bool(unknown)])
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

    def announce(self, b: Builder, number: int, given: Sequence[Value]) -> list[Value]:
        """Tell the host that a heavy call will be made, probably on these."""
        (call, step), operands = self.calls[number], list[Value]()
        inputs = tuple(
            source if source.kind in (Kind.SLOT, Kind.FIXED) else array_source(b, x, operands)
            for source, x in zip(call.inputs, given)
        )
        return self._invoke(b, call._replace(inputs=inputs, announces=number), step, operands, [])

    def _invoke(
        self, b: Builder, call: HostCall, step: Step, operands: Sequence[Value], kinds: list[DType]
    ) -> list[Value]:
        taken = tuple((x.dtype, x.rank) for x in operands)
        self.calls.append((call, step))
        return b.invoke(HostFunction(len(self.calls) - 1, taken, tuple(kinds)), operands)

    def _output(self, known: OutputType | None) -> Output:
        if known is None:
            self.slots += 1
            return Output(Kind.SLOT, self.slots - 1)
        dtype, shape = known
        kind = Kind.STRINGS if dtype == dtypes.STRING else Kind.ARRAY
        return Output(kind, shape=tuple(n if isinstance(n, int) else None for n in shape))
