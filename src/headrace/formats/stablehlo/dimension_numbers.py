"""The messages in which `Xla*` nodes say what each axis is for, under StableHLO's names."""

from __future__ import annotations

from typing import Any

from google.protobuf import message_factory
from google.protobuf.message import DecodeError

from headrace.errors import InvalidArgumentError
from headrace.formats import schema

_POOL = schema.build_pool(
    {
        "Dot": """*int64 lhs_contracting_dimensions 1, *int64 rhs_contracting_dimensions 2,
            *int64 lhs_batching_dimensions 3, *int64 rhs_batching_dimensions 4""",
        "Convolution": """int64 kernel_input_feature_dimension 3,
            int64 kernel_output_feature_dimension 4, *int64 kernel_spatial_dimensions 6,
            int64 input_batch_dimension 7, int64 input_feature_dimension 8,
            int64 output_batch_dimension 9, int64 output_feature_dimension 10,
            *int64 input_spatial_dimensions 11, *int64 output_spatial_dimensions 12""",
        "Gather": """*int64 offset_dims 1, *int64 collapsed_slice_dims 2, *int64 start_index_map 3,
            int64 index_vector_dim 4, *int64 operand_batching_dims 5,
            *int64 start_indices_batching_dims 6""",
        "Scatter": """*int64 update_window_dims 1, *int64 inserted_window_dims 2,
            *int64 scatter_dims_to_operand_dims 3, int64 index_vector_dim 4,
            *int64 input_batching_dims 5, *int64 scatter_indices_batching_dims 6""",
        "Sharding": "*int64 tile_assignment_dimensions 3",
    }
)


def parse_numbers(name: str, data: bytes) -> dict[str, Any]:
    descriptor = _POOL.FindMessageTypeByName(f"{schema.PACKAGE}.{name}")
    try:
        message = message_factory.GetMessageClass(descriptor).FromString(data)
    except DecodeError:
        raise InvalidArgumentError(f"its attr is no valid {name.lower()} description") from None
    fields = ((field.name, getattr(message, field.name)) for field in descriptor.fields)
    return {field: x if isinstance(x, int) else tuple(x) for field, x in fields}
