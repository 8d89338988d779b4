"""Common subexpression elimination: keep one of each set of equal pure nodes."""

from __future__ import annotations

import zlib
from collections.abc import Hashable

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.formats.saved_model.library import hashable
from headrace.graph.model import Function, Node, Port
from headrace.optimize.scope import Scope
from headrace.optimize.sweep import Sweep

_COMMUTATIVE = frozenset({"Mul", "Equal", "NotEqual", "LogicalAnd", "LogicalOr", "AddV2"})
_COMPARED_WHOLE = 256


def merge_duplicates(function: Function, scope: Scope) -> Function:
    first: dict[Hashable, Node] = {}

    def merge(sweep: Sweep, node: Node) -> None:
        behaviour = sweep.behaviour(node)
        value = sweep.value(Port(node.name)) if node.op == "Const" else None
        if value is not None:
            identity = _fingerprint(value)
        elif behaviour.kernel or (node.op == "Switch" and not sweep.may_change(node)):
            commutes = node.op in _COMMUTATIVE and behaviour.inputs[0] != dtypes.STRING
            identity = behaviour, *(sorted(node.inputs) if commutes else node.inputs)
        else:
            return
        other = first.setdefault((identity, frozenset(node.controls)), node)
        if other is node or (value is not None and not _same(value, other.attrs["value"])):
            return
        sweep.control_aliases[node.name] = (other.name,)
        for position in range(len(behaviour.outputs)):
            sweep.aliases[Port(node.name, position)] = Port(other.name, position)

    return Sweep(function, scope).run(merge)


def _is_compared_whole(value: Array) -> bool:
    return value.size <= _COMPARED_WHOLE or value.dtype == dtypes.STRING or not any(value.strides)


def _fingerprint(value: Array) -> Hashable:
    if _is_compared_whole(value):
        return hashable(value)
    return dtypes.name(value.dtype), value.shape, zlib.crc32(_bytes(value).data)


def _same(a: Array, b: Array) -> bool:
    """Bit for bit, given equal fingerprints."""
    return _is_compared_whole(a) or np.array_equal(_bytes(a), _bytes(b))


def _bytes(value: Array) -> Array:
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8)
