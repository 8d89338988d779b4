import numpy as np
import pytest
import tensorflow as tf
from damage import snappy_table
from formats.samples import DTYPE_NAMES, assert_same, sample

from headrace import errors
from headrace.formats import schema
from headrace.formats.checkpoints.checkpoint import open_checkpoint, write_checkpoint
from headrace.formats.checkpoints.table import encode_table, read_table

EVERY_DTYPE = [
    (f"{name}/{len(shape)}", "", sample(name, shape))
    for name in DTYPE_NAMES
    for shape in [(), (3,), (0, 2), (2, 1, 3)]
]
# Long enough for starts and lengths of one, two and three bytes in the slices' keys.
MATRIX = sample("int32", (9000, 4))
MATRIX_SLICES = [
    ("m", "9000 4 0,64:-", MATRIX[:64]),
    ("m", "9000 4 64,8192:0,1", MATRIX[64:8256, :1]),
    ("m", "9000 4 64,8192:1,3", MATRIX[64:8256, 1:]),
    ("m", "9000 4 8256,744:-", MATRIX[8256:]),
]


def tensorflow_save(prefix, entries):
    keys, specs, arrays = zip(*entries)
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=keys,
        shape_and_slices=specs,
        tensors=[tf.constant(array) for array in arrays],
    )


def tensorflow_save_v1(path, entries):
    keys, specs, arrays = zip(*entries)
    tf.raw_ops.SaveSlices(
        filename=str(path),
        tensor_names=keys,
        shapes_and_slices=specs,
        data=[tf.constant(array) for array in arrays],
    )


def tensorflow_read(prefix, key, dtype, spec=""):
    [tensor] = tf.raw_ops.RestoreV2(
        prefix=str(prefix), tensor_names=[key], shape_and_slices=[spec], dtypes=[dtype]
    )
    return np.asarray(tensor.numpy(), dtype)


def test_reads_every_dtype(tmp_path):
    tensorflow_save(tmp_path / "c", EVERY_DTYPE)
    checkpoint = open_checkpoint(tmp_path / "c")
    assert checkpoint.keys() == sorted(key for key, _, _ in EVERY_DTYPE)
    for key, _, array in EVERY_DTYPE:
        assert_same(checkpoint.read(key), array)
        assert not checkpoint.read(key).flags.writeable


def test_tensorflow_reads_every_dtype(tmp_path):
    write_checkpoint(tmp_path / "c", EVERY_DTYPE)
    for key, _, array in EVERY_DTYPE:
        assert_same(tensorflow_read(tmp_path / "c", key, array.dtype), array)


def test_tensorflow_reads_an_index_of_several_blocks(tmp_path):
    write_checkpoint(tmp_path / "c", [(f"k{n}", "", np.int32(n)) for n in range(2500)])
    reader = tf.train.load_checkpoint(str(tmp_path / "c"))
    assert all(reader.get_tensor(f"k{n}") == n for n in range(2500))
    assert len(open_checkpoint(tmp_path / "c").keys()) == 2500


def test_what_was_read_outlives_the_file(tmp_path):
    tensorflow_save(tmp_path / "c", [("m", "", MATRIX)])
    values = open_checkpoint(tmp_path / "c").read("m")
    (tmp_path / "c.data-00000-of-00001").write_bytes(bytes(MATRIX.nbytes))
    np.testing.assert_array_equal(values, MATRIX)


@pytest.mark.parametrize("save", [tensorflow_save, tensorflow_save_v1, write_checkpoint])
def test_a_read_may_span_stored_slices(tmp_path, save):
    save(tmp_path / "c", MATRIX_SLICES)
    checkpoint = open_checkpoint(tmp_path / "c")
    assert checkpoint.keys() == ["m"]
    for spec, expected in [
        ("", MATRIX),
        ("9000 4 60,8200:0,2", MATRIX[60:8260, :2]),
        ("9000 4 1,2:-", MATRIX[1:3]),
    ]:
        assert_same(checkpoint.read("m", spec), expected)
        assert_same(tensorflow_read(tmp_path / "c", "m", np.int32, spec), expected)


def test_sliced_strings_under_a_name_that_needs_escapes(tmp_path):
    strings = sample("string", (3,))
    key = b"a\0\xffb"
    tensorflow_save(tmp_path / "c", [(key, "3 0,1", strings[:1]), (key, "3 1,2", strings[1:])])
    checkpoint = open_checkpoint(tmp_path / "c")
    assert_same(checkpoint.read(checkpoint.keys()[0]), strings)


def test_shards(tmp_path):
    parts = [str(tmp_path / "parts" / name) for name in "ab"]
    tensorflow_save(parts[0], MATRIX_SLICES[:2])
    tensorflow_save(parts[1], MATRIX_SLICES[2:])
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=str(tmp_path / "c"))
    assert_same(open_checkpoint(tmp_path / "c").read("m"), MATRIX)


def test_v1_dtypes_and_shards(tmp_path):
    names = ("bool", "string", "int8", "int64", "float16", "float32", "complex64")
    entries = [entry for entry in EVERY_DTYPE if entry[0].split("/")[0] in names]
    tensorflow_save_v1(tmp_path / "c-00000-of-00002", entries + MATRIX_SLICES[:2])
    tensorflow_save_v1(tmp_path / "c-00001-of-00002", MATRIX_SLICES[2:])
    for name in ["c", "c-?????-of-00002"]:
        checkpoint = open_checkpoint(tmp_path / name)
        for key, _, array in [*entries, ("m", "", MATRIX)]:
            assert_same(checkpoint.read(key), array)


def rewrite_index(prefix, edit=None, encode=encode_table):
    index = prefix.with_suffix(".index")
    table = {key: bytes(value) for key, value in read_table(index).items()}
    if edit:
        entry = schema.new("BundleEntry").FromString(table[b"m"])
        edit(entry)
        table[b"m"] = entry.SerializeToString()
    index.write_bytes(encode(table))


def test_snappy(tmp_path):
    tensorflow_save(tmp_path / "c", [("m", "", MATRIX)])
    rewrite_index(tmp_path / "c", encode=snappy_table)
    assert_same(tensorflow_read(tmp_path / "c", "m", np.int32), MATRIX)
    assert_same(open_checkpoint(tmp_path / "c").read("m"), MATRIX)


def test_overwriting_leaves_mapped_arrays_intact(tmp_path):
    write_checkpoint(tmp_path / "c", [("m", "", MATRIX)])
    old = open_checkpoint(tmp_path / "c").read("m")
    write_checkpoint(tmp_path / "c", [("m", "", old[:1] + 1)])
    assert_same(old, MATRIX)
    assert len(list(tmp_path.iterdir())) == 2


def test_bad_requests(tmp_path):
    with pytest.raises(errors.NotFoundError, match="no checkpoint"):
        open_checkpoint(tmp_path / "c")
    write_checkpoint(tmp_path / "c", [("m", "", MATRIX)])
    checkpoint = open_checkpoint(tmp_path / "c")
    with pytest.raises(errors.NotFoundError, match="no key 'n'"):
        checkpoint.read("n")
    for spec in ["9000 4", "9000 4 -", "9000 4 8999,2:-", "9001 4 -:-", "x"]:
        with pytest.raises(errors.InvalidArgumentError):
            checkpoint.read("m", spec)


@pytest.mark.parametrize(
    "entries",
    [
        [("", "", MATRIX)],
        [("m", "", MATRIX), ("m", "", MATRIX)],
        [("m", "9000 4 0,1:-", MATRIX)],
        [("m", "", MATRIX), MATRIX_SLICES[0]],
        [MATRIX_SLICES[0], ("m", "9001 4 64,1:-", MATRIX[:1])],
    ],
)
def test_contradictory_entries_write_nothing(tmp_path, entries):
    with pytest.raises(errors.InvalidArgumentError):
        write_checkpoint(tmp_path / "c", entries)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("entries", "edit"),
    [
        ([("m", "", MATRIX)], lambda entry: setattr(entry, "offset", -8)),
        ([("m", "", MATRIX)], lambda entry: setattr(entry, "shard_id", 1)),
        ([("m", "", MATRIX)], lambda entry: setattr(entry.shape.dim[0], "size", 10**12)),
        (MATRIX_SLICES, lambda entry: setattr(entry.shape.dim[0], "size", 10**12)),
        (MATRIX_SLICES, lambda entry: setattr(entry, "dtype", 1)),
        (MATRIX_SLICES, lambda entry: entry.slices.pop()),
    ],
)
def test_an_index_that_contradicts_the_data(tmp_path, entries, edit):
    write_checkpoint(tmp_path / "c", entries)
    rewrite_index(tmp_path / "c", edit)
    with pytest.raises(errors.DataLossError, match="cannot read 'm'"):
        open_checkpoint(tmp_path / "c").read("m")


@pytest.mark.parametrize("file_name", ["c.index", "c.data-00000-of-00001"])
def test_no_cut_or_flipped_byte_gives_a_wrong_answer(tmp_path, file_name):
    arrays = {"numbers": sample("float32", (5,)), "strings": sample("string", (2,))}
    tensorflow_save(tmp_path / "c", [(key, "", array) for key, array in arrays.items()])
    path = tmp_path / file_name
    original = path.read_bytes()
    for at, byte in enumerate(original):
        for damaged in original[:at], original[:at] + bytes([byte ^ 0x81]) + original[at + 1 :]:
            path.unlink()
            path.write_bytes(damaged)
            try:
                checkpoint = open_checkpoint(tmp_path / "c")
                for key, array in arrays.items():
                    assert_same(checkpoint.read(key), array)
            except errors.DataLossError:
                pass
