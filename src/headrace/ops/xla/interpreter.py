"""Lowers a StableHLO module op by op, with its calls inlined."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from headrace.errors import MODEL_ERRORS, InvalidArgumentError, UnimplementedError
from headrace.formats.stablehlo.model import (
    TOKEN,
    TUPLE,
    Module,
    Name,
    Operation,
    Region,
    TensorType,
    Type,
    Unsupported,
)
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.xla.computations import Computation, visible
from headrace.ops.xla.rules import CUSTOM_CALLS, OPS, Caller, require

_FAMILIES = """control elementwise indexing layout linear_algebra normalization products random_bits
    reductions sharding sorting"""
for _family in _FAMILIES.split():
    importlib.import_module(f"headrace.ops.xla.{_family}")

_CONFIGURATIONS = "backend_config", "mhlo.backend_config", "mhlo.attributes", "tf.backend_config"

Scope = dict[Name, Any]
"""What each name of a function stands for: a `Value`, `TOKEN`, or a tuple of these."""


class Interpreter:
    def __init__(self, module: Module, caller: Caller) -> None:
        self._module, self._caller = module, caller

    def call(self, name: str, b: OpBuilder, arguments: Sequence[Any]) -> list[Any]:
        return self._run(self._module[name], {}, b, arguments)

    def _run(
        self, region: Region, scope: Scope, b: OpBuilder, arguments: Sequence[Any]
    ) -> list[Any]:
        scope.update(zip(region.arguments, _as_declared(b, arguments, region.arguments)))
        for op in region.operations:
            operands = [visible(b, scope[name]) for name in op.operands]
            results = b.decided(partial(self._lower, b, op, scope, operands))
            scope.update(zip(op.results, results))
        return [visible(b, scope[name]) for name in region.results]

    def _lower(self, b: OpBuilder, op: Operation, scope: Scope, operands: list[Any]) -> list[Any]:
        operands = [b.refined(x) if isinstance(x, Value) else x for x in operands]
        try:
            for name in op.results:
                _refuse_unsupported(name.type)
            return _as_declared(b, self._apply(b, op, scope, operands), op.results)
        except MODEL_ERRORS as error:
            if error.node is None:
                error.args = (f"the module's {op.name}: {error}",)
            raise error.at_node(b.context.node.name, b.context.node.op) from None

    def _apply(self, b: OpBuilder, op: Operation, scope: Scope, operands: list[Any]) -> list[Any]:
        attributes, types = op.attributes, [name.type for name in op.results]
        if op.name == "call":
            return self.call(attributes["callee"], b, operands)
        if op.name == "custom_call":
            return self._custom_call(b, attributes, operands, types)
        if op.name == "composite":
            if (name := attributes["name"]) not in CUSTOM_CALLS or not name.startswith("chlo."):
                return self.call(attributes["decomposition"], b, operands)
            offered = attributes["composite_attributes"] | self._context(types, [])
            return CUSTOM_CALLS[name].apply(b, operands, offered)
        if op.name not in OPS:
            raise UnimplementedError("headrace does not support this op")
        regions = [self._computation(region, scope) for region in op.regions]
        return OPS[op.name].apply(b, operands, attributes | self._context(types, regions))

    def _computation(self, region: Region, scope: Scope) -> Computation:
        unchanged = {i for i, (x, y) in enumerate(zip(region.arguments, region.results)) if x is y}
        return Computation(partial(self._run, region, scope), unchanged)

    def _context(self, types: list[Type], regions: list[Computation]) -> dict[str, Any]:
        result = types[0] if types else None
        return {"results": types, "result": result, "regions": regions, "caller": self._caller}

    def _custom_call(
        self, b: OpBuilder, attributes: Mapping[str, Any], operands: list[Any], types: list[Type]
    ) -> list[Any]:
        offered = dict(attributes)
        for name in _CONFIGURATIONS:
            offered |= attributes[name] if isinstance(attributes.get(name), dict) else {}
        regions = [Computation(partial(self.call, x)) for x in attributes["called_computations"]]
        offered |= self._context([x for x in types if x != TOKEN], regions)
        # The last operands may only spell out the results' shapes.
        count = len(operands) - np.size(attributes.get("indices_of_shape_operands", ()))
        offered["result_shapes"] = operands[count:]
        tensors = [x for x in operands[:count] if x is not TOKEN]
        results = find_custom_call(attributes["call_target_name"])(b, tensors, offered)
        if types == [TUPLE]:
            return [tuple(results)]
        for position in (i for i, kind in enumerate(types) if kind == TOKEN):
            results.insert(position, TOKEN)
        return results


def find_custom_call(target: str) -> Callable[..., list[Any]]:
    if target not in CUSTOM_CALLS:
        raise UnimplementedError(f"headrace does not support the custom call {target[:80]!r}")
    return CUSTOM_CALLS[target].apply


def _refuse_unsupported(kind: Type) -> None:
    if isinstance(kind, Unsupported):
        raise UnimplementedError(f"headrace does not support {kind.what}")


def _as_declared(b: OpBuilder, items: Sequence[Any], names: Sequence[Name]) -> list[Any]:
    require(len(items) == len(names), f"it has {len(items)} values for {len(names)} names")
    return [_typed(b, item, name.type) for item, name in zip(items, names)]


def _typed(b: OpBuilder, item: Any, kind: Type) -> Any:
    """With the sizes that its type fixes."""
    _refuse_unsupported(kind)
    if not isinstance(kind, TensorType):
        return item
    if isinstance(item, Value) and item.dtype == kind.dtype:
        if kind.shape is None:
            return item
        pairs = list(zip(item.shape, kind.shape))
        if item.rank == len(kind.shape) and all(n is None or size == n for size, n in pairs):
            if all(n is None or type(size) is int for size, n in pairs):
                return item
            shape = tuple(size if n is None else n for size, n in pairs)
            return b.emit("reshape", [item], shape=shape)
    raise InvalidArgumentError(f"the module expects {kind}, but got {item}")
