"""Datasets whose elements come from calling a function again and again, and the user's Python."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from headrace.dtypes import Array, DType
from headrace.errors import MODEL_ERRORS, OutOfRangeError, UnimplementedError
from headrace.graph.model import FunctionRef
from headrace.ops.context import Context
from headrace.ops.datasets import chunks
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.reader import Dataset, Reader
from headrace.ops.registry import host_kernel

LIVE_PYTHON = "live Python"
"""The key of the resource that calls it. Only a pipeline from a live dataset has one."""

Bound = Callable[[list[Any]], list[Any]]


class _Generated(Reader):
    """The state of a pass that is dropped waits in `ended` for the next. A finaliser runs wherever
    Python collects garbage, which is no place to call a function."""

    def __init__(self, ended: list[list[Any]], start: Bound, advance: Bound, finish: Bound) -> None:
        super().__init__()
        self._ended, self._start, self._advance, self._finish = ended, start, advance, finish
        self._state: list[Any] | None = None

    def produce(self, wanted: int) -> Chunk | None:
        if self._state is None:
            self._finish_ended()
            self._state = self._start([])
            self._end = weakref.finalize(self, self._ended.append, self._state)
        try:
            return chunks.of_element(self._advance(self._state))
        except OutOfRangeError:
            self._end()
            self._finish_ended()
            return None

    def _finish_ended(self) -> None:
        while self._ended:
            with contextlib.suppress(IndexError, *MODEL_ERRORS):  # as TensorFlow only logs them
                self._finish(self._ended.pop())


@host_kernel("GeneratorDataset")
def generator(
    context: Context,
    *captured: list[Any],
    init_func: FunctionRef,
    next_func: FunctionRef,
    finalize_func: FunctionRef,
) -> Dataset:
    def bound(function: FunctionRef, others: list[Any]) -> Bound:
        return lambda arguments: context.call(function, [*arguments, *others])

    functions = [*map(bound, (init_func, next_func, finalize_func), map(chunks.kept, captured))]
    return Dataset(lambda: _Generated(context.private(list), *functions))


def _missing() -> Any:
    raise UnimplementedError("it calls Python code, which a file does not store")


@host_kernel("_LivePython")
def live_python(
    context: Context, inputs: list[Array], *, op: str, token: str, Tout: list[DType]
) -> list[Array]:
    results: list[Array] = context.host.resource(LIVE_PYTHON, _missing)(op, token, inputs, Tout)
    return results
