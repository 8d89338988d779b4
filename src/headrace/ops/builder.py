"""The builder that op lowerings take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import Error, InvalidArgumentError
from headrace.graph.model import FunctionRef
from headrace.ir.builder import Builder
from headrace.ir.core import NotCompilable, Value
from headrace.ir.known import Specialize, known
from headrace.ir.sizes import Size
from headrace.ops.context import Context
from headrace.state.resources import Reference, Variable

if TYPE_CHECKING:
    from headrace.ir.routine import Routine

Ranges = list[tuple[int, Size, Size]]
"""Each is a factor, and the least and the most that its product with a counter may be."""


class OpBuilder(Builder):
    """Adds values known while lowering, and variables, to the IR's builder.

    As it stands it runs a lowering at once, on the host. `lower.region` makes it build a program.
    """

    def __init__(self, context: Context, *, eager: bool = True) -> None:
        super().__init__(eager=eager)
        self.context = context
        self.top_node = ""
        """The node being lowered or, inside a function, the node that called it."""
        self.assumed_ranges: dict[Value, Ranges] = {}
        """Of the open loops' counters. See `flow.windows`."""
        self.assumes_ranges = True
        self.skipped: list[Error] | None = None
        """In a loop, the errors of branches that were left out. See `flow.loops`."""
        self._specialize: Specialize | None = None

    def sizes(self, value: Value) -> list[Size]:
        """The elements of an integer tensor, which may be symbolic. For shapes and bounds."""
        if not dtypes.is_integer(value.dtype):
            raise InvalidArgumentError(f"expected integers, but got {value}")
        found = known(value, self._specialize, self if self.computes_sizes else None)
        elements: list[Size] = found.ravel().tolist()
        return elements

    def size(self, value: Value) -> Size:
        if value.size != 1:
            raise InvalidArgumentError(f"expected one integer, but got {value}")
        return self.sizes(value)[0]

    def integers(self, value: Value) -> list[int]:
        """Like `sizes`, where each new value needs a new program. For axes and permutations."""
        if not dtypes.is_integer(value.dtype):
            raise InvalidArgumentError(f"expected integers, but got {value}")
        return [int(size) for size in known(value, self._specialize).flat]

    def integer(self, value: Value) -> int:
        if value.size != 1:
            raise InvalidArgumentError(f"expected one integer, but got {value}")
        return self.integers(value)[0]

    def array(self, value: Value) -> Array:
        """The elements of a tensor of any dtype. Each new value needs a new program."""
        return known(value, self._specialize).astype(value.dtype, copy=False)

    def peek(self, value: Value) -> Array | None:
        """The elements, perhaps symbolic, if they follow from constants and shapes alone."""
        try:
            return known(value, None)
        except NotCompilable:
            return None

    def decided(self, lower: Callable[[], list[Any]]) -> list[Any]:
        """Lowers a part of a large node, so that comparing run-time sizes repeats only that."""
        return lower()

    def _run_routine(self, routine: Routine, arrays: Sequence[Array]) -> list[Array]:
        if self.eager and self.context.host:
            return self.context.host.run_routine(routine, arrays)
        return super()._run_routine(routine, arrays)

    def is_initialized(self, variable: Variable) -> bool:
        return variable.content is not None

    def read(self, variable: Variable) -> Any:
        return self.wrap(variable.read())

    @contextmanager
    def borrowing(self, vector: Variable, length: Variable) -> Iterator[Value]:
        """Reads a vector that the host changes in place and lets grow, as it does a table's."""
        with vector.lock:
            content, end = vector.borrow()
        try:
            yield self.constant(content)
        finally:
            end()

    def write(self, variable: Variable, value: Any) -> None:
        variable.assign(self.unwrap(value))

    def dereference(self, value: Any) -> Any:
        return self.read(value.variable) if isinstance(value, Reference) else value

    def call(self, function: FunctionRef, arguments: Sequence[Any]) -> list[Any]:
        """Lower a function's body in place."""
        results = self.context.call(function, [self.unwrap(x) for x in arguments])
        return [self.wrap(x) for x in results]

    def call_shared(self, function: FunctionRef, arguments: Sequence[Any]) -> list[Any]:
        """Like `call`, but calls with alike arguments share the work of lowering."""
        return self.call(function, arguments)

    def wrap(self, value: Any) -> Any:
        return self.constant(value) if isinstance(value, np.ndarray) else value

    @staticmethod
    def unwrap(value: Any) -> Any:
        return value.constant if isinstance(value, Value) else value
