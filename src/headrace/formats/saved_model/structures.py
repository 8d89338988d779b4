"""Decode the nests of Python values and type specs that describe a traced function."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from headrace import dtypes
from headrace.errors import DataLossError, UnimplementedError
from headrace.formats.saved_model.header import TensorInfo
from headrace.formats.saved_model.traces import named_tuple
from headrace.formats.schema import Message
from headrace.formats.tensor_proto import decode_dtype, decode_shape, decode_tensor
from headrace.graph.model import PartialShape

_SPARSE, _RAGGED = 1, 3
_SPECS = "tensor_spec_value", "bounded_tensor_spec_value", "type_spec_value"
_PLAIN = "float64_value", "int64_value", "string_value", "bool_value"


def decode_structure(value: Message, leaf: Callable[[Message], Any] = lambda _: None) -> Any:
    """`leaf` is given each spec, in the order in which TensorFlow flattens them."""
    kind = value.WhichOneof("kind")
    if kind in (None, "none_value"):
        return None
    content = getattr(value, kind)
    if kind in _PLAIN:
        return content
    if kind in _SPECS:
        return leaf(value)
    if kind == "tensor_dtype_value":
        return decode_dtype(content)
    if kind == "tensor_shape_value":
        return decode_shape(content)
    if kind in ("tensor_value", "numpy_value"):
        return decode_tensor(content)
    if kind == "dict_value":
        return {key: decode_structure(content.fields[key], leaf) for key in sorted(content.fields)}
    if kind == "named_tuple_value":
        values = [decode_structure(pair.value, leaf) for pair in content.values]
        return named_tuple(content.name, tuple(pair.key for pair in content.values), values)
    items = [decode_structure(item, leaf) for item in content.values]
    return items if kind == "list_value" else tuple(items)


def decode_spec(value: Message, tensors: Iterator[TensorInfo]) -> TensorInfo:
    """It takes as many of a function's flat arguments or results as it has components."""
    if (kind := value.WhichOneof("kind")) != "type_spec_value":
        [tensor] = _take(tensors, 1)
        return _shaped(tensor, decode_shape(getattr(value, kind).shape))
    spec = value.type_spec_value
    if spec.type_spec_class not in (_SPARSE, _RAGGED):
        if spec.num_flat_components < 1:
            raise UnimplementedError(f"it takes or gives a {spec.type_spec_class_name}")
        parts = _take(tensors, spec.num_flat_components)
        return TensorInfo("", dtypes.VARIANT, None, "composite", tuple(parts))
    state = spec.type_state.tuple_value.values
    if len(state) < (2 if spec.type_spec_class == _SPARSE else 4):
        raise DataLossError("the type of a sparse or ragged tensor is incomplete")
    shape = decode_shape(state[0].tensor_shape_value)
    if spec.type_spec_class == _SPARSE:
        rank = None if shape is None else len(shape)
        components = tuple(map(_shaped, _take(tensors, 3), [(None, rank), (None,), (rank,)]))
        return TensorInfo("", components[1].dtype, shape, "sparse", components)
    values, *splits = _take(tensors, 1 + max(state[2].int64_value, 0))
    if not splits:
        return _shaped(values, shape)
    values = _shaped(values, None if shape is None else (None, *shape[len(splits) + 1 :]))
    components = values, *(_shaped(each, (None,)) for each in splits)
    return TensorInfo("", values.dtype, shape, "ragged", components)


def _take(tensors: Iterator[TensorInfo], count: int) -> list[TensorInfo]:
    if len(taken := list(itertools.islice(tensors, min(count, 1 << 31)))) < count:
        raise DataLossError("its description has more tensors than its graph")
    return taken


def _shaped(tensor: TensorInfo, shape: PartialShape) -> TensorInfo:
    return TensorInfo(tensor.name, tensor.dtype, shape)
