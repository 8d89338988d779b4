"""Wraps nodes that have no rule in a MapDefun, which runs them once for each row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from headrace import dtypes
from headrace.graph.model import Node, Port
from headrace.ops.context import COPY_OF
from headrace.vectorizer.batch import Batch
from headrace.vectorizer.effects import is_seeded
from headrace.vectorizer.emitter import Emitter
from headrace.vectorizer.values import Tensor, Value, declared_shape

_INLINE_CONSTANT = 64  # elements


def row_by_row(
    b: Batch,
    function: str,
    nodes: Sequence[Node],
    values: Mapping[Port, Value],
    wanted: Sequence[Port],
    awaited: set[str],
) -> list[Value]:
    """The `wanted` outputs of these nodes of `function`, stacked. The `awaited` ones always run."""
    by_name = {node.name: node for node in nodes}
    outer = {p: values[p] for node in nodes for p in node.inputs if p.node not in by_name}
    row = Emitter(f"{b.name}_row")
    inner, sliced, captured = _bind(b, row, outer)
    last: dict[str, str] = {}
    for node in nodes:
        row.scope, row.controls = node.name, tuple(last[n] for n in node.controls if n in last)
        # Elements that go through the original function draw from the same stream.
        attrs = {COPY_OF: (function, node.name)} if is_seeded(node) else {}
        outputs = row.copy(node, *(inner[port] for port in node.inputs), **attrs)
        inner.update((Port(node.name, i), x) for i, x in enumerate(outputs))
        last[node.name] = next(reversed(row.nodes))
        if node.name in awaited:
            row.keep_last()
    results = [inner[port] for port in wanted] or [row.const(0)]
    shapes = [declared_shape(by_name[port.node], port.output) for port in wanted] or [()]
    outputs = b.ops(
        "MapDefun",
        sliced or [b.row_numbers()],
        captured,
        f=b.library.define(row.finish(results)),
        output_types=[x.dtype for x in results],
        output_shapes=shapes,
    )
    b.keep_last()
    return [Value(x, shape, True) for x, shape, _ in zip(outputs, shapes, wanted)]


def _bind(
    b: Batch, row: Emitter, outer: Mapping[Port, Value]
) -> tuple[dict[Port, Tensor], list[Tensor], list[Tensor]]:
    """Each value as one row sees it, then what the MapDefun slices, and what it passes whole."""
    inner: dict[Port, Tensor] = {}
    sliced: list[Tensor] = []
    captured: list[Tensor] = []
    bounds: dict[Port, list[Tensor]] = {}
    for port, x in outer.items():
        if x.lengths:
            ends = b.op("Cumsum", x.lengths, 0)
            sliced += [b.widened(b.op("Sub", ends, x.lengths), 1), b.widened(ends, 1)]
            bounds[port] = [row.argument(dtypes.INT64), row.argument(dtypes.INT64)]
        elif x.is_stacked:
            sliced.append(x.tensor)
            inner[port] = row.argument(x.dtype)
    if not sliced:
        row.argument(dtypes.INT32)
    for port, x in outer.items():
        if port in inner:
            continue
        known = None if x.is_stacked else b.constant(x.tensor)
        if known is not None and known.size <= _INLINE_CONSTANT:
            inner[port] = row.const(known, x.dtype)
            continue
        captured.append(x.tensor)
        inner[port] = row.argument(x.dtype)
        if port in bounds:
            inner[port] = row.op("StridedSlice", inner[port], *bounds[port], [1])
    return inner, sliced, captured
