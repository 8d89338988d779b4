"""The interface through which a kernel reaches the model that it runs in."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from headrace.dtypes import Array, DType
from headrace.errors import Error
from headrace.formats.filesystem.snapshot import Readable
from headrace.graph.model import ANONYMOUS_NAME, Function, FunctionRef, Node
from headrace.state.resources import Variable

if TYPE_CHECKING:
    from headrace.formats.checkpoints.checkpoint import Entry
    from headrace.ir.routine import Routine
    from headrace.ops.schedule import Schedule

T = TypeVar("T")

COPY_OF = "_copy_of"
"""An attr: the names of the function and the node whose private variable this node uses."""


class Host(Protocol):
    """The runtime's side of a context."""

    def run_routine(self, routine: Routine, arrays: Sequence[Array]) -> list[Array]: ...

    def resource(self, key: Hashable | None, make: Callable[[], T]) -> T: ...

    def variable(self, key: Hashable | None, name: str, dtype: DType) -> Variable: ...

    def cached(self, key: Hashable, make: Callable[[], Array]) -> Array:
        """Mapped from the disk cache, if there is one. `key` stands for all that `make` uses."""

    def schedule(self, function: FunctionRef) -> Schedule: ...

    def varying(self, body: FunctionRef) -> list[int]:
        """The positions of the arguments that a loop's body does not return unchanged."""

    def function(self, function: FunctionRef) -> Function: ...

    def ops_in(self, function: FunctionRef) -> set[str]:
        """With those of the functions that it calls."""

    def call(self, function: FunctionRef, arguments: Sequence[Any]) -> list[Any]: ...

    def callee(self, function: FunctionRef) -> Callable[[Sequence[Any]], list[Any]]:
        """`call` with the function looked up once, for the iterations of a loop."""

    def call_each(
        self, function: FunctionRef, calls: Sequence[Sequence[Any]]
    ) -> Iterator[list[Any] | Error]:
        """In order. Other threads may run ahead, if they can and the calls are long."""

    def runs_side_by_side(self, function: FunctionRef) -> bool: ...

    def vectorized(
        self, function: FunctionRef, columns: Sequence[Array], captured: Sequence[Any]
    ) -> tuple[FunctionRef, Sequence[bool]] | None: ...

    def readable(self, path: bytes, is_checkpoint: bool) -> Readable: ...

    @property
    def is_saving(self) -> bool: ...

    def saved_tensors(self) -> list[Entry]: ...

    def check_deadline(self) -> None: ...

    @property
    def has_timeout(self) -> bool: ...


class Context:
    """One node's view of the model."""

    def __init__(self, host: Host, node: Node, scope: str) -> None:
        self.host, self.node, self.scope = host, node, scope

    @property
    def _shared_name(self) -> str:
        return self.node.attrs.get("shared_name") or self.node.name

    @property
    def is_anonymous(self) -> bool:
        """Whether each run of the node makes a new resource."""
        return self._shared_name == ANONYMOUS_NAME

    def shared_key(self, kind: str) -> tuple[str, ...] | None:
        container = self.node.attrs.get("container", "")
        return None if self.is_anonymous else (kind, container, self._shared_name)

    def shared(self, kind: str, make: Callable[[], T]) -> T:
        """The resource that the node's `container` and `shared_name` name, made on first use."""
        return self.host.resource(self.shared_key(kind), make)

    def shared_variable(self, dtype: DType) -> Variable:
        return self.host.variable(self.shared_key("variable"), self._shared_name, dtype)

    def private(self, make: Callable[[], T]) -> T:
        """State of this node alone, which lasts between calls."""
        return self.host.resource(("private", self.scope, self.node.name), make)

    def private_variable(self, dtype: DType, initial: Callable[[], Any], *label: str) -> Variable:
        """Private state that compiled code can update, such as a random op's counter.

        The cache pickles `initial`, so it is no lambda. A `label` tells a node's variables apart.
        """
        owner = self.node.attrs.get(COPY_OF, (self.scope, self.node.name))
        variable = self.host.variable(("private", *owner, *label), "", dtype)
        variable.start_as(initial)
        return variable

    def call(self, function: FunctionRef, arguments: Sequence[Any]) -> list[Any]:
        return self.host.call(function, arguments)

    def readable(self, path: bytes, *, is_checkpoint: bool = False) -> Readable:
        """The file that a model names. Raises PermissionDeniedError unless it may read it."""
        return self.host.readable(path, is_checkpoint)
