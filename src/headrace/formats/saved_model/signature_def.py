"""Signatures: which tensors of a graph a caller feeds and fetches, and under what names."""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import Error
from headrace.formats.saved_model.graph_def import parse_port
from headrace.formats.saved_model.header import SignatureDef, TensorInfo
from headrace.formats.schema import Message
from headrace.formats.tensor_proto import decode_dtype, decode_shape, decode_tensor
from headrace.graph import op_table
from headrace.graph.model import Graph

__all__ = ["SignatureDef", "TensorInfo", "decode_signature"]

_KIND_BY_TYPE_SPEC_CLASS = {1: "sparse", 3: "ragged"}


def decode_signature(signature: Message, graph: Graph) -> SignatureDef:
    inputs, outputs, defaults = signature.inputs, signature.outputs, signature.defaults
    return SignatureDef(
        inputs={key: _decode_info(inputs[key], graph) for key in sorted(inputs)},
        outputs={key: _decode_info(outputs[key], graph) for key in sorted(outputs)},
        defaults={key: decode_tensor(defaults[key]) for key in sorted(defaults)},
    )


def _decode_info(info: Message, graph: Graph) -> TensorInfo:
    if info.HasField("composite_tensor"):
        return _decode_composite(info.composite_tensor, graph)
    shape = decode_shape(info.tensor_shape) if info.HasField("tensor_shape") else None
    if not info.HasField("coo_sparse"):
        return TensorInfo(info.name, _dtype(info.dtype, info.name, graph), shape)
    names = info.coo_sparse
    dtype = _dtype(info.dtype, names.values_tensor_name, graph)
    rank = None if shape is None else len(shape)
    components = (
        TensorInfo(names.indices_tensor_name, dtypes.INT64, (None, rank)),
        TensorInfo(names.values_tensor_name, dtype, (None,)),
        TensorInfo(names.dense_shape_tensor_name, dtypes.INT64, (rank,)),
    )
    return TensorInfo("", dtype, shape, "sparse", components)


def _decode_composite(composite: Message, graph: Graph) -> TensorInfo:
    components = tuple(_decode_info(component, graph) for component in composite.components)
    kind = _KIND_BY_TYPE_SPEC_CLASS.get(composite.type_spec.type_spec_class)
    if not components or kind is None or (kind == "sparse" and len(components) != 3):
        return TensorInfo("", dtypes.VARIANT, None, "composite", components)
    # The state of both type specs is a tuple that starts with the dense shape.
    state = composite.type_spec.type_state.tuple_value.values
    shape = decode_shape(state[0].tensor_shape_value) if state else None
    values = components[1 if kind == "sparse" else 0]
    return TensorInfo("", values.dtype, shape, kind, components)


def _dtype(number: int, tensor_name: str, graph: Graph) -> DType:
    """One odd signature must not keep the others from loading, so this never raises."""
    try:
        if number:
            return decode_dtype(number)
        # A signature that was put together by hand may leave the dtype out.
        port = parse_port(tensor_name)
        node = graph.nodes[port.node]
        op_def = op_table.find(node.op)
        return op_def.output_dtypes(node.attrs)[port.output] if op_def else dtypes.VARIANT
    except (Error, LookupError):
        return dtypes.VARIANT
