import gzip
import zlib

import numpy as np
import tensorflow as tf
from op_cases import Case, Program, Refused, f32, i32, i64, normal, scratch_file, strings
from records import example, sequence

NONE = strings([])


BATCH = strings(
    [
        example(n=[1, -2], x=[0.5], s=[b"a\0", b""], one=[b"p"], unused=[1]),
        example(n=[2**40, 300, 5, 6], x=[1.5], s=bytes, one=[b"q" * 126]),
        example(n=int, x=None, one=[b""]),
        example(x=[2.5], one=[b"r" * 200]) + example(x=[3.5], s=[b"joined"]),
        example(n=list(range(200)), x=[-0.0], one=[b"s" * 125]),
    ]
)


def parse(
    label, features, records=BATCH, ops="ParseExampleV2", error=False, parser=tf.io.parse_example
):
    def build(serialized):
        serialized.set_shape([None] * records.ndim)
        return tf.nest.flatten(parser(serialized, features), expand_composites=True)

    return Program(ops, label, build, [(records,)], error=error)


def examples():
    io = tf.io
    every_kind = {
        "x": io.FixedLenFeature([], tf.float32, 9.0),
        "n": io.FixedLenSequenceFeature([2], tf.int64, True, -1),
        "s": io.VarLenFeature(tf.string),
        "one": io.FixedLenFeature([1], tf.string),
        "absent": io.FixedLenFeature([2, 1], tf.string, [["u"], ["v"]]),
    }
    ragged = {
        "n": io.RaggedFeature(tf.int64),
        "x": io.RaggedFeature(tf.float32, row_splits_dtype=tf.int64),
        "one": io.RaggedFeature(tf.string),
    }
    blanked = BATCH[0] + example(n=None, x=None, s=None, one=None)
    for label, records in {
        "batch": BATCH,
        "two": BATCH[1:3],
        "one": BATCH[0, ...],
        "none": NONE,
        "blanked": strings([blanked, BATCH[1]]),
        "one_blanked": strings(blanked),
    }.items():
        yield parse(label, every_kind, records)
        yield parse(f"ragged_{label}", ragged, records)
    yield parse("required", {"x": io.FixedLenFeature([], tf.float32)}, error=True)
    yield parse("count", {"n": io.FixedLenFeature([2], tf.int64, [0, 0])}, error=True)
    yield parse("kind", {"x": io.VarLenFeature(tf.int64)}, error=True)
    yield parse("multiple", {"n": io.FixedLenSequenceFeature([3], tf.int64, True)}, error=True)
    # All ASCII, since TensorFlow quotes the record in a message that Python has to decode.
    yield parse("damaged", every_kind, strings([b"\n\x10\n\x0e\n\x01n\x12"]), error=True)
    types = {"sparse_types": [tf.int64], "dense_shapes": [[1]], "dense_defaults": [f32([7])]}
    keys = {"sparse_keys": [strings("n")], "dense_keys": [strings("x")], "names": NONE}
    yield Case("ParseExample", "batch", serialized=BATCH, **keys, **types)
    yield Refused("ParseExample", "scalar", serialized=BATCH[0, ...], **keys, **types)
    keys = {"sparse_keys": ["n"], "dense_keys": ["x"], "num_sparse": 1}
    for row in (0, 2):
        yield Case("ParseSingleExample", f"row_{row}", serialized=BATCH[row, ...], **keys, **types)
    text = '{"features": {"feature": {"n": {"int64List": {"value": ["1", 2]}}}}}'

    def from_json(texts):
        parsed = io.parse_example(io.decode_json_example(texts), {"n": ragged["n"]})["n"]
        return parsed.values, parsed.row_splits

    yield Program("DecodeJSONExample", "integers", from_json, [(strings([text, "{}"]),)])
    yield Refused("DecodeJSONExample", "cut_short", json_examples=strings([text[:-1]]))


SEQUENCES = strings(
    [
        sequence(
            {"id": [1], "tags": [b"a", b"b"]},
            xy=[[1.0, 2.0], [3.0, 4.0]],
            w=[[b"a"], bytes, [b"b", b"c"]],
        ),
        sequence({}, w=[[b"d"]]),
        sequence({"id": [3]}, xy=[[5.0, 6.0]] * 3, w=[]),
    ]
)


def sequences():
    io = tf.io
    context = {"id": io.FixedLenFeature([], tf.int64, -1), "tags": io.VarLenFeature(tf.string)}
    lists = {
        "xy": io.FixedLenSequenceFeature([2], tf.float32, True),
        "w": io.VarLenFeature(tf.string),
    }
    ragged = {"tags": io.RaggedFeature(tf.string)}, {"w": io.RaggedFeature(tf.string)}

    def case(label, features, records=SEQUENCES, error=False):
        parser = io.parse_sequence_example if records.ndim else io.parse_single_sequence_example
        return parse(
            label, features, records, "ParseSequenceExampleV2", error, lambda x, f: parser(x, *f)
        )

    for label, records in {"batch": SEQUENCES, "one": SEQUENCES[0, ...]}.items():
        yield case(label, (context, lists), records)
        yield case(f"ragged_{label}", ragged, records)
    yield case("required", ({}, {"xy": io.FixedLenSequenceFeature([2], tf.float32)}), error=True)
    yield case("count", ({}, {"w": io.FixedLenSequenceFeature([], tf.string)}), error=True)
    overlong = strings([sequence({}, w=[bytes]).replace(b"\n\2\n\0", b"\n\2\n\5")])
    yield case("empty_step_with_a_length", ({}, {"w": lists["w"]}), overlong, error=True)
    shared = {
        "context_dense_defaults": [i64(-1)],
        "context_sparse_types": [tf.string],
        "context_dense_shapes": [[]],
        "feature_list_dense_types": [tf.float32],
        "feature_list_dense_shapes": [[2]],
        "feature_list_sparse_types": [tf.string],
        "feature_list_dense_missing_assumed_empty": ["xy"],
        "context_sparse_keys": ["tags"],
        "context_dense_keys": ["id"],
        "feature_list_sparse_keys": ["w"],
        "feature_list_dense_keys": ["xy"],
    }
    counts = {
        f"N{part}_{kind}": 1 for part in ("context", "feature_list") for kind in ("sparse", "dense")
    }
    yield Case(
        "ParseSequenceExample", "batch", serialized=SEQUENCES, debug_name=NONE, **shared, **counts
    )
    for row in (0, 1):
        given = {"serialized": SEQUENCES[row, ...], "debug_name": ""}
        yield Case("ParseSingleSequenceExample", f"row_{row}", **given, **shared)


def csv():
    defaults = [i32([7]), f32([]), strings("none")]

    def case(label, records, make=Case, defaults=defaults, **attrs):
        return make("DecodeCSV", label, records=strings(records), record_defaults=defaults, **attrs)

    yield case("plain", [["1, 2.5 ,a b"], [",-1e3,"]])
    yield case("quoted", ['"1",2,"a,""b""\n"', '1,"2",""', "\n3,4,x"])
    yield case(
        "options", ['NA;1;"x', "2;3;NA"], field_delim=";", na_value="NA", use_quote_delim=False
    )
    yield case("selected", ['x,1,2,y,z,"open', "x,,2,y,"], select_cols=[1, 2, 4])
    yield case("scalar", "1,2", defaults=[i64([]), np.float64([])])
    yield case("no_records", [])
    refused = {
        "required": "1,,a",
        "few": "1,2",
        "number": "x,2,a",
        "quote": '1,2,a"',
        "open": '1,2,"a',
    }
    for label, record in refused.items():
        yield case(label, [record], Refused)


def binary():
    data = strings([bytes(range(1, 17)), bytes(range(40, 56))])
    for dtype in (tf.uint8, tf.int16, tf.float16, tf.float64, tf.complex64):
        yield Case(
            "DecodeRaw", f"big_{dtype.name}", bytes=data, out_type=dtype, little_endian=False
        )
    yield Case("DecodeRaw", "scalar", bytes=data[0, ...], out_type=tf.int32)
    yield Case("DecodeRaw", "bool", bytes=strings([b"\0\1"]), out_type=tf.bool)
    yield Case("DecodeRaw", "empty", bytes=strings(["", ""]), out_type=tf.float32)
    yield Refused("DecodeRaw", "uneven", bytes=strings(["ab", "a"]), out_type=tf.uint8)
    yield Refused("DecodeRaw", "partial", bytes=strings(["abc"]), out_type=tf.int16)
    uneven = {"input_bytes": strings(["abcdefgh", "ab", ""]), "out_type": tf.int16}
    yield Case("DecodePaddedRaw", "little", fixed_length=i32(4), **uneven)
    yield Case("DecodePaddedRaw", "big", fixed_length=i32(6), little_endian=False, **uneven)
    yield Refused("DecodePaddedRaw", "partial", fixed_length=i32(3), **uneven)
    for label, x in {
        "floats": normal(2, 3),
        "strings": data,
        "scalar": i64(3),
        "empty": normal(0, 2),
    }.items():
        serialized = strings(tf.make_tensor_proto(x).SerializeToString())
        yield Case("SerializeTensor", label, tensor=x)
        yield Case("ParseTensor", label, serialized=serialized, out_type=tf.as_dtype(x.dtype))
    yield Refused("ParseTensor", "dtype", serialized=serialized, out_type=tf.int32)
    yield Refused("ParseTensor", "damaged", serialized=strings(b"\xff"), out_type=tf.int32)
    text = b"to be or not to be " * 9
    packed = {"": [text], "ZLIB": [zlib.compress(text), b""], "GZIP": [gzip.compress(text) * 2]}
    for kind, items in packed.items():
        yield Case("DecodeCompressed", kind or "none", bytes=strings(items), compression_type=kind)
    yield Refused("DecodeCompressed", "damaged", bytes=strings(text), compression_type="ZLIB")
    path = scratch_file("contents.bin", b"a\r\n\0")
    yield Case("ReadFile", "bytes", filename=path)
    yield Refused("ReadFile", "missing", filename=strings(path.item() + b"x"))


def latin_keys():
    """Protobuf's own parsers refuse them."""
    record = example(a=[1], cafe=[2]).replace(b"cafe", b"caf\xe9")
    steps = sequence({"a": [1], "cafe": [2]}, cafe=[[3]], b=[[4]]).replace(b"cafe", b"caf\xe9")
    one, many = tf.io.FixedLenFeature([], tf.int64, 0), tf.io.FixedLenSequenceFeature([], tf.int64)
    yield parse("unused_latin_key", {"a": one}, strings([record]))
    wanted = {"sparse_keys": [], "dense_keys": [strings(b"caf\xe9")], "dense_defaults": [i64(0)]}
    wanted |= {"names": NONE, "sparse_types": [], "dense_shapes": [[]]}
    for label, each in {"latin_key": record, "absent_latin_key": example(a=[1])}.items():
        yield Case("ParseExample", label, serialized=strings([each]), **wanted)
    yield parse(
        "latin_keys",
        ({"a": one}, {"b": many}),
        strings([steps]),
        "ParseSequenceExampleV2",
        parser=lambda x, features: tf.io.parse_sequence_example(x, *features),
    )


CASES = [*examples(), *latin_keys(), *sequences(), *csv(), *binary()]
