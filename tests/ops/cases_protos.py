import tensorflow as tf
from op_cases import Case, Program, i32, scratch_file, strings
from protos import DESCRIPTORS, INLINE, KINDS, NARROW, WIDE, filled, new

MESSAGES = [filled(seed).SerializeToString() for seed in range(5)]
BATCH = strings([*MESSAGES, b""])
SOURCE = {"message_type": "sample.All", "descriptor_source": INLINE}
FILE = {"descriptor_source": scratch_file("sample.desc", DESCRIPTORS).item()}
HOST = {"host": True}
EXAMPLE = tf.train.Example(features={"feature": {"a": {"int64_list": {"value": [3, -4]}}}})


def decoding(label, fields, messages=BATCH, options=None, **attrs):
    names = {"field_names": list(fields), "output_types": list(fields.values())}
    return Case("DecodeProtoV2", label, bytes=messages, options=options, **names | SOURCE | attrs)


def every(prefix, types):
    return {f"{prefix}_{kind}": dtype for kind, dtype in types.items() if kind in KINDS[prefix]}


def round_trip(label, fields, **attrs):
    def build(messages):
        names = {"field_names": list(fields), **SOURCE, **attrs}
        sizes, values = tf.io.decode_proto(messages, output_types=list(fields.values()), **names)
        return tf.io.encode_proto(sizes, values, **names)

    return Program("EncodeProto", label, build, [(BATCH,)], host=bool(attrs))


def encoding(label, sizes, options=None):
    values = [i32([[1, -2], [3, 4]]), strings([["a"], ["bc"]])]
    names = {"field_names": ["packed_sint32", "one_bytes"], **SOURCE}
    return Case("EncodeProto", label, sizes=i32(sizes), values=values, options=options, **names)


def nested(examples):
    def field(x, message, name, dtype=tf.string):
        return tf.io.decode_proto(x, f"tensorflow.{message}", [name], [dtype]).values[0]

    entries = field(field(examples, "Example", "features"), "Features", "feature")
    lists = field(field(entries, "Features.FeatureEntry", "value"), "Feature", "int64_list")
    return field(lists, "Int64List", "value", tf.int64)


FEW = {"many_string": tf.string, "one_int32": tf.int32, "packed_float": tf.float32}
REFUSED = {"error": True}

CASES = [
    decoding("few", FEW),
    decoding("singular", every("one", NARROW)),
    decoding("defaults", every("given", WIDE), strings([[b""], [MESSAGES[1]]])),
    decoding("repeated", every("many", WIDE)),
    decoding("packed", every("packed", WIDE)),
    decoding("merged", FEW | {"sample.extra": tf.int64}, strings(b"".join(MESSAGES))),
    decoding("no_fields", {}),
    decoding("text", FEW, strings([str(filled(1)), str(new())]), HOST, message_format="text"),
    decoding("sanitized", FEW, options=HOST, sanitize=True),
    decoding("file", FEW, options=HOST, **FILE),
    decoding("cut_short", FEW, strings([MESSAGES[0][:-1]]), REFUSED),
    decoding("bad_text", FEW, strings(["one_int32 {"]), REFUSED, message_format="text"),
    decoding("no_messages", FEW, strings([]), REFUSED),
    decoding("wrong_type", {"one_int64": tf.int32}, options=REFUSED),
    decoding("unknown_field", {"none": tf.int32}, options=REFUSED),
    decoding("unknown_message", FEW, options=REFUSED, message_type="sample.None"),
    decoding("bad_descriptors", FEW, options=REFUSED, descriptor_source=b"bytes://\n\x05"),
    decoding(
        "well_known",
        {"seconds": tf.int64},
        strings([b"\x08\x07"]),
        message_type="google.protobuf.Duration",
        descriptor_source="local://",
    ),
    Program("DecodeProtoV2", "example", nested, [(strings([EXAMPLE.SerializeToString()] * 2),)]),
    encoding("uneven", [[2, 0], [0, 1]]),
    encoding("negative_size", [[-1, -1], [1, 1]]),
    encoding("too_many", [[3, 0], [0, 1]], REFUSED),
    encoding("wrong_batch", [[1, 1]], REFUSED),
    round_trip("repeated", every("many", NARROW)),
    round_trip("packed", every("packed", WIDE)),
    round_trip("file", FEW, **FILE),
]
