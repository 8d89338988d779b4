"""Applies a user's function to elements: to many at once where the vectoriser can."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.dtypes import Array
from headrace.errors import MODEL_ERRORS, Error, InvalidArgumentError
from headrace.graph.model import FunctionRef
from headrace.ops.context import Context
from headrace.ops.datasets import chunks
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.reader import (
    INTERRUPTIONS,
    Reader,
)
from headrace.ops.host_arrays import splits_of

_MAX_FORMS = 4
"""Shapes of element for which one function is vectorised."""

_MAX_FALSE_ALARMS = 2
"""Batches that may fail though none of their elements does, before batching is given up."""


class _Forms(dict[Any, tuple[FunctionRef, Sequence[bool]] | None]):
    """The vectorised functions of one node, by the shapes of their arguments."""

    false_alarms = 0


class UserFunction:
    def __init__(self, context: Context, function: FunctionRef, captured: Sequence[Any]) -> None:
        self.context, self._function, self._captured = context, function, chunks.kept(captured)
        self._captured_shapes = [getattr(x, "shape", None) for x in captured]
        self.forms = context.private(_Forms)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        if not (results := self.context.call(self._function, [*arguments, *self._captured])):
            raise InvalidArgumentError(f"function {self._function.name!r} gives no result")
        return results

    def form_for(self, chunk: Chunk) -> tuple[FunctionRef, Sequence[bool]] | None:
        if not self.context.host.function(self._function).results:
            return None
        if self.forms.false_alarms >= _MAX_FALSE_ALARMS or any(
            type(x) is not np.ndarray for x in chunk
        ):
            return None
        key = *chunks.row_shapes(chunk), *self._captured_shapes
        if key not in self.forms and len(self.forms) < _MAX_FORMS:
            self.forms[key] = self.context.host.vectorized(self._function, chunk, self._captured)
        return self.forms.get(key)

    def on_chunk(self, form: tuple[FunctionRef, Sequence[bool]], chunk: Chunk) -> list[Chunk]:
        """One chunk of results, or one for each element if they differ in length."""
        function, is_ragged = form
        columns = [np.ascontiguousarray(column) for column in chunk]
        results = self.context.call(function, [*columns, *self._captured])
        if not any(is_ragged):
            return [results]
        remaining = iter(results)
        pairs = [(next(remaining), next(remaining) if ragged else None) for ragged in is_ragged]
        if all(n is None or n.min() == n.max() for _, n in pairs):
            return [[x if n is None else x.reshape(len(n), n[0], *x.shape[1:]) for x, n in pairs]]
        return list(map(list, zip(*itertools.starmap(_single_rows, pairs))))


def _single_rows(column: Array, lengths: Array | None) -> list[Array]:
    if lengths is None:
        return list(column[:, None])
    bounds = itertools.pairwise(splits_of(lengths).tolist())
    return [column[None, start:end] for start, end in bounds]


class Applied(Reader):
    """The function's results, followed by its arguments if `keeps_input`."""

    def __init__(self, source: Reader, function: UserFunction, keeps_input: bool = False) -> None:
        super().__init__()
        self._source, self._function, self._keeps_input = source, function, keeps_input
        self._results: deque[Chunk] = deque()
        self._single: deque[Chunk] = deque()
        """Elements to go through one at a time."""
        self._failure_unexplained = False

    def produce(self, wanted: int) -> Chunk | None:
        if not self._results and not self._single:
            self._function.forms.false_alarms += self._failure_unexplained
            self._failure_unexplained = False
            if (chunk := self._source.fill(wanted)) is None:
                return None
            self._start(chunk)
        if self._results:
            return self._results.popleft()
        row = self._single.popleft()
        try:
            results = chunks.of_element(self._function(chunks.element(row)))
        except Error:
            self._failure_unexplained = False
            raise
        return results + row if self._keeps_input else results

    def _start(self, chunk: Chunk) -> None:
        count = chunks.length(chunk)
        if count > 1 and (form := self._function.form_for(chunk)):
            try:
                results = self._function.on_chunk(form, chunk)
            except INTERRUPTIONS:
                raise
            except MODEL_ERRORS:
                # The function has no effects, so it can run again to find the element at fault.
                self._failure_unexplained = True
            else:
                if not self._keeps_input or len(results) == 1:
                    self._results += [results[0] + chunk] if self._keeps_input else results
                    return
        self._single += (chunks.rows(chunk, slice(i, i + 1)) for i in range(count))
