"""Op definitions that a file brings along: function signatures, and custom ops."""

from __future__ import annotations

from headrace import dtypes
from headrace.errors import Error
from headrace.formats import schema
from headrace.formats.saved_model.attrs import decode_attr
from headrace.formats.schema import Message
from headrace.formats.tensor_proto import decode_dtype
from headrace.graph.opdef import ArgDef, AttrDef, OpDef


def decode_op_def(op: Message) -> OpDef:
    """Enough to resolve names and fill in defaults. Constraints on attrs are left out."""
    return OpDef(
        name=op.name,
        inputs=tuple(map(_decode_arg, op.input_arg)),
        outputs=tuple(map(_decode_arg, op.output_arg)),
        attrs={attr.name: _decode_attr_def(attr) for attr in op.attr},
        stateful=op.is_stateful,
    )


def _decode_arg(arg: Message) -> ArgDef:
    return ArgDef(
        name=arg.name,
        type_name=_type_name(arg.type) if arg.type else "",
        type_attr=arg.type_attr,
        number_attr=arg.number_attr,
        type_list_attr=arg.type_list_attr,
        is_ref=arg.is_ref,
    )


def _type_name(number: int) -> str:
    try:
        return dtypes.name(decode_dtype(number))
    except Error:  # it matters only once something asks for the argument's dtype
        return schema.data_type_label(number)


def _decode_attr_def(attr: Message) -> AttrDef:
    if attr.HasField("default_value"):
        try:
            default = decode_attr(attr.default_value, {})
        except Error:  # it matters only to a node that leaves the attr out
            return AttrDef(attr.name, attr.type)
        return AttrDef(attr.name, attr.type, required=False, default=default)
    return AttrDef(attr.name, attr.type)
