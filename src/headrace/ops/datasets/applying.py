"""Applies a user's function to elements: to many at once where the vectoriser can."""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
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
from headrace.ops.registry import heavy_from

_MAX_FORMS = 4
"""Shapes of element for which one function is vectorised."""

_MAX_FALSE_ALARMS = 2
"""Batches that may fail though none of their elements does, before batching is given up."""


_SHORT_PIECE = 16

# A call for one batch of small elements would take less time than the Python around it.
_BYTES_AT_ONCE, _MOST_ROWS = 1 << 19, 4096

Form = tuple[FunctionRef, Sequence[bool]]
"""A vectorised function, and which of its results are ragged."""


class _Forms(dict[Any, Form | None]):
    """The vectorised functions of one node, by the shapes of their arguments."""

    false_alarms = 0


class UserFunction:
    def __init__(self, context: Context, function: FunctionRef, captured: Sequence[Any]) -> None:
        self.context, self._function, self._captured = context, function, chunks.kept(captured)
        self._captured_shapes = [getattr(x, "shape", None) for x in captured]
        self.forms = context.private(_Forms)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        return self._checked(self.context.call(self._function, [*arguments, *self._captured]))

    def _checked(self, outcome: list[Any] | Error) -> list[Any]:
        if isinstance(outcome, Error):
            raise outcome
        if not outcome:
            raise InvalidArgumentError(f"function {self._function.name!r} gives no result")
        return outcome

    def on_each(self, rows: Sequence[Chunk]) -> Iterator[list[Any]]:
        """It goes on after an error, as `on_pieces` does."""
        calls = [[*chunks.element(row), *self._captured] for row in rows]
        return map(self._checked, self.context.host.call_each(self._function, calls))

    @functools.cached_property
    def _heavy_from(self) -> float:
        """The bytes of an element."""
        ops = self.context.host.ops_in(self._function)
        least = min(filter(None, map(heavy_from, ops)), default=math.inf)
        return 0 if "ReadFile" in ops and least < math.inf else least

    @property
    def is_pure(self) -> bool:
        return self.context.host.runs_side_by_side(self._function)

    def piece_length(self, chunk: Chunk) -> int:
        """Heavy elements gain nothing from a batch, except that a program decodes ahead in one."""
        if chunks.size_in_bytes(chunk) < self._heavy_from * (count := chunks.length(chunk)):
            return count
        return 1 if self.is_pure else min(count, _SHORT_PIECE)

    def form_for(self, chunk: Chunk) -> Form | None:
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

    def on_pieces(self, form: Form, pieces: Sequence[Chunk]) -> Iterator[list[Chunk]]:
        function, is_ragged = form
        calls = [[*map(np.ascontiguousarray, piece), *self._captured] for piece in pieces]
        results = map(self._checked, self.context.host.call_each(function, calls))
        return map(functools.partial(_as_chunks, is_ragged), results)


def _as_chunks(is_ragged: Sequence[bool], results: list[Any]) -> list[Chunk]:
    """One, or one for each element if they differ in length."""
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


def _cut(chunk: Chunk, length: int) -> list[Chunk]:
    starts = range(0, chunks.length(chunk), length)
    return [chunks.rows(chunk, slice(at, at + length)) for at in starts] if starts[1:] else [chunk]


class Applied(Reader):
    """The function's results, followed by its arguments if `keeps_input`."""

    def __init__(self, source: Reader, function: UserFunction, keeps_input: bool = False) -> None:
        super().__init__()
        self._source, self._function, self._keeps_input = source, function, keeps_input
        self._results: deque[Chunk] = deque()
        self._pieces: deque[Chunk] = deque()
        """Elements that go through the vectorised function together."""
        self._of_pieces: Iterator[list[Chunk]] = iter(())
        self._single: deque[Chunk] = deque()
        """Elements to go through one at a time."""
        self._of_singles: Iterator[list[Any]] = iter(())
        self._failure_unexplained = False
        self._reads_ahead, self._rows_at_once = source.is_in_memory and function.is_pure, 0

    def produce(self, wanted: int) -> Chunk | None:
        while not self._results and not self._single:
            self._function.forms.false_alarms += self._failure_unexplained
            self._failure_unexplained = False
            if self._pieces:
                self._finish(self._pieces.popleft())
            elif chunk := self._source.fill(wanted * max(self._rows_at_once // wanted, 1)):
                self._start(chunk)
            else:
                return None
        if self._results:
            return self._results.popleft()
        row = self._single.popleft()
        try:
            results = chunks.of_element(next(self._of_singles))
        except Error:
            self._failure_unexplained = False
            raise
        return results + row if self._keeps_input else results

    def _start(self, chunk: Chunk) -> None:
        length = self._function.piece_length(chunk)
        if length > 1 and (form := self._function.form_for(chunk)):
            self._pieces += _cut(chunk, length)
            self._of_pieces = self._function.on_pieces(form, self._pieces)
        else:
            self._one_by_one(chunk)

    def _finish(self, piece: Chunk) -> None:
        try:
            results = next(self._of_pieces)
        except INTERRUPTIONS:
            raise
        except MODEL_ERRORS:
            # The function has no effects, so it can run again to find the element at fault.
            self._failure_unexplained = True
            self._one_by_one(piece)
            return
        if self._reads_ahead:
            size = sum(map(chunks.size_in_bytes, [piece, *results]))
            self._rows_at_once = min(_BYTES_AT_ONCE * chunks.length(piece) // size, _MOST_ROWS)
        if not self._keeps_input or len(results) == 1:
            self._results += [results[0] + piece] if self._keeps_input else results
        else:
            self._one_by_one(piece)

    def _one_by_one(self, chunk: Chunk) -> None:
        self._single += _cut(chunk, 1)
        self._of_singles = self._function.on_each(self._single)
