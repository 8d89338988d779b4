"""Takes each element from one of several datasets, as another one directs."""

from __future__ import annotations

from collections import deque
from typing import Any

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ops.context import Context
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.reader import INFINITE, MANY, UNKNOWN, Dataset, Reader, dataset_of
from headrace.ops.registry import host_kernel


class _Directed(Reader):
    def __init__(
        self, context: Context, selector: Reader, sources: list[Reader], stops: bool
    ) -> None:
        super().__init__()
        self._host, self._selector, self._stops = context.host, selector, stops
        self._count, self._open, self._choices = (
            len(sources),
            dict(enumerate(sources)),
            deque[int](),
        )

    def _choice(self) -> int | None:
        if not self._choices and (chunk := self._selector.read(MANY)):
            self._host.check_deadline()
            if getattr(chunk[0], "dtype", None) != dtypes.INT64 or chunk[0].ndim != 1:
                raise InvalidArgumentError("the choices must be int64 scalars")
            self._choices += chunk[0].tolist()
        return self._choices.popleft() if self._choices else None

    def produce(self, wanted: int) -> Chunk | None:
        while self._open and (choice := self._choice()) is not None:
            if not 0 <= choice < self._count:
                raise InvalidArgumentError(f"the choice {choice} is not in [0, {self._count})")
            if choice in self._open:
                if chunk := self._open[choice].expect(wanted).read(1):
                    return chunk
                if self._stops:
                    break
                del self._open[choice]
        return None


@host_kernel("DirectedInterleaveDataset")
def directed_interleave(
    context: Context, selector: Any, sources: list[Any], *, stop_on_empty_dataset: bool
) -> Dataset:
    choices, *datasets = map(dataset_of, [selector, *sources])
    is_endless = any(x.cardinality == INFINITE for x in datasets)

    def open_() -> Reader:
        first, *others = (x.open() for x in (choices, *datasets))
        return _Directed(context, first, others, stop_on_empty_dataset)

    return Dataset(open_, INFINITE if is_endless else UNKNOWN)
