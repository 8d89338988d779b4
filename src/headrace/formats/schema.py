"""The messages of TensorFlow's files, as far as headrace reads them.

They live in a private descriptor pool under our own package, so TensorFlow can share the process.
Fields that are left out survive a binary rewrite as unknown fields.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any, TypeAlias

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory

Message: TypeAlias = Any
"""The classes are built at run time, so a type checker cannot see their fields."""

PACKAGE = "headrace.formats"

# A field is "type name number". "*type" repeats, "{type}" is a map with string keys, and the
# fields marked "|type" form the message's one `oneof`, which is called "kind".
MESSAGES = {
    "Opaque": "",
    "Shape": "*Dimension dim 2, bool unknown_rank 3",
    "Dimension": "int64 size 1",
    "Tensor": """DataType dtype 1, Shape tensor_shape 2, bytes tensor_content 4,
        *float float_val 5, *double double_val 6, *int32 int_val 7, *bytes string_val 8,
        *float scomplex_val 9, *int64 int64_val 10, *bool bool_val 11, *double dcomplex_val 12,
        *int32 half_val 13, *uint32 uint32_val 16, *uint64 uint64_val 17""",
    "VariantTensor": "*bytes variant_val 15",
    "Variant": "string type_name 1, *Tensor tensors 3",
    "SnapshotMetadata": """string run_id 2, int64 version 4, int64 num_elements 6,
        bool finalized 1000""",
    "AttrValue": """|AttrList list 1, |bytes s 2, |int64 i 3, |float f 4, |bool b 5,
        |DataType type 6, |Shape shape 7, |Tensor tensor 8, |string placeholder 9,
        |FunctionRef func 10""",
    "AttrList": """*bytes s 2, *int64 i 3, *float f 4, *bool b 5, *DataType type 6, *Shape shape 7,
        *Tensor tensor 8, *FunctionRef func 9""",
    "FunctionRef": "string name 1, {AttrValue} attr 2",
    "OpList": "*OpDef op 1",
    "OpDef": """string name 1, *ArgDef input_arg 2, *ArgDef output_arg 3, *AttrDef attr 4,
        bool is_stateful 17, *string control_output 20""",
    "ArgDef": """string name 1, DataType type 3, string type_attr 4, string number_attr 5,
        string type_list_attr 6, bool is_ref 16""",
    "AttrDef": "string name 1, string type 2, AttrValue default_value 3",
    "NodeDef": "string name 1, string op 2, *string input 3, string device 4, {AttrValue} attr 5",
    "FunctionDef": """OpDef signature 1, *NodeDef node_def 3, {string} ret 4, {AttrValue} attr 5,
        {string} control_ret 6""",
    "FunctionLibrary": "*FunctionDef function 1, *GradientDef gradient 2",
    "GradientDef": "string function_name 1, string gradient_func 2",
    "Versions": "int32 producer 1, int32 min_consumer 2, *int32 bad_consumers 3",
    "GraphDef": "*NodeDef node 1, FunctionLibrary library 2, Versions versions 4",
    "ConvolutionAxes": """int64 input_batch 1, int64 input_feature 2, *int64 input_spatial 3,
        int64 kernel_input 4, int64 kernel_output 5, *int64 kernel_spatial 6, int64 output_batch 7,
        int64 output_feature 8, *int64 output_spatial 9""",
    # TensorBoard
    "Summary": "*SummaryValue value 1",
    "SummaryValue": """bytes tag 1, |float simple_value 2, |SummaryImage image 4,
        |Histogram histo 5, |SummaryAudio audio 6, string node_name 7, |bytes tensor 8,
        bytes metadata 9""",
    "SummaryImage": """int32 height 1, int32 width 2, int32 colorspace 3,
        bytes encoded_image_string 4""",
    "SummaryAudio": """float sample_rate 1, int64 num_channels 2, int64 length_frames 3,
        bytes encoded_audio_string 4, string content_type 5""",
    "Histogram": """double min 1, double max 2, double num 3, double sum 4, double sum_squares 5,
        *double bucket_limit 6, *double bucket 7""",
    # SentencePiece
    "PieceModel": """*Piece pieces 1, PieceTrainer trainer 2, PieceNormalizer normalizer 3,
        PieceNormalizer denormalizer 5""",
    "Piece": "bytes text 1, float score 2, int32 kind 3",
    "PieceTrainer": """int32 algorithm 3, bool space_is_suffix 24, bool byte_fallback 35,
        bytes unknown_surface 44, bytes start_piece 46, bytes end_piece 47""",
    "PieceNormalizer": """bytes rules 2, bool adds_space 3, bool trims_spaces 4,
        bool escapes_spaces 5""",
    "Encodings": "*Encoding encodings 1",
    "Encoding": "*EncodedPiece pieces 2",
    "EncodedPiece": "bytes text 1, int32 id 2",
    # SavedModel
    "SavedModel": "int64 saved_model_schema_version 1, *MetaGraph meta_graphs 2",
    "MetaGraph": """MetaInfo meta_info_def 1, GraphDef graph_def 2, Saver saver_def 3,
        {Collection} collection_def 4, {Signature} signature_def 5, *AssetFile asset_file_def 6,
        SavedObjects object_graph_def 7""",
    "MetaInfo": "OpList stripped_op_list 2, *string tags 4, string tensorflow_version 5",
    "Saver": """string filename_tensor_name 1, string save_tensor_name 2, string restore_op_name 3,
        bool sharded 5, SaverVersion version 7""",
    "Collection": "|StringList node_list 1, |BytesList bytes_list 2, |AnyList any_list 5",
    "StringList": "*string value 1",
    "BytesList": "*bytes value 1",
    "AnyList": "*google.protobuf.Any value 1",
    "AssetFile": "TensorInfo tensor_info 1, string filename 2",
    "Variable": """string variable_name 1, string initializer_name 2, string snapshot_name 3,
        VariableSlice save_slice_info_def 4, bool is_resource 5, string initial_value_name 6""",
    "VariableSlice": """string full_name 1, *int64 full_shape 2, *int64 var_offset 3,
        *int64 var_shape 4""",
    "Signature": """{TensorInfo} inputs 1, {TensorInfo} outputs 2, string method_name 3,
        {Tensor} defaults 4""",
    "TensorInfo": """|string name 1, |SparseInfo coo_sparse 4, |CompositeInfo composite_tensor 5,
        DataType dtype 2, Shape tensor_shape 3""",
    "SparseInfo": """string values_tensor_name 1, string indices_tensor_name 2,
        string dense_shape_tensor_name 3""",
    "CompositeInfo": "TypeSpec type_spec 1, *TensorInfo components 2",
    "CompositeMetadata": "TypeSpec type_spec_proto 1",
    "TypeSpec": """TypeSpecClass type_spec_class 1, Structure type_state 2,
        string type_spec_class_name 3, int32 num_flat_components 4""",
    "TensorSpec": "Shape shape 2",
    "Structure": """|Opaque none_value 1, |double float64_value 11, |sint64 int64_value 12,
        |string string_value 13, |bool bool_value 14, |Shape tensor_shape_value 31,
        |DataType tensor_dtype_value 32, |TensorSpec tensor_spec_value 33,
        |TypeSpec type_spec_value 34, |TensorSpec bounded_tensor_spec_value 35,
        |StructureList list_value 51, |StructureList tuple_value 52, |StructureDict dict_value 53,
        |NamedTuple named_tuple_value 54, |Tensor tensor_value 55, |Tensor numpy_value 56""",
    "StructureDict": "{Structure} fields 1",
    "NamedTuple": "string name 1, *NamedStructure values 2",
    "NamedStructure": "string key 1, Structure value 2",
    "StructureList": "*Structure values 1",
    "SavedObjects": "*SavedObject nodes 1, {SavedTrace} concrete_functions 2",
    "SavedObject": """*Child children 1, *Slot slot_variables 3, SavedAsset asset 5,
        SavedFunction function 6, SavedVariable variable 7, BareTrace bare_concrete_function 8,
        SavedConstant constant 9, Opaque resource 10""",
    "SavedAsset": "int32 asset_file_def_index 1",
    "SavedConstant": "string operation 1",
    "SavedVariable": "DataType dtype 1, Shape shape 2, string name 6",
    "SavedFunction": "*string concrete_functions 1, FunctionSpec function_spec 2",
    "BareTrace": """string concrete_function_name 1, *string argument_keywords 2,
        FunctionSpec function_spec 4""",
    "FunctionSpec": "Structure fullargspec 1, bool is_method 2",
    "SavedTrace": """*int32 bound_inputs 2, Structure canonicalized_input_signature 3,
        Structure output_signature 4""",
    "Child": "int32 node_id 1, string local_name 2",
    "Slot": "int32 original_variable_node_id 1, string slot_name 2, int32 slot_variable_node_id 3",
    # Checkpoints
    "CheckpointObjects": "*CheckpointObject nodes 1",
    "CheckpointObject": "*Child children 1, *CheckpointValue attributes 2, *Slot slot_variables 3",
    "CheckpointValue": "string checkpoint_key 3",
    "BundleHeader": "int32 num_shards 1, int32 endianness 2, Versions version 3",
    "BundleEntry": """DataType dtype 1, Shape shape 2, int32 shard_id 3, int64 offset 4,
        int64 size 5, fixed32 crc32c 6, *Slice slices 7""",
    "Slice": "*Extent extent 1",
    "Extent": "int64 start 1, |int64 length 2",
    "V1Record": "V1Index meta 1, V1Slice data 2",
    "V1Index": "*V1Entry tensor 1",
    "V1Entry": "string name 1, Shape shape 2, DataType type 3, *Slice slice 4",
    "V1Slice": "string name 1, Slice slice 2, Tensor data 3",
}

# In the order of their numbers, from 1. Text files spell these out.
_DATA_TYPES = """FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32
    BFLOAT16 QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64 FLOAT8_E5M2
    FLOAT8_E4M3FN FLOAT8_E4M3FNUZ FLOAT8_E4M3B11FNUZ FLOAT8_E5M2FNUZ INT4 UINT4 INT2 UINT2
    FLOAT4_E2M1FN"""
_TYPE_SPEC_CLASSES = """SPARSE_TENSOR INDEXED_SLICES RAGGED_TENSOR TENSOR_ARRAY DATA_DATASET
    DATA_ITERATOR OPTIONAL PER_REPLICA VARIABLE ROW_PARTITION RESERVED REGISTERED_TYPE
    EXTENSION_TYPE"""
_ENUMS = {
    "DataType": {"DT_INVALID": 0}
    | {f"DT_{name}": number for number, name in enumerate(_DATA_TYPES.split(), 1)}
    | {f"DT_{name}_REF": number for number, name in enumerate(_DATA_TYPES.split(), 101)},
    "SaverVersion": {"LEGACY": 0, "V1": 1, "V2": 2},
    "TypeSpecClass": {"UNKNOWN": 0}
    | {f"{name}_SPEC": number for number, name in enumerate(_TYPE_SPEC_CLASSES.split(), 1)},
}

_Field = descriptor_pb2.FieldDescriptorProto


def _add_field(message: Message, spec: str, name: str, number: int, enums: Container[str]) -> None:
    field = message.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
    if spec[0] == "{":
        entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
        entry.options.map_entry = True
        _add_field(entry, "string", "key", 1, enums)
        _add_field(entry, spec[1:-1], "value", 2, enums)
        spec = f"*{message.name}.{entry.name}"
    if spec[0] == "*":
        field.label = _Field.LABEL_REPEATED
    if spec[0] == "|":
        if not message.oneof_decl:
            message.oneof_decl.add(name="kind")
        field.oneof_index = 0
    type_name = spec.lstrip("*|")
    if type_name.islower():
        field.type = _Field.Type.Value(f"TYPE_{type_name.upper()}")
    else:
        field.type = _Field.TYPE_ENUM if type_name in enums else _Field.TYPE_MESSAGE
        field.type_name = f".{type_name}" if type_name[0].islower() else f".{PACKAGE}.{type_name}"


def build_pool(messages: dict[str, str], **more: dict[str, int]) -> descriptor_pool.DescriptorPool:
    """`more` are further enums."""
    enums = _ENUMS | more
    file = descriptor_pb2.FileDescriptorProto(
        name="headrace/formats.proto",
        package=PACKAGE,
        syntax="proto3",
        dependency=[any_pb2.DESCRIPTOR.name],
    )
    for enum_name, values in enums.items():
        enum = file.enum_type.add(name=enum_name)
        for name, number in values.items():
            enum.value.add(name=name, number=number)
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for spec, name, digits in (field.split() for field in fields.split(",") if field):
            _add_field(message, spec, name, int(digits), enums)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(any_pb2.DESCRIPTOR.serialized_pb)
    pool.AddSerializedFile(file.SerializeToString())
    return pool


_POOL = build_pool(MESSAGES)


def new(message_name: str, /, **fields: Any) -> Message:
    descriptor = _POOL.FindMessageTypeByName(f"{PACKAGE}.{message_name}")
    return message_factory.GetMessageClass(descriptor)(**fields)


def data_type_label(number: int) -> str:
    """A name for any value of the `DataType` enum, supported or not."""
    labels = (label for label, value in _ENUMS["DataType"].items() if value == number)
    return next(labels, f"number {number}")
