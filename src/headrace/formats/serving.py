"""TensorFlow Serving's messages: those of its services, its warm-up logs and its config files."""

from __future__ import annotations

import functools
import re
from typing import Any

from google.protobuf import json_format, message_factory, text_format
from google.protobuf.message import DecodeError

from headrace.errors import InvalidArgumentError
from headrace.formats import schema
from headrace.formats.schema import Message

# Metadata shows a signature whole, so these have the fields that loading a model does without.
_SIGNATURES = {
    "SignatureDefMap": "{Signature} signature_def 1",
    "Dimension": "int64 size 1, string name 2",
    "TypeSpec": """TypeSpecClass type_spec_class 1, Structure type_state 2,
        string type_spec_class_name 3, int32 num_flat_components 4""",
    "Structure": """|Opaque none_value 1, |double float64_value 11, |sint64 int64_value 12,
        |string string_value 13, |bool bool_value 14, |Shape tensor_shape_value 31,
        |DataType tensor_dtype_value 32, |TensorSpec tensor_spec_value 33,
        |TypeSpec type_spec_value 34, |StructureList list_value 51, |StructureList tuple_value 52,
        |StructureDict dict_value 53""",
    "StructureDict": "{Structure} fields 1",
    "TensorSpec": "string name 1, Shape shape 2, DataType dtype 3",
}

# Examples, and the tensors of a response, stay serialised. That is the same on the wire.
_SERVICES = {
    "Int64Value": "int64 value 1",
    "ModelSpec": """string name 1, |Int64Value version 2, string signature_name 3,
        |string version_label 4""",
    "PredictRequest": "ModelSpec model_spec 1, {Tensor} inputs 2, *string output_filter 3",
    "PredictResponse": "{bytes} outputs 1, ModelSpec model_spec 2",
    "Input": "|ExampleList example_list 1, |ExampleList example_list_with_context 2",
    "ExampleList": "*bytes examples 1, bytes context 2",
    "ExamplesRequest": "ModelSpec model_spec 1, Input input 2",  # to classify, or to regress
    "Class": "bytes label 1, float score 2",
    "Classifications": "*Class classes 1",
    "ClassificationResult": "*Classifications classifications 1",
    "ClassificationResponse": "ClassificationResult result 1, ModelSpec model_spec 2",
    "Regression": "float value 1",
    "RegressionResult": "*Regression regressions 1",
    "RegressionResponse": "RegressionResult result 1, ModelSpec model_spec 2",
    "InferenceTask": "ModelSpec model_spec 1, string method_name 2",
    "InferenceResult": """ModelSpec model_spec 1, |ClassificationResult classification_result 2,
        |RegressionResult regression_result 3""",
    "MultiInferenceRequest": "*InferenceTask tasks 1, Input input 2",
    "MultiInferenceResponse": "*InferenceResult results 1",
    "GetModelMetadataRequest": "ModelSpec model_spec 1, *string metadata_field 2",
    "GetModelMetadataResponse": "ModelSpec model_spec 1, {google.protobuf.Any} metadata 2",
    "StatusProto": "int32 error_code 1, string error_message 2",
    "GetModelStatusRequest": "ModelSpec model_spec 1",
    "ModelVersionStatus": "int64 version 1, int32 state 2, StatusProto status 3",
    "GetModelStatusResponse": "*ModelVersionStatus model_version_status 1",
    "ReloadConfigRequest": "ModelServerConfig config 1",
    "ReloadConfigResponse": "StatusProto status 1",
    "PredictionLog": """|ExamplesLog classify_log 2, |ExamplesLog regress_log 3,
        |MultiInferenceLog multi_inference_log 4, |Opaque session_run_log 5,
        |PredictLog predict_log 6, |Opaque predict_streamed_log 7""",
    "ExamplesLog": "ExamplesRequest request 1",
    "MultiInferenceLog": "MultiInferenceRequest request 1",
    "PredictLog": "PredictRequest request 1",
}

_CONFIGS = {
    "ModelServerConfig": """|ModelConfigList model_config_list 1,
        |google.protobuf.Any custom_model_config 2""",
    "ModelConfigList": "*ModelConfig config 1",
    "ModelConfig": """string name 1, string base_path 2, ModelType model_type 3,
        string model_platform 4, LoggingConfig logging_config 6,
        VersionPolicy model_version_policy 7, {int64} version_labels 8""",
    "VersionPolicy": "|Latest latest 100, |Opaque all 101, |Specific specific 102",
    "Latest": "uint32 num_versions 1",
    "Specific": "*int64 versions 1",
    "LoggingConfig": "LogCollectorConfig log_collector_config 1, SamplingConfig sampling_config 2",
    "LogCollectorConfig": "string type 1, string filename_prefix 2",
    "SamplingConfig": "double sampling_rate 1, int32 attributes 2",
    "BoolValue": "bool value 1",
    "StringValue": "string value 1",
    "BatchingParameters": """Int64Value max_batch_size 1, Int64Value batch_timeout_micros 2,
        Int64Value max_enqueued_batches 3, Int64Value num_batch_threads 4,
        StringValue thread_pool_name 5, *int64 allowed_batch_sizes 6,
        bool pad_variable_length_inputs 7, BoolValue enable_large_batch_splitting 8,
        Int64Value max_execution_batch_size 9""",
    "MonitoringConfig": "PrometheusConfig prometheus_config 1",
    "PrometheusConfig": "bool enable 1, string path 2",
    "SSLConfig": "bytes server_key 1, bytes server_cert 2, bytes custom_ca 3, bool client_verify 4",
}

_POOL = schema.build_pool(
    schema.MESSAGES | _SIGNATURES | _SERVICES | _CONFIGS,
    ModelType={"MODEL_TYPE_UNSPECIFIED": 0, "TENSORFLOW": 1, "OTHER": 2},
)


@functools.cache
def _message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"{schema.PACKAGE}.{name}"))


def new(message_name: str, /, **fields: Any) -> Message:
    return _message_class(message_name)(**fields)


def parse_binary(message_name: str, data: bytes) -> Message:
    try:
        return _message_class(message_name).FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidArgumentError(f"The bytes are not a {message_name}") from None


def parse_text(message_name: str, data: bytes, source: object) -> Message:
    """An unknown field is an error. No error quotes the text of a file that holds a key."""
    try:
        return text_format.Parse(data.decode("utf-8-sig"), new(message_name))
    except text_format.ParseError as error:
        # The parser puts its position and the whole line in front of some of its reasons.
        reason = re.sub(r"(?s)^\d+:\d+ : ('.*': )?", "", str(error))[:300]
        reason = "it is not valid" if message_name == "SSLConfig" else reason
        where = f"{source}:{error.GetLine()}:{error.GetColumn()}"
    except (ValueError, RecursionError):
        where, reason = str(source), "it is not text of that form"
    reason = reason.replace(schema.PACKAGE, "tensorflow.serving")
    problem = f"Error parsing text-format tensorflow.serving.{message_name}"
    raise InvalidArgumentError(f"{problem}: {where}: {reason}")


def as_json(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
