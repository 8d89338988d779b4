"""Targets for fuzzing: each reader with sound seeds, and ways to damage those.

A target may succeed or raise a headrace.Error. Anything else, InternalError included, is a fault.
`scripts/fuzz_files.py` drives them with atheris, and `hostile/test_damage.py` with a seed.
"""

import contextlib
import functools
import gzip
import io
import itertools
import json
import random
import struct
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import absurd_graphs as g
import cramjam
import imagecodecs
import numpy as np
from absurd_graphs import FLOAT, LONG, STRING, node
from graph_damage import damaged_graph
from PIL import Image

import headrace
from headrace import cli
from headrace.formats import schema, tensor_proto
from headrace.formats.checkpoints import bundle, table
from headrace.formats.checkpoints.checkpoint import open_checkpoint, write_checkpoint
from headrace.formats.checkpoints.slices import TensorSlice
from headrace.formats.encoding import masked_crc, varint
from headrace.formats.filesystem.streams import read_lines
from headrace.formats.messages import parse_text
from headrace.formats.records import example
from headrace.formats.records.tfrecord import read_records
from headrace.ir.routine import Routine
from headrace.ops.audio.wav import encode_wav
from headrace.ops.images import libraries

DIGITS = Path(__file__).parents[1] / "examples/digits/model"
_SCRATCH = tempfile.TemporaryDirectory()
FOLDER = Path(_SCRATCH.name)
MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3)
WORDS = np.array([b"a", b"", b"three"], object)


class Target(NamedTuple):
    seeds: Callable[[], list[bytes]]
    read: Callable[[bytes], object]

    def accepts(self, data):
        try:
            self.read(data)
        except headrace.InternalError:
            raise
        except headrace.Error:
            return False
        return True


def mutated(data, rng):
    """For use without atheris."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data) + 1)
        new = rng.choice([b"", b"\0", b"\x7f", b"\xff" * 4, b"\xff" * 9 + b"\1", rng.randbytes(1)])
        data[at : at + rng.choice([len(new)] * 6 + [0, len(data)])] = new
    return bytes(data)


def _file(name, data):
    """A new file, since the last one may still be mapped."""
    (path := FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return path


def _binary(text):
    return parse_text("GraphDef", text.encode(), "the seed").SerializeToString()


def _checkpoint_seeds():
    rows = [("m", "4 3 0,1:-", MATRIX[:1]), ("m", "4 3 1,3:-", MATRIX[1:])]
    write_checkpoint(FOLDER / "c", [*rows, ("words", "", WORDS), ("flag", "", np.array(True))])
    index = (FOLDER / "c.index").read_bytes()
    entries = {key: bytes(x) for key, x in table.read_table(FOLDER / "c.index").items()}
    return [index, snappy_table(entries)]


def _old_checkpoint_seeds():
    part = TensorSlice.whole(MATRIX.shape)
    listing = {"name": "m", "shape": tensor_proto.encode_shape(MATRIX.shape), "type": 1}
    index = schema.new("V1Record", meta={"tensor": [listing | {"slice": [part.encode()]}]})
    values = schema.new("V1Record", data={"data": {"float_val": MATRIX.ravel().tolist()}})
    records = {b"": index.SerializeToString(), part.key(b"m"): values.SerializeToString()}
    return [table.encode_table(records)]


def snappy_table(entries):
    """TensorFlow no longer writes compressed blocks, but it still reads them."""
    content = bytearray()

    def append_block(items):
        block = b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in items)
        packed = bytes(cramjam.snappy.compress_raw(block + struct.pack("<II", 0, 1)))
        handle = varint(len(content)) + varint(len(packed))
        content.extend(packed + b"\1" + struct.pack("<I", masked_crc(packed, b"\1")))
        return handle

    data = append_block(sorted(entries.items()))
    handles = append_block([]) + append_block([(b"\xff", data)])
    return bytes(content) + handles.ljust(40, b"\0") + table.encode_table({})[-8:]


def _read_checkpoint(name, data):
    """Every checksum passes, as it would in a file that was made to do harm."""
    with contextlib.ExitStack() as stack:
        for module in table, bundle:
            stack.enter_context(mock.patch.object(module, "masked_crc", lambda *_: mock.ANY))
        checkpoint = open_checkpoint(_file(name, data).with_suffix(""))
        return list(map(checkpoint.read, checkpoint.keys()))


def _record_seeds():
    def checked(data):
        return data + struct.pack("<I", masked_crc(data))

    plain = b"".join(checked(struct.pack("<Q", len(x))) + checked(x) for x in (b"a\nb", b"", b"c"))
    return [plain, gzip.compress(plain, mtime=0) * 2]


def _read_records(data):
    path, compression = _file("records", data), "GZIP" * data.startswith(b"\x1f")
    return list(read_lines(path, compression)), list(read_records(path, Routine.run, compression))


def _tensor_seeds():
    arrays = MATRIX, WORDS, np.ones(3, np.complex64), np.ones(2, np.float16), np.ones(2, bool)
    compact = [tensor_proto.encode_compact_tensor(x).SerializeToString() for x in arrays]
    return [*compact, tensor_proto.serialize_as_content(WORDS)]


def _example_seeds():
    features = {
        "f": {"floatList": {"value": [1, 2]}},
        "i": {"int64List": {"value": [-1, 300]}},
        "s": {"bytesList": {"value": ["YWJj"]}},
    }
    return [example.example_from_json(json.dumps({"features": {"feature": features}}).encode())]


def _read_examples(data):
    """A batch has a quick way of its own, which must agree with the plain one."""
    [features] = example.parse_examples([data])
    for key, dtype in ("f", np.float32), ("i", np.int64), ("s", object):
        outcomes = []
        for count in 1, 4:
            try:
                found = example.feature_values(
                    [features.get(key, b"")] * count, np.dtype(dtype), key
                )
                outcomes.append(repr((found[0].tolist() * (4 // count), found[1] * (4 // count))))
            except headrace.InvalidArgumentError:
                outcomes.append("refused")
        assert outcomes[0] == outcomes[1], outcomes


def _op_reader(op, *others, nodes="", **attrs):
    @functools.cache
    def model():
        text = node("data", "Placeholder", dtype=STRING) + nodes
        text += node("y", op, "data", *others, **attrs)
        return headrace.load(_file(f"{op}.pb", _binary(text)), backend="reference")

    return lambda data: model().run(["y"], {"data": np.array(data, object)})


def _image_seeds():
    picture = Image.fromarray(np.arange(9 * 7 * 3, dtype=np.uint8).reshape(9, 7, 3))
    frames = {"save_all": True, "append_images": [picture.rotate(90)]}
    forms = [("PNG", mode, {}) for mode in ("RGB", "P", "LA", "1", "I;16")]
    forms += [("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")]
    forms += [("BMP", "RGB", {}), ("GIF", "P", frames), ("WEBP", "RGB", frames)]
    files = [io.BytesIO() for _ in forms]
    for file, (kind, mode, options) in zip(files, forms):
        picture.convert("L" if mode == "I;16" else "RGB").convert(mode).save(file, kind, **options)
    jpeg_xl = [imagecodecs.jpegxl_encode(picture, usecontainer=boxes) for boxes in (False, True)]
    return [*jpeg_xl, *(file.getvalue() for file in files)]


_decode_image = _op_reader("DecodeImage")


def _read_image(data):
    with mock.patch.object(libraries, "_TOO_MANY_PIXELS", 1 << 16):  # large ones only take longer
        return _decode_image(data)


def _pipeline_seeds():
    numbers = g.const("numbers", LONG, [3], 4, 5, 6)
    kinds = {"Toutput_types": [LONG], "output_shapes": ["shape {}"]}
    graph = _binary(numbers + node("y", "TensorSliceDataset", "numbers", **kinds))
    structures = ["dict", ["a"], [["tensor"]]], ["named", "N", ["a", "b"], [["tensor"], ["none"]]]
    manifests = [{"version": 1, "output": "y", "structure": x, "variables": []} for x in structures]
    members = [json.dumps(manifest).encode() + b"|" + graph for manifest in manifests]
    return [*members, _zipped(members[0])]


def _zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in zip(["headrace_pipeline.json", "graph.pb"], members.split(b"|", 1)):
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def _read_pipeline(data):
    """Either the archive is damaged, or its members are, under sound checksums."""
    path = _file("pipeline", data if data.startswith(b"PK") else _zipped(data))
    return list(itertools.islice(headrace.data.load(path), 5))


def _read_saved_model(data):
    for source in (DIGITS / "variables").iterdir():
        _file(f"digits/variables/{source.name}", source.read_bytes())
    folder = _file("digits/saved_model.pb", data).parent
    _command("show", folder)
    return headrace.load(folder, backend="reference", timeout=2)(image=np.ones((1, 8, 8)))


@functools.cache
def sound_graphs():
    """Each gives `y` from `x`."""
    texts = [
        g.nest(2, g.calls_twice, g.THROUGH_TEXT),
        g.nest(2, g.branches),
        g.nest(2, g.loops, g.PLUS_ONE),
        g.nested_conds(2),
        g.nested_frames(2),
        g.summed(*g.filled([2, 3], "x")),
    ]
    return list(map(_binary, texts))


def run_graph(data, backend="reference"):
    path = _file("graph.pb", data)
    for command, *options in ["show"], ["optimize", "-o", FOLDER / "optimised.pb"]:
        _command(command, path, *options)
    return headrace.load(path, backend=backend, timeout=2).run(["y"], {"x": 0.5})


def _command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            cli.group.main(list(map(str, arguments)), standalone_mode=False)
        except headrace.InternalError:
            raise
        except headrace.Error:
            return


def _run_edited_graph(data):
    """Most changed bytes make no graph at all, so here they only choose among edits."""
    rng = random.Random(data)
    seed = rng.choice(sound_graphs())
    return run_graph(damaged_graph(seed, rng) if data else seed)


TARGETS = {
    "checkpoint": Target(_checkpoint_seeds, functools.partial(_read_checkpoint, "c.index")),
    "old_checkpoint": Target(_old_checkpoint_seeds, functools.partial(_read_checkpoint, "old")),
    "records": Target(_record_seeds, _read_records),
    "tensor": Target(_tensor_seeds, tensor_proto.parse_tensor),
    "example": Target(_example_seeds, _read_examples),
    "csv": Target(
        lambda: [b'1.5e3,"a,""b""",-7', b",,"],
        _op_reader(
            "DecodeCSV",
            *"fsi",
            nodes=g.const("f", FLOAT, [1]) + g.const("s", STRING, [1]) + g.const("i", LONG, [1]),
            OUT_TYPE=[FLOAT, STRING, LONG],
        ),
    ),
    "wav": Target(lambda: [encode_wav(MATRIX / 12, np.array(8000))], _op_reader("DecodeWav")),
    "image": Target(_image_seeds, _read_image),
    "pipeline": Target(_pipeline_seeds, _read_pipeline),
    "saved_model": Target(lambda: [(DIGITS / "saved_model.pb").read_bytes()], _read_saved_model),
    "graph": Target(sound_graphs, run_graph),
    "edited_graph": Target(lambda: [b""], _run_edited_graph),
}
