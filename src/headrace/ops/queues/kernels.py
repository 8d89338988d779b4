"""The ops on queues. A program knows which queue it uses, and so the shapes that come out of it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT32, INT64, Array, DType
from headrace.errors import InvalidArgumentError
from headrace.graph.model import PartialShape
from headrace.ir.core import NotCompilable, Value
from headrace.ops import host_shapes
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.flow import variants
from headrace.ops.host_arrays import frozen, scalar
from headrace.ops.queues.storage import ByPriority, Content, Element, Fifo, Shuffled
from headrace.ops.random.philox import SingleWords
from headrace.ops.registry import host_kernel, lowering
from headrace.state.resources import KnownResource

_MOST_ELEMENTS = 2**31 - 1


def _both_versions(*ops: str) -> list[str]:
    return [op + version for op in ops for version in ("", "V2")]


@dataclass(frozen=True)
class Queue(KnownResource):
    key: Hashable
    """Of its content among the model's resources. An anonymous queue has that itself."""
    kind: str
    dtypes: tuple[DType, ...]
    shapes: tuple[PartialShape, ...]
    """Empty if any will do."""
    capacity: int
    reserve: int
    seeds: tuple[int, int]

    @property
    def is_anonymous(self) -> bool:
        return isinstance(self.key, Content)

    def empty(self) -> Content:
        items: Any = {"Priority": ByPriority, "RandomShuffle": Shuffled}.get(self.kind, Fifo)()
        if isinstance(items, Shuffled):
            items.words = SingleWords(*self.seeds)
        return Content(items, self.capacity, self.reserve)

    def content(self, context: Context) -> Content:
        if isinstance(self.key, Content):
            return self.key
        first, content = context.host.resource(self.key, lambda: (self, self.empty()))
        if first != self:
            raise InvalidArgumentError("the queue shares its name with a different one")
        return content

    def require_dtypes(self, given: Sequence[DType]) -> None:
        if tuple(given) != self.dtypes:
            have, got = (", ".join(map(dtypes.name, kinds)) for kinds in (self.dtypes, given))
            raise InvalidArgumentError(f"the queue holds {have}, not {got}")

    def require_shapes(self, given: Sequence[Sequence[Any]]) -> None:
        for shape, wanted in zip(given, self.shapes):
            assert wanted is not None
            if len(shape) != len(wanted) or any(n not in (m, None) for m, n in zip(shape, wanted)):
                raise InvalidArgumentError(f"the queue holds {list(wanted)}, not {list(shape)}")


@lowering(*_both_versions("FIFOQueue", "PaddingFIFOQueue", "PriorityQueue", "RandomShuffleQueue"))
def queue(
    b: OpBuilder,
    *,
    component_types: list[DType],
    shapes: list[PartialShape],
    capacity: int,
    min_after_dequeue: int = 0,
    seed: int = 0,
    seed2: int = 0,
) -> Queue:
    kind = b.node_op.partition("Queue")[0]
    capacity = _MOST_ELEMENTS if capacity < 0 else capacity
    if (shapes or kind in ("PaddingFIFO", "Priority")) and len(shapes) != len(component_types):
        raise InvalidArgumentError(f"{len(shapes)} shapes for {len(component_types)} components")
    if any(shape is None or (None in shape and kind != "PaddingFIFO") for shape in shapes):
        raise InvalidArgumentError("shapes need a rank, and only a padding queue's have open sizes")
    if kind == "RandomShuffle" and not 0 <= min_after_dequeue < capacity:
        raise InvalidArgumentError("min_after_dequeue must be at least 0, and under the capacity")
    if kind == "Priority":
        component_types, shapes = [INT64, *component_types], [(), *shapes]
    facts = tuple(component_types), tuple(shapes), capacity, min_after_dequeue, (seed, seed2)
    made = Queue(b.context.shared_key("queue"), kind, *facts)
    if made.key is not None:
        return made
    if not b.eager:
        raise NotCompilable("it makes a new queue each time")
    return Queue(made.empty(), kind, *facts)


def _queue(handle: Any) -> Queue:
    if not isinstance(handle, Queue):
        raise InvalidArgumentError("its input is not a queue")
    return handle


@lowering("FakeQueue")
def as_reference(b: OpBuilder, handle: Any) -> Queue:
    return _queue(handle)


def _check_timeout(*, timeout_ms: int) -> None:
    if timeout_ms != -1:
        raise InvalidArgumentError("timeout_ms is not supported, in TensorFlow either")


def _kept(x: Any) -> Any:
    return frozen(x.copy()) if isinstance(x, np.ndarray) else x


@host_kernel(*_both_versions("QueueEnqueue", "QueueEnqueueMany"), validate=_check_timeout)
def enqueue(context: Context, handle: Any, parts: list[Any], *, Tcomponents: list[DType]) -> None:
    queue, shapes = _queue(handle), [*map(variants.shape_of, parts)]
    queue.require_dtypes(Tcomponents)
    elements: list[Element] = [[*map(_kept, parts)]]
    if "Many" in context.node.op:
        if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
            raise InvalidArgumentError("the components must have one size along their first axis")
        elements, shapes = [*zip(*map(variants.rows_of, elements[0]))], [s[1:] for s in shapes]
    queue.require_shapes(shapes)
    queue.content(context).put(context.host, elements)


def _dequeued_shapes(
    b: OpBuilder, handle: Any, count: Value | None = None, *, component_types: list[DType]
) -> list[Any]:
    if not isinstance(handle, Queue) or not handle.shapes:
        return [None] * len(component_types)
    handle.require_dtypes(component_types)
    batch: list[int | None] = [] if count is None else [None]
    if count is not None and count.constant is not None and "Many" in b.node_op:
        batch = [max(b.integer(count), 0)]
    return [
        None if dtype in (dtypes.VARIANT, dtypes.RESOURCE) else (*batch, *(shape or ()))
        for dtype, shape in zip(handle.dtypes, handle.shapes)
    ]


@host_kernel(*_both_versions("QueueDequeue"), validate=_check_timeout, shapes=_dequeued_shapes)
def dequeue(context: Context, handle: Any, *, component_types: list[DType]) -> list[Any]:
    _queue(handle).require_dtypes(component_types)
    return list(handle.content(context).take(context.host, 1, False)[0])


def _batch(rows: Sequence[Any], shape: PartialShape, dtype: DType) -> Any:
    """With zeros after each row, where the size is open."""
    assert shape is not None
    if None not in shape:
        return variants.stacked(rows, tuple(n or 0 for n in shape), dtype)
    sizes = [n or max((x.shape[axis] for x in rows), default=0) for axis, n in enumerate(shape)]
    padded = dtypes.zeros((len(rows), *sizes), dtype)
    for i, row in enumerate(rows):
        padded[i : i + 1][(slice(None), *(slice(n) for n in row.shape))] = row
    return padded


@host_kernel(
    *_both_versions("QueueDequeueMany", "QueueDequeueUpTo"),
    validate=_check_timeout,
    shapes=_dequeued_shapes,
)
def dequeue_many(
    context: Context, handle: Any, count: Array, *, component_types: list[DType]
) -> list[Any]:
    queue, wanted = _queue(handle), scalar(count, "n")
    queue.require_dtypes(component_types)
    if wanted < 0 or not queue.shapes:
        raise InvalidArgumentError("it needs a queue with shapes, and a count of 0 or more")
    taken = queue.content(context).take(context.host, wanted, "UpTo" in context.node.op)
    columns = ([element[i] for element in taken] for i in range(len(queue.dtypes)))
    return [*map(_batch, columns, queue.shapes, queue.dtypes)]


@host_kernel(*_both_versions("QueueClose"))
def close(context: Context, handle: Any, *, cancel_pending_enqueues: bool) -> None:
    _queue(handle).content(context).close(context.host, cancel_pending_enqueues)


@host_kernel(*_both_versions("QueueSize"), shapes=host_shapes.scalar, harmless=True)
def size(context: Context, handle: Any) -> Array:
    return np.array(len(_queue(handle).content(context).items), INT32)


@host_kernel(*_both_versions("QueueIsClosed"), shapes=host_shapes.scalar, harmless=True)
def is_closed(context: Context, handle: Any) -> Array:
    return np.array(_queue(handle).content(context).is_closed)
