"""The properties of a node that passes rely on, worked out once for each op and attrs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import MODEL_ERRORS
from headrace.formats.saved_model.library import hashable
from headrace.graph.control_flow import CONTROL_TRIGGER, DATAFLOW_OPS, LOOP_COND
from headrace.graph.model import PLACEHOLDERS, Library, Node
from headrace.graph.traversal import called_functions
from headrace.ops.context import Context, Host
from headrace.ops.kernel import Kernel

COPIES = frozenset(
    {"Identity", "Snapshot", "StopGradient", "PreventGradient", "PlaceholderWithDefault"}
)
"""The ops whose output is their input."""

_STRUCTURAL = DATAFLOW_OPS | PLACEHOLDERS | {CONTROL_TRIGGER, LOOP_COND, "FakeParam", "DeepCopy"}
_HANDLES = (dtypes.RESOURCE, dtypes.VARIANT)


@dataclass(frozen=True, eq=False)
class Behaviour:
    is_valid: bool = False
    """The op is known and the node fits its definition. No pass touches any other node."""
    inputs: list[DType] = field(default_factory=list)
    outputs: list[DType] = field(default_factory=list)
    takes_reference: list[bool] = field(default_factory=list)
    gives_reference: bool = False
    calls: bool = False
    kernel: Kernel | None = None
    """Only for a node whose outputs are tensors that follow from its inputs, with no effect."""


_OPAQUE = Behaviour()


class Behaviours:
    def __init__(self, library: Library, producer: int) -> None:
        self._library, self._producer = library, producer
        self._by_content: dict[Hashable, Behaviour] = {}
        # The attrs are held, so that no other object can get their id.
        self._by_identity: dict[tuple[str, int], tuple[Mapping[str, Any], Behaviour]] = {}

    def of(self, node: Node) -> Behaviour:
        """The same object for nodes that compute the same function. Not so for constants."""
        key = node.op, id(node.attrs)
        if key not in self._by_identity:
            self._by_identity[key] = node.attrs, self._look_up(node)
        return self._by_identity[key][1]

    def _look_up(self, node: Node) -> Behaviour:
        try:
            definition = self._library.find_op(node.op)
            if definition is None:
                return _OPAQUE
            names = ("dtype",) if node.op == "Const" else definition.attrs
            if not all(name in node.attrs for name in names):
                return _OPAQUE
            key = node.op, len(node.inputs), *(hashable(node.attrs[name]) for name in names)
            if key not in self._by_content:
                definition.validate(node, self._producer)
                outputs = definition.output_dtypes(node.attrs)
                calls = bool(called_functions(node, self._library))
                is_plain = not calls and not any(dtype in _HANDLES for dtype in outputs)
                self._by_content[key] = Behaviour(
                    True,
                    definition.input_dtypes(node.attrs),
                    outputs,
                    [arg.is_ref for arg in definition.inputs for _ in range(arg.count(node.attrs))],
                    any(output.is_ref for output in definition.outputs),
                    calls,
                    self._pure_kernel(node) if is_plain else None,
                )
            return self._by_content[key]
        except MODEL_ERRORS:
            return _OPAQUE

    def _pure_kernel(self, node: Node) -> Kernel | None:
        if node.op in self._library.registered_ops:  # nothing says that a user's op is pure
            return None
        if node.op in _STRUCTURAL or node.op == "Const" or node.op.startswith("Debug"):
            return None
        try:
            # A pure kernel asks nothing of the model that it is in.
            kernel = Kernel(Context(cast(Host, None), node, ""), self._producer)
        except MODEL_ERRORS:
            return None
        return kernel if kernel.is_pure else None
