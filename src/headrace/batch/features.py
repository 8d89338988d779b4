"""Finds the features that a model parses from tf.Examples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from headrace.batch.columns import Wanted
from headrace.dtypes import Array
from headrace.formats.saved_model.header import TensorInfo
from headrace.graph.model import Function, Library, Node, Port
from headrace.graph.passes.bodies import origin
from headrace.graph.passes.inline import inline_calls
from headrace.graph.traversal import reachable_nodes

_PARSERS = "ParseExample", "ParseExampleV2", "ParseSingleExample"


class _Computed(Exception):
    """The name of a feature is no constant."""


def parsed_features(function: Function, library: Library) -> Wanted:
    """Nothing, unless all are known."""
    infos, required = dict[str, TensorInfo](), dict[str, None]()
    try:
        for holder, node in reachable_nodes(inline_calls(function, library, _never), library):
            for info, is_required in _features(holder.nodes, node) if node.op in _PARSERS else ():
                infos.setdefault(info.name, info)
                required |= {info.name: None} if is_required else {}
    except _Computed:
        return Wanted()
    return Wanted(infos, list(required))


def _never(*_: object) -> bool:
    return False


def _features(nodes: Mapping[str, Node], node: Node) -> Iterator[tuple[TensorInfo, bool]]:
    """Each under its name, and whether a record must have it."""
    attrs, inputs, count = node.attrs, node.inputs, len(node.attrs["Tdense"])
    defaults, list_types = inputs[len(inputs) - count :], list(attrs["sparse_types"])
    if node.op == "ParseSingleExample":
        lists, dense = attrs["sparse_keys"], attrs["dense_keys"]
    elif node.op == "ParseExample":
        keys = _keys(nodes, inputs[2 : len(inputs) - count])
        lists, dense = keys[: len(list_types)], keys[len(list_types) :]
    else:
        lists, dense = _keys(nodes, inputs[2:5:2]), _keys(nodes, inputs[3:4])
        list_types += attrs["ragged_value_types"]
    for key, dtype, shape, default in zip(dense, attrs["Tdense"], attrs["dense_shapes"], defaults):
        value = _constant(nodes, default)
        is_required = value is not None and not value.size and None not in (shape or ())
        yield TensorInfo(_text(key), dtype, (None, *(shape or ()))), is_required
    for key, dtype in zip(lists, list_types):
        yield TensorInfo(_text(key), dtype, (None, None)), False


def _text(key: bytes | str) -> str:
    return key if isinstance(key, str) else key.decode(errors="surrogateescape")


def _constant(nodes: Mapping[str, Node], port: Port) -> Array | None:
    value = nodes[origin(nodes, port).node].attrs.get("value")
    return value if isinstance(value, np.ndarray) else None


def _keys(nodes: Mapping[str, Node], ports: Sequence[Port]) -> list[Any]:
    keys = []
    for port in ports:
        if (value := _constant(nodes, port)) is None or not value.dtype.hasobject:
            raise _Computed
        keys += value.ravel().tolist()
    return keys
