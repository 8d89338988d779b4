"""The versions of StableHLO's ops, and the attributes that each has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.formats.stablehlo.cursor import damaged
from headrace.formats.stablehlo.model import Unsupported

NEWEST = "1.20"
"""The version of StableHLO that this table is from. Later modules may well keep to its ops."""

_WITHOUT_ATTRIBUTES = """abs add after_all and atan2 bitcast_convert case ceil clamp complex convert
    count_leading_zeros create_token divide dynamic_pad dynamic_reshape dynamic_update_slice floor
    if imag is_finite maximum minimum multiply negate not optimization_barrier or partition_id
    popcnt power real real_dynamic_slice remainder replica_id reshape return round_nearest_afz
    round_nearest_even select shift_left shift_right_arithmetic shift_right_logical sign subtract
    tuple while xor"""
_WITH_ACCURACY = """cbrt cosine exponential exponential_minus_one log log_plus_one logistic rsqrt
    sine sqrt tan tanh"""

# An attribute is "name:kind", with a kind from `_KINDS`. One without a kind is not needed.
_BATCH_NORM = "epsilon:float feature_index:int"
_COMPOSITE = "composite_attributes:dict decomposition:str name:str version"
_CONVOLUTION = """batch_group_count:int feature_group_count:int input_batch_dimension:int
    input_feature_dimension:int input_spatial_dimensions:ints kernel_input_feature_dimension:int
    kernel_output_feature_dimension:int kernel_spatial_dimensions:ints lhs_dilation:ints
    output_batch_dimension:int output_feature_dimension:int output_spatial_dimensions:ints
    precision_config rhs_dilation:ints window_reversal:ints window_strides:ints"""
_CUSTOM_CALL = """api_version backend_config call_target_name:str called_computations:strs
    has_side_effect operand_layouts output_operand_aliases result_layouts"""
_DOT = """lhs_batching_dimensions:ints lhs_contracting_dimensions:ints precision_config
    rhs_batching_dimensions:ints rhs_contracting_dimensions:ints"""
_ALGORITHM = """accumulation_type allow_imprecise_accumulation lhs_component_count
    lhs_precision_type num_primitive_operations rhs_component_count rhs_precision_type"""
_GATHER = """collapsed_slice_dims:ints index_vector_dim:int indices_are_sorted offset_dims:ints
    start_index_map:ints"""
_GATHER_BATCHES = "operand_batching_dims:ints start_indices_batching_dims:ints"
_GROUPS = "channel_id replica_groups"
_SCATTER = """index_vector_dim:int indices_are_sorted inserted_window_dims:ints
    scatter_dims_to_operand_dims:ints unique_indices update_window_dims:ints"""
_WINDOW = "padding:ints window_dimensions:ints window_strides:ints"

_OPS = {
    **{f"{name}_v1": "" for name in f"{_WITHOUT_ATTRIBUTES} {_WITH_ACCURACY}".split()},
    **{f"{name}_v2": "result_accuracy" for name in _WITH_ACCURACY.split()},
    **{f"all_gather_v{n}": f"{_GROUPS} all_gather_dim use_global_device_ids" for n in (1, 2)},
    **{f"all_reduce_v{n}": f"{_GROUPS} use_global_device_ids" for n in (1, 2)},
    **{
        f"all_to_all_v{n}": f"{_GROUPS} concat_dimension split_count split_dimension"
        for n in (1, 2)
    },
    "batch_norm_grad_v1": _BATCH_NORM,
    "batch_norm_inference_v1": _BATCH_NORM,
    "batch_norm_training_v1": _BATCH_NORM,
    "broadcast_in_dim_v1": "broadcast_dimensions:ints",
    "broadcast_v1": "broadcast_sizes:ints",
    "call_v1": "callee:str",
    "cholesky_v1": "lower:bool",
    "collective_broadcast_v1": _GROUPS,
    "collective_permute_v1": "channel_id source_target_pairs",
    "compare_v1": "compare_type:str comparison_direction:str",
    "composite_v1": _COMPOSITE,
    "composite_v2": _COMPOSITE,
    "concatenate_v1": "dimension:int",
    "constant_v1": "value:tensor",
    "convolution_v1": f"{_CONVOLUTION} padding:ints",
    "custom_call_v1": _CUSTOM_CALL,
    "custom_call_v2": f"{_CUSTOM_CALL} result_tilings",
    "dot_general_v1": _DOT,
    "dot_general_v2": f"{_DOT} {_ALGORITHM}",
    "dot_v1": "precision_config",
    "dynamic_broadcast_in_dim_v1": """broadcast_dimensions:ints known_expanding_dimensions
        known_nonexpanding_dimensions""",
    "dynamic_conv_v1": f"{_CONVOLUTION} padding:ints",
    "dynamic_conv_v2": _CONVOLUTION,
    "dynamic_gather_v1": _GATHER,
    "dynamic_gather_v2": f"{_GATHER} {_GATHER_BATCHES}",
    "dynamic_iota_v1": "iota_dimension:int",
    "dynamic_slice_v1": "slice_sizes:ints",
    "einsum_v1": "einsum_config:str",
    "fft_v1": "fft_length:ints fft_type:str",
    "func_v1": "arg_attrs function_type res_attrs sym_name:str sym_visibility",
    "gather_v1": f"{_GATHER} slice_sizes:ints",
    "gather_v2": f"{_GATHER} {_GATHER_BATCHES} slice_sizes:ints",
    "get_dimension_size_v1": "dimension:int",
    "get_tuple_element_v1": "index:int",
    "iota_v1": "iota_dimension:int",
    "map_v1": "dimensions",
    "pad_v1": "edge_padding_high:ints edge_padding_low:ints interior_padding:ints",
    "reduce_precision_v1": "exponent_bits:int mantissa_bits:int",
    "reduce_scatter_v1": f"{_GROUPS} scatter_dimension use_global_device_ids",
    "reduce_v1": "dimensions:ints",
    "reduce_window_v1": f"{_WINDOW} base_dilations:ints window_dilations:ints",
    "reverse_v1": "dimensions:ints",
    "rng_bit_generator_v1": "rng_algorithm:str",
    "rng_v1": "rng_distribution:str",
    "scatter_v1": _SCATTER,
    "scatter_v2": f"{_SCATTER} input_batching_dims:ints scatter_indices_batching_dims:ints",
    "select_and_scatter_v1": _WINDOW,
    "set_dimension_size_v1": "dimension:int",
    "slice_v1": "limit_indices:ints start_indices:ints strides:ints",
    "sort_v1": "dimension:int is_stable",
    "transpose_v1": "permutation:ints",
    "triangular_solve_v1": "left_side:bool lower:bool transpose_a:str unit_diagonal:bool",
    "unary_einsum_v1": "einsum_config:str",
}

ATTRIBUTES = {
    op: dict(sorted(spec.partition(":")[::2] for spec in specs.split()))
    for op, specs in _OPS.items()
}
"""For each op, the kinds of its attributes, in the order in which they are stored."""

_MOST_INTS = 128  # two for each axis

_KINDS: dict[str, Callable[[Any], bool]] = {
    "bool": lambda x: type(x) is bool,
    "int": lambda x: type(x) is int,
    "float": lambda x: type(x) is float,
    "str": lambda x: type(x) is str,
    "dict": lambda x: type(x) is dict,
    "strs": lambda x: type(x) is list and all(type(item) is str for item in x),
    "ints": lambda x: isinstance(x, np.ndarray) and x.dtype.kind in "biu" and x.size <= _MOST_INTS,
    "tensor": lambda x: isinstance(x, np.ndarray | Unsupported),
}


def checked(op: str, attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a known op, with flat tuples in place of tensors of ints."""
    result = dict(attributes)
    for name, kind in ATTRIBUTES[op].items():
        value = result.setdefault(name, None)
        if kind and not _KINDS[kind](value):
            raise damaged(f"the attribute {name} of {op} is missing or of the wrong kind")
        if kind == "ints":
            result[name] = tuple(map(int, value.flat))
    return result
