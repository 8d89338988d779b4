"""Builds a function node by node, and infers the attrs that follow from the inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import MODEL_ERRORS
from headrace.graph import op_table
from headrace.graph.model import ARGUMENT, Function, Node, Port
from headrace.graph.opdef import OpDef
from headrace.graph.passes.editing import UniqueNames, distinct
from headrace.graph.traversal import ancestors, pruned
from headrace.ops.context import Context, Host
from headrace.ops.kernel import Kernel
from headrace.vectorizer.values import Declined, Tensor, Value

# Enough for shape arithmetic. None of them makes a large result from small inputs.
_FOLDED = frozenset(
    {"Identity", "Cast", "Pack", "Unpack", "ConcatV2", "StridedSlice", "Reshape", "ExpandDims"}
    | {"AddV2", "Sub", "Mul", "Neg", "FloorDiv", "FloorMod", "Maximum", "Minimum", "Prod"}
)


def definition_of(op: str) -> OpDef:
    if (definition := op_table.find(op)) is None:
        raise Declined(f"the op {op} is not one of TensorFlow's own")
    return definition


def output_dtypes(node: Node) -> list[DType]:
    return definition_of(node.op).output_dtypes(node.attrs)


class Emitter:
    def __init__(self, name: str) -> None:
        self.name = name
        self.nodes: dict[str, Node] = {}
        self.scope = "batch"
        """Leads the names of new nodes, so that errors point at the user's node."""
        self.controls: tuple[str, ...] = ()
        """What new nodes wait for."""
        self.must_run: list[str] = []
        self._names = UniqueNames()
        self._arguments: list[str] = []
        self._constants: dict[str, list[Array] | None] = {}

    def argument(self, dtype: DType) -> Tensor:
        name = self._names.claim("argument")
        self.nodes[name] = Node(name, ARGUMENT)
        self._arguments.append(name)
        return Tensor(Port(name), dtype)

    def finish(self, results: Sequence[Tensor]) -> Function:
        ports = tuple(result.port for result in results)
        arguments = tuple(self._arguments)
        return pruned(Function(self.name, self.nodes, arguments, ports, distinct(self.must_run)))

    def const(self, value: Any, dtype: DType | None = None) -> Tensor:
        array = np.array(value, dtype)
        if dtype is None and not isinstance(value, np.ndarray) and array.dtype != dtypes.BOOL:
            array = array.astype(dtypes.STRING if array.dtype.kind == "S" else dtypes.INT32)
        array.flags.writeable = False
        return self._add("Const", [], {"value": array, "dtype": array.dtype})[0]

    def op(self, op: str, *inputs: Any, **attrs: Any) -> Tensor:
        return self.ops(op, *inputs, **attrs)[0]

    def ops(self, op: str, *inputs: Any, **attrs: Any) -> list[Tensor]:
        """Takes a list for each list input. An input that is no tensor becomes a constant."""
        definition = definition_of(op)
        groups = [
            (arg, [x.tensor if isinstance(x, Value) else x for x in (xs if arg.is_list else [xs])])
            for arg, xs in zip(definition.inputs, inputs, strict=True)
        ]
        for arg, items in groups:
            for item in items:
                if arg.type_attr and isinstance(item, Tensor):
                    attrs.setdefault(arg.type_attr, item.dtype)
        flat: list[Tensor] = []
        for arg, items in groups:
            dtype = dtypes.from_name(arg.type_name) if arg.type_name else attrs.get(arg.type_attr)
            tensors = [x if isinstance(x, Tensor) else self.const(x, dtype) for x in items]
            if arg.type_attr:
                attrs.setdefault(arg.type_attr, tensors[0].dtype)
            if arg.number_attr:
                attrs[arg.number_attr] = len(tensors)
            if arg.type_list_attr:
                attrs[arg.type_list_attr] = [x.dtype for x in tensors]
            flat += tensors
        return self._add(op, flat, {**definition.defaults, **attrs})

    def copy(self, node: Node, *inputs: Tensor | Value, **changed: Any) -> list[Tensor]:
        """The same op and attrs on other inputs."""
        attrs = {name: node.attrs[name] for name in node.attrs if name[:1] != "_"}
        tensors = [x.tensor if isinstance(x, Value) else x for x in inputs]
        return self._add(node.op, tensors, attrs | changed)

    def keep_last(self) -> None:
        """Run the newest node even if no result needs it."""
        self.must_run.append(next(reversed(self.nodes)))

    def _add(self, op: str, inputs: Sequence[Tensor], attrs: Mapping[str, Any]) -> list[Tensor]:
        name = self._names.claim(f"{self.scope}/{op}")
        controls = () if op == "Const" else self.controls
        node = self.nodes[name] = Node(name, op, tuple(x.port for x in inputs), controls, attrs)
        return [Tensor(Port(name, i), dtype) for i, dtype in enumerate(output_dtypes(node))]

    def constant(self, tensor: Tensor) -> Array | None:
        """Its value, if that is known before the function runs."""
        if tensor.port.node not in self._constants:
            for node in ancestors(self.nodes, [tensor.port.node]):
                if node.name not in self._constants:
                    self._constants[node.name] = self._fold(node)
        outputs = self._constants[tensor.port.node]
        return outputs[tensor.port.output] if outputs else None

    def _fold(self, node: Node) -> list[Array] | None:
        if node.op == "Const":
            return [node.attrs["value"]]
        sources = [self._constants[port.node] for port in node.inputs]
        if node.op not in _FOLDED or not all(sources):
            return None
        inputs = [outputs[port.output] for outputs, port in zip(sources, node.inputs) if outputs]
        try:
            with np.errstate(all="ignore"):
                # A pure op asks nothing of its host.
                return Kernel(Context(cast(Host, None), node, self.name), 0).run(inputs)
        except MODEL_ERRORS:
            return None
